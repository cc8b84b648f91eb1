"""A gallery's non-mated scores, from which it sets its threshold for an FPIR.

A student's non-mated scores have a different spread from its teacher's. Measured in standard deviations of
each face's own scores, they agree well enough for one threshold to serve both.

A face's best score against the other identities is what a person who is not enrolled would get.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vmffl.embeddings.arrays import blocks, unit_rows
from vmffl.embeddings.embeddings import Embeddings
from vmffl.embeddings.scores import pool_into
from vmffl.gallery.enrolled import EnrolledFaces, SharedImages
from vmffl.gallery.search import Candidates

FEWEST_IDENTITIES = 20  # Fewer scores give no usable standard deviation.
_MOST_IDENTITIES = 2000
_FACES_AT_A_TIME = 1024
_SMALLEST_DEVIATION = 1e-6


class Cohort:
    """The templates of a seeded sample of a gallery's identities."""

    def __init__(self, faces: EnrolledFaces) -> None:
        labels = np.unique(faces.labels[faces.rows()])
        labels = np.sort(np.random.default_rng(0).permutation(labels)[:_MOST_IDENTITIES])
        sums = np.zeros((len(labels), faces.dim), np.float32)
        for part in faces.by_batch(faces.rows_of(labels)):
            owners = np.searchsorted(labels, faces.labels[part.rows])
            pool_into(sums, part.batch.embeddings, owners, part.rows_in_batch, faces.scale[part.rows])
        self._templates = unit_rows(sums)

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


_SAMPLE_SIZE = 5000
_CANDIDATES = 3  # The other identities that are found for a face, in case the best share an image with it.
_CLEAN_RUN = 50  # The search for shared images ends after this many pairs of identities in a row have none.
_ROUNDING = 1e-12  # Of a sum of weights.


@dataclass
class Sample:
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
        allowed = int(np.searchsorted(self._rates, fpir + _ROUNDING))
        highest_rejected = self.scores[max(allowed - 1, 0)]
        return float(np.nextafter(highest_rejected, np.inf))


def measure(
    faces: EnrolledFaces,
    identities: int,
    search: Callable[[Embeddings, int], Candidates],
    cohort: Cohort | None = None,
) -> tuple[Sample, list[tuple[int, int]]]:
    """Return a sample's non-mated scores, and the labels of identities that were seen to share an image.

    Each identity counts once, because it stands for one non-mated person however many faces it has.
    With a `cohort`, the scores are standardised by it.
    """
    rows = _sample_rows(faces)
    labels = faces.labels[rows]
    sampled = faces.take(rows)
    found = search(sampled, min(_CANDIDATES + 1, identities))
    others = _without_mates(found, labels)
    shared = SharedImages(faces, labels, others.labels[:, -1])
    scores = _best_non_mated(others, labels, shared)
    if cohort is not None:
        scores = cohort.standardised(sampled, scores)

    descending = np.argsort(-scores, kind="stable")
    kept = descending[np.isfinite(scores[descending])]
    weights = 1 / np.bincount(labels[kept])[labels[kept]]
    return Sample(scores[kept].tolist(), weights.tolist()), shared.pairs()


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


def _without_mates(found: Candidates, labels: np.ndarray) -> Candidates:
    """Return one candidate fewer for each face: all but its own identity, or else all but the last."""
    is_mate = found.labels == labels[:, None]
    columns = np.argsort(is_mate, axis=1, kind="stable")[:, :-1]
    scores = np.take_along_axis(found.scores, columns, 1)
    return Candidates(scores, np.take_along_axis(found.labels, columns, 1))


def _best_non_mated(others: Candidates, labels: np.ndarray, shared: SharedImages) -> np.ndarray:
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
