"""Metrics for 1:1 verification, 1:N identification and retrieval, computed from scores or embeddings.

A genuine pair has two faces of the same identity, and an impostor pair has faces of different identities.
A pair is accepted when its score is at least the threshold. All rates are fractions from 0 to 1.
"""

from vmffl.metrics.identification import SearchScores
from vmffl.metrics.likelihood import cllr, min_cllr
from vmffl.metrics.neighbours import Retrieval, retrieval
from vmffl.metrics.quality import DiscardCurve, error_against_rejection, error_versus_discard
from vmffl.metrics.verification import FoldResult, ScoreCollector, Scores, best_threshold, k_fold_accuracy

__all__ = [
    "DiscardCurve",
    "FoldResult",
    "Retrieval",
    "ScoreCollector",
    "Scores",
    "SearchScores",
    "best_threshold",
    "cllr",
    "error_against_rejection",
    "error_versus_discard",
    "k_fold_accuracy",
    "min_cllr",
    "retrieval",
]
