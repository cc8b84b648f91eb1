"""What an evaluation gives: a list of metrics, its JSON form, and the further data of a report."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks import Benchmark, Metric, Pairs
from vmffl.benchmarks.description import PairSample
from vmffl.embeddings.scores import Pooling, Score
from vmffl.evaluation.scorer import Scorer
from vmffl.metrics import Scores
from vmffl.metrics.bootstrap import interval

# The metrics that are logged and plotted during training. All of them are fractions.
HEADLINE_KEYS = (
    "accuracy",
    "eer",
    "vr",
    "dir",
    "tar@0.01",
    "tar@0.001",
    "rank1",
    "recall@1",
    "map@r",
    "fpir",
    "fnir",
)
# The numbers in these sections of the JSON describe a measurement, and do not judge a model.
_CONTEXT = ("threshold", "false_accepts", "false_rejects", "pairs", "faces", "crops")
_ONLY_IN_JSON = (
    "standard_error",
    "deviation",
    "genuine_pairs",
    "impostor_pairs",
    "known_probes",
    "unknown_probes",
)

_MISTAKES_SHOWN = 10  # Of each kind.
_ROC_POINTS = 200
_HISTOGRAM_BINS = 60
_HISTOGRAM_PADDING = 1e-6  # It keeps the lowest and the highest score inside the bins.

ByLevel = dict[str, float | None]  # The keys are false accept rates or ranks, as text.


class ErrorRate(TypedDict):
    """An error rate, its 95% confidence interval from `low` to `high`, and the counts behind it."""

    rate: float | None
    low: float | None
    high: float | None
    errors: int
    pairs: int


class GroupFigures(TypedDict):
    """The error rates of one of the user's groups."""

    people: int
    false_match: ErrorRate
    false_non_match: ErrorRate
    too_small: bool
    false_match_with: NotRequired[dict[str, ErrorRate]]  # By the name of the other group.
    cllr: NotRequired[float | None]


class DiscardFigures(TypedDict):
    """One quality method's error-versus-discard curve, at the `threshold` for the false match rate `fmr`."""

    threshold: float
    fmr: float
    discarded: list[float]  # The fraction of the genuine pairs at which each step starts.
    fnmr: list[float]
    pauc: float


class StoredThreshold(TypedDict):
    """The threshold that was stored with the model, and its errors on the pairs that it was fitted on."""

    value: float
    score: Score
    pool: Pooling
    origin: str
    pairs: int
    false_accepts: int
    false_rejects: int


