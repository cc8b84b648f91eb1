"""Every metric of every benchmark, from the embeddings of its faces."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, cast

import numpy as np

from vmffl.benchmarks import Benchmark, Pairs
from vmffl.embeddings import Embeddings
from vmffl.embeddings.scoring import Pooling, Score, default_pooling
from vmffl.embeddings.templates import pool, require_kappa
from vmffl.evaluation import details
from vmffl.evaluation.comparisons import Scorer
from vmffl.evaluation.figures import Figures, Identification, Verification
from vmffl.evaluation.intervals import Bootstrap
from vmffl.evaluation.result import Details, Result, far_key
from vmffl.metrics import FoldResult, Scores, best_threshold, error_against_rejection, k_fold_accuracy
from vmffl.metrics.bootstrap import interval

FARS = (0.1, 0.01, 0.001, 0.0001, 0.00001, 0.000001)
_SEARCH_FARS, _RANKS = (0.1, 0.01), (1, 5, 10)
_RECALL_RANKS = (1, 2, 4, 8)
_REJECTED = [share / 20 for share in range(11)]
_FITTED_ON_ITSELF = "The threshold was fitted on the pairs that it scores, so the accuracy is optimistic."


def make_scorer(benchmark: Benchmark, faces: Embeddings, score: Score, pooling: Pooling | None) -> Scorer:
    require_kappa(faces.kappa is not None, score, pooling)
    owners = np.arange(len(faces)) if benchmark.owners is None else benchmark.owners
    templates = pool(faces, owners, benchmark.members, benchmark.media, pooling or default_pooling(score))
    return Scorer(benchmark, templates, score)


def evaluate(
    benchmark: Benchmark,
    faces: Embeddings,
    score: Score = "cosine",
    pooling: Pooling | None = None,
    with_details: bool = False,
    bootstrap: Bootstrap | None = None,
) -> Result:
    """`faces` has one row for each of the benchmark's faces, in its order.

    With `bootstrap`, there are intervals.
    """
    pooling = pooling or (
        "media" if benchmark.pools_by_media and score == "cosine" else default_pooling(score)
    )
    scorer = make_scorer(benchmark, faces, score, pooling)
    figures = Figures(benchmark=benchmark.title, score=score, pool=pooling, faces=len(faces))
    result = Result(benchmark, figures, [*benchmark.notes], Details() if with_details else None, scorer)
    if benchmark.folds:
        _add_folds(result, scorer, bootstrap)
    if benchmark.trials:
        _add_trials(result, scorer, bootstrap)
    if benchmark.searches:
        _add_searches(result, scorer)
    if benchmark.retrieves:
        *recalls, figures["map_at_r"] = scorer.retrieval(_RECALL_RANKS).tolist()
        figures["recall_at"] = dict(zip(map(str, _RECALL_RANKS), recalls, strict=True))
    if bootstrap is not None and result.draws:
        figures["intervals"] = {
            key: list(found) for key, draws in result.draws.items() if (found := interval(draws))
        }
        result.notes += bootstrap.notes
    if benchmark.less_deviation:
        figures["vr"] = _less_deviation(figures, "tar_at_far", "0.001")
        figures["dir"] = _less_deviation(figures, "dir_at_far", "0.01")
    if len(benchmark.trials) > 1 or len(benchmark.searches) > 1:
        result.notes.append("Figures are means over the trials, ± their sample deviation; counts are totals.")
    result.notes = list(dict.fromkeys(result.notes))
    return result


def _less_deviation(figures: Mapping[str, Any], key: str, far: str) -> float | None:
    mean, deviation = figures[key][far], figures["deviation"][key][far]
    return None if mean is None else mean - (deviation or 0)


def _roc_figures(scores: Scores, result: Result) -> Verification:
    for far in FARS:
        threshold = scores.threshold_at_far(far)
        if threshold is not None and scores.false_accepts(threshold) > 2 * far * scores.impostors + 1:
            result.notes.append(
                "Many scores are tied, so a TAR's threshold accepts more impostors than its FAR says."
            )
    if not scores.is_exact:
        share = len(scores.top) / scores.impostors
        result.notes.append(
            f"Figures that depend on FARs above {share:.2%} come from an even sample of the impostors."
        )
    if result.details is not None:
        details.add_roc(result.details, scores)
    return {
        "auc": scores.auc(),
        "eer": scores.eer(),
        "tar_at_far": {far_key(far): scores.tar_at_far(far) for far in FARS},
        "pairs": len(scores.genuine) + scores.impostors,
        "genuine_pairs": len(scores.genuine),
        "impostor_pairs": scores.impostors,
    }


def _measurable(scores: Scores) -> dict[str, float]:
    return {f"tar@{far_key(far)}": far for far in FARS if scores.threshold_at_far(far) is not None}


def _add_folds(result: Result, scorer: Scorer, bootstrap: Bootstrap | None) -> None:
    benchmark = result.benchmark
    pairs, sizes = Pairs.join(benchmark.folds), [len(fold) for fold in benchmark.folds]
    scores, numbers = scorer.pairs(pairs), np.repeat(np.arange(len(sizes)), sizes)
    if benchmark.fit is None:
        folds = k_fold_accuracy(scores, pairs.same, numbers)
        result.notes += [_FITTED_ON_ITSELF] if len(folds) == 1 else []
    else:
        fitted = best_threshold(scorer.pairs(benchmark.fit), benchmark.fit.same)
        folds = [
            FoldResult.at(fitted, scores[numbers == n], pairs.same[numbers == n]) for n in range(len(sizes))
        ]
        result.notes.append(
            f"The threshold was fitted on the benchmark's {len(benchmark.fit):,} training pairs."
        )
    accuracy, deviation = _mean_and_deviation([fold.accuracy for fold in folds])
    thresholds = np.repeat([fold.threshold for fold in folds], sizes)
    roc = Scores.of(scores[pairs.same], scores[~pairs.same])
    if bootstrap is not None:
        # The same pairs, as the first model's templates number them.
        listed = Pairs.join(bootstrap.benchmark.folds)
        accepts, rejects = bootstrap.at_thresholds(listed, scores - thresholds)
        result.draws["accuracy"] = 1 - (accepts.pairs * accepts.rates + rejects.pairs * rejects.rates) / len(
            pairs
        )
        fars = _measurable(roc)
        result.draws |= zip(
            fars, bootstrap.of_trial(scores, listed, roc, list(fars.values()))[0], strict=True
        )
    result.figures |= {
        "accuracy": accuracy,
        "standard_error": None if deviation is None else deviation / len(folds) ** 0.5,
        "threshold": float(np.mean([fold.threshold for fold in folds])),
        "false_accepts": sum(fold.false_accepts for fold in folds),
        "false_rejects": sum(fold.false_rejects for fold in folds),
        **_roc_figures(roc, result),
        "folds": [cast(Verification, {"accuracy": fold.accuracy, **asdict(fold)}) for fold in folds],
    }
    errors = (scores >= thresholds) != pairs.same
    result.figures["rejection"] = {"rejected": _REJECTED, "chance": [float(errors.mean())] * len(_REJECTED)}
    for name, quality in ("kappa", scorer.templates.kappa), ("norm", scorer.templates.norms):
        if quality is not None and np.ptp(quality) > 1e-3 * quality.max():  # unit embeddings' norms are noise
            weaker = np.minimum(quality[pairs.left], quality[pairs.right])
            result.figures["rejection"][name] = error_against_rejection(errors, weaker, _REJECTED).tolist()
    if result.details is not None:
        details.add_mistakes(result.details, scorer, pairs, thresholds)


def _add_trials(result: Result, scorer: Scorer, bootstrap: Bootstrap | None) -> None:
    benchmark, trials = result.benchmark, []
    draws: list[dict[str, np.ndarray]] = []
    for number, scores in enumerate(scorer.trials()):
        figures = _roc_figures(scores, result)
        if benchmark.operating_far is None:
            threshold = scores.balanced_threshold()
            result.notes.append(_FITTED_ON_ITSELF)
        else:  # a list too short for that FAR is counted at its one highest impostor
            threshold = scores.threshold_at_far(max(benchmark.operating_far, 1 / scores.impostors)) or 0
            result.figures["operating_far"] = max(benchmark.operating_far, 1 / scores.impostors)
        accepts, rejects = scores.errors(threshold)
        trials.append(figures | {"threshold": threshold, "false_accepts": accepts, "false_rejects": rejects})
        if benchmark.operating_far is None:
            balanced = 1 - (accepts / scores.impostors + rejects / len(scores.genuine)) / 2
            trials[-1] |= {"accuracy": balanced, "standard_error": None}
        if bootstrap is not None:
            fars, trial = _measurable(scores), bootstrap.benchmark.trials[number]
            balanced_at = threshold if benchmark.operating_far is None else None
            tars, errors = bootstrap.of_trial(scorer, trial, scores, list(fars.values()), balanced_at)
            draws.append({} if errors is None else {"accuracy": 1 - (errors[0].rates + errors[1].rates) / 2})
            draws[-1] |= zip(fars, tars, strict=True)
        del scores  # before the next trial's are gathered
    _add_means(result, "trials", trials)
    for key in [key for key in (draws[0] if draws else ()) if all(key in own for own in draws)]:
        result.draws[key] = np.mean([own[key] for own in draws], axis=0)
    if result.details is not None:
        details.add_mistakes(
            result.details, scorer, scorer.hardest(benchmark.trials[0]), trials[0]["threshold"]
        )


def _add_searches(result: Result, scorer: Scorer) -> None:
    searches = [scorer.search(search) for search in result.benchmark.searches]
    figures: list[Identification] = [
        {
            "rank": {str(rank): search.rank_accuracy(rank) for rank in _RANKS},
            "dir_at_far": {far_key(far): search.dir_at_far(far) for far in _SEARCH_FARS},
            "known_probes": len(search.mate_ranks),
            "unknown_probes": len(search.stranger_scores),
        }
        for search in searches
    ]
    _add_means(result, "searches", figures)
    if result.details is not None:
        ranks = range(1, min(100, *(len(search.gallery) for search in result.benchmark.searches)) + 1)
        result.details.cmc = np.mean(
            [[search.rank_accuracy(rank) for rank in ranks] for search in searches], axis=0
        )


def _add_means(result: Result, name: str, parts: Sequence[Mapping[str, Any]]) -> None:
    """Counts add up over the parts; everything else is averaged."""
    figures = cast(dict[str, Any], result.figures)  # the keys are the parts', which are typed
    figures[name] = parts
    deviations = figures.setdefault("deviation", {})
    for key, first in parts[0].items():
        values = [part[key] for part in parts]
        if isinstance(first, dict):
            figures[key], deviations[key] = {}, {}
            for level in first:
                figures[key][level], deviations[key][level] = _mean_and_deviation(
                    [value[level] for value in values]
                )
        elif isinstance(first, int):
            figures[key] = sum(values)
        else:
            figures[key], deviations[key] = _mean_and_deviation(values)


def _mean_and_deviation(values: Sequence[Any]) -> tuple[float | None, float | None]:
    if None in values:
        return None, None
    return float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None
