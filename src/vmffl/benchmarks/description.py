"""The description of a benchmark: its faces, templates and comparisons. It is independent of any model."""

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
_MAX_BALANCED_RATIO = 1.5  # A list is unbalanced if over 60% of its pairs are genuine, or impostor.
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Benchmark:
    """The faces of a benchmark, the comparisons between them and the metrics to report.

    Comparisons are between templates. A template is a set of faces of one identity, whose embeddings are
    pooled. By default, face i is template i. To define other templates, set `owners` and optionally `members`
    and `media`: template `owners[i]` contains face `members[i]`, which comes from the medium `media[i]`.

    Attributes:
        title: The name that tables and reports show.
        faces: All the faces that the comparisons need.
        root: The folder that contains the image files. It is None if no image files are used.
        files: The path of each face's image, relative to `root`. With None, each face's name is its path.
        owners: The template index of each membership of a face in a template, of shape (M,).
        members: The face index of each membership, of shape (M,). With None, membership i is for face i.
        media: An integer ID of the image or video that each membership comes from, of shape (M,). Pooling by
            `media` first averages a template's faces that have the same ID.
        subjects: The identity of each template as an integer, of shape (T,). `AllPairs`, `Search` and
            `retrieves` need it.
        folds: The pairs of each cross-validation fold. A fold's accuracy is measured at a threshold that is
            fitted on the other folds. With only one fold, the threshold is fitted on that fold itself.
        fit: Training pairs. If they are given, the threshold for all the folds is fitted on them instead.
        trials: Sets of pairs. Each set gets its own ROC curve.
        searches: The 1:N searches.
        operating_far: The FAR, as a fraction, at which the errors of a trial are counted. With None, they are
            counted at the threshold with the best balanced accuracy.
        less_deviation: Whether to report the mean minus one standard deviation, as BLUFR does.
        people: The names of the identities. A result warns if the model was trained on any of them.
        paper: The results published by Hasnat et al., by metric key, which tables show for comparison.
        notes: Sentences to show with every result.
        pools_by_media: Whether the default pooling is `media` rather than `mean`.
        retrieves: Whether to measure retrieval, with each template as a query among all the others.
        known_by: The keys of the main metrics, which the summary table shows. If it is empty, vmffl chooses
            them from the kinds of comparison.
        metrics: Custom metrics. Each must have a `measure` function.
        overlaps: The names of datasets that share identities with this benchmark. A result warns if the
            model's likelihood ratio was fitted on one of them.
        ranks: The ranks at which the accuracy of the searches is reported.
        fold_groups: The demographic group of each fold. If they are given, a fold's threshold is fitted only
            on the folds of its group, and each group gets its own accuracy and error rates.

    Example:
        >>> from pathlib import Path
        >>> from vmffl.benchmarks import Benchmark, Face, Pairs
        >>> faces = [Face("s31/1.jpg"), Face("s31/2.jpg"), Face("s32/1.jpg")]
        >>> pairs = Pairs(left=[0, 0], right=[1, 2], same=[True, False])
        >>> benchmark = Benchmark("Two pairs", faces, Path("images"), folds=[pairs])
        >>> benchmark.first_faces().tolist()
        [0, 1, 2]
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
        """List the demographic groups of the folds.

        Returns:
            The distinct values of `fold_groups`, in order of first appearance.
        """
        return list(dict.fromkeys(self.fold_groups))

    def first_faces(self) -> np.ndarray:
        """Find the first face of each template.

        Returns:
            Indices into `faces`, of shape (T,) for T templates.
        """
        if self.owners is None:
            return np.arange(len(self.faces))
        _, rows = np.unique(self.owners, return_index=True)
        return rows if self.members is None else self.members[rows]


def listed_pairs(benchmark: Benchmark) -> list[Pairs]:
    """Return the folds, and then the trials that list their pairs."""
    return [part for part in (*benchmark.folds, *benchmark.trials) if isinstance(part, Pairs)]


def has_unbalanced_folds(benchmark: Benchmark) -> bool:
    """Return whether over 60% of the pairs are genuine, or impostor. Accuracy is then misleading."""
    genuine = sum(int(fold.same.sum()) for fold in benchmark.folds)
    impostor = sum(len(fold) for fold in benchmark.folds) - genuine
    return max(genuine, impostor) > _MAX_BALANCED_RATIO * min(genuine, impostor)


def whole_trial(benchmark: Benchmark) -> Pairs | AllPairs:
    """Return all the listed pairs as one trial or, if none are listed, the first trial."""
    listed = listed_pairs(benchmark)
    return Pairs.join(listed) if listed else benchmark.trials[0]


class Numbering(dict[Key, int]):
    """A dictionary that gives each key the next index when the key is first looked up."""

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
        raise InputError(f"{what} has no same-person pairs. It needs pairs of both kinds.")
    if pairs.same.all():
        raise InputError(f"{what} has no different-person pairs. It needs pairs of both kinds.")
    return pairs


def into_folds(pairs: Pairs, folds: Sequence[object] | np.ndarray, origin: object) -> list[Pairs]:
    """Split pairs into folds. `folds` has each pair's fold name, and `origin` names the list in errors."""
    names = np.asarray(folds)
    return [
        require_both_classes(pairs.where(names == name), f"{origin}: fold {name}")
        for name in np.unique(names)
    ]


def all_pairs_of(title: str, labels: np.ndarray) -> Benchmark:
    """Create a benchmark that scores every pair in a labelled set of faces.

    Args:
        title: The name that tables and reports show.
        labels: The identity of each face as an integer, of shape (N,).

    Returns:
        A benchmark with one `AllPairs` trial. Its `faces` are empty, so the caller must supply the faces or
        their embeddings.

    Raises:
        InputError: There are fewer than two identities, or no identity has two faces, or there are more than
            200,000 faces or 50,000,000 genuine pairs.

    Example:
        >>> import numpy as np
        >>> from vmffl.benchmarks import all_pairs_of
        >>> benchmark = all_pairs_of("Mine", np.array([0, 0, 1, 1]))
        >>> benchmark.trials[0].templates.tolist()
        [0, 1, 2, 3]
    """
    _, counts = np.unique(labels, return_counts=True)
    if len(counts) < 2 or counts.max() < 2:
        raise InputError(f"{title}: needs at least two identities, one of them with at least two images")
    genuine_pairs = (counts * (counts - 1) // 2).sum()
    if len(labels) > MAX_ALL_PAIRS_FACES or genuine_pairs > MAX_GENUINE_PAIRS:
        raise InputError(
            f"{title}: too large to score all pairs. The limits are {MAX_ALL_PAIRS_FACES:,} images and "
            f"{MAX_GENUINE_PAIRS:,} same-person pairs. List the pairs that you want in a CSV file, and use "
            "`vmffl eval pairs`."
        )
    return Benchmark(title, (), subjects=labels, trials=[AllPairs(np.arange(len(labels)))])
