"""`vmffl.audit`: finding wrong labels, duplicates and leaks in a labelled dataset."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, get_args

import numpy as np
import torch

from vmffl.curation.arguments import check_model, choose_threshold, device_for, refuse_path
from vmffl.embeddings.arrays import Neighbours, blocks, excluding, nearest, row_lengths, unit_rows
from vmffl.embeddings.decisions import Finding, Kind
from vmffl.embeddings.embeddings import Embeddings, warn_if_cropped_differently, warn_of_zeros
from vmffl.embeddings.scores import pool_into
from vmffl.errors import InputError
from vmffl.images.identities import refuse_splits
from vmffl.vmf import estimate_kappa

if TYPE_CHECKING:
    from vmffl.model import FaceModel

_DUPLICATE_SHARE = 0.1  # A duplicate's cosine is within this share of the threshold's distance from 1.
_FEWEST_FOR_KAPPA = 4  # No κ is fitted to an identity with fewer faces.
_LARGEST_COSINE = 1 - 1e-9  # A mean cosine of 1 would give an infinite κ.
_SMALLEST_SQUARED_LENGTH = 1e-12  # This avoids a division by zero.
_FACES_AT_A_TIME = 8192


def audit(
    embeddings: Embeddings,
    threshold: float | None = None,
    against: Embeddings | None = None,
    *,
    model: "FaceModel | None" = None,
    device: str | torch.device | None = None,
) -> list[Finding]:
    """Find label noise, duplicates and leaks in a labelled dataset.

    The audit finds images with a wrong label, duplicate images, and people who appear under two identities.
    With `against`, it also finds identities that are in a second dataset. The findings are suspicions, so
    review them before you exclude anything.

    Args:
        embeddings: The labelled faces. Each face's identity comes from `people`, or else from the folder in
            its name. Faces without an identity are ignored, and κ is not used.
        threshold: Faces count as one identity if their mean cosine is at least this value, from -1 to 1. Two
            images are duplicates if their cosine is at least nine tenths of the way from this value to 1.
            None means the model's clustering threshold.
        against: A second labelled dataset, such as a test set, in which to look for the same people. If None,
            there are no `leak` findings.
        model: The model that made the embeddings. It supplies the defaults of `threshold` and `device`.
        device: The device that computes the cosines. None means the model's device, or "auto" without a
            model.

    Returns:
        The findings, in the order `wrong_label`, `duplicate`, `same_person` and `leak`. Within each kind, the
        most certain comes first. See `vmffl.embeddings.Finding`.

    Raises:
        InputError: The threshold is missing or out of range, or the embeddings come from different models.
            Or a dataset has faces but no identities, or there is only one identity and no second dataset.

    Example:
        >>> import numpy as np
        >>> import vmffl
        >>> from vmffl.embeddings import Embeddings
        >>> names = ["Ada/1.jpg", "Ada/2.jpg", "Ada/3.jpg", "Grace/1.jpg"]
        >>> vectors = np.array([[1.0, 0.0, 0.0], [0.8, 0.6, 0.0], [0.0, 0.6, 0.8], [0.0, 0.0, 1.0]])
        >>> for finding in vmffl.audit(Embeddings(names, vectors), threshold=0.35):
        ...     print(finding.kind, finding.name, finding.other)
        wrong_label Ada/3.jpg Grace
    """
    threshold = choose_threshold(threshold, model)
    device = device_for(device, model)
    second_set = None if against is None else _labelled_set(against, "against", model)
    people = _labelled_set(embeddings, "embeddings", model)
    if people is None:
        return []
    return find_problems(people, threshold, second_set, device)


def _labelled_set(faces: Embeddings, argument: str, model: "FaceModel | None") -> "People | None":
    """Return the faces by identity, or None if there are no faces."""
    refuse_path(faces, argument)
    if not isinstance(faces, Embeddings):
        raise InputError(
            f"{argument} must be an Embeddings, not {type(faces).__name__}, because an audit needs each "
            "face's name and identity. Use Embeddings(names, vectors, people=identities)"
        )
    faces.check()
    if not len(faces):
        return None
    check_model(faces, model, argument)
    return People(faces, argument)


class People:
    """The faces of a set that have an identity, and those identities, the largest first.

    `faces` are those faces, and `labels` says for each which of `names` it has. `counts` has the number
    of faces of each identity.
    """

    def __init__(self, faces: Embeddings, origin: object) -> None:
        identities = np.array(faces.whose(), dtype=str)
        refuse_splits(origin, identities, zip(faces.names, identities, strict=True))
        has_identity = identities != ""
        if not has_identity.any():
            raise InputError(
                f"{origin}: no face has an identity. Expected one subfolder per identity, or a `people` "
                f"array, but the images have names such as '{faces.names[0]}'"
            )
        warn_of_zeros(faces.names, row_lengths(faces.embeddings))
        names, labels, counts = np.unique(identities[has_identity], return_inverse=True, return_counts=True)
        largest_first = np.argsort(-counts, kind="stable")
        self.faces = faces.take(has_identity)
        self.names: list[str] = names[largest_first].tolist()
        self.labels = np.argsort(largest_first)[labels]
        self.counts = counts[largest_first]

    @cached_property
    def units(self) -> np.ndarray:
        """Each face's unit embedding."""
        return unit_rows(self.faces.embeddings)

    @cached_property
    def sums(self) -> np.ndarray:
        """The sum of each identity's unit embeddings."""
        sums = np.zeros((len(self.names), self.units.shape[1]), np.float32)
        pool_into(sums, self.units, self.labels)
        return sums

    def means(self) -> np.ndarray:
        """Return the mean of each identity's unit embeddings."""
        return np.divide(self.sums, self.counts[:, None], dtype=np.float32)

    def sum_lengths(self) -> np.ndarray:
        """Return the length of each identity's sum, in float64."""
        return row_lengths(self.sums).astype(float)

    def loosest(self, count: int) -> dict[str, float]:
        """Return the `count` identities of lowest fitted κ, with their κ. Each may mix two people."""
        labels = np.flatnonzero(self.counts >= _FEWEST_FOR_KAPPA)
        sizes = self.counts[labels]
        # The length of a mean overestimates κ for few faces. The mean cosine between two different faces
        # estimates the square of that length without this bias.
        mean_cosines = (self.sum_lengths()[labels] ** 2 - sizes) / (sizes * (sizes - 1))
        mean_lengths = np.sqrt(mean_cosines.clip(0, _LARGEST_COSINE))
        kappa = estimate_kappa(torch.from_numpy(mean_lengths), self.faces.embeddings.shape[1]).numpy()
        lowest = np.argsort(kappa, kind="stable")[:count]
        return {self.names[labels[place]]: float(kappa[place]) for place in lowest}


