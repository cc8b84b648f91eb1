"""A run's checkpoint: its tensors, and a header that says how far the run has come and with what."""

from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor

from vmffl.devices.processes import Team, share
from vmffl.errors import InputError, setting
from vmffl.model import FaceModel
from vmffl.model.card import TeacherLink
from vmffl.model.files import read_tensors, write_tensors
from vmffl.training.config import TrainConfig
from vmffl.training.optimizer import is_finite
from vmffl.training.step import Stepper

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


class StoredBest(TypedDict):
    """The best value of the metric that `validation.best` names, and its step."""

    key: str
    value: float | None
    step: int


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


def with_detector_of(path: Path, config: TrainConfig) -> TrainConfig:
    """Return the config with the face detector of this checkpoint's run."""
    _, progress = read_tensors(path, "checkpoint", header_only=True)
    detector = progress["config"]["model"]["crop"].get("detector", "mtcnn")  # The first format had no other.
    return config.model_copy(update={"model": config.model.with_crop(detector=detector)})


def read_progress(path: Path, config: TrainConfig, teacher: FaceModel | None) -> Progress:
    """Return a checkpoint's header, after checking that its run had this config and this teacher."""
    _, progress = read_tensors(path, "checkpoint", header_only=True)
    if changed := config.changes_since(progress["config"], _FREE_KEYS):
        raise InputError(
            f"cannot resume {path}: the config has changed ({'; '.join(changed)}). "
            f"Resume with {path.parent / 'config.yaml'} as the config and without those changes, "
            f"or start a new run with another {setting('output')}"
        )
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
            f"from its weights, start a new run with init={path.parent} and another {setting('output')}"
        )
    return progress


class Checkpoint:
    """Saves and restores a stepper's state.

    The file has all rows of a local parameter, so any number of processes can resume it.
    """

    def __init__(self, path: Path, stepper: Stepper) -> None:
        self._path = path
        self._stepper = stepper
        self._team = stepper.team
        local = set(stepper.objective.local_parameters)
        self._local_names = [name for name, tensor in stepper.objective.named_parameters() if tensor in local]
        # Infinities that were there before training, as in an attention mask, are no sign of divergence.
        self._non_finite_at_start = self._non_finite_names()

    def has_diverged(self) -> bool:
        """Return whether training has left an infinity or a NaN in any process. Every one must call this."""
        return self._team.any(bool(self._non_finite_names() - self._non_finite_at_start))

    def save(self, progress: Progress) -> None:
        """Write the file. Every process must call this."""
        tensors = self._tensors()
        if self._team.size > 1:
            for name in sorted(tensors):  # Every process must send its rows in the same order.
                if self._is_local(name, tensors[name]):
                    tensors[name] = _concatenated_on_first(tensors[name].detach(), self._team)
        rates = {trained.name: trained.group["initial_lr"] for trained in self._stepper.optimizer.states()}
        if self._team.is_first:
            write_tensors(self._path, "checkpoint", tensors, {**progress, "learning_rates": rates})

    def restore(self, data_fingerprint: str) -> Progress:
        """Restore the stepper, after checking that the file is this run's, and return the header."""
        path = self._path
        tensors, progress = read_tensors(path, "checkpoint")
        if progress["data"] != data_fingerprint:
            raise InputError(
                f"cannot resume {path}: the training identities or their images have changed. Restore the "
                f"data of the identities in {path.parent / 'people.txt'}, or start a new run with another "
                f"{setting('output')}"
            )
        for name in tensors:
            if self._is_local(name, tensors[name]):
                tensors[name] = tensors[name][share(len(tensors[name]), self._team.rank, self._team.size)]

        stepper = self._stepper
        try:
            stepper.objective.load_state_dict(_without_prefix("objective/", tensors))
        except RuntimeError:
            raise InputError(
                f"cannot resume {path}: its weights do not match the network or the loss. "
                "If one of them comes from a plugin, check whether the plugin has changed"
            ) from None
        if stepper.average is not None:
            stepper.average.restore(_without_prefix("average/", tensors))
        for name, value in _without_prefix("counters/", tensors).items():
            stepper.optimizer.counters[name].copy_(value)
        # With `optim.relative`, the learning rates come from the initial weights, which may be unavailable.
        rates = progress.get("learning_rates", {})
        for name, parameter, state, group in stepper.optimizer.states():
            group["initial_lr"] = rates.get(name, group["initial_lr"])
            for key, value in _without_prefix(f"optimizer/{name}/", tensors).items():
                # Fused optimisers need a state laid out in memory as its parameter is.
                like = parameter if value.shape == parameter.shape else value
                state[key] = torch.empty_like(like, device=parameter.device).copy_(value)
        return progress

    def _tensors(self) -> dict[str, Tensor]:
        stepper = self._stepper
        states = {"objective": stepper.objective.state_dict(), "counters": stepper.optimizer.counters}
        if stepper.average is not None:
            states["average"] = stepper.average.network.state_dict()
        for trained in stepper.optimizer.states():
            states[f"optimizer/{trained.name}"] = trained.state
        return {f"{part}/{key}": tensor for part, state in states.items() for key, tensor in state.items()}

    def _non_finite_names(self) -> set[str]:
        return {name for name, tensor in self._tensors().items() if not is_finite(tensor)}

    def _is_local(self, name: str, tensor: Tensor) -> bool:
        """Return whether this is a local parameter, or an optimiser's state for each row of one."""
        return tensor.dim() > 0 and any(
            name == f"objective/{local}" or name.startswith(f"optimizer/{local}/")
            for local in self._local_names
        )


def _concatenated_on_first(rows: Tensor, team: Team) -> Tensor:
    """Return every process's rows, in order, in the first one's main memory. The others get their own."""
    total = int(team.sum(torch.tensor(len(rows), device=rows.device)))
    if not team.is_first:
        dist.send(rows.contiguous(), dst=0)
        return rows
    whole = rows.new_empty(total, *rows.shape[1:], device="cpu")
    whole[: len(rows)] = rows
    for rank in range(1, team.size):
        destination = whole[share(total, rank, team.size)]
        received = torch.empty_like(destination, device=rows.device)
        dist.recv(received, src=rank)
        destination.copy_(received)
    return whole


def _without_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with the prefix, by the rest of their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
