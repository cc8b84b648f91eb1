"""The description of a benchmark: its faces, templates, comparisons and metrics, and samples of its pairs."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from vmffl.align import Face
from vmffl.embeddings.scores import Templates
from vmffl.errors import InputError
from vmffl.metrics import Scores, SearchScores
from vmffl.metrics.bootstrap import Interval
from vmffl.metrics.verification import as_flags

PERCENT = ".2%"
MAX_ALL_PAIRS_FACES = 200_000
MAX_GENUINE_PAIRS = 50_000_000
MOST_LISTED = 1 << 23  # Of each kind of pair, in a sample. All the pairs of 4,096 faces are still listed.
_MAX_BALANCED_RATIO = 1.5  # A list is unbalanced if over 60% of its pairs are genuine, or impostor.

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Pairs:
    """An explicit list of pairs of templates, for 1:1 verification.

    Unless the `Benchmark` defines templates, each face is one template, so the indices refer to its `faces`.
    Lists are converted to arrays.

    Attributes:
        left: The index of each pair's first template, of shape (N,).
        right: The index of each pair's second template, of shape (N,).
        same: Whether each pair is genuine (both templates have the same identity), of shape (N,). The values
            are True and False, or 1 and 0.

    Raises:
        InputError: The three arrays do not all have the shape (N,), or `same` contains another value.

    Example:
        >>> from vmffl.benchmarks import Pairs
        >>> pairs = Pairs(left=[0, 0, 2], right=[1, 2, 3], same=[1, 0, 1])
        >>> len(pairs)
        3
        >>> pairs.where(pairs.same).right.tolist()
        [1, 3]
    """

    left: np.ndarray
    right: np.ndarray
    same: np.ndarray

    def __post_init__(self) -> None:
        # A custom benchmark may pass lists, and 1 and 0 for True and False. The dataclass is frozen.
        object.__setattr__(self, "left", np.asarray(self.left))
        object.__setattr__(self, "right", np.asarray(self.right))
        object.__setattr__(self, "same", as_flags(self.same))
        shapes = (self.left.shape, self.right.shape, self.same.shape)
        if len(set(shapes)) > 1 or self.same.ndim != 1:
            raise InputError(
                "`left`, `right` and `same` must each have one entry for each pair, "
                f"but their shapes are {shapes}"
            )

    def __len__(self) -> int:
        return len(self.same)

    def where(self, kept: np.ndarray) -> "Pairs":
        """Select some of the pairs.

        Args:
            kept: A boolean mask of shape (N,), or the indices of the pairs to keep.

        Returns:
            The selected pairs.
        """
        return Pairs(self.left[kept], self.right[kept], self.same[kept])

    @staticmethod
    def join(parts: Sequence["Pairs"]) -> "Pairs":
        """Concatenate lists of pairs.

        Args:
            parts: One or more lists of pairs, such as the folds of a benchmark.

        Returns:
            The pairs of all the parts, in order.
        """
        return Pairs(
            np.concatenate([part.left for part in parts]),
            np.concatenate([part.right for part in parts]),
            np.concatenate([part.same for part in parts]),
        )


@dataclass(frozen=True)
class AllPairs:
    """Every unordered pair of a set of templates, for 1:1 verification without an explicit list.

    The benchmark must have `subjects`, which determine whether each pair is genuine.

    Attributes:
        templates: The indices of the templates, of shape (N,). They form N × (N - 1) / 2 pairs.
    """

    templates: np.ndarray


@dataclass(frozen=True)
class Search:
    """A 1:N search, in which each probe template is compared with every gallery template.

    The benchmark must have `subjects`. A probe is mated if its identity is in the gallery, and at least one
    probe must be mated.

    Attributes:
        gallery: The indices of the gallery templates, of shape (G,).
        probes: The indices of the probe templates, of shape (P,).
    """

    gallery: np.ndarray
    probes: np.ndarray


class Scoring(Protocol):
    """Access to one model's scores on a benchmark. The `measure` function of a custom `Metric` receives it.

    A score is a cosine similarity, or a mutual likelihood score if the `score` setting is `mls`.
    """

    @property
    def templates(self) -> Templates:
        """The pooled templates, with `directions` (T, dim), `norms` (T,) and `kappa` ((T,) or None)."""

    def pairs(self, pairs: Pairs) -> np.ndarray:
        """Score a list of pairs.

        Args:
            pairs: N pairs of the benchmark's templates.

        Returns:
            The scores, of shape (N,). A higher score means more similar faces.
        """

    def trial(self, trial: Pairs | AllPairs) -> Scores:
        """Score a set of pairs for a ROC curve.

        Args:
            trial: The pairs, which must include both genuine and impostor pairs.

        Returns:
            The sorted genuine and impostor scores.
        """

    def search(self, search: Search) -> SearchScores:
        """Run a 1:N search.

        Args:
            search: The gallery and the probes.

        Returns:
            The score and rank of each mated probe's mate, and the best score of each non-mated probe.

        Raises:
            InputError: No probe's identity is in the gallery.
        """


@dataclass(frozen=True)
class Metric:
    """One metric of a model on a benchmark: its name, its value and how it is shown.

    To add a custom metric to a benchmark, give it a `measure` function and list it in `Benchmark.metrics`.

    Attributes:
        key: The name that programs and configs use, such as `tar@0.01`. The key of a custom metric must not
            contain `/` or be the key of a built-in result.
        label: The name that tables show, such as "TAR at FAR 1%".
        value: The result. It is None until the metric is measured, and if it is not measurable.
        interval: The 95% confidence interval as (low, high), or None if there is none.
        higher_is_better: Whether a higher value is better. `validation.best` uses it to choose a model.
        format: The Python format specification of the value in tables, such as `.2%`.
        deviation: The standard error over folds or the standard deviation over trials, which tables show
            after ±. It is None if there is none.
        caveat: A short warning that is shown in brackets after the value.
        json_path: The nested keys of the value in the JSON output. If it is empty, it becomes `(key,)`.
        draws: The value in each of the 1,000 bootstrap samples, or None if the metric was not resampled.
        measure: The function that computes a custom metric from a `Scoring`. It returns the value, or
            `(value, (low, high))` to add a confidence interval, or None if the metric is not measurable.

    Example:
        >>> from vmffl.benchmarks import Metric
        >>> metric = Metric("accuracy", "accuracy", 0.9912, (0.988, 0.994), format=".2%")
        >>> metric.value_text(), metric.interval_text()
        ('99.12%', '[98.80, 99.40]')
    """

    key: str
    label: str
    value: float | None = None
    interval: Interval | None = None
    higher_is_better: bool = True
    _: KW_ONLY
    format: str = ".4f"
    deviation: float | None = None
    caveat: str = ""
    json_path: tuple[str, ...] = field(default=(), repr=False)
    draws: np.ndarray | None = field(default=None, repr=False, compare=False)
    measure: Callable[[Scoring], float | tuple[float, Interval] | None] | None = field(
        default=None, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if not self.json_path:
            object.__setattr__(self, "json_path", (self.key,))  # The dataclass is frozen.

    def is_better(self, value: float, than: float) -> bool:
        """Compare two values of this metric, according to `higher_is_better`.

        Args:
            value: The candidate value.
            than: The value to compare it with.

        Returns:
            Whether `value` is strictly better.
        """
        return value > than if self.higher_is_better else value < than

    def value_text(self) -> str:
        """Format the value as tables show it.

        Returns:
            The value with its deviation and caveat, if it has them, or "not measurable" if it is None.
        """
        if self.value is None:
            return "not measurable"
        text = format(self.value, self.format)
        if self.deviation is not None:
            text += f" ± {self._number(self.deviation)}"
        return f"{text} ({self.caveat})" if self.caveat else text

    def interval_text(self) -> str:
        """Format the confidence interval as tables show it.

        Returns:
            `[low, high]` without percent signs, or an empty string if there is no confidence interval.
        """
        if self.interval is None:
            return ""
        low, high = self.interval
        return f"[{self._number(low)}, {self._number(high)}]"

    def _number(self, number: float) -> str:
        return format(number, self.format).removesuffix("%")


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
            fitted on the other folds. A single fold is cross-validated by identity.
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
        open_set: A requested FPIR and a number of identities. If they are given, the FPIR and the FNIR are
            measured on random galleries of that size, which set their own thresholds. It needs `subjects`.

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
    open_set: tuple[float, int] | None = None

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


def file_of(benchmark: Benchmark, index: int) -> str:
    """Return the path of a face's file under the benchmark's root."""
    return benchmark.files[index] if benchmark.files else benchmark.faces[index].name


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


@dataclass(frozen=True)
class PairSample:
    """A sample of a trial's pairs, with the numbers of genuine and impostor pairs in the whole trial."""

    pairs: Pairs
    genuine_count: int
    impostor_count: int

    @property
    def is_complete(self) -> bool:
        """Whether no pair was left out."""
        return len(self.pairs) == self.genuine_count + self.impostor_count

    def share_of(self, flags: np.ndarray) -> float:
        """Estimate the fraction of the whole trial that is flagged, from a flag for each of `pairs`."""
        genuine = self.genuine_count * flags[self.pairs.same].mean()
        impostors = self.impostor_count * flags[~self.pairs.same].mean()
        return float(genuine + impostors) / (self.genuine_count + self.impostor_count)