def kinds_sought(has_second_set: bool) -> list[Kind]:
    """Return the kinds of finding that an audit looks for, in the order in which it gives them."""
    return [kind for kind in get_args(Kind) if has_second_set or kind != "leak"]


def find_problems(
    people: People, threshold: float, against: People | None, device: torch.device
) -> list[Finding]:
    """Return the findings kind by kind, and within each kind the most certain first.

    The score of two identities is the dot product of their means. That is the mean cosine between their
    faces, so it has the same scale as the cosine of one pair.
    """
    if len(people.names) < 2 and against is None:
        raise InputError(
            f"all the images have the same identity, {people.names[0]}. An audit needs two or more, with one "
            "subfolder per identity"
        )
    if against is not None:
        if not people.faces.is_comparable_with(against.faces):
            raise InputError("the two datasets were embedded by different models. Embed both with one model")
        warn_if_cropped_differently(people.faces.cropping, against.faces.cropping, ("one set", "the other"))
    findings = _wrong_labels(people, threshold, device)

    images = people.faces.names
    earlier_face = nearest(people.units, people.units, device=device, earlier_only=True)
    findings += _ranked("duplicate", images, images, earlier_face, 1 - _DUPLICATE_SHARE * (1 - threshold))

    means = people.means()
    larger_identity = nearest(means, means, device=device, earlier_only=True)
    findings += _ranked("same_person", people.names, people.names, larger_identity, threshold)
    if against is not None:
        other_identity = nearest(means, against.means(), device=device)
        findings += _ranked("leak", people.names, against.names, other_identity, threshold)
    return findings


def _wrong_labels(people: People, threshold: float, device: torch.device) -> list[Finding]:
    """Return the faces that are far from the rest of their identity, and nearer another identity."""
    labels = people.labels
    units = people.units
    dot_with_sum = np.empty(len(units))
    for rows in blocks(len(units), _FACES_AT_A_TIME):
        dot_with_sum[rows] = np.einsum("nd,nd->n", units[rows], people.sums[labels[rows]], dtype=float)
    # For a face u whose identity's faces sum to s, the rest sum to s − u. Then u·(s − u) = u·s − 1,
    # and |s − u|² = |s|² − 2 u·s + 1.
    sum_lengths = people.sum_lengths()[labels]
    dot_with_rest = dot_with_sum - 1
    rest_lengths = np.sqrt((sum_lengths**2 - 2 * dot_with_sum + 1).clip(min=_SMALLEST_SQUARED_LENGTH))

    rest_counts = people.counts[labels] - 1
    mean_cosine_with_rest = dot_with_rest / np.maximum(rest_counts, 1)
    apart = np.flatnonzero((rest_counts > 0) & (mean_cosine_with_rest < threshold))

    other = nearest(
        units[apart], unit_rows(people.sums), adjust=excluding(labels[apart], device), device=device
    )
    lead = other.scores - (dot_with_rest / rest_lengths)[apart, None]
    names = [people.faces.names[row] for row in apart.tolist()]
    return _ranked("wrong_label", names, people.names, Neighbours(lead, other.rows), 0)


def _ranked(
    kind: Kind, names: Sequence[str], other_names: Sequence[str], found: Neighbours, lowest_score: float
) -> list[Finding]:
    """Return a finding for each name whose nearest neighbour reaches the lowest score, the highest first."""
    scores = found.scores[:, 0]
    other_rows = found.rows[:, 0]
    count = np.count_nonzero(scores >= lowest_score)
    highest = np.argsort(-scores, kind="stable")[:count]
    return [Finding(kind, names[row], other_names[other_rows[row]], float(scores[row])) for row in highest]
