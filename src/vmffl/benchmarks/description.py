"""What a benchmark is: things to compare. It never sees a model."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from vmffl.align import Face
from vmffl.errors import InputError

MAX_ALL_PAIRS_FACES, MAX_GENUINE_PAIRS = 200_000, 50_000_000
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Pairs:
    """Listed comparisons between templates."""

    left: np.ndarray
    right: np.ndarray
    same: np.ndarray

    def __len__(self) -> int:
        return len(self.same)

    def where(self, kept: np.ndarray) -> "Pairs":
        return Pairs(self.left[kept], self.right[kept], self.same[kept])

    @staticmethod
    def join(parts: Sequence["Pairs"]) -> "Pairs":
        return Pairs(
            *(np.concatenate([getattr(part, side) for part in parts]) for side in ("left", "right", "same"))
        )


@dataclass(frozen=True)
class AllPairs:
    """Every unordered pair of these templates, once."""

    templates: np.ndarray


@dataclass(frozen=True)
class Search:
    gallery: np.ndarray
    probes: np.ndarray


@dataclass(frozen=True)
class Benchmark:
    title: str
    faces: Sequence[Face]
    root: Path | None = None  # where the faces' files are, if images were given
    files: Sequence[str] | None = None  # of each face, where that is not its name

    # Template owners[i] contains face members[i], from media[i]. By default face i is template i.
    owners: np.ndarray | None = None
    members: np.ndarray | None = None
    media: np.ndarray | None = None
    subjects: np.ndarray | None = None  # each template's person, for AllPairs and Search

    folds: Sequence[Pairs] = ()  # each is scored at a threshold fitted on the others,
    fit: Pairs | None = None  # or on these
    trials: Sequence[Pairs | AllPairs] = ()  # each has a ROC of its own
    searches: Sequence[Search] = ()

    operating_far: float | None = None  # where a trial's errors are counted; None: at best balanced accuracy
    less_deviation: bool = False  # BLUFR reports means less one deviation
    people: Sequence[str] = ()
    paper: Mapping[str, float] = field(default_factory=dict)  # Hasnat et al.'s figures, by headline key
    notes: Sequence[str] = ()
    pools_by_media: bool = False  # by default, as its published figures do
    retrieves: bool = False  # each template is a query among the others, by `subjects`
    known_by: Sequence[str] = ()  # the figures that its table leads with, by headline key

    def first_faces(self) -> np.ndarray:
        """Of each template."""
        if self.owners is None:
            return np.arange(len(self.faces))
        rows = np.unique(self.owners, return_index=True)[1]
        return rows if self.members is None else self.members[rows]


class Numbering(dict[Key, int]):
    """Numbers keys in the order in which they are first looked up."""

    def __missing__(self, key: Key) -> int:
        self[key] = len(self)
        return self[key]

    def pairs(self, rows: Iterable[tuple[Key, Key, bool]]) -> Pairs:
        left, right, same = np.array([(self[a], self[b], flag) for a, b, flag in rows], int).reshape(-1, 3).T
        return Pairs(left, right, same.astype(bool))


def require_both_classes(pairs: Pairs, what: str) -> Pairs:
    if pairs.same.all() or not pairs.same.any():
        raise InputError(
            f"{what} has no {'different' if pairs.same.any() else 'same'}-person pairs: it needs both kinds"
        )
    return pairs


def into_folds(pairs: Pairs, folds: Sequence[object] | np.ndarray, origin: object) -> list[Pairs]:
    """Split by each pair's fold, as the list file calls it."""
    labels = np.asarray(folds)
    return [require_both_classes(pairs.where(labels == f), f"{origin}: fold {f}") for f in np.unique(labels)]


def all_pairs_of(title: str, labels: np.ndarray) -> Benchmark:
    """Every pair among faces with these labels. The faces themselves are left to the caller."""
    counts = np.unique(labels, return_counts=True)[1]
    if len(counts) < 2 or counts.max() < 2:
        raise InputError(f"{title}: needs two people, and two photographs of at least one of them")
    if len(labels) > MAX_ALL_PAIRS_FACES or (counts * (counts - 1) // 2).sum() > MAX_GENUINE_PAIRS:
        raise InputError(
            f"{title}: all pairs are scored for at most {MAX_ALL_PAIRS_FACES:,} photographs and "
            f"{MAX_GENUINE_PAIRS:,} same-person pairs; list the pairs you want and use `vmffl eval pairs`"
        )
    return Benchmark(title, (), subjects=labels, trials=[AllPairs(np.arange(len(labels)))])
