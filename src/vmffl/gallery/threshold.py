"""How a gallery sets the threshold of a search.

An enrolled face's best score against the other identities is what a person who is not enrolled would get. A
sample of these non-mated scores therefore gives the threshold for an FPIR.
"""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from vmffl.embeddings.arrays import blocks, nearest, unit_rows
from vmffl.embeddings.decisions import Rule
from vmffl.embeddings.embeddings import Embeddings, read_arrays
from vmffl.embeddings.scores import Score
from vmffl.errors import InputError, setting
from vmffl.files.cache import cache_folder
from vmffl.files.writing import write_text
from vmffl.gallery.enrolled import EnrolledFaces
from vmffl.gallery.search import Candidates, TemplateIndex

logger = logging.getLogger(__name__)

_LARGE_GALLERY = 500  # With this many identities, a gallery sets its own threshold by default.
_DEFAULT_FPIR = 0.01
_FEWEST_FALSE_POSITIVES = 5  # A threshold that rests on fewer of the sampled scores is reported as rough.
_SAMPLE_SIZE = 5000
_STALE_SHARE = 0.05  # A sample is drawn again when more than this share of the identities has changed.
_WEIGHT_ROUNDING = 1e-12
_ARRAY_NAME = "calibration"  # The array of a gallery's file that holds the samples, as JSON.
_CACHE_NAME_LENGTH = 32

_CANDIDATES = 3  # The other identities that are found for a face, in case the best share an image with it.
_CLEAN_RUN = 50  # The search for shared images ends after this many pairs of identities in a row have none.
_COPY_SHARE = 0.05  # A copy is within this fraction of the usual distance between neighbouring identities.
_COPY_ROUNDING = 1e-5  # The cosine distance between exact copies is below this in float32.
_NEIGHBOURS_MEASURED = 15
_PAIRS_NAMED = 3  # A message names this many of the pairs of identities that share an image.

_SMALLEST_COHORT = 20  # Fewer scores give no usable standard deviation.
_LARGEST_COHORT = 2000
_FACES_AT_A_TIME = 1024
_SMALLEST_DEVIATION = 1e-6


