"""Verification and identification metrics. A score is accepted when it is at least the threshold."""

from vmffl.metrics.accuracy import FoldResult, best_threshold, k_fold_accuracy
from vmffl.metrics.discard import DiscardCurve, error_versus_discard
from vmffl.metrics.identification import SearchScores
from vmffl.metrics.likelihood import cllr, min_cllr
from vmffl.metrics.rejection import error_against_rejection
from vmffl.metrics.roc import ScoreCollector, Scores

__all__ = [
    "DiscardCurve",
    "FoldResult",
    "ScoreCollector",
    "Scores",
    "SearchScores",
    "best_threshold",
    "cllr",
    "error_against_rejection",
    "error_versus_discard",
    "k_fold_accuracy",
    "min_cllr",
]
