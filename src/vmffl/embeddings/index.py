"""A gallery's people as rows to multiply by: one template each, pooled once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.nearest import lengths, nearest, on, summed
from vmffl.embeddings.scoring import Score
from vmffl.vmf import mutual_likelihood_from_cosine


@dataclass
class Rows:
    vectors: np.ndarray  # of any length
    scale: np.ndarray  # which makes them unit length
    kappa: np.ndarray | None
    people: np.ndarray  # -1 where a row stands for nobody

    def joined(self, other: "Rows") -> "Rows":
        kappa = (
            None if self.kappa is None or other.kappa is None else np.concatenate([self.kappa, other.kappa])
        )
        vectors, scale, people = (
            np.concatenate([getattr(self, key), getattr(other, key)])
            for key in ("vectors", "scale", "people")
        )
        return Rows(vectors, scale, kappa, people)

    def search(
        self, probes: np.ndarray, kappa: np.ndarray | None, top: int, score: Score, device: torch.device
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best scores of unit `probes`, and their people."""

        def adjust(table: Tensor, these: slice, those: slice) -> Tensor:
            table *= on(device, self.scale[those])
            if score == "mls" and kappa is not None and self.kappa is not None:
                first, second = on(device, kappa[these, None]), on(device, self.kappa[those])
                table = mutual_likelihood_from_cosine(table, first, second, probes.shape[1])
            nobody = self.people[those] < 0
            return table.masked_fill_(on(device, nobody), -torch.inf) if nobody.any() else table

        scores, rows = nearest(probes, self.vectors, top, adjust, device)
        return scores, np.where(np.isfinite(scores), self.people[rows], -1)


def index_of(faces: Embeddings, people: np.ndarray, by_kappa: bool) -> list[Rows]:
    """Pooled as `templates.pool` does. Where most people have one face, those are searched where they lie."""
    scale, kappa = _inverse(lengths(faces.embeddings)), faces.kappa
    distinct, owners, counts = np.unique(people, return_inverse=True, return_counts=True)
    is_pooled = (distinct >= 0) & ((counts > 1) | (3 * len(distinct) <= len(faces)))
    index = []
    if (~is_pooled & (distinct >= 0)).any():
        index.append(Rows(faces.embeddings, scale, kappa, np.where(is_pooled[owners], -1, people)))
    if is_pooled.any():
        places = np.where(is_pooled, np.cumsum(is_pooled) - 1, -1)[owners]
        sums = summed(
            faces.embeddings,
            places,
            is_pooled.sum(),
            scale * kappa if by_kappa and kappa is not None else scale,
        )
        found = lengths(sums)
        pooled_kappa = (
            found if by_kappa else None if kappa is None else (np.bincount(owners, kappa) / counts)[is_pooled]
        )
        index.append(Rows(sums, _inverse(found), pooled_kappa, distinct[is_pooled]))
    return index


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)
