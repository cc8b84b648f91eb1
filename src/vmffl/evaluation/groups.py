"""Error rates in each of the user's groups, at one shared threshold."""

import numpy as np

from vmffl.benchmarks import AllPairs, Pairs
from vmffl.benchmarks.description import whole_trial
from vmffl.evaluation.figures import ErrorRate, GroupFigures
from vmffl.evaluation.group_file import NO_GROUP, Groups
from vmffl.evaluation.intervals import Bootstrap, ErrorCount, Errors
from vmffl.evaluation.scorer import Scorer
from vmffl.metrics.bootstrap import rate_interval

# A group with fewer identities, or fewer pairs of either kind, is marked as too small to judge.
_FEWEST_IDENTITIES = 30
_FEWEST_PAIRS = 100


def measure_groups(
    scorer: Scorer, bootstrap: Bootstrap, groups: Groups, threshold: float
) -> dict[str, GroupFigures]:
    """Count the errors among the pairs of `whole_trial` whose templates are both in a group."""
    trial = whole_trial(scorer.benchmark)
    figures = {}
    for group in sorted(set(groups.of_templates.tolist()) - {NO_GROUP}):
        is_member = groups.of_templates == group
        if isinstance(trial, Pairs):
            pairs = trial.where(is_member[trial.left] & is_member[trial.right])
            members = np.concatenate([pairs.left, pairs.right])
            errors = bootstrap.errors_of_pairs(pairs, scorer.pairs(pairs) - threshold)
        else:
            members = trial.templates[is_member[trial.templates]]
            errors = _errors_of_all_pairs(scorer, bootstrap, members, threshold)
        identities = len(np.unique(bootstrap.identities[members]))
        pair_count = min(errors.false_accepts.pairs, errors.false_rejects.pairs)
        figures[group] = GroupFigures(
            people=identities,
            false_match=_error_rate(errors.false_accepts),
            false_non_match=_error_rate(errors.false_rejects),
            too_small=identities < _FEWEST_IDENTITIES or pair_count < _FEWEST_PAIRS,
        )
    return figures


def _errors_of_all_pairs(
    scorer: Scorer, bootstrap: Bootstrap, members: np.ndarray, threshold: float
) -> Errors:
    if len(np.unique(bootstrap.identities[members])) > 1:
        trial = AllPairs(members)
        return bootstrap.resample_trial(scorer, trial, scorer.trial(trial), [], threshold).errors()
    # One identity has no impostor pairs, and so no ROC.
    left, right = np.triu_indices(len(members), 1)
    pairs = Pairs(members[left], members[right], np.ones(len(left), bool))
    return bootstrap.errors_of_pairs(pairs, scorer.pairs(pairs) - threshold)


def _error_rate(errors: ErrorCount) -> ErrorRate:
    low, high = rate_interval(errors.rates, errors.count, errors.pairs) or (None, None)
    rate = errors.count / errors.pairs if errors.pairs else None
    return ErrorRate(rate=rate, low=low, high=high, errors=errors.count, pairs=errors.pairs)
