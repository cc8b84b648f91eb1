"""The header of a checkpoint: how far a run has come, and with which config and data."""

from pathlib import Path
from typing import Any, NotRequired, TypedDict

from vmffl.errors import InputError
from vmffl.model import FaceModel
from vmffl.model.card import TeacherLink
from vmffl.model.files import read_tensors
from vmffl.training.best import StoredBest
from vmffl.training.config import TrainConfig

# These keys and sections may differ when a run is resumed.
_FREE_KEYS = (
    # Where things are, and which identities they select. The data's fingerprint checks the result.
    "output",
    "init",
    "teacher.model",  # Its signature is checked instead.
    "data.root",
    "data.list",
    "data.include",
    "data.exclude",
    # How the work is divided and monitored.
    "run",
    "validation",
    "loss.shard",
    "optim.accumulate",
    "data.cache",
    "data.workers",
    # The length of the run.
    "optim.epochs",
    "optim.max_steps",
)


class Progress(TypedDict):
    """The header's JSON. Checkpoints of older formats lack the keys that are not required."""

    step: int
    seconds: float  # Spent on steps, over every start of the run.
    warnings: list[str]
    best: NotRequired[StoredBest | None]
    is_validation_due: NotRequired[bool]  # Whether the validation of this step is still to be done.
    config: dict[str, Any]
    data: str  # The fingerprint of the training data.
    left_out: NotRequired[list[int]]  # The indices of the images that could not be used.
    teacher: NotRequired[dict[str, Any] | None]  # The student's `TeacherLink`.
    learning_rates: NotRequired[dict[str, float]]  # Before the schedule's factor, by the parameter's name.


def read_progress(path: Path, config: TrainConfig) -> Progress:
    """Return a checkpoint's header, after checking that its run had this config."""
    _, progress = read_tensors(path, "checkpoint", header_only=True)
    if changed := config.changes_since(progress["config"], _FREE_KEYS):
        raise InputError(
            f"cannot resume {path}: the config has changed ({'; '.join(changed)}). "
            f"Resume with --config {path.parent / 'config.yaml'} and without those changes, "
            "or start a new run with another --output"
        )
    return progress


def check_teacher(progress: Progress, teacher: FaceModel | None, path: Path) -> None:
    """Raise InputError unless the checkpoint at `path` was trained with this teacher, or both have none."""
    stored = progress.get("teacher")
    if stored is None:
        is_same = teacher is None
    else:
        is_same = teacher is not None and TeacherLink.parse(stored, path).is_to(teacher.signature())
    if not is_same:
        earlier = progress["config"].get("teacher", {}).get("model")
        had = f"the teacher that {earlier} contained at that time" if earlier else "no teacher"
        raise InputError(
            f"cannot resume {path}: teacher.model has changed. The run was trained with {had}. To continue "
            f"from its weights, start a new run with init={path.parent} and another --output"
        )


def may_validate_on_other_data(progress: Progress, config: TrainConfig) -> bool:
    """Return whether the benchmarks or the data have other settings than in the checkpoint's run."""
    before = progress["config"]
    now = config.model_dump(mode="json")
    has_other_benchmarks = before["validation"]["benchmarks"] != now["validation"]["benchmarks"]
    return has_other_benchmarks or before["data"] != now["data"]


def replaces_first_weights(progress: Progress | None, config: TrainConfig) -> bool:
    """Return whether there is a checkpoint with everything that the run took from its initial weights."""
    if progress is None:
        return False
    return "learning_rates" in progress or not config.optim.relative
