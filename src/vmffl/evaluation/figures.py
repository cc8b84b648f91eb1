"""The keys of `Result.figures`, which `--json` writes. Rates are fractions; None is "not measurable"."""

from typing import Any, TypedDict

from vmffl.embeddings.scoring import Pooling, Score

ByLevel = dict[str, float | None]  # keyed by a FAR or a rank, as text


class Verification(TypedDict, total=False):
    """Of a fold, a trial or a whole benchmark."""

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


class Identification(TypedDict, total=False):
    rank: ByLevel
    dir_at_far: ByLevel
    known_probes: int
    unknown_probes: int


class Rate(TypedDict):
    rate: float | None
    low: float | None  # its 95% interval
    high: float | None
    errors: int
    pairs: int


class GroupFigures(TypedDict):
    people: int
    false_match: Rate
    false_non_match: Rate
    too_small: bool


class Difference(TypedDict):
    first: str
    second: str
    figure: str
    difference: float  # second − first
    low: float
    high: float


class Figures(Verification, Identification, total=False):
    benchmark: str
    score: Score
    pool: Pooling
    faces: int
    operating_far: float
    vr: float | None  # BLUFR's two: the mean less one deviation
    dir: float | None
    folds: list[Verification]
    trials: list[Verification]
    searches: list[Identification]
    deviation: dict[str, Any]  # over the trials or searches, under the keys of the means
    rejection: dict[str, list[float]]
    crops: dict[str, int]
    stored_threshold: dict[str, Any]
    intervals: dict[str, list[float]]  # 95%, of `accuracy` and each `tar@FAR`
    groups: dict[str, GroupFigures]
    recall_at: ByLevel
    map_at_r: float
