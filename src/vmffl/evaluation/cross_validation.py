"""Accuracy where a benchmark has no folds: each pair is decided by a threshold from other identities."""

import numpy as np

from vmffl.benchmarks import AllPairs, Pairs
from vmffl.evaluation.intervals import numbered_identities
from vmffl.evaluation.scorer import Scorer
from vmffl.metrics import best_threshold

_FOLDS_OF_A_LIST = 10

CROSS_VALIDATED = (
    "The accuracy is cross-validated by identity, so it does not use the threshold that is shown, which is "
    "fitted on all the pairs."
)
TOO_FEW_IDENTITIES = (
    "There is no accuracy, because there are too few identities to fit a threshold on some of them and test "
    "it on the others."
)


def thresholds_of_list(scorer: Scorer, pairs: Pairs, scores: np.ndarray) -> np.ndarray | None:
    """Return a threshold for each pair, or None if there are too few identities.

    The identities are dealt into folds, and a pair belongs to the fold of its first one. Its threshold is
    fitted on the pairs that have no identity of that fold.
    """
    identities, _ = numbered_identities(scorer.benchmark)
    left = identities[pairs.left] % _FOLDS_OF_A_LIST
    right = identities[pairs.right] % _FOLDS_OF_A_LIST
    thresholds = np.zeros(len(pairs))
    for fold in np.unique(left):
        is_fitted = (left != fold) & (right != fold)
        same = pairs.same[is_fitted]
        if same.all() or not same.any():
            return None
        thresholds[left == fold] = best_threshold(scores[is_fitted], same)
    return thresholds


def balanced_accuracy_of_trial(scorer: Scorer, trial: Pairs | AllPairs) -> float | None:
    """Return the balanced accuracy, or None if there are too few identities.

    The identities are dealt into two halves, and the pairs within each get the threshold of the other. More
    folds would each need another pass over nearly all the pairs.
    """
    identities, _ = numbered_identities(scorer.benchmark)
    # In order of size, so that both halves get identities with several faces.
    ranks = np.argsort(np.argsort(-np.bincount(identities), kind="stable"))
    is_in_first = ranks[identities] % 2 == 0
    halves = [among(trial, is_in, identities) for is_in in (is_in_first, ~is_in_first)]
    if halves[0] is None or halves[1] is None:
        return None
    first = scorer.trial(halves[0])
    second = scorer.trial(halves[1])
    errors = np.add(first.errors(second.balanced_threshold()), second.errors(first.balanced_threshold()))
    pairs = first.impostors + second.impostors, len(first.genuine) + len(second.genuine)
    return float(1 - np.mean(errors / pairs))


def among(trial: Pairs | AllPairs, is_kept: np.ndarray, identities: np.ndarray) -> Pairs | AllPairs | None:
    """Return a trial's pairs of the flagged templates, or None unless there are pairs of both kinds."""
    if isinstance(trial, Pairs):
        pairs = trial.where(is_kept[trial.left] & is_kept[trial.right])
        return pairs if pairs.same.any() and not pairs.same.all() else None
    templates = trial.templates[is_kept[trial.templates]]
    return AllPairs(templates) if 1 < len(np.unique(identities[templates])) < len(templates) else None
