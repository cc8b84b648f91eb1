"""What a benchmark is: faces, templates and the comparisons between them. It never sees a model."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.comparisons import AllPairs, Pairs, Search
from vmffl.benchmarks.metric import Metric
from vmffl.errors import InputError

MAX_ALL_PAIRS_FACES = 200_000
MAX_GENUINE_PAIRS = 50_000_000
_MAX_BALANCED_RATIO = 1.5  # Beyond 60% of one kind of pair, a list counts as unbalanced.
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Benchmark:
    """The faces of a benchmark, and what is to be compared and reported.

    Attributes:
        title: The name that tables show.
        faces: Every face that is needed.
        root: The folder of the faces' files, if images were given.
        files: Each face's file, where that is not its name.
        owners: With `members` and `media`, the templates. Template `owners[i]` contains face `members[i]`,
            which came from the image or video `media[i]`. By default, face i is template i.
        subjects: Each template's identity as a number, which `AllPairs` and `Search` need.
        folds: Pairs whose accuracy is measured at a threshold that is fitted on the other folds.
        fit: Pairs on which to fit that threshold instead.
        trials: Sets of pairs that each have a ROC of their own.
        searches: 1:N searches.
        operating_far: The FAR at which a trial's errors are counted. With None, they are counted at the
            best balanced accuracy.
        less_deviation: Whether to report means minus one standard deviation, as BLUFR does.
        people: The identities' names, to warn of a model that was trained on them.
        paper: The results of Hasnat et al., by metric key.
        notes: Sentences to show with every result.
        pools_by_media: Whether `media` is the default pooling, as in the published results.
        retrieves: Whether each template is a query among the others, by `subjects`.
        known_by: The keys of the metrics that its brief table shows.
        metrics: Metrics of its own, each with a `measure` function.
        overlaps: The names of data sets that share identities with it, to warn of a likelihood ratio that
            was fitted on one of them.
        ranks: The ranks at which the searches' accuracy is reported.
        fold_groups: Each fold's demographic group. A fold's threshold is then fitted within its group, and
            each group gets its own accuracy and error rates.
    """

    title: str
    faces: Sequence[Face]
    root: Path | None = None
    files: Sequence[str] | None = None

    owners: np.ndarray | None = None
    members: np.ndarray | None = None
    media: np.ndarray | None = None
    subjects: np.ndarray | None = None

    folds: Sequence[Pairs] = ()
    fit: Pairs | None = None
    trials: Sequence[Pairs | AllPairs] = ()
    searches: Sequence[Search] = ()

    operating_far: float | None = None
    less_deviation: bool = False
    people: Sequence[str] = ()
    paper: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()
    pools_by_media: bool = False
    retrieves: bool = False
    known_by: Sequence[str] = ()
    metrics: Sequence[Metric] = ()
    overlaps: Sequence[str] = ()
    ranks: Sequence[int] = (1, 5, 10)
    fold_groups: Sequence[str] = ()

    def group_names(self) -> list[str]:
        """Return the groups of the folds, each once and in order."""
        return list(dict.fromkeys(self.fold_groups))

    def first_faces(self) -> np.ndarray:
        """Return the index of each template's first face."""
        if self.owners is None:
            return np.arange(len(self.faces))
        _, rows = np.unique(self.owners, return_index=True)
        return rows if self.members is None else self.members[rows]


def listed_pairs(benchmark: Benchmark) -> list[Pairs]:
    """Return the folds, and then the trials that list their pairs."""
    return [part for part in (*benchmark.folds, *benchmark.trials) if isinstance(part, Pairs)]


def has_unbalanced_folds(benchmark: Benchmark) -> bool:
    """Return whether one kind of pair so outnumbers the other that the accuracy mostly measures that kind."""
    genuine = sum(int(fold.same.sum()) for fold in benchmark.folds)
    impostor = sum(len(fold) for fold in benchmark.folds) - genuine
    return max(genuine, impostor) > _MAX_BALANCED_RATIO * min(genuine, impostor)


def whole_trial(benchmark: Benchmark) -> Pairs | AllPairs:
    """Return all the listed pairs as one trial or, if none are listed, the first trial."""
    listed = listed_pairs(benchmark)
    return Pairs.join(listed) if listed else benchmark.trials[0]


class Numbering(dict[Key, int]):
    """Numbers keys in the order in which they are first looked up."""

    def __missing__(self, key: Key) -> int:
        self[key] = len(self)
        return self[key]

    def pairs(self, rows: Iterable[tuple[Key, Key, bool]]) -> Pairs:
        """Return rows of (first key, second key, same identity) as pairs of numbers."""
        numbered = [(self[first], self[second], same) for first, second, same in rows]
        left, right, same = np.array(numbered, int).reshape(-1, 3).T
        return Pairs(left, right, same.astype(bool))


def require_both_classes(pairs: Pairs, what: str) -> Pairs:
    """Return the pairs, which must include both genuine and impostor pairs."""
    if not pairs.same.any():
        raise InputError(f"{what} has no same-person pairs: it needs both kinds")
    if pairs.same.all():
        raise InputError(f"{what} has no different-person pairs: it needs both kinds")
    return pairs


def into_folds(pairs: Pairs, folds: Sequence[object] | np.ndarray, origin: object) -> list[Pairs]:
    """Split pairs by the name that the list file gives each one's fold."""
    names = np.asarray(folds)
    return [
        require_both_classes(pairs.where(names == name), f"{origin}: fold {name}")
        for name in np.unique(names)
    ]


def all_pairs_of(title: str, labels: np.ndarray) -> Benchmark:
    """Return a benchmark of every pair among faces with these labels. The caller supplies the faces."""
    _, counts = np.unique(labels, return_counts=True)
    if len(counts) < 2 or counts.max() < 2:
        raise InputError(f"{title}: needs two identities, and two images of at least one of them")
    genuine_pairs = (counts * (counts - 1) // 2).sum()
    if len(labels) > MAX_ALL_PAIRS_FACES or genuine_pairs > MAX_GENUINE_PAIRS:
        raise InputError(
            f"{title}: all pairs are scored for at most {MAX_ALL_PAIRS_FACES:,} images and "
            f"{MAX_GENUINE_PAIRS:,} same-person pairs; list the pairs you want and use `vmffl eval pairs`"
        )
    return Benchmark(title, (), subjects=labels, trials=[AllPairs(np.arange(len(labels)))])