class Thresholds:
    """Chooses the thresholds of a gallery's searches, and keeps the samples that they rest on.

    There is a sample for each way of scoring. The samples are saved in the gallery's file. Those that a file
    lacks go to the cache, which only saves time, so a gallery works without it.
    """

    def __init__(self, faces: EnrolledFaces) -> None:
        self._faces = faces
        self._samples: dict[str, _Sample] = {}
        self._cohort: _Cohort | None = None  # It is made when first needed, and again after any change.
        self._stamp: str | None = None  # Set only while the gallery equals the file that it came from.

    def choose(
        self, rule: Rule, fpir: float | None, index: TemplateIndex, mixed_probes: Embeddings | None
    ) -> tuple[Rule, np.ndarray | None]:
        """Return the rule with its threshold, and a threshold for each probe if they need their own.

        `mixed_probes` are the probes if they come from the teacher or the student of the gallery's model.
        """
        size = len(self._faces.label_of)
        if fpir is not None and rule.is_given:
            raise InputError("give only one of fpir and threshold")
        if fpir is not None and not 0 < fpir < 1:
            raise InputError(f"fpir must be a fraction above 0 and below 1, such as 0.01, not {fpir}")
        if size == 1:
            [identity] = self._faces.label_of
            problem = (
                f"the gallery has only one identity, {identity}. A gallery folder needs one subfolder per "
                "identity"
            )
            if fpir is not None:
                raise InputError(f"{problem}. An FPIR can be measured only with two or more identities")
            logger.warning(problem)

        if fpir is None and not rule.is_given and size >= _LARGE_GALLERY:
            fpir = _DEFAULT_FPIR
        if fpir is None:
            if rule.is_given or rule.threshold is None:
                return rule, None
            caveat = f"this is a 1:1 threshold, and a non-mated probe has {size} chances of passing it"
            return replace(rule, origin=f"{rule.origin}; {caveat}, so consider {setting('fpir')}"), None

        if mixed_probes is not None and size >= _SMALLEST_COHORT:
            self._cohort = self._cohort or _Cohort(self._faces)
            standardised, origin = self._threshold_at(fpir, index, rule.score, self._cohort)
            origin += "; adjusted for each probe, because another model enrolled the gallery"
            return replace(rule, origin=origin), self._cohort.thresholds(mixed_probes, standardised)
        if mixed_probes is not None:
            logger.warning(
                f"the FPIR may be far from {100 * fpir:g}%: with fewer than {_SMALLEST_COHORT} identities, "
                "the threshold cannot be corrected for another model's probes"
            )
        threshold, origin = self._threshold_at(fpir, index, rule.score, cohort=None)
        return replace(rule, threshold=threshold, origin=origin), None

    def count_changes(self, changed_identities: float) -> None:
        """Record that so many identities have changed, and drop what is now out of date."""
        self._cohort = None
        self._stamp = None
        for key, sample in list(self._samples.items()):
            sample.changes += changed_identities
            if sample.changes > _STALE_SHARE * len(self._faces.label_of):
                del self._samples[key]

    def read(self, path: Path, stamp: str) -> None:
        """Take the samples in the gallery's file, and those that are cached for its `file_stamp`."""
        self._stamp = stamp
        for array in read_arrays(path, [_ARRAY_NAME]).values():
            self._samples |= _parse_samples(str(array))
        with suppress(OSError):
            self._samples |= _parse_samples(_cache_file(stamp).read_bytes())

    def for_saving(self) -> dict[str, np.ndarray]:
        """Return the arrays that hold the samples in the gallery's file."""
        return {_ARRAY_NAME: np.array(_samples_as_json(self._samples))}

    def _threshold_at(
        self, fpir: float, index: TemplateIndex, score: Score, cohort: "_Cohort | None"
    ) -> tuple[float, str]:
        """Return the threshold for this FPIR, and an origin that says how reliable it is."""
        key = f"{score}, {index.pooling}" if cohort is None else f"{score}, {index.pooling}, standardised"
        if key not in self._samples:
            self._samples[key] = _measure(self._faces, index, score, cohort)
            if self._stamp is not None:
                with suppress(OSError):
                    write_text(_cache_file(self._stamp), _samples_as_json(self._samples))
        sample = self._samples[key]

        lowest_fpir = 1 / sample.effective_size
        target = f"FPIR {100 * fpir:g}%"
        if fpir < lowest_fpir:
            target = f"FPIR {100 * lowest_fpir:.2g}%, the lowest that can be measured"
            logger.warning(
                f"this gallery cannot measure an FPIR of {100 * fpir:g}%. The threshold is set for {target}"
            )
        origin = f"{target}, estimated from the non-mated scores of {len(sample.scores):,} enrolled faces"
        if (
            len(self._faces.label_of) < _LARGE_GALLERY
            or fpir * sample.effective_size < _FEWEST_FALSE_POSITIVES
        ):
            origin += "; with so little data, the true FPIR may be several times as high"
        return sample.threshold_at(fpir), origin


@dataclass
class _Sample:
    """A sample of faces' non-mated scores. They hold no names, so they may outlive a removed identity."""

    scores: list[float]  # In descending order.
    weights: list[float]  # Those of each identity's faces sum to 1.
    changes: float = 0  # The identities that have changed since the sample was drawn.

    @cached_property
    def effective_size(self) -> int:
        """The number of equally weighted scores that would measure a rate as precisely (Kish, 1965)."""
        weights = np.array(self.weights)
        return round(float(weights.sum() ** 2 / (weights**2).sum()))

    @cached_property
    def _rates(self) -> np.ndarray:
        """The FPIR of a threshold at each score."""
        return np.cumsum(self.weights) / sum(self.weights)

    def threshold_at(self, fpir: float) -> float:
        """Return the threshold for this FPIR. For too low an FPIR, it is just above the highest score."""
        allowed = int(np.searchsorted(self._rates, fpir + _WEIGHT_ROUNDING))
        highest_rejected = self.scores[max(allowed - 1, 0)]
        return float(np.nextafter(highest_rejected, np.inf))


