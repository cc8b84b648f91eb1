"""Verification and identification metrics. A score is accepted when it is at least the threshold."""

from vmffl.metrics.accuracy import FoldResult, best_threshold, k_fold_accuracy
from vmffl.metrics.identification import SearchScores
from vmffl.metrics.rejection import error_against_rejection
from vmffl.metrics.roc import ScoreCollector, Scores

__all__ = [
    "FoldResult",
    "ScoreCollector",
    "Scores",
    "SearchScores",
    "best_threshold",
    "error_against_rejection",
    "k_fold_accuracy",
]
