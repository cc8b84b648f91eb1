"""The 1:1 metrics, against scikit-learn and naive computations."""

import numpy as np
import pytest
from helpers import naive_accuracy, naive_tar
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

from vmffl import InputError, metrics
from vmffl.metrics import (
    ScoreCollector,
    Scores,
    best_threshold,
    k_fold_accuracy,
)

tied = st.lists(st.integers(-5, 5).map(lambda value: value / 10), min_size=1, max_size=60)


@given(tied, tied, st.sampled_from([np.float32, np.float64]))
def test_the_roc_equals_scikit_learn_with_ties(genuine, impostor, dtype):
    genuine = np.array(genuine, dtype)
    impostor = np.array(impostor, dtype)
    scores = Scores.of(genuine, impostor)
    truth = np.repeat([1, 0], [len(genuine), len(impostor)])
    both = np.concatenate([genuine, impostor])
    far, tar, _ = roc_curve(truth, both, drop_intermediate=False)
    assert scores.auc() == pytest.approx(roc_auc_score(truth, both))
    assert scores.eer() == pytest.approx(np.interp(0, far + tar - 1, far))
    accepts, rejects = scores.errors(scores.balanced_threshold())
    assert accepts / len(impostor) + rejects / len(genuine) == pytest.approx((far + 1 - tar).min())
    if len(impostor) >= 10:
        assert scores.tar_at_far(0.1) == naive_tar(genuine, impostor, 0.1)
        threshold = scores.threshold_at_far(0.1)
        assert scores.errors(scores.clear_of_scores(threshold)) == scores.errors(threshold)
    else:
        assert scores.tar_at_far(0.1) is None


def test_halves_round_up():
    assert Scores.of(np.array([0.0]), np.arange(250.0)).threshold_at_far(0.01) == 247


def test_identical_and_separated_scores():
    same = np.tile([True, False], 20)
    folds = np.repeat(range(4), 10)
    for scores, accuracy, auc, eer in (np.ones(40), 0.5, 0.5, 0.5), (same * 1.0, 1, 1, 0):
        assert {fold.accuracy for fold in k_fold_accuracy(scores, same, folds)} == {accuracy}
        roc = Scores.of(scores[same], scores[~same])
        assert roc.auc() == auc
        assert roc.eer() == eer
    assert best_threshold(same * 1.0, same) == 0.5


@given(st.integers(0, 1000), st.integers(1, 3))
def test_k_fold_accuracy_equals_trying_every_threshold(seed, decimals):
    same = np.tile([True, False], 30)
    folds = np.repeat(range(5), 12)
    scores = (np.random.default_rng(seed).normal(size=60) + same).round(decimals)
    found = np.mean([fold.accuracy for fold in k_fold_accuracy(scores, same, folds)])
    assert found == pytest.approx(naive_accuracy(scores, same, folds)[0])


def test_bounded_collection_keeps_low_fars_exact():
    random = np.random.default_rng(0)
    genuine = random.normal(2, size=500)
    impostor = random.normal(size=100_000).round(3)
    collector = ScoreCollector(len(impostor), kept=5000)
    for parts in zip(np.array_split(genuine, 13), np.array_split(impostor, 13), strict=True):
        collector.add(*parts)
    bounded = collector.finish()
    whole = Scores.of(genuine, impostor)
    assert len(bounded.top) == 5000
    assert all(bounded.tar_at_far(far) == whole.tar_at_far(far) for far in (0.05, 0.01, 0.00001))
    assert bounded.tar_at_far(0.2) == pytest.approx(whole.tar_at_far(0.2), abs=0.01)
    assert bounded.auc() == pytest.approx(whole.auc(), abs=0.01)


@pytest.mark.parametrize(
    "measure",
    [
        lambda scores, same: metrics.Scores.of(scores, scores[:1]),
        lambda scores, same: metrics.ScoreCollector(4).add(scores[:1], scores),
        lambda scores, same: metrics.FoldResult.at(0.5, scores, same),
        lambda scores, same: metrics.k_fold_accuracy(scores, same, np.arange(4) // 2),
        lambda scores, same: metrics.SearchScores.of([(scores[:, None], same[:, None])]),
        lambda scores, same: metrics.error_against_rejection(same, scores, [0.1]),
        lambda scores, same: metrics.error_versus_discard(same, scores),
        metrics.best_threshold,
    ],
)
def test_a_nan_is_no_score(measure):
    with pytest.raises(InputError, match="NaN in row 2"):
        measure(np.array([0.1, 0.9, np.nan, -np.inf]), np.array([False, True] * 2))