class Figures(TypedDict, total=False):
    """All results of one model on one benchmark, as a dictionary with the keys of the JSON output.

    A key is present only if it applies to the benchmark and the model. A benchmark's own metrics add further
    keys, and the JSON file also has `notes`. Rates are fractions from 0 to 1, and None means "not
    measurable". With several trials or searches, metrics are means over them and counts are totals.

    The false accept rate (FAR) is also called the false match rate (FMR). The true accept rate (TAR) is
    1 − FNMR, where FNMR is the false non-match rate.

    Attributes:
        benchmark: The title of the benchmark.
        score: The score that compared the templates.
        pool: The pooling that combined the faces of each template.
        faces: The number of faces.
        accuracy: The mean accuracy of the folds. For a benchmark with trials and no `operating_far`, such as
            `folder`, it is the balanced accuracy. Without folds, it is cross-validated by identity, and is
            None if there are too few identities. BLUFR and the IJB benchmarks have none.
        standard_error: The standard error of the mean accuracy. None unless there are several folds.
        threshold: The mean of the thresholds of the folds, the trials or the galleries.
        operating_far: The FAR for which each trial's threshold was chosen.
        false_accepts: The number of impostor pairs that were accepted, each at the threshold of its fold or
            trial.
        false_rejects: The number of genuine pairs that were rejected, likewise.
        auc: The area under the ROC curve. The pairs of all folds form one curve.
        eer: The equal error rate.
        tar_at_far: The TAR at each FAR, with the keys `"0.1"`, `"0.01"` and so on to `"0.000001"`. A value is
            None if there are fewer than 1 / FAR impostor pairs.
        pairs: The number of pairs.
        genuine_pairs: The number of pairs of the same identity.
        impostor_pairs: The number of pairs of different identities.
        rank: The closed-set identification rate at each rank, with keys such as `"1"` and `"5"`.
        dir_at_far: The open-set detection and identification rate (DIR, or TPIR) at rank 1. The keys `"0.1"`
            and `"0.01"` are the fraction of the non-mated probes that is accepted (FPIR).
        known_probes: The number of mated probes, whose identity is in the gallery.
        unknown_probes: The number of non-mated probes.
        vr: BLUFR's verification rate: the mean TAR at FAR 0.1% minus one standard deviation.
        dir: BLUFR's identification rate: the mean of `dir_at_far` at 1% minus one standard deviation.
        recall_at: Recall@K of a retrieval benchmark, with the keys `"1"`, `"2"`, `"4"` and `"8"`.
        map_at_r: MAP@R (mean average precision at R) of a retrieval benchmark.
        fpir: In the benchmark `search`, the fraction of the non-mated probes that is accepted.
        fnir: In the benchmark `search`, the fraction of the mated probes that is not identified correctly.
        identities: In the benchmark `search`, the number of identities in each gallery.
        folds: For each fold, its `accuracy`, `threshold`, `pairs`, `false_accepts` and `false_rejects`.
        trials: For each trial of BLUFR, IJB or `folder`, its verification results, with the keys above.
        searches: For each search, its `rank`, `dir_at_far`, `known_probes` and `unknown_probes`.
        deviation: The sample standard deviation over the trials or searches, under the same keys as the
            means. The values are None if there is only one.
        intervals: The 95% confidence intervals as `[low, high]`, by metric key, such as `"tar@0.001"`.
        rejection: The error rate of the folds as the least confident pairs are rejected. `rejected` lists the
            rejected fractions, from 0 to 0.5. `kappa` and `norm`, where available, list the error rates for
            rejection by κ and by feature norm, and `chance` for random rejection.
        edc: The error-versus-discard curve of κ, of the feature norm and of each method in the `quality`
            file, by name. Each has the `threshold` for the false match rate `fmr`, the lists `discarded` and
            `fnmr`, and `pauc`, the area up to 20% discarded.
        cllr: The log-likelihood-ratio cost in bits, for a model with a likelihood ratio.
        min_cllr: The Cllr after the best monotonic recalibration on these pairs.
        unsure: The fraction of the pairs that `verify` would report as unsure, for a model with a likelihood
            ratio.
        calibration_overlap: The name of the data on which the likelihood ratio was fitted, if it is known to
            share identities with the benchmark.
        groups: The results at `threshold` of each group of RFW or of the `groups` file, by name: `people`
            (the number of identities), `false_match`, `false_non_match`, `too_small` (fewer than 30
            identities, or fewer than 100 pairs of either kind) and, where they apply, `cllr` and
            `false_match_with` (the FMR with each other group). Each error rate has `rate`, the 95% confidence
            interval `low` and `high`, `errors` and `pairs`.
        accuracy_by_group: The mean accuracy of each group's folds, for a benchmark such as RFW.
        group_deviation: The sample standard deviation of those accuracies.
        crops: For a model, the number of faces cropped in each way, with the keys `"detected"`,
            `"already aligned"`, `"given landmarks"`, `"given box"`, `"no face"` and `"resized"`. Ways that
            were not used are omitted.
        stored_threshold: The threshold that `store_threshold` stored: its `value`, `score`, `pool` and
            `origin`, the number of `pairs` on which it was fitted, and its `false_accepts` and
            `false_rejects` on those pairs.
    """

    benchmark: str
    score: Score
    pool: Pooling
    faces: int
    accuracy: float | None
    standard_error: float | None
    threshold: float
    operating_far: float
    false_accepts: int
    false_rejects: int
    auc: float
    eer: float
    tar_at_far: ByLevel
    pairs: int
    genuine_pairs: int
    impostor_pairs: int
    rank: ByLevel
    dir_at_far: ByLevel
    known_probes: int
    unknown_probes: int
    vr: float | None
    dir: float | None
    recall_at: ByLevel
    map_at_r: float
    fpir: float
    fnir: float | None
    identities: int
    folds: list["Figures"]
    trials: list["Figures"]
    searches: list["Figures"]
    deviation: dict[str, float | ByLevel | None]
    intervals: dict[str, list[float]]
    rejection: dict[str, list[float]]
    edc: dict[str, DiscardFigures]
    cllr: float
    min_cllr: float
    unsure: float
    calibration_overlap: str
    groups: dict[str, GroupFigures]
    accuracy_by_group: dict[str, float]
    group_deviation: float | None
    crops: dict[str, int]
    stored_threshold: StoredThreshold


