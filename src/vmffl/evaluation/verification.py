"""The 1:1 metrics: accuracy over folds, and the ROC of each trial."""

import numpy as np

from vmffl.benchmarks import Pairs
from vmffl.benchmarks.description import has_unbalanced_folds
from vmffl.evaluation.averaging import add_means, mean_and_deviation
from vmffl.evaluation.catalogue import (
    ACCURACY,
    AUC,
    EER,
    FARS,
    GROUP_DEVIATION,
    accuracy_of_group,
    store,
    tar_at,
)
from vmffl.evaluation.discard import measure_discard, own_qualities
from vmffl.evaluation.figures import VerificationFigures
from vmffl.evaluation.intervals import Bootstrap, Draws
from vmffl.evaluation.quality_file import Qualities
from vmffl.evaluation.result import Result
from vmffl.evaluation.scorer import Scorer
from vmffl.metrics import FoldResult, Scores, best_threshold, error_against_rejection, k_fold_accuracy

_REJECTED_FRACTIONS = [step / 20 for step in range(11)]  # From 0 to 50%.
_FITTED_ON_ITSELF = "The threshold was fitted on the evaluated pairs, so the accuracy is optimistic."
_TIED = "Many scores are tied, so at least one TAR is measured at a higher FAR than its label states."


def measure_folds(
    result: Result, scorer: Scorer, bootstrap: Bootstrap | None, qualities: Qualities | None
) -> None:
    """Add the accuracy over the folds, and the ROC of all their pairs together."""
    pairs = Pairs.join(result.benchmark.folds)
    sizes = [len(fold) for fold in result.benchmark.folds]
    scores = scorer.pairs(pairs)
    folds = _decide_folds(result, scorer, scores, pairs.same, np.repeat(np.arange(len(sizes)), sizes))
    thresholds = np.repeat([fold.threshold for fold in folds], sizes)  # One for each pair.
    roc = Scores.of(scores[pairs.same], scores[~pairs.same])

    figures = result.figures
    accuracy, deviation = mean_and_deviation([fold.accuracy for fold in folds])
    store(figures, ACCURACY, accuracy)
    figures["standard_error"] = None if deviation is None else deviation / len(folds) ** 0.5
    figures["threshold"] = float(np.mean([fold.threshold for fold in folds]))
    figures["false_accepts"] = sum(fold.false_accepts for fold in folds)
    figures["false_rejects"] = sum(fold.false_rejects for fold in folds)
    _add_group_accuracies(result, folds)
    _measure_roc(result, roc, figures)
    if has_unbalanced_folds(result.benchmark):
        result.notes.append(_imbalance_note(figures))
    figures["folds"] = [_fold_figures(fold) for fold in folds]
    figures["rejection"] = _rejection_curves(scorer, pairs, is_wrong=(scores >= thresholds) != pairs.same)
    measure_discard(result, scorer, pairs, roc, qualities)

    if bootstrap is not None:
        listed = Pairs.join(bootstrap.benchmark.folds)  # The same pairs, numbered as the bootstrap's are.
        result.draws[ACCURACY.key] = bootstrap.errors_of_pairs(listed, scores - thresholds).accuracy()
        for group in result.benchmark.group_names():
            is_in_group = np.repeat(result.benchmark.fold_groups, sizes) == group
            errors = bootstrap.errors_of_pairs(listed.where(is_in_group), (scores - thresholds)[is_in_group])
            result.draws[accuracy_of_group(group).key] = errors.accuracy()
        resampled = bootstrap.resample_pairs(listed, scores, roc, _measurable_fars(roc))
        result.draws |= {tar_at(far).key: resampled.tar(far) for far in _measurable_fars(roc)}
    if result.details is not None:
        result.details.add_mistakes(scorer, pairs, thresholds)


def measure_trials(
    result: Result, scorer: Scorer, bootstrap: Bootstrap | None, qualities: Qualities | None
) -> None:
    """Add each trial's ROC and errors, and their means."""
    benchmark = result.benchmark
    trials: list[VerificationFigures] = []
    draws: list[Draws] = []
    for roc in scorer.trials():
        trial = _measure_trial(result, roc)
        if not trials:
            measure_discard(result, scorer, benchmark.trials[0], roc, qualities)
        if bootstrap is not None:
            balanced_threshold = trial["threshold"] if benchmark.operating_far is None else None
            draws.append(_resample_trial(bootstrap, scorer, len(trials), roc, balanced_threshold))
        trials.append(trial)
        del roc  # Its memory is freed before the next trial's scores are gathered.
    result.figures["trials"] = trials
    add_means(result.figures, trials)

    if draws:
        shared_keys = [key for key in draws[0] if all(key in own for own in draws)]
        result.draws |= {key: np.mean([own[key] for own in draws], axis=0) for key in shared_keys}
    if result.details is not None:
        result.details.add_mistakes(scorer, scorer.hardest(benchmark.trials[0]), trials[0]["threshold"])


def _decide_folds(
    result: Result, scorer: Scorer, scores: np.ndarray, same: np.ndarray, fold_of_pair: np.ndarray
) -> list[FoldResult]:
    """Count each fold's errors at a threshold fitted on the training pairs, or else on the other folds."""
    training_pairs = result.benchmark.fit
    if training_pairs is None:
        return _cross_validate(result, scores, same, fold_of_pair)
    result.notes.append(
        f"The threshold was fitted on the benchmark's {len(training_pairs):,} training pairs."
    )
    threshold = best_threshold(scorer.pairs(training_pairs), training_pairs.same)
    masks = (fold_of_pair == number for number in range(len(result.benchmark.folds)))
    return [FoldResult.at(threshold, scores[mask], same[mask]) for mask in masks]


