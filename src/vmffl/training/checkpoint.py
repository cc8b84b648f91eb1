"""Checkpoints. Class shards are joined when saved, so any number of processes can resume one."""

from pathlib import Path

import torch
from torch import Tensor

from vmffl.errors import InputError
from vmffl.model.files import read_tensors, write_tensors
from vmffl.training.optimizer import Optimizer, WeightAverage, is_finite
from vmffl.training.progress import Progress
from vmffl.training.step import Stepper
from vmffl.training.world import World

# The names of the tensors that have one row per class: the class weights, and the optimiser's state for them.
_CLASS_ROWS = ("objective/loss.weight", "optimizer/loss.weight/")


def non_finite_tensors(stepper: Stepper, average: WeightAverage | None) -> set[str]:
    """Return the names of a checkpoint's tensors that would now hold an infinity or a NaN."""
    return {name for name, tensor in _collect_tensors(stepper, average).items() if not is_finite(tensor)}


def save_checkpoint(
    path: Path, stepper: Stepper, average: WeightAverage | None, world: World, progress: Progress
) -> None:
    """Write a checkpoint. Every process must call this."""
    tensors = _collect_tensors(stepper, average)
    shard = stepper.objective.shard
    if shard is not None and world.size > 1:
        for name in sorted(tensors):  # Every process must send its rows in the same order.
            if _has_class_rows(name, tensors[name]):
                tensors[name] = world.concatenate_on_first(tensors[name], shard.num_classes)
    if world.is_first:
        write_tensors(path, "checkpoint", tensors, progress)


def load_checkpoint(
    path: Path, stepper: Stepper, average: WeightAverage | None, data_fingerprint: str
) -> Progress:
    """Restore the state, after checking that it is this run's, and return the saved progress."""
    tensors, progress = read_tensors(path, "checkpoint")
    if progress["data"] != data_fingerprint:
        raise InputError(
            f"cannot resume {path}: the training identities or their images have changed. Restore the data "
            f"of the identities in {path.parent / 'people.txt'}, or start a new run with another --output"
        )
    shard = stepper.objective.shard
    if shard is not None:
        for name in tensors:
            if _has_class_rows(name, tensors[name]):
                tensors[name] = tensors[name][shard.classes]

    try:
        stepper.objective.load_state_dict(_without_prefix("objective/", tensors))
    except RuntimeError:
        raise InputError(
            f"cannot resume {path}: its weights do not match the network or the loss. "
            "If one of them comes from a plugin, check whether the plugin has changed"
        ) from None
    if average is not None:
        average.network.load_state_dict(_without_prefix("average/", tensors))
    _restore_optimizer(stepper.optimizer, tensors)
    # With `optim.relative`, the learning rates come from the initial weights, which may be unavailable.
    stepper.optimizer.restore_learning_rates(progress.get("learning_rates", {}))
    return progress


def _collect_tensors(stepper: Stepper, average: WeightAverage | None) -> dict[str, Tensor]:
    tensors = _with_prefix("objective/", stepper.objective.state_dict())
    tensors |= _with_prefix("counters/", stepper.optimizer.counters)
    if average is not None:
        tensors |= _with_prefix("average/", average.network.state_dict())
    for trained in stepper.optimizer.states():
        tensors |= _with_prefix(f"optimizer/{trained.name}/", trained.state)
    return tensors


def _restore_optimizer(optimizer: Optimizer, tensors: dict[str, Tensor]) -> None:
    for name, value in _without_prefix("counters/", tensors).items():
        optimizer.counters[name].copy_(value)
    for name, parameter, state, _ in optimizer.states():
        for key, value in _without_prefix(f"optimizer/{name}/", tensors).items():
            # Fused optimisers need a state laid out in memory as its parameter is.
            like = parameter if value.shape == parameter.shape else value
            state[key] = torch.empty_like(like, device=parameter.device).copy_(value)


def _has_class_rows(name: str, tensor: Tensor) -> bool:
    return name.startswith(_CLASS_ROWS) and tensor.dim() == 2


def _with_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _without_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with the prefix, by the rest of their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
