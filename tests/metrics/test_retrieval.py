import numpy as np
import pytest
import torch
from helpers import unit

import vmffl
from vmffl.metrics import retrieval


@pytest.mark.parametrize("seed", range(3))
def test_it_equals_pytorch_metric_learning(monkeypatch, seed):
    from pytorch_metric_learning.distances import CosineSimilarity
    from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
    from pytorch_metric_learning.utils.inference import CustomKNN

    monkeypatch.setattr("vmffl.metrics.neighbours._SCORES_AT_A_TIME", 900)
    random = np.random.default_rng(seed)
    labels = random.permutation(np.repeat(np.arange(22), [1, 1, *random.integers(2, 15, 20)]))
    vectors = random.normal(size=(22, 8))[labels] + 0.7 * random.normal(size=(len(labels), 8))
    names = "precision_at_1", "mean_average_precision_at_r", "r_precision"
    calculator = AccuracyCalculator(names, k="max_bin_count", knn_func=CustomKNN(CosineSimilarity()))
    theirs = calculator.get_accuracy(vectors, labels)
    ours = retrieval(vectors, labels)
    assert [ours.recall_at[1], ours.map_at_r, ours.r_precision] == pytest.approx(
        [theirs[name] for name in names]
    )

    neighbours = np.argsort(-unit(vectors) @ unit(vectors).T)[:, 1:5]
    assert ours.recall_at[4] == pytest.approx(
        (labels[neighbours] == labels[:, None]).any(1)[labels > 1].mean()
    )
    assert retrieval(torch.tensor(vectors, requires_grad=True), torch.tensor(labels)) == ours
    assert retrieval(vectors.tolist(), [f"class {label}" for label in labels]) == ours
    assert retrieval(vectors, labels, ranks=[1000]).recall_at == {1000: 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((3, 2)), [0, 0]), r"not \(3, 2\) and \(2,\)"),
        (([[1, 0], [np.nan, 1]], [0, 0]), "row 1 of the embeddings"),
        ((np.eye(3), [0, 1, 2]), "a class with at least two"),
        ((np.eye(2), [0, 0], [0]), "ranks must be"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(vmffl.InputError, match=message):
        retrieval(*arguments)
