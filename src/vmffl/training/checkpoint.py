"""Checkpoints. Class shards are joined when saved, so any number of processes can resume one."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vmffl.errors import InputError
from vmffl.model.tensor_file import read_tensors, write_tensors
from vmffl.optim.average import WeightAverage
from vmffl.training.config import TrainConfig
from vmffl.training.step import Stepper
from vmffl.training.world import World

_CLASS_ROWS = ("objective/loss.weight", "optimizer/loss.weight/")
# What may differ on resuming: where things are, how the work is divided, and for how long it goes on.
_FREE_KEYS = (
    *("output", "init", "run", "validation", "loss.shard"),
    *("optim.accumulate", "optim.epochs", "optim.max_steps"),
    *("data.root", "data.list", "data.include", "data.exclude", "data.cache", "data.workers"),
)


def _is_sharded(stepper: Stepper, name: str, tensor: Tensor) -> bool:
    return stepper.objective.shard is not None and name.startswith(_CLASS_ROWS) and tensor.dim() == 2


def save_checkpoint(
    path: Path, stepper: Stepper, average: WeightAverage | None, world: World, progress: dict[str, Any]
) -> bool:
    """Write it, unless a number in it is not finite. Every process must call this."""
    tensors = {f"objective/{name}": tensor for name, tensor in stepper.objective.state_dict().items()}
    tensors |= {f"counters/{name}": tensor for name, tensor in stepper.optimizer.counters.items()}
    if average is not None:
        tensors |= {f"average/{name}": tensor for name, tensor in average.network.state_dict().items()}
    for name, _, state in stepper.optimizer.states():
        tensors |= {f"optimizer/{name}/{key}": tensor for key, tensor in state.items()}
    if world.any(not torch.stack([tensor.sum().float() for tensor in tensors.values()]).isfinite().all()):
        return False
    if (shard := stepper.objective.shard) is not None and world.size > 1:
        for name in sorted(tensors):
            if _is_sharded(stepper, name, tensors[name]):
                tensors[name] = world.concatenate_on_first(tensors[name], shard.num_classes)
    if world.is_first:
        write_tensors(path, "checkpoint", tensors, progress)
    return True


def load_checkpoint(
    path: Path, stepper: Stepper, average: WeightAverage | None, data_fingerprint: str
) -> dict[str, Any]:
    """Restore the state, after checking that it is this run's, and return the saved progress."""
    tensors, progress = read_tensors(path, "checkpoint")
    if progress["data"] != data_fingerprint:
        raise InputError(
            f"cannot resume {path}: the people or their photographs have changed. Put back those of "
            f"{path.parent / 'people.txt'}, or start a new run with another --output"
        )
    if (shard := stepper.objective.shard) is not None:
        tensors = {
            name: t[shard.classes] if _is_sharded(stepper, name, t) else t for name, t in tensors.items()
        }

    def under(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}

    try:
        stepper.objective.load_state_dict(under("objective/"))
    except RuntimeError:
        raise InputError(
            f"cannot resume {path}: its weights do not fit; has a plugin's network or loss changed?"
        ) from None
    if average is not None:
        average.network.load_state_dict(under("average/"))
    for name, value in under("counters/").items():
        stepper.optimizer.counters[name].copy_(value)
    for name, parameter, state in stepper.optimizer.states():
        for key, value in under(f"optimizer/{name}/").items():
            # Fused optimisers need a state laid out in memory as its parameter is.
            like = parameter if value.shape == parameter.shape else value
            state[key] = torch.empty_like(like, device=parameter.device).copy_(value)
    return progress


def read_progress(path: Path, config: TrainConfig) -> dict[str, Any]:
    """A checkpoint's header, once it is seen to be of a run with this config."""
    progress = read_tensors(path, "checkpoint", header_only=True)[1]
    if changed := config.changes_since(progress["config"], _FREE_KEYS):
        raise InputError(
            f"cannot resume {path}: {'; '.join(changed)}. Resume with --config "
            f"{path.parent / 'config.yaml'} and without those changes, or start a new run with another "
            "--output"
        )
    return progress
