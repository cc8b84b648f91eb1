"""The keys of `Result.figures`, which `--json` writes. Rates are fractions; None means "not measurable"."""

from typing import NotRequired, TypedDict

from vmffl.embeddings.scores import Pooling, Score

ByLevel = dict[str, float | None]  # The keys are false accept rates or ranks, as text.


class VerificationFigures(TypedDict, total=False):
    """The 1:1 results of a fold, a trial or a whole benchmark. `Figures` describes the keys."""

    accuracy: float | None
    standard_error: float | None
    threshold: float
    false_accepts: int
    false_rejects: int
    auc: float
    eer: float
    tar_at_far: ByLevel
    pairs: int
    genuine_pairs: int
    impostor_pairs: int


class SearchFigures(TypedDict, total=False):
    """The 1:N results of a search or a whole benchmark. `Figures` describes the keys."""

    rank: ByLevel
    dir_at_far: ByLevel
    known_probes: int
    unknown_probes: int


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
    """The threshold that `--store-threshold` wrote, and its errors on the pairs that it was fitted on."""

    value: float
    score: Score
    pool: Pooling
    origin: str
    pairs: int
    false_accepts: int
    false_rejects: int


class Difference(TypedDict):
    """The second model's value of a metric minus the first's, with its 95% confidence interval."""

    first: str
    second: str
    figure: str
    difference: float
    low: float
    high: float


class Figures(VerificationFigures, SearchFigures, total=False):
    """All results of one model on one benchmark, as a dictionary with the keys that `--json` writes.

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
            `folder`, it is the balanced accuracy.
        standard_error: The standard error of the mean accuracy. None unless there are several folds.
        threshold: The mean of the thresholds of the folds or trials.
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
        folds: For each fold, its `accuracy`, `threshold`, `pairs`, `false_accepts` and `false_rejects`.
        trials: For each trial, its verification results, with the same keys as above.
        searches: For each search, its `rank`, `dir_at_far`, `known_probes` and `unknown_probes`.
        deviation: The sample standard deviation over the trials or searches, under the same keys as the
            means. The values are None if there is only one.
        intervals: The 95% confidence intervals as `[low, high]`, by metric key, such as `"tar@0.001"`.
        rejection: The error rate of the folds as the least confident pairs are rejected. `rejected` lists the
            rejected fractions, from 0 to 0.5. `kappa` and `norm`, where available, list the error rates for
            rejection by κ and by feature norm, and `chance` for random rejection.
        edc: The error-versus-discard curve of each quality method, by name. Each has the `threshold` for the
            false match rate `fmr`, the lists `discarded` and `fnmr`, and `pauc`, the area up to 20%
            discarded.
        cllr: The log-likelihood-ratio cost in bits, for a model with a likelihood ratio.
        min_cllr: The Cllr after the best monotonic recalibration on these pairs.
        unsure: The fraction of the pairs that `verify` would report as unsure, for a model with a likelihood
            ratio.
        calibration_overlap: The name of the data on which the likelihood ratio was fitted, if it is known to
            share identities with the benchmark.
        groups: The results of each group at `threshold`, by name: `people` (the number of identities),
            `false_match`, `false_non_match`, `too_small` (fewer than 30 identities, or fewer than 100 pairs
            of either kind) and, where they apply, `cllr` and `false_match_with` (the FMR with each other
            group). Each error rate has `rate`, the 95% confidence interval `low` and `high`, `errors` and
            `pairs`.
        accuracy_by_group: The mean accuracy of each group's folds, for a benchmark such as RFW.
        group_deviation: The sample standard deviation of those accuracies.
        crops: The number of faces that were cropped in each way, with the keys `"detected"`,
            `"already aligned"`, `"given landmarks"`, `"given box"`, `"no face"` and `"resized"`. Ways that
            were not used are omitted.
        stored_threshold: The threshold that `--store-threshold` stored: its `value`, `score`, `pool` and
            `origin`, the number of `pairs` on which it was fitted, and its `false_accepts` and
            `false_rejects` on those pairs.
    """

    benchmark: str
    score: Score
    pool: Pooling
    faces: int
    operating_far: float
    vr: float | None
    dir: float | None
    folds: list[VerificationFigures]
    trials: list[VerificationFigures]
    searches: list[SearchFigures]
    deviation: dict[str, float | ByLevel | None]
    rejection: dict[str, list[float]]
    edc: dict[str, DiscardFigures]
    cllr: float
    min_cllr: float
    unsure: float
    calibration_overlap: str
    crops: dict[str, int]
    stored_threshold: StoredThreshold
    intervals: dict[str, list[float]]
    groups: dict[str, GroupFigures]
    accuracy_by_group: dict[str, float]
    group_deviation: float | None
    recall_at: ByLevel
    map_at_r: float