def _samples_as_json(samples: dict[str, _Sample]) -> str:
    names = [field.name for field in fields(_Sample)]
    return json.dumps(
        {key: {name: getattr(sample, name) for name in names} for key, sample in samples.items()}
    )


def _parse_samples(text: str | bytes) -> dict[str, _Sample]:
    """Return the samples in this JSON, or none if it is damaged or lacks the `weights` that they need."""
    try:
        return {key: _Sample(**values) for key, values in json.loads(text).items()}
    except (ValueError, TypeError, AttributeError):
        return {}


def _cache_file(stamp: str) -> Path:
    digest = hashlib.sha256(stamp.encode()).hexdigest()
    return cache_folder("galleries") / f"{digest[:_CACHE_NAME_LENGTH]}.json"


def _measure(faces: EnrolledFaces, index: TemplateIndex, score: Score, cohort: "_Cohort | None") -> _Sample:
    """Return the non-mated scores of a sample of the faces. With a `cohort`, they are standardised by it.

    Each identity counts once, because it stands for one non-mated person however many faces it has.
    """
    rows = _sample_rows(faces)
    labels = faces.labels[rows]
    sampled = faces.take(rows)
    found = index.search(sampled, min(_CANDIDATES + 1, len(faces.label_of)), score)
    # Each face loses one candidate: its own identity, or else the last.
    columns = np.argsort(found.labels == labels[:, None], axis=1, kind="stable")[:, :-1]
    others = Candidates(*(np.take_along_axis(table, columns, 1) for table in found))
    shared = _SharedImages(faces, labels, others.labels[:, -1])
    scores = _best_non_mated(others, labels, shared)
    if cohort is not None:
        scores = cohort.standardised(sampled, scores)

    descending = np.argsort(-scores, kind="stable")
    kept = descending[np.isfinite(scores[descending])]
    examples = ", ".join(
        f"'{faces.identities[first]}' and '{faces.identities[second]}'"
        for first, second in shared.pairs()[:_PAIRS_NAMED]
    )
    problem = f"the same image is enrolled under several identities, such as {examples}"
    if not len(kept):
        raise InputError(
            f"{problem}. No non-mated scores are left to measure an FPIR: remove the copies, or give a "
            "threshold"
        )
    if examples:
        logger.warning(f"{problem}. Their scores with each other do not count towards the FPIR")
    weights = 1 / np.bincount(labels[kept])[labels[kept]]
    return _Sample(scores[kept].tolist(), weights.tolist())


def _sample_rows(faces: EnrolledFaces) -> np.ndarray:
    """Return a seeded sample's rows in ascending order: one face of each identity, then a second, etc."""
    shuffled = np.random.default_rng(0).permutation(faces.rows())
    by_identity = shuffled[np.argsort(faces.labels[shuffled], kind="stable")]
    labels = faces.labels[by_identity]
    turn = np.arange(len(labels)) - np.searchsorted(labels, labels)
    # The random fraction decides which identities take part in the last turn.
    order = turn + np.random.default_rng(1).random(len(turn))
    size = min(_SAMPLE_SIZE, len(order))
    return np.sort(by_identity[np.argpartition(order, size - 1)[:size]])


