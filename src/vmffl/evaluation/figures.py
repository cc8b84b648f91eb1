"""The keys of `Result.figures`, which `--json` writes. Rates are fractions; None means "not measurable"."""

from typing import NotRequired, TypedDict

from vmffl.embeddings.scoring import Pooling, Score

ByLevel = dict[str, float | None]  # The keys are FARs or ranks, as text.


class VerificationFigures(TypedDict, total=False):
    """The 1:1 results of a fold, a trial or a whole benchmark."""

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
    """The 1:N results of a search or a whole benchmark."""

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
    false_match_with: NotRequired[dict[str, ErrorRate]]  # By each other group, of the pairs across the two.
    cllr: NotRequired[float | None]


class DiscardFigures(TypedDict):
    """One quality method's error-versus-discard curve, at the `threshold` for the false match rate `fmr`."""

    threshold: float
    fmr: float
    discarded: list[float]  # The share of the genuine pairs at which each step starts.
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
    """All results of one model on one benchmark. The benchmark's own metrics add their keys to these."""

    benchmark: str
    score: Score
    pool: Pooling
    faces: int
    operating_far: float
    vr: float | None  # `vr` and `dir` are BLUFR's: the mean minus one standard deviation.
    dir: float | None
    folds: list[VerificationFigures]
    trials: list[VerificationFigures]
    searches: list[SearchFigures]
    deviation: dict[str, float | ByLevel | None]  # Over the trials or searches, under the keys of the means.
    rejection: dict[str, list[float]]
    edc: dict[str, DiscardFigures]  # By quality method.
    cllr: float  # This and the next two are for a model with a likelihood ratio.
    min_cllr: float
    unsure: float
    calibration_overlap: str  # The data that the ratio was fitted on, if it is known to share identities.
    crops: dict[str, int]
    stored_threshold: StoredThreshold
    intervals: dict[str, list[float]]  # The 95% confidence intervals, by metric key.
    groups: dict[str, GroupFigures]
    accuracy_by_group: dict[str, float]  # For a benchmark whose folds are in groups.
    group_deviation: float | None  # The sample standard deviation of those accuracies.
    recall_at: ByLevel
    map_at_r: float
