"""The bootstrap samples of a result, against naive computations."""

from itertools import combinations

import numpy as np
import pytest
from helpers import made_up_faces, naive_tar, write

from vmffl.benchmarks import Benchmark, Face, Pairs
from vmffl.embeddings import Embeddings
from vmffl.evaluation import evaluate, evaluate_model, intervals
from vmffl.evaluation.intervals import Bootstrap
from vmffl.metrics.bootstrap import Resampling

FACES = made_up_faces([4] * 25, 8, noise=0.9)
IDENTITIES = np.arange(100) // 4
LEFT, RIGHT = np.array(list(combinations(range(100), 2))).T
SAME = IDENTITIES[LEFT] == IDENTITIES[RIGHT]
BENCHMARK = Benchmark("all", [Face(name) for name in FACES.names], folds=[Pairs(LEFT, RIGHT, SAME)])


def test_false_matches_of_one_identity_are_less_certain_than_as_many_scattered_ones():
    impostors = Pairs(LEFT, RIGHT, SAME).where(~SAME)
    of_one_identity = IDENTITIES[impostors.left] == 0
    scattered = np.random.default_rng(0).permutation(of_one_identity)
    bootstrap = Bootstrap(BENCHMARK)
    clustered_errors = bootstrap.false_accepts_of(impostors, of_one_identity)
    scattered_errors = bootstrap.false_accepts_of(impostors, scattered)
    assert clustered_errors.count == scattered_errors.count == 4 * 96
    assert scattered_errors.rates.mean() == pytest.approx(scattered.mean(), rel=0.05)
    assert clustered_errors.rates.std() > 3 * scattered_errors.rates.std() > 0


def test_the_bootstrap_of_an_unbalanced_list_is_centred_on_its_accuracy():
    result = evaluate(BENCHMARK, FACES, bootstrap=Bootstrap(BENCHMARK))
    assert result.draws["accuracy"].mean() == pytest.approx(result.figures["accuracy"], abs=0.002)


@pytest.mark.parametrize("kept", [10_000, 400], ids=["exact", "thinned"])
def test_the_draws_are_the_metrics_of_resampled_identities(files, kept, monkeypatch):
    monkeypatch.setattr(intervals, "_KEPT_IMPOSTORS", 10**9 if kept == 10_000 else kept)
    result = evaluate_model(files, "folder")
    _, people = np.unique(files.whose(), return_inverse=True)
    table = files.embeddings @ files.embeddings.T
    threshold = result.figures["threshold"]
    is_same = (people[:, None] == people)[np.triu_indices(len(people), 1)]
    is_accepted = table[np.triu_indices(len(people), 1)] >= threshold
    at_threshold = (is_accepted[is_same].mean() + 1 - is_accepted[~is_same].mean()) / 2
    optimism = at_threshold - result.figures["accuracy"]
    wanted = []
    for counts in Resampling(60)._counts[:12]:
        drawn = [np.flatnonzero(people == person) for person in np.repeat(np.arange(60), counts)]
        genuine = np.array([table[a, b] for rows in drawn for a, b in combinations(rows, 2)])
        impostor = np.concatenate(
            [table[np.ix_(a, b)].ravel() for a, b in combinations(drawn, 2) if a[0] != b[0]]
        )
        balanced = ((genuine >= threshold).mean() + (impostor < threshold).mean()) / 2
        balanced -= optimism
        wanted.append([balanced, naive_tar(genuine, impostor, 0.1), naive_tar(genuine, impostor, 0.01)])
    found = np.stack([result.draws[key][:12] for key in ("accuracy", "tar@0.1", "tar@0.01")], axis=1)
    np.testing.assert_allclose(found, wanted, atol=1e-6 if kept == 10_000 else 0.03)
    assert result.figures["intervals"]["accuracy"] == pytest.approx(
        np.quantile(result.draws["accuracy"], [0.025, 0.975])
    )


def test_where_pairs_share_nobody_the_interval_is_the_binomial_one():
    faces = made_up_faces([2] * 1000 + [1] * 2000, 12, noise=1.1)
    numbered = Embeddings([f"{row}.jpg" for row in range(4000)], faces.embeddings)
    lines = [f"{2 * pair}.jpg,{2 * pair + 1}.jpg,{int(pair < 1000)}" for pair in range(2000)]
    result = evaluate_model(numbered, "pairs", protocol=write("pairs.csv", lines))
    accuracy = result.figures["accuracy"]
    low, high = result.figures["intervals"]["accuracy"]
    assert (high - low) / 2 == pytest.approx(1.96 * (accuracy * (1 - accuracy) / 2000) ** 0.5, rel=0.1)
    assert any("identities of the faces in this list are unknown" in note for note in result.notes)
