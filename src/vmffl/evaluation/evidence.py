"""Measuring how reliable a calibrated model's likelihood ratios are on a benchmark."""

from dataclasses import replace

import numpy as np

from vmffl.benchmarks.description import sample_trial, whole_trial
from vmffl.embeddings import Embeddings
from vmffl.embeddings.decisions import Rule
from vmffl.embeddings.scores import LikelihoodRatio, Pooling, log10_lr_of_pairs, supports
from vmffl.evaluation.result import Evidence, Result
from vmffl.evaluation.scorer import Scorer, templates_of
from vmffl.metrics import cllr, min_cllr

_NO_THRESHOLD = "The model has no threshold, so its unsure pairs are counted at this evaluation's threshold."


def measure_evidence(result: Result, faces: Embeddings, rule: Rule) -> None:
    """Add Cllr, minimum Cllr and the fraction of unsure pairs, given the model's own rule."""
    benchmark = result.benchmark
    if rule.ratio is None or not (benchmark.folds or benchmark.trials):
        return
    sample = sample_trial(benchmark, whole_trial(benchmark))
    pairs = sample.pairs
    templates = _scorer_with(result, faces, "mean").templates
    log10_lr = log10_lr_of_pairs(rule.ratio, templates, pairs.left, pairs.right)
    result.evidence = Evidence(sample, log10_lr)
    result.figures["cllr"] = cllr(log10_lr, pairs.same)
    result.figures["min_cllr"] = min_cllr(log10_lr, pairs.same)
    _note_calibration_data(result, rule.ratio)
    if not sample.is_complete:
        result.notes.append(
            f"Cllr and the fraction of unsure pairs are estimated from a uniform sample of {len(pairs):,} "
            "pairs."
        )

    if rule.threshold is None:
        figures = result.figures
        rule = replace(rule, score=figures["score"], pooling=figures["pool"], threshold=figures["threshold"])
        if rule.unsure_below is not None:
            result.notes.append(_NO_THRESHOLD)
    _count_unsure(result, replace(_scorer_with(result, faces, rule.pooling), score=rule.score), rule)


def recount_unsure(result: Result, rule: Rule) -> None:
    """Count the unsure pairs again, after the model has been given a threshold from this result."""
    assert result.scorer is not None
    if result.evidence is not None:
        _count_unsure(result, result.scorer, rule)
        result.notes = [note for note in result.notes if note != _NO_THRESHOLD]


def _count_unsure(result: Result, scorer: Scorer, rule: Rule) -> None:
    """Store the fraction of pairs that `verify` would call unsure. `scorer` must score as the rule does."""
    assert result.evidence is not None and rule.threshold is not None
    sample = result.evidence.sample
    has_low_kappa = rule.is_unsure(scorer.templates.kappa, len(scorer.templates))
    rows = np.flatnonzero(has_low_kappa[sample.pairs.left] | has_low_kappa[sample.pairs.right])
    is_unsure = np.zeros(len(sample.pairs), bool)
    is_accepted = scorer.pairs(sample.pairs.where(rows)) >= rule.threshold
    is_unsure[rows] = ~supports(result.evidence.log10_lr[rows], is_accepted)
    result.figures["unsure"] = sample.share_of(is_unsure)


def _scorer_with(result: Result, faces: Embeddings, pooling: Pooling) -> Scorer:
    """Return the result's scorer, with its templates pooled in this way."""
    assert result.scorer is not None
    if pooling == result.figures["pool"]:
        return result.scorer
    return replace(result.scorer, templates=templates_of(result.benchmark, faces, pooling))


def _note_calibration_data(result: Result, ratio: LikelihoodRatio) -> None:
    benchmark = result.benchmark
    if ratio.fitted_on in benchmark.overlaps:
        result.figures["calibration_overlap"] = ratio.fitted_on
        result.notes.append(
            f"This benchmark shares identities with {ratio.fitted_on}, on which the likelihood ratio was "
            "fitted, so its Cllr may be optimistic."
        )
    else:
        result.notes.append(
            f"The likelihood ratio was fitted on {ratio.fitted_on}. Cllr is unbiased only if the benchmark "
            "has none of those identities."
        )
