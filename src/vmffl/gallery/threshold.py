"""The threshold at which a gallery accepts a given share of non-mated probes (FPIR).

It has two sources. The model's distribution of non-mated scores works at any size. An enrolled face's best
score against the other identities is what a stranger would get, so those scores show whether these people
look more alike than the model's did. Nothing is kept that would depend on who was enrolled earlier.
"""

import logging
import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
import torch

from vmffl.devices.inference import exact_inference
from vmffl.embeddings.arrays import blocks, inverse, row_lengths, unit_rows
from vmffl.embeddings.calibration import Calibration, NonMatedScores
from vmffl.embeddings.decisions import Rule, below_kappa
from vmffl.embeddings.embeddings import Embeddings, with_current_kappa
from vmffl.errors import InputError, setting
from vmffl.gallery.enrolled import EnrolledFaces
from vmffl.gallery.search import pooled_templates
from vmffl.vmf import mutual_likelihood_from_cosine

logger = logging.getLogger(__name__)

DEFAULT_FPIR = 0.01
_FEWEST_IDENTITIES = 20  # With fewer, a gallery's own scores say too little.
_SAMPLE_SIZE = 2000  # In identities.
_FITTED_QUANTILES = (0.5, 0.85)  # No higher one, so that a few high scores cannot move the fit.
# These are in units of the fitted scale, for n scores. Alone, the fit gets a margin of 40 / n, because its
# errors raise the mean FPIR. It overrules the model only if it is higher by 10 / √n, which is hardly chance.
_MARGIN = 40
_DOUBT = 10
_OUTLIER_SHARE = 0.005  # A score that so few strangers reach is taken for one person with two names.
_COPY_SHARE = 0.05  # A copy of an image is within this fraction of the usual distance between identities.
_COPY_ROUNDING = 1e-5  # The cosine distance between exact copies is below this in float32.
_HIGHEST_COSINE = 1 - _COPY_ROUNDING  # However weak the model, an enrolled image itself is accepted.
_FACES_AT_A_TIME = 1024
_SMALLEST_DEVIATION = 1e-6


def why_no_threshold(can_give_one: bool = True) -> str:
    """Return the reason for a search without decisions, and its remedies."""
    reason = (
        f"a gallery needs {_FEWEST_IDENTITIES} distinct identities to set a threshold by itself. For a "
        "smaller one, run `vmffl calibrate` on the model, and use the cosine score"
    )
    return f"{reason}. Or give {setting('threshold')}" if can_give_one else reason


class Thresholds:
    """Sets the thresholds of a gallery's searches. It measures a sample, chosen by a hash of the names."""

    def __init__(self, faces: EnrolledFaces) -> None:
        self._faces = faces
        self._samples: dict[object, _Sample] = {}  # By the way of scoring.
        self._highest_draw = math.inf

    def notice(self, identities: Iterable[str]) -> None:
        """Forget the measurements if any of these added, changed or removed identities is in the sample."""
        if self._samples and any(_draw(identity) <= self._highest_draw for identity in identities):
            self._samples = {}

    def choose(
        self, rule: Rule, fpir: float, mixed_probes: Embeddings | None
    ) -> tuple[Rule, np.ndarray | None]:
        """Return the rule with the threshold for this FPIR, and one for each probe if they need their own.

        `mixed_probes` are the probes if they come from the teacher or the student of the gallery's model.
        """
        size = len(self._faces.label_of)
        enrolled = rule.calibration if mixed_probes is None else self._faces.calibration()
        sample = self._sample(rule, enrolled, is_mixed=mixed_probes is not None)
        # At the usual FPIR, a search accepts nothing that the model would reject as a pair.
        lowest = rule.threshold if rule.threshold is not None and fpir <= DEFAULT_FPIR else -math.inf
        origin = f"FPIR {100 * fpir:g}% in a gallery of {size:,}"

        if mixed_probes is not None and sample.fit is not None:
            thresholds = sample.for_each_probe(mixed_probes, sample.fit.alone(fpir, size))
            origin += ", adjusted for each probe because another model enrolled the gallery"
            return replace(rule, origin=origin), np.maximum(thresholds.clip(max=_HIGHEST_COSINE), lowest)

        # The scores between a teacher and its student lie between those of the two models.
        models = [None if one is None else one.non_mated for one in (rule.calibration, enrolled)]
        if rule.score == "cosine" and models[0] is not None and models[1] is not None:
            threshold = max(sample.with_model(model, fpir, size) for model in (models[0], models[1]))
        elif sample.fit is not None:
            threshold = sample.fit.alone(fpir, size)
            origin += ", estimated from the gallery alone"
        else:
            return replace(rule, threshold=None, origin=None), None
        if rule.score == "cosine":
            threshold = min(threshold, _HIGHEST_COSINE)
        if threshold < lowest:
            return replace(rule, origin=f"{origin}, raised to the 1:1 threshold"), None
        return replace(rule, threshold=threshold, origin=origin), None

    def _sample(self, rule: Rule, enrolled: Calibration | None, is_mixed: bool) -> "_Sample":
        way = rule.score, rule.pooling, enrolled, is_mixed
        if way not in self._samples:
            label_of = self._faces.label_of
            draws = np.fromiter(map(_draw, label_of), np.int64, len(label_of))
            is_whole = len(draws) <= _SAMPLE_SIZE
            self._highest_draw = math.inf if is_whole else np.partition(draws, _SAMPLE_SIZE)[_SAMPLE_SIZE]
            labels = np.fromiter(label_of.values(), np.int64, len(label_of))[draws <= self._highest_draw]
            self._samples[way] = _measure(self._faces, labels, rule, enrolled, is_mixed)
        return self._samples[way]


