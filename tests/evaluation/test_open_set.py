"""`vmffl eval search`."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import made_up_faces, read_json

from vmffl import InputError
from vmffl.embeddings.calibration import Calibration, NonMatedScores
from vmffl.evaluation import evaluate_model

# With these scores, the threshold for one pair is the higher one in any gallery of fewer than 20 identities.
FIXED = Calibration(pair_threshold=0.5, non_mated=NonMatedScores(mean=0, quantiles=(-0.9, -0.89)))


def test_the_rates_are_those_of_a_naive_simulation():
    faces = replace(made_up_faces([1, 2, 5] * 10, 16, noise=0.8), calibration=FIXED)
    result = evaluate_model(faces, "search", identities=8)
    labels = np.unique(faces.whose(), return_inverse=True)[1]
    random = np.random.default_rng(1)
    false_positives, misses = [], []
    for _ in range(400):
        enrolled = [random.choice(np.flatnonzero(labels == label)) for label in random.permutation(30)[:8]]
        for probe in np.setdiff1d(np.arange(len(faces)), enrolled):
            scores = faces.embeddings[enrolled] @ faces.embeddings[probe]
            named = labels[enrolled][scores.argmax()] if scores.max() >= 0.5 else None
            if labels[probe] in labels[enrolled]:
                misses.append(named != labels[probe])
            else:
                false_positives.append(named is not None)
    figures = result.figures
    assert (figures["identities"], figures["threshold"]) == (8, 0.5)
    for key, outcomes in ("fpir", false_positives), ("fnir", misses):
        assert figures[key] == pytest.approx(np.mean(outcomes), abs=0.04)
        low, high = figures["intervals"][key]
        assert low < np.mean(outcomes) < high
        assert 0.1 < high - low < 0.5


def test_without_errors_the_interval_counts_each_image_once():
    faces = replace(made_up_faces([3] * 12, 256, noise=0.1), calibration=FIXED)
    figures = evaluate_model(faces, "search").figures
    assert (figures["fpir"], figures["fnir"], figures["identities"]) == (0, 0, 6)
    assert figures["intervals"]["fpir"] == pytest.approx([0, 3.84 / (36 + 3.84)], abs=1e-3)  # Wilson's.


def test_a_model_and_its_embeddings_give_the_same_threshold_and_fpir_changes_it(cli, with_ratio, many_crops):
    cli("embed", many_crops, "--model", with_ratio, "--aligned", "--output", "faces.npz")
    model = "--model", with_ratio, "--root", many_crops, "--aligned"
    assert "FNIR" in cli("eval", "search", *model, "--json", "model.json", "--report", "report.html").out
    cli("eval", "search", "--embeddings", "faces.npz", "--json", "file.json")
    cli("eval", "search", *model, "--fpir", 0.3, "--json", "loose.json")
    by_model, by_file, loose = (read_json(f"{name}.json") for name in ("model", "file", "loose"))
    assert by_model["threshold"] == pytest.approx(by_file["threshold"], abs=1e-5)
    assert loose["threshold"] < by_model["threshold"]
    assert loose["fpir"] > by_model["fpir"]


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ([3] * 10, {}, "vmffl calibrate"),
        ([1] * 50, {}, "some of them with several images"),
        ([2] * 50, {"identities": 50}, "needs more than 50 identities"),
        ([2] * 50, {"fpir": 1}, "fpir"),
    ],
)
def test_mistakes(counts, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_model(made_up_faces(counts, 16), "search", **options)
