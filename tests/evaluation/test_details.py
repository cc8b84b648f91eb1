"""The curves, worst pairs and bootstrap samples of a result, against naive computations."""

from itertools import combinations
from pathlib import Path

import layouts
import numpy as np
import pytest
from helpers import made_up_faces

from vmffl.benchmarks import Benchmark, Face, Pairs
from vmffl.embeddings import Embeddings
from vmffl.evaluation import evaluate, evaluate_model
from vmffl.evaluation.intervals import Bootstrap
from vmffl.evaluation.report import disagreements

FACES = made_up_faces([4] * 25, 8, noise=0.9)
IDENTITIES = np.arange(100) // 4
LEFT, RIGHT = np.array(list(combinations(range(100), 2))).T
SAME = IDENTITIES[LEFT] == IDENTITIES[RIGHT]
BENCHMARK = Benchmark("all", [Face(name) for name in FACES.names], folds=[Pairs(LEFT, RIGHT, SAME)])


def scores_of(faces):
    return (faces.embeddings[LEFT] * faces.embeddings[RIGHT]).sum(axis=1)


def test_the_worst_mistakes_come_first():
    result = evaluate(BENCHMARK, FACES, with_details=True)
    scores = scores_of(FACES)
    rejected = sorted(scores[SAME & (scores < result.figures["threshold"])])
    assert len(rejected) > 10
    false_rejects = [mistake for mistake in result.details.mistakes if mistake.same]
    assert [mistake.score for mistake in false_rejects] == pytest.approx(rejected[:10], abs=1e-6)
    first, second = false_rejects[0].faces
    assert FACES.embeddings[first] @ FACES.embeddings[second] == pytest.approx(rejected[0], abs=1e-6)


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


def test_a_pair_is_rejected_by_the_lower_of_its_two_kappas():
    figures = evaluate(BENCHMARK, FACES).figures
    is_wrong = (scores_of(FACES) >= figures["threshold"]) != SAME
    lower_kappa = np.minimum(FACES.kappa[LEFT], FACES.kappa[RIGHT])
    for fraction, found in zip(figures["rejection"]["rejected"], figures["rejection"]["kappa"], strict=True):
        # The pairs at the limit share one κ, and count in part.
        rejected = fraction * len(is_wrong)
        limit = np.sort(lower_kappa)[int(rejected)]
        kept_at_limit = (lower_kappa <= limit).sum() - rejected
        errors = is_wrong[lower_kappa > limit].sum() + kept_at_limit * is_wrong[lower_kappa == limit].mean()
        assert found == pytest.approx(errors / (len(is_wrong) - rejected))


def test_the_bootstrap_of_an_unbalanced_list_is_centred_on_its_accuracy():
    result = evaluate(BENCHMARK, FACES, bootstrap=Bootstrap(BENCHMARK))
    assert result.draws["accuracy"].mean() == pytest.approx(result.figures["accuracy"], abs=0.002)


def test_disagreements_say_which_model_is_right():
    models = {"poor": FACES, "good": made_up_faces([4] * 25, 8, noise=0.3)}
    results = []
    is_right = {}
    for label, faces in models.items():
        results.append(evaluate(BENCHMARK, faces))
        results[-1].label = label
        is_right[label] = (scores_of(faces) >= results[-1].figures["threshold"]) == SAME
    only_poor = (is_right["poor"] & ~is_right["good"]).sum()
    only_good = (is_right["good"] & ~is_right["poor"]).sum()
    sentence, _ = disagreements(results, BENCHMARK)
    assert sentence.startswith(f"The models disagree on {only_poor + only_good} of 4,950 pairs")
    assert sentence.endswith(f"Correct decisions on these pairs: {only_poor} by poor, {only_good} by good.")


def test_blufr_reports_the_mean_minus_one_standard_deviation(monkeypatch):
    # The miniature lists have too few impostors for BLUFR's own FARs.
    monkeypatch.setattr("vmffl.metrics.Scores.tar_at_far", lambda scores, far: float(scores.genuine.mean()))
    layout = layouts.blufr(Path("data"))
    faces = Embeddings(list(layout.people), np.random.default_rng(0).random((48, 4)))
    figures = evaluate_model(faces, "blufr", root="data").figures
    tars = [trial["tar_at_far"]["0.001"] for trial in figures["trials"]]
    assert np.std(tars) > 1e-4
    assert figures["vr"] == pytest.approx(np.mean(tars) - np.std(tars, ddof=1))
