"""Checking a labelled set before it is trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.nearest import CPU, excluding, lengths, nearest, summed, unit_rows
from vmffl.errors import InputError
from vmffl.vmf import estimate_kappa

Kind = Literal["wrong_label", "duplicate", "same_person", "leak"]
_DUPLICATE_SHARE = 0.1  # of the threshold's distance from 1
_FEWEST_FOR_KAPPA = 4


@dataclass(frozen=True)
class Finding:
    kind: Kind
    name: str  # what to leave out: a picture or, for `same_person` and `leak`, a person
    other: str
    score: float


class People:
    """A set's faces that are in a person's folder, and each person's mean, the largest folders first."""

    def __init__(self, faces: Embeddings) -> None:
        whose = np.array(faces.whose())
        if not (whose != "").any():
            raise InputError(
                f"expected a folder for each person, but the pictures are named like {faces.names[0]}"
            )
        self.faces = faces.take(whose != "")
        names, labels, counts = np.unique(whose[whose != ""], return_inverse=True, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        self.names, self.labels, self.counts = names[order].tolist(), np.argsort(order)[labels], counts[order]
        self.units = unit_rows(self.faces.embeddings)
        self.sums = summed(self.units, self.labels, len(self.names))
        self.means = np.divide(self.sums, self.counts[:, None], dtype=np.float32)

    def loosest(self, count: int) -> dict[str, float]:
        """The people of lowest fitted κ, whose folders may mix two people."""
        rows = np.flatnonzero(self.counts >= _FEWEST_FOR_KAPPA)
        sizes = self.counts[rows]
        # From the mean cosine between two faces, since a mean's own length overrates small folders.
        between = ((lengths(self.sums[rows]).astype(float) ** 2 - sizes) / (sizes * (sizes - 1))).clip(
            0, 1 - 1e-9
        )
        kappa = estimate_kappa(torch.from_numpy(np.sqrt(between)), self.units.shape[1]).numpy()
        return {
            self.names[rows[place]]: float(kappa[place]) for place in np.argsort(kappa, kind="stable")[:count]
        }


def audit(
    people: People, threshold: float, against: People | None = None, device: torch.device = CPU
) -> list[Finding]:
    """What passes the threshold, kind by kind, the most certain first.

    Two people's score is the mean cosine between their faces, which keeps the scale of one pair's.
    """
    if len(people.names) < 2 and against is None:
        raise InputError(f"all the pictures are one person's, {people.names[0]}: give each person a folder")
    pictures, close = people.faces.names, 1 - _DUPLICATE_SHARE * (1 - threshold)
    findings = _wrong_labels(people, threshold, device)
    findings += _ranked(
        "duplicate", pictures, pictures, nearest(people.units, people.units, 1, None, device, True), close
    )
    findings += _ranked(
        "same_person",
        people.names,
        people.names,
        nearest(people.means, people.means, 1, None, device, True),
        threshold,
    )
    if against is not None:
        if not people.faces.is_comparable_with(against.faces):
            raise InputError("the two sets were embedded by different models: embed both with one")
        findings += _ranked(
            "leak",
            people.names,
            against.names,
            nearest(people.means, against.means, device=device),
            threshold,
        )
    return findings


def _wrong_labels(people: People, threshold: float, device: torch.device) -> list[Finding]:
    """Faces that are nearer another person than the rest of their own folder, by that difference."""
    units, labels = people.units, people.labels
    others, found = nearest(units, unit_rows(people.sums), 1, excluding(device, labels), device)
    blocks = (slice(start, start + 8192) for start in range(0, len(units), 8192))
    with_all = np.concatenate(
        [np.einsum("nd,nd->n", units[rows], people.sums[labels[rows]], dtype=float) for rows in blocks]
    )
    rest_length = np.sqrt(
        (lengths(people.sums).astype(float)[labels] ** 2 - 2 * with_all + 1).clip(min=1e-12)
    )
    counts = people.counts[labels]
    is_apart = (counts > 1) & ((with_all - 1) / np.maximum(counts - 1, 1) < threshold)
    lead = np.where(is_apart, others[:, 0] - (with_all - 1) / rest_length, -np.inf)
    return _ranked("wrong_label", people.faces.names, people.names, (lead[:, None], found), 0)


def _ranked(
    kind: Kind,
    names: Sequence[str],
    others: Sequence[str],
    found: tuple[np.ndarray, np.ndarray],
    least: float,
) -> list[Finding]:
    scores, rows = (side[:, 0] for side in found)
    order = np.argsort(-scores, kind="stable")[: (scores >= least).sum()]
    return [Finding(kind, names[row], others[rows[row]], float(scores[row])) for row in order]
