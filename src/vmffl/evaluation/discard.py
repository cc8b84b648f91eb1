"""Error-versus-discard curves for κ, for the feature norm, and for the user's own quality methods."""

import numpy as np

from vmffl.benchmarks import AllPairs, Pairs
from vmffl.benchmarks.description import sample_trial
from vmffl.embeddings.scores import Templates
from vmffl.evaluation.figures import DiscardFigures
from vmffl.evaluation.quality_file import Qualities
from vmffl.evaluation.result import Result
from vmffl.evaluation.scorer import Scorer
from vmffl.metrics import Scores, error_versus_discard

_FMR = 0.001
_SMALLEST_QUALITY_RANGE = 1e-3  # Relative. The norms of unit embeddings differ only by rounding.


def own_qualities(templates: Templates) -> dict[str, np.ndarray]:
    """Return each template's κ and feature norm, or those of the two that exist and vary."""
    return {
        name: quality
        for name, quality in (("kappa", templates.kappa), ("norm", templates.norms))
        if quality is not None and np.ptp(quality) > _SMALLEST_QUALITY_RANGE * quality.max()
    }


def measure_discard(
    result: Result, scorer: Scorer, trial: Pairs | AllPairs, roc: Scores, listed: Qualities | None
) -> None:
    """Add a curve for each quality method. All use the same pairs, so that they can be compared."""
    qualities = own_qualities(scorer.templates)
    if listed is None and not qualities:
        return
    genuine = sample_trial(scorer.benchmark, trial, most_impostors=0).pairs
    if listed is not None:
        qualities |= listed.of_templates
        result.notes += listed.notes
        genuine = _with_known_quality(result, genuine, listed)
        if not len(genuine):
            return

    fmr = max(_FMR, 1 / roc.impostors)  # With too few impostor pairs, use their highest score.
    threshold = roc.threshold_at_far(fmr)
    assert threshold is not None
    is_rejected = scorer.pairs(genuine) < threshold
    result.figures["edc"] = {}
    for method, quality in qualities.items():
        curve = error_versus_discard(is_rejected, np.minimum(quality[genuine.left], quality[genuine.right]))
        result.figures["edc"][method] = DiscardFigures(
            threshold=threshold,
            fmr=fmr,
            discarded=curve.discarded.tolist(),
            fnmr=curve.fnmr.tolist(),
            pauc=curve.partial_area(),
        )


def _with_known_quality(result: Result, pairs: Pairs, listed: Qualities) -> Pairs:
    is_known = np.ones(len(pairs), bool)
    for quality in listed.of_templates.values():
        is_known &= ~np.isnan(quality[pairs.left]) & ~np.isnan(quality[pairs.right])
    kept = pairs.where(is_known)
    if len(kept) < len(pairs):
        result.notes.append(
            f"{len(pairs) - len(kept):,} of {len(pairs):,} genuine pairs have a missing quality score. "
            "They are excluded from all error-versus-discard curves."
        )
    return kept