@dataclass(frozen=True)
class Mistake:
    """A pair that was decided wrongly."""

    same: bool  # Whether the pair is genuine.
    score: float
    faces: tuple[int, int]  # The first face of each template.
    kappa: tuple[float, float] | None


@dataclass
class Details:
    """The data of a result that a report shows in addition to its tables.

    Attributes:
        rocs: The FARs (FMR) and TARs (1 − FNMR) of each trial.
        histogram: The bins' edges, and the fractions of the first trial's genuine and impostor pairs in them.
        threshold: The threshold at which the mistakes were made.
        cmc: The identification rate at each rank, from rank 1.
        mistakes: The worst false accepts and false rejects.
        faces: The faces of the mistakes by index, with their files if they have any.
    """

    rocs: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    histogram: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
    threshold: float | None = None
    cmc: np.ndarray | None = None
    mistakes: list[Mistake] = field(default_factory=list)
    faces: dict[int, Face] = field(default_factory=dict)

    def add_roc(self, scores: Scores) -> None:
        """Add a trial's ROC and, if it is the first, its histogram."""
        false_accepts = np.unique(np.geomspace(1, scores.impostors, _ROC_POINTS).round())
        fars = false_accepts / scores.impostors
        self.rocs.append((fars, np.array([scores.tar_at_far(far) for far in fars])))
        if self.histogram is None:
            self.histogram = _histogram(scores)

    def add_mistakes(self, scorer: Scorer, pairs: Pairs, thresholds: np.ndarray | float) -> None:
        """Add the wrong decisions of each kind that are furthest from their threshold."""
        self.threshold = float(np.mean(thresholds))
        scores = scorer.pairs(pairs)
        margins = scores - thresholds
        is_wrong = (margins >= 0) != pairs.same
        kappa = scorer.templates.kappa
        benchmark = scorer.benchmark
        first_faces = benchmark.first_faces() if benchmark.faces else np.arange(len(scorer.templates))
        for same in (False, True):
            wrong = np.flatnonzero(is_wrong & (pairs.same == same))
            worst_first = wrong[np.argsort(-np.abs(margins[wrong]), kind="stable")]
            for index in worst_first[:_MISTAKES_SHOWN]:
                left = pairs.left[index]
                right = pairs.right[index]
                faces = (int(first_faces[left]), int(first_faces[right]))
                both_kappas = None if kappa is None else (float(kappa[left]), float(kappa[right]))
                self.mistakes.append(Mistake(same, float(scores[index]), faces, both_kappas))


def _histogram(scores: Scores) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    lowest = float(min(scores.genuine[0], scores.sample[0]))
    highest = float(max(scores.genuine[-1], scores.top[-1]))
    edges = np.linspace(lowest - _HISTOGRAM_PADDING, highest + _HISTOGRAM_PADDING, _HISTOGRAM_BINS + 1)
    genuine = -np.diff(scores.true_accepts(edges))
    impostor = -np.diff(scores.false_accepts(edges))
    return edges, genuine / len(scores.genuine), impostor / scores.impostors


@dataclass(frozen=True)
class Evidence:
    """A benchmark's pairs, and the log₁₀ likelihood ratio of each."""

    sample: PairSample
    log10_lr: np.ndarray