def _cross_validate(
    result: Result, scores: np.ndarray, same: np.ndarray, fold_of_pair: np.ndarray
) -> list[FoldResult]:
    """Test each fold at the best threshold of the other folds in its group, or of all the others."""
    fold_groups = np.array(result.benchmark.fold_groups or [""] * len(result.benchmark.folds))
    by_number: dict[int, FoldResult] = {}
    for group in np.unique(fold_groups):
        numbers = np.flatnonzero(fold_groups == group)
        if len(numbers) == 1:
            result.notes.append(_FITTED_ON_ITSELF)
        is_in_group = np.isin(fold_of_pair, numbers)
        folds = k_fold_accuracy(scores[is_in_group], same[is_in_group], fold_of_pair[is_in_group])
        by_number.update(zip(numbers.tolist(), folds, strict=True))
    return [by_number[number] for number in sorted(by_number)]


def _add_group_accuracies(result: Result, folds: list[FoldResult]) -> None:
    benchmark = result.benchmark
    accuracies = []
    for group in benchmark.group_names():
        own = [
            fold.accuracy for fold, name in zip(folds, benchmark.fold_groups, strict=True) if name == group
        ]
        accuracies.append(float(np.mean(own)))
        store(result.figures, accuracy_of_group(group), accuracies[-1])
    if len(accuracies) > 1:
        store(result.figures, GROUP_DEVIATION, float(np.std(accuracies, ddof=1)))


def _imbalance_note(figures: VerificationFigures) -> str:
    genuine = figures["genuine_pairs"]
    impostor = figures["impostor_pairs"]
    return (
        f"The list is unbalanced, with {genuine:,} genuine and {impostor:,} impostor pairs, so giving every "
        f"pair the same answer would score {max(genuine, impostor) / figures['pairs']:.2%}. The threshold "
        f"rejects {figures['false_rejects'] / genuine:.2%} of the genuine pairs, and accepts "
        f"{figures['false_accepts'] / impostor:.2%} of the impostor pairs."
    )


def _fold_figures(fold: FoldResult) -> VerificationFigures:
    return VerificationFigures(
        accuracy=fold.accuracy,
        threshold=fold.threshold,
        pairs=fold.pairs,
        false_accepts=fold.false_accepts,
        false_rejects=fold.false_rejects,
    )


def _rejection_curves(scorer: Scorer, pairs: Pairs, is_wrong: np.ndarray) -> dict[str, list[float]]:
    """Return the error rate that remains as the pairs with the lowest κ or norm are rejected."""
    curves = {
        "rejected": list(_REJECTED_FRACTIONS),
        "chance": [float(is_wrong.mean())] * len(_REJECTED_FRACTIONS),
    }
    for name, quality in own_qualities(scorer.templates).items():
        pair_quality = np.minimum(quality[pairs.left], quality[pairs.right])
        curves[name] = error_against_rejection(is_wrong, pair_quality, _REJECTED_FRACTIONS).tolist()
    return curves


def _measure_trial(result: Result, roc: Scores) -> VerificationFigures:
    figures = VerificationFigures()
    _measure_roc(result, roc, figures)
    operating_far = result.benchmark.operating_far
    if operating_far is None:
        threshold = roc.balanced_threshold()
        result.notes.append(_FITTED_ON_ITSELF)
    else:
        # With too few impostor pairs for that FAR, the threshold is their highest score.
        result.figures["operating_far"] = max(operating_far, 1 / roc.impostors)
        threshold = roc.threshold_at_far(result.figures["operating_far"]) or 0.0
    false_accepts, false_rejects = roc.errors(threshold)
    figures["threshold"] = threshold
    figures["false_accepts"] = false_accepts
    figures["false_rejects"] = false_rejects
    if operating_far is None:
        store(figures, ACCURACY, 1 - (false_accepts / roc.impostors + false_rejects / len(roc.genuine)) / 2)
        figures["standard_error"] = None
    return figures


def _measure_roc(result: Result, roc: Scores, figures: VerificationFigures) -> None:
    """Add a ROC's metrics to `figures`, and its notes and its curve to `result`."""
    store(figures, AUC, roc.auc())
    store(figures, EER, roc.eer())
    for far in FARS:
        store(figures, tar_at(far), roc.tar_at_far(far))
    figures["pairs"] = len(roc.genuine) + roc.impostors
    figures["genuine_pairs"] = len(roc.genuine)
    figures["impostor_pairs"] = roc.impostors

    if any(_ties_double_the_far(roc, far) for far in FARS):
        result.notes.append(_TIED)
    if not roc.is_exact:
        kept = len(roc.top) / roc.impostors
        result.notes.append(
            f"Metrics that depend on FARs above {kept:.2%} are estimated from a uniform sample of the "
            "impostor pairs."
        )
    if result.details is not None:
        result.details.add_roc(roc)


def _ties_double_the_far(roc: Scores, far: float) -> bool:
    threshold = roc.threshold_at_far(far)
    return threshold is not None and bool(roc.false_accepts(threshold) > 2 * far * roc.impostors + 1)


def _measurable_fars(roc: Scores) -> list[float]:
    return [far for far in FARS if roc.threshold_at_far(far) is not None]


def _resample_trial(
    bootstrap: Bootstrap, scorer: Scorer, number: int, roc: Scores, balanced_threshold: float | None
) -> Draws:
    fars = _measurable_fars(roc)
    trial = bootstrap.benchmark.trials[number]
    resampled = bootstrap.resample_trial(scorer, trial, roc, fars, balanced_threshold)
    draws = {} if balanced_threshold is None else {ACCURACY.key: resampled.errors().balanced_accuracy()}
    return draws | {tar_at(far).key: resampled.tar(far) for far in fars}