def check_fpir(fpir: float) -> None:
    """Raise an `InputError` unless this is a rate."""
    if not 0 < fpir < 1:
        raise InputError(f"fpir must be a fraction above 0 and below 1, such as 0.01, not {fpir}")


def _draw(identity: str) -> int:
    return zlib.crc32(identity.encode(errors="surrogatepass"))


class _Gumbel(NamedTuple):
    """The distribution of a face's best score among some other identities."""

    location: float
    scale: float
    among: int
    score_count: int

    @classmethod
    def fit(cls, best_scores: np.ndarray, among: int) -> Self:
        """Return the distribution that has these scores' `_FITTED_QUANTILES`."""
        low, high = np.quantile(best_scores.astype(float), _FITTED_QUANTILES).tolist()
        standard_low, standard_high = (-math.log(-math.log(share)) for share in _FITTED_QUANTILES)
        scale = (high - low) / (standard_high - standard_low)
        return cls(low - scale * standard_low, scale, among, len(best_scores))

    def reached_by(self, share: float, among: int) -> float:
        """Return the score that this share of faces reaches with at least one of `among` other people."""
        return self.location + self.scale * (math.log(among / self.among) - math.log(-math.log1p(-share)))

    def alone(self, fpir: float, size: int) -> float:
        """Return the threshold if there is no other source. It is above the scores even if all are equal."""
        margin = max(self.scale * _MARGIN / self.score_count, _COPY_ROUNDING)
        return self.reached_by(fpir, size) + margin


@dataclass(frozen=True)
class _Sample:
    """What the sampled identities show."""

    mean_length: float  # Of their mean embeddings.
    fit: _Gumbel | None = None  # None if they are too few.
    cohort: np.ndarray | None = None  # In a mixed search, their templates. The fit is then standardised.

    def with_model(self, model: NonMatedScores, fpir: float, size: int) -> float:
        """Return the model's threshold, raised by as much as this gallery's non-mated scores are higher."""
        # A template is a mean that is scaled to unit length, which scales its cosines too.
        shift = max(model.mean / self.mean_length - model.mean, 0)
        if self.fit is None:
            return model.reached_by(fpir, size) + shift
        fit = self.fit
        shift = max(shift, fit.reached_by(0.5, fit.among) - model.reached_by(0.5, fit.among))
        doubt = fit.scale * _DOUBT / math.sqrt(fit.score_count)
        return max(model.reached_by(fpir, size) + shift, fit.reached_by(fpir, size) - doubt)

    def for_each_probe(self, probes: Embeddings, standardised: float) -> np.ndarray:
        """Return the cosine (N,) at which each probe's best score reaches a standardised threshold."""
        assert self.cohort is not None
        thresholds = np.empty(len(probes))
        for block in blocks(len(probes), _FACES_AT_A_TIME):
            means, deviations = _statistics(unit_rows(probes.embeddings[block]) @ self.cohort.T, left_out=1)
            thresholds[block] = means + standardised * deviations
        return thresholds


