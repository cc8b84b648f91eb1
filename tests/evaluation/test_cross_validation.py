"""An accuracy never uses a threshold that was fitted on its own pairs."""

from itertools import combinations

import numpy as np
import pytest
from helpers import made_up_faces

from vmffl.benchmarks import Benchmark, Face, Pairs
from vmffl.embeddings import Embeddings
from vmffl.evaluation import evaluate, evaluate_model


def one_fold(faces):
    """Every genuine pair, and as many impostor pairs."""
    identities = np.array(faces.whose())
    left, right = np.array(list(combinations(range(len(faces)), 2))).T
    same = identities[left] == identities[right]
    impostors = np.random.default_rng(0).choice(np.flatnonzero(~same), same.sum(), replace=False)
    pairs = Pairs(left, right, same).where(np.concatenate([np.flatnonzero(same), impostors]))
    return evaluate(Benchmark("list", [Face(name) for name in faces.names], folds=[pairs]), faces)


def folder(faces):
    return evaluate_model(faces, "folder")


@pytest.mark.parametrize("measure", [folder, one_fold])
def test_random_embeddings_are_at_chance_and_good_ones_are_not(measure):
    names = [f"p{row // 3}/{row}.jpg" for row in range(18)]
    sets = np.random.default_rng(0).normal(size=(60, 18, 8))
    accuracies = [measure(Embeddings(names, vectors)).figures["accuracy"] for vectors in sets]
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.03)
    assert measure(made_up_faces([4] * 20, 64, noise=0.05)).figures["accuracy"] > 0.98


@pytest.mark.parametrize("measure", [folder, one_fold])
def test_with_too_few_identities_there_is_a_threshold_but_no_accuracy(measure):
    result = measure(made_up_faces([3, 3], 16))
    assert result.figures["accuracy"] is None
    assert np.isfinite(result.figures["threshold"])
    assert any("too few identities" in note for note in result.notes)
