"""Error rates within and between the user's groups, at one shared threshold."""

from itertools import combinations

import numpy as np

from vmffl.benchmarks import AllPairs, Pairs
from vmffl.benchmarks.description import whole_trial
from vmffl.benchmarks.sampling import sample_trial
from vmffl.evaluation.figures import ErrorRate, GroupFigures
from vmffl.evaluation.group_file import NO_GROUP, Groups
from vmffl.evaluation.intervals import Bootstrap, ErrorCount, Errors
from vmffl.evaluation.result import Evidence, Result
from vmffl.evaluation.scorer import Scorer
from vmffl.metrics import cllr
from vmffl.metrics.bootstrap import rate_interval

# A group with fewer identities, or fewer pairs of either kind, is marked as too small to judge.
_FEWEST_IDENTITIES = 30
_FEWEST_PAIRS = 100
_MOST_GROUPS_TO_CROSS = 20  # The table between groups grows with the square of their number.


def measure_groups(result: Result, bootstrap: Bootstrap, groups: Groups, across: bool = True) -> None:
    """Add each group's error rates in `whole_trial`, and its Cllr. `across` adds those between groups."""
    assert result.scorer is not None
    threshold = result.figures["threshold"]
    names = sorted(set(groups.of_templates.tolist()) - {NO_GROUP})
    members = {name: groups.of_templates == name for name in names}
    figures = {name: _within_group(result.scorer, bootstrap, members[name], threshold) for name in names}
    result.figures["groups"] = figures
    result.notes += groups.notes
    if result.evidence is not None:
        for name in names:
            figures[name]["cllr"] = _cllr_within(result.evidence, members[name])
    if not across:
        return
    if len(names) > _MOST_GROUPS_TO_CROSS:
        result.notes.append(
            "False match rates between groups are omitted, because there are more than "
            f"{_MOST_GROUPS_TO_CROSS} groups."
        )
    elif len(names) > 1:
        _add_rates_between(result, bootstrap, members)


def _within_group(
    scorer: Scorer, bootstrap: Bootstrap, is_member: np.ndarray, threshold: float
) -> GroupFigures:
    """Count the errors among the pairs whose templates are both in a group."""
    trial = whole_trial(scorer.benchmark)
    if isinstance(trial, Pairs):
        pairs = trial.where(is_member[trial.left] & is_member[trial.right])
        members = np.concatenate([pairs.left, pairs.right])
        errors = bootstrap.errors_of_pairs(pairs, scorer.pairs(pairs) - threshold)
    else:
        members = trial.templates[is_member[trial.templates]]
        errors = _errors_of_all_pairs(scorer, bootstrap, members, threshold)
    identities = len(np.unique(bootstrap.identities[members]))
    pair_count = min(errors.false_accepts.pairs, errors.false_rejects.pairs)
    return GroupFigures(
        people=identities,
        false_match=_error_rate(errors.false_accepts),
        false_non_match=_error_rate(errors.false_rejects),
        too_small=identities < _FEWEST_IDENTITIES or pair_count < _FEWEST_PAIRS,
    )


def _cllr_within(evidence: Evidence, is_member: np.ndarray) -> float | None:
    pairs = evidence.sample.pairs
    is_within = is_member[pairs.left] & is_member[pairs.right]
    same = pairs.same[is_within]
    has_both_kinds = same.any() and not same.all()
    return cllr(evidence.log10_lr[is_within], same) if has_both_kinds else None


def _add_rates_between(result: Result, bootstrap: Bootstrap, members: dict[str, np.ndarray]) -> None:
    """Add the false match rate of the pairs that have one template in each of two groups."""
    assert result.scorer is not None
    sample = sample_trial(result.benchmark, whole_trial(result.benchmark))
    impostors = sample.pairs.where(~sample.pairs.same)
    if len(impostors) < sample.impostor_count:
        result.notes.append(
            "False match rates between groups are estimated from a uniform sample of "
            f"{len(impostors):,} impostor pairs."
        )
    is_accepted = result.scorer.pairs(impostors) >= result.figures["threshold"]
    touches = {name: flags[impostors.left] | flags[impostors.right] for name, flags in members.items()}
    figures = result.figures["groups"]
    for first, second in combinations(members, 2):
        rows = np.flatnonzero(touches[first] & touches[second])
        rate = _error_rate(bootstrap.false_accepts_of(impostors.where(rows), is_accepted[rows]))
        figures[first].setdefault("false_match_with", {})[second] = rate
        figures[second].setdefault("false_match_with", {})[first] = rate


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