@exact_inference()
def _measure(
    faces: EnrolledFaces, labels: np.ndarray, rule: Rule, calibration: Calibration | None, is_mixed: bool
) -> _Sample:
    """Score one face of each of these identities against the templates of the others."""
    rows = faces.rows_of(labels)
    labels, face_counts = np.unique(faces.labels[rows], return_counts=True)
    lengths = row_lengths(faces.sums(rows, labels, "mean")) / face_counts
    mean_length = float(lengths[lengths > 0].mean()) if lengths.any() else 1.0
    if len(labels) < _FEWEST_IDENTITIES:
        return _Sample(mean_length)

    # Each identity stands for one stranger, however many faces it has.
    probe_rows = faces.one_of_each(rows)
    probes = faces.take(probe_rows)
    if calibration is not None:  # Poor faces resemble each other, but a poor probe is not accepted anyway.
        kappa = with_current_kappa(probes, calibration).kappa
        is_good = ~below_kappa(kappa, calibration.unsure_below, len(probes))
        if is_good.sum() >= _FEWEST_IDENTITIES:
            probe_rows = probe_rows[is_good]
            probes = probes.take(is_good)
    sums, template_kappa, _ = pooled_templates(faces, rows, "kappa" if rule.pooling == "kappa" else "mean")
    templates = sums * inverse(row_lengths(sums))[:, None]
    cosines = unit_rows(probes.embeddings) @ templates.T
    is_own = faces.labels[probe_rows, None] == labels
    copy_distance = max(_COPY_SHARE * (1 - float(np.median(cosines))), _COPY_ROUNDING)
    is_copy = (cosines >= 1 - copy_distance) & ~is_own
    if is_copy.any():
        row, column = np.argwhere(is_copy)[0]
        first, second = faces.identities[faces.labels[probe_rows[row]]], faces.identities[labels[column]]
        logger.warning(
            f"the same image is enrolled under several identities, such as '{first}' and '{second}'"
        )

    scores = cosines
    if is_mixed:
        means, deviations = _statistics(cosines, left_out=2)  # The mate, and the best score itself.
        scores = (cosines - means[:, None]) / deviations[:, None]
    elif rule.score == "mls":
        kappas = torch.from_numpy(faces.kappa[probe_rows, None]), torch.from_numpy(template_kappa)
        scores = mutual_likelihood_from_cosine(torch.from_numpy(cosines), *kappas, sums.shape[1]).numpy()
    scores[is_own | is_copy] = -np.inf
    return _Sample(mean_length, _fit_best_scores(scores), templates if is_mixed else None)


def _fit_best_scores(scores: np.ndarray) -> _Gumbel | None:
    """Fit each row's best score, or its second best if that is an outlier. Return None for too few rows."""
    among = scores.shape[1] - 1
    second_best, best = np.partition(scores, -2, axis=1)[:, -2:].T
    has_both = np.isfinite(second_best)
    if has_both.sum() < _FEWEST_IDENTITIES:
        return None
    # Outliers are judged by a normal distribution through two quantiles of all the scores. Each face has
    # three scores above the higher one, so double enrolments hardly move it.
    shares = np.array([min(30 / among, 0.5), 3 / among, _OUTLIER_SHARE / among])
    low_level, high_level, outlier_level = map(NormalDist().inv_cdf, 1 - shares)
    low, high = np.quantile(scores[np.isfinite(scores)], 1 - shares[:2])
    limit = high + (high - low) * (outlier_level - high_level) / (high_level - low_level)
    return _Gumbel.fit(np.where(best > limit, second_best, best)[has_both], among)


def _statistics(cosines: np.ndarray, left_out: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation of each row, without its highest values.

    A student's non-mated scores have a different spread from its teacher's. Measured in standard deviations
    of each face's own scores, they agree well enough for one threshold to serve both.
    """
    others = np.partition(cosines, -left_out, axis=1)[:, :-left_out]
    return others.mean(axis=1), np.maximum(others.std(axis=1), _SMALLEST_DEVIATION)