def _best_non_mated(others: Candidates, labels: np.ndarray, shared: "_SharedImages") -> np.ndarray:
    """Return each face's best score with an identity that shares no image with its own, or else −∞.

    A shared image does harm by giving high scores, so the faces are checked from the highest score down.
    """
    scores = others.scores[:, 0].copy()
    clean_pairs: set[tuple[int, int]] = set()
    for face in np.argsort(-scores, kind="stable"):
        label = int(labels[face])
        candidates = others.labels[face].tolist()
        if shared.between(label, candidates[0]):
            is_non_mated = [not shared.between(label, other) for other in candidates]
            scores[face] = others.scores[face][is_non_mated].max(initial=-np.inf)
            clean_pairs.clear()
        else:
            clean_pairs.add((label, candidates[0]))
        if len(clean_pairs) == _CLEAN_RUN:
            break
    return scores


class _SharedImages:
    """Compares the faces of two identities, to find copies of one image.

    How near a copy is depends on the model. So it is measured against the distances from the identities
    `labels` to their `neighbours`.
    """

    def __init__(self, faces: EnrolledFaces, labels: np.ndarray, neighbours: np.ndarray) -> None:
        self._faces = faces
        self._distances: dict[tuple[int, int], float] = {}
        _, one_of_each = np.unique(labels, return_index=True)
        measured = np.random.default_rng(0).permutation(one_of_each)[:_NEIGHBOURS_MEASURED]
        distances = [self._distance(int(labels[place]), int(neighbours[place])) for place in measured]
        self._copy_distance = max(_COPY_SHARE * float(np.median(distances)), _COPY_ROUNDING)

    def between(self, first: int, second: int) -> bool:
        """Return whether the identities with these labels share an image."""
        return self._distance(first, second) <= self._copy_distance

    def pairs(self) -> list[tuple[int, int]]:
        """Return the pairs of labels that were compared so far and share an image."""
        return sorted(pair for pair in self._distances if self.between(*pair))

    def _distance(self, first: int, second: int) -> float:
        """Return the smallest cosine distance between the faces of two identities."""
        pair = (min(first, second), max(first, second))
        if pair not in self._distances:
            cosines = nearest(self._units_of(first), self._units_of(second)).scores
            self._distances[pair] = 1 - float(cosines.max())
        return self._distances[pair]

    def _units_of(self, label: int) -> np.ndarray:
        rows = self._faces.rows_of(np.array([label]))
        parts = [part.batch.embeddings[part.rows_in_batch] for part in self._faces.by_batch(rows)]
        return np.concatenate(parts) * self._faces.scale[rows, None]


class _Cohort:
    """The templates of a seeded sample of a gallery's identities, for probes from another model.

    A student's non-mated scores have a different spread from its teacher's. Measured in standard deviations
    of each face's own scores, they agree well enough for one threshold to serve both.
    """

    def __init__(self, faces: EnrolledFaces) -> None:
        labels = np.unique(faces.labels[faces.rows()])
        labels = np.sort(np.random.default_rng(0).permutation(labels)[:_LARGEST_COHORT])
        self._templates = unit_rows(faces.sums(faces.rows_of(labels), labels, "mean"))

    def standardised(self, enrolled: Embeddings, best_scores: np.ndarray) -> np.ndarray:
        """Return enrolled faces' best non-mated scores (N,), in standard deviations above their means."""
        means, deviations = self._statistics(enrolled, left_out=2)  # The mate, and the score itself.
        return (best_scores - means) / deviations

    def thresholds(self, probes: Embeddings, standardised_threshold: float) -> np.ndarray:
        """Return the cosine (N,) at which each probe's best score reaches a standardised threshold."""
        means, deviations = self._statistics(probes, left_out=1)  # The best score, which may be a mate's.
        return means + standardised_threshold * deviations

    def _statistics(self, faces: Embeddings, left_out: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation of each face's scores, without its highest ones."""
        means = np.empty(len(faces))
        deviations = np.empty(len(faces))
        for block in blocks(len(faces), _FACES_AT_A_TIME):
            scores = unit_rows(faces.embeddings[block]) @ self._templates.T
            others = np.partition(scores, -left_out, axis=1)[:, :-left_out]
            means[block] = others.mean(axis=1)
            deviations[block] = others.std(axis=1)
        return means, np.maximum(deviations, _SMALLEST_DEVIATION)