def sample_trial(
    benchmark: Benchmark, trial: Pairs | AllPairs, most_impostors: int = MOST_LISTED
) -> PairSample:
    """Return at most `MOST_LISTED` of a trial's genuine pairs, and `most_impostors` of its impostor pairs."""
    if isinstance(trial, AllPairs):
        assert benchmark.subjects is not None
        return sample_all_pairs(trial.templates, benchmark.subjects, MOST_LISTED, most_impostors)
    genuine = np.flatnonzero(trial.same)
    impostors = np.flatnonzero(~trial.same)
    kept = [genuine[_sample(len(genuine), MOST_LISTED)], impostors[_sample(len(impostors), most_impostors)]]
    return PairSample(trial.where(np.concatenate(kept)), len(genuine), len(impostors))


def sample_all_pairs(
    templates: np.ndarray, identities: np.ndarray, most_genuine: int, most_impostors: int
) -> PairSample:
    """Return pairs among these templates, where template t has the identity `identities[t]`."""
    ordered = templates[np.argsort(identities[templates], kind="stable")].astype(np.int32)
    # In this order, the later templates up to the end of its identity are a template's mates.
    end_of_identity = np.searchsorted(identities[ordered], identities[ordered], "right")
    mate_counts = end_of_identity - np.arange(1, len(ordered) + 1)
    other_counts = len(ordered) - end_of_identity

    def pairs_with_run(counts: np.ndarray, end: np.ndarray, most: int, same: bool) -> Pairs:
        """Pair template i with the `counts[i]` templates before position `end[i]`."""
        pairs_so_far = np.cumsum(counts)
        numbers = _sample(int(pairs_so_far[-1]), most)
        first = np.searchsorted(pairs_so_far, numbers, "right")
        second = (end - pairs_so_far)[first] + numbers
        return Pairs(ordered[first], ordered[second], np.full(len(numbers), same))

    genuine = pairs_with_run(mate_counts, end_of_identity, most_genuine, same=True)
    impostors = pairs_with_run(other_counts, np.full(len(ordered), len(ordered)), most_impostors, same=False)
    return PairSample(Pairs.join([genuine, impostors]), int(mate_counts.sum()), int(other_counts.sum()))


def _sample(total: int, most: int) -> np.ndarray:
    """Return all the numbers below `total`, or else a random one from each of `most` equal ranges."""
    if total <= most:
        return np.arange(total)
    edges = np.linspace(0, total, most + 1).astype(np.int64)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])