@dataclass
class Result:
    """The result of one model on one benchmark.

    Attributes:
        benchmark: The benchmark that was run.
        metrics: All metrics with their values and confidence intervals, by key, such as `tar@0.001`.
        context: The threshold and the counts that a table shows below the metrics, by key.
        parts: Under `"folds"`, `"trials"` or `"searches"`, the metrics and counts of each of those.
        figures: All values, with the keys of the JSON output.
        notes: Warnings and remarks that are needed to interpret the values.
        scorer: Computes the model's scores for any pairs, trial or search of the benchmark, as
            `vmffl.benchmarks.Scoring` describes.
        details: The curves and the worst pairs for a report, or None if they were not requested.
        label: The model's name in tables.
        evidence: The pairs with their log₁₀ likelihood ratios, or None if these were not computed. They need
            a model with a likelihood ratio.
    """

    benchmark: Benchmark
    metrics: dict[str, Metric] = field(repr=False)
    context: dict[str, Metric] = field(repr=False)
    parts: dict[str, list[list[Metric]]] = field(repr=False)
    figures: Figures
    notes: list[str]
    scorer: Scorer = field(repr=False, compare=False)
    details: Details | None = None
    label: str = ""
    evidence: Evidence | None = field(default=None, repr=False, compare=False)

    @property
    def draws(self) -> dict[str, np.ndarray]:
        """The `draws` of each metric that was resampled, by key. It is empty if there was no bootstrap."""
        return {key: metric.draws for key, metric in self.metrics.items() if metric.draws is not None}

    def headline(self) -> dict[str, float | None]:
        """Return the main metrics, which validation logs during training.

        Returns:
            The values by key: those of `accuracy`, `eer`, `vr`, `dir`, `tar@0.01`, `tar@0.001`, `rank1`,
            `recall@1`, `map@r`, `fpir` and `fnir` that the benchmark has, and its own metrics. None means
            "not measurable".
        """
        keys = [*HEADLINE_KEYS, *(metric.key for metric in self.benchmark.metrics)]
        return {key: self.metrics[key].value for key in keys if key in self.metrics}


@dataclass(frozen=True)
class Measurement:
    """What one step of an evaluation found. The sum of all steps becomes the `Result`.

    Attributes:
        metrics: Every single number, including thresholds and counts, in the order of a table.
        notes: The remarks on those numbers.
        figures: The parts of the JSON output that are not such numbers, such as curves.
        parts: As in `Result`.
    """

    metrics: list[Metric] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    figures: Figures = field(default_factory=lambda: Figures())
    parts: dict[str, list[list[Metric]]] = field(default_factory=dict)

    def __add__(self, other: "Measurement") -> "Measurement":
        return Measurement(
            self.metrics + other.metrics,
            self.notes + other.notes,
            self.figures | other.figures,
            self.parts | other.parts,
        )

    @property
    def threshold(self) -> float | None:
        """The threshold at which errors were counted, or None if no pairs were decided."""
        return {metric.key: metric.value for metric in self.metrics}.get("threshold")

    def as_result(
        self, scorer: Scorer, details: Details | None, label: str = "", evidence: Evidence | None = None
    ) -> Result:
        """Give the resampled metrics their confidence intervals, and serialise everything."""
        numbers = [
            number
            if number.draws is None or number.interval
            else replace(number, interval=interval(number.draws))
            for number in self.metrics
        ]
        numbers.sort(key=lambda number: number.json_path[0] == "edc")  # Quality methods end a table.
        by_key = {number.key: number for number in numbers}
        context = {key: number for key, number in by_key.items() if number.json_path[0] in _CONTEXT}
        metrics = {
            key: number
            for key, number in by_key.items()
            if number.json_path[0] not in (*_CONTEXT, *_ONLY_IN_JSON)
        }

        figures = Figures(benchmark=scorer.benchmark.title, score=scorer.score, pool=scorer.pooling)
        parts = {kind: [_nested(part) for part in of_kind] for kind, of_kind in self.parts.items()}
        figures |= cast(Figures, _nested(numbers) | parts) | self.figures
        if any(metric.interval or metric.draws is not None for metric in metrics.values()):
            figures["intervals"] = {
                key: list(metric.interval) for key, metric in metrics.items() if metric.interval
            }
        notes = list(dict.fromkeys(self.notes))  # Every trial may have added the same note.
        return Result(
            scorer.benchmark, metrics, context, self.parts, figures, notes, scorer, details, label, evidence
        )


def count(key: str, value: int) -> Metric:
    """Return a count, such as `false_accepts`, in the form of a metric."""
    return Metric(key, key.replace("_", " "), value, format=",")


def _nested(metrics: Iterable[Metric]) -> dict[str, Any]:
    """Return the value of each metric at its `json_path`."""
    values: dict[str, Any] = {}
    for metric in metrics:
        *sections, last = metric.json_path
        section = values
        for key in sections:
            section = section.setdefault(key, {})
        section[last] = metric.value
    return values
