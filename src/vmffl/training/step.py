"""One training step, and this process's share of its batch. Nothing in it waits for the device."""

import logging
import warnings
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vmffl.data.augment import augment
from vmffl.data.loading import BatchSampler, StepBatches
from vmffl.devices.hardware import choose_dtype
from vmffl.devices.processes import ALONE, Team, share
from vmffl.devices.torch_internals import NormWithStatistics, copy_each
from vmffl.model.preprocessing import to_input
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.training.objective import Objective
from vmffl.training.optimizer import Optimizer, WeightAverage
from vmffl.vmf import split_direction

logger = logging.getLogger(__name__)

_MODE_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward pass in one process."""

    pixels: Tensor  # (N, H, W, C) uint8
    labels: Tensor  # (N,)
    draws: Tensor  # The random numbers for each image's augmentation.
    sizes: list[int]  # Every process's N in this forward pass, by rank.
    targets: Tensor | None = None  # (N, d): the teacher's embeddings, if the run has a teacher.


class Batches:
    """The micro-batches of every step, for this process.

    A batch is divided first among the gradient accumulation steps, and each part then among the processes.
    """

    def __init__(
        self, data: TrainingData, config: TrainConfig, device: torch.device, team: Team = ALONE
    ) -> None:
        faces = data.train
        self.sampler = BatchSampler(
            faces.labels, config.optim.batch_size, config.seed, config.data.balance, config.data.per_person
        )
        self._device = device
        self._rank = team.rank
        self._workers = config.data.workers_on(device)

        self._sizes: list[list[int]] = []  # By accumulation step, then by rank.
        own_positions = []
        for positions in _divide(np.arange(self.sampler.batch_size), config.optim.accumulate):
            positions_by_rank = _divide(positions, team.size)
            self._sizes.append([len(part) for part in positions_by_rank])
            own_positions.append(positions_by_rank[team.rank])
        self.smallest_micro_batch = min(min(sizes) for sizes in self._sizes)
        self._source = StepBatches(
            data.crops,
            faces.indices,
            faces.labels,
            self.sampler,
            np.concatenate(own_positions),
            config.seed,
            data.targets,
        )

    def steps(self, first: int, stop: int) -> Generator[list[MicroBatch], None, None]:
        """Yield the micro-batches of each step in `range(first, stop)`."""
        own_sizes = [sizes[self._rank] for sizes in self._sizes]
        for tensors in self._source.load(range(first, stop), self._workers, self._device):
            parts = zip(self._sizes, *(tensor.split(own_sizes) for tensor in tensors), strict=True)
            yield [
                MicroBatch(pixels, labels, draws, sizes, *targets)
                for sizes, pixels, labels, draws, *targets in parts
            ]


def _divide(positions: np.ndarray, parts: int) -> list[np.ndarray]:
    return [positions[share(len(positions), index, parts)] for index in range(parts)]


class Stepper:
    """Trains an objective on one batch each time that it is called. It holds all that training changes."""

    def __init__(
        self,
        objective: Objective,
        config: TrainConfig,
        device: torch.device,
        team: Team = ALONE,
        average: WeightAverage | None = None,
    ) -> None:
        self.objective = objective
        self.device = device
        self.team = team
        self.average = average
        self.dtype = choose_dtype(config.run.precision, device)
        self._augment = config.augment
        self._layout = objective.layout if config.run.channels_last else torch.contiguous_format
        objective.to(device, memory_format=self._layout)  # type: ignore[call-overload]
        self.optimizer = Optimizer(objective, config.optim, device, self.dtype, team)

        self._replicated: nn.Module = _Replicated(objective.replicated)
        if team.is_connected and any(parameter.requires_grad for parameter in self._replicated.parameters()):
            # Without broadcast buffers, a forward pass on one process alone waits for no other.
            # Newer versions of torch warn about `broadcast_buffers`, but its successor is not in torch 2.9.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._replicated = DistributedDataParallel(
                    self._replicated,
                    broadcast_buffers=False,
                    find_unused_parameters=not config.has_only_built_in_parts,
                )
        mode = _compile_mode(config)
        self._run = torch.compile(self.forward, mode=mode) if mode else self.forward
        self._last_features = torch.zeros(1, 1)
        self._statistics = _RunningStatistics(objective)

    def __call__(self, micro_batches: list[MicroBatch], learning_rate_factor: float) -> Tensor:
        """Train on the micro-batches of one batch, at `learning_rate_factor` times the learning rate.

        The mean of the result over the processes is the batch's mean loss.
        """
        is_compiled = self._run != self.forward
        if is_compiled:
            torch.compiler.cudagraph_mark_step_begin()
        self._statistics.remember()
        loss = self._accumulate(micro_batches)
        skipped = self.optimizer.step(learning_rate_factor, loss)
        self._statistics.restore_if(skipped)
        if self.average is not None:
            self.average.update()
        return loss

    def _accumulate(self, micro_batches: list[MicroBatch]) -> Tensor:
        """Leave the gradient of the whole batch's mean loss on every parameter, and return the loss."""
        self.objective.train()
        replicated = self._replicated
        batch_size = sum(sum(batch.sizes) for batch in micro_batches)
        losses = []
        for batch in micro_batches:
            exchange: AbstractContextManager[None] = nullcontext()
            if isinstance(replicated, DistributedDataParallel) and batch is not micro_batches[-1]:
                exchange = replicated.no_sync()  # Gradients are exchanged only after the last micro-batch.
            with exchange:
                loss, self._last_features = replicated(
                    self._run, batch.pixels, batch.labels, batch.draws, batch.sizes, batch.targets
                )
                loss = self.objective.summed(loss, batch.sizes, self.team.rank) / batch_size
                self.optimizer.backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def forward(
        self, pixels: Tensor, labels: Tensor, draws: Tensor, sizes: list[int], targets: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Augment the images, and return the loss and the features. `run.compile` makes one graph of this."""
        images = augment(to_input(pixels), draws, self._augment).contiguous(memory_format=self._layout)
        is_mixed_precision = self.dtype != torch.float32
        # Inside another autocast block, the cache would keep the first step's weights for ever.
        with torch.autocast(self.device.type, self.dtype, is_mixed_precision, cache_enabled=False):
            loss, features = self.objective(images, labels, sizes, targets)
        return loss, features.detach()

    def resultant_length(self) -> float:
        """Return the last features' mean resultant length: near 0 when spread out, and 1 when collapsed."""
        directions, _ = split_direction(self._last_features)
        return float(directions.mean(0).norm())


class _Replicated(nn.ModuleList):
    """The modules that every process holds whole, as one module for DDP, which must see the forward pass."""

    def forward(self, run: Callable[..., tuple[Tensor, Tensor]], *arguments: object) -> tuple[Tensor, Tensor]:
        """Return `run(*arguments)`, which uses these modules."""
        return run(*arguments)


class _RunningStatistics:
    """Batch norm's running statistics, which a skipped step would otherwise leave overflowed."""

    def __init__(self, module: nn.Module) -> None:
        self._buffers: list[Tensor] = []
        for layer in module.modules():
            if isinstance(layer, NormWithStatistics):
                statistics = layer.running_mean, layer.running_var
                self._buffers += [buffer for buffer in statistics if buffer is not None]

    def remember(self) -> None:
        """Keep a copy of the statistics as they are now."""
        if self._buffers:
            self._remembered = torch.cat(self._buffers)

    def restore_if(self, skipped: Tensor) -> None:
        """Put the copy back if the boolean tensor `skipped` is true."""
        if self._buffers:
            kept = torch.where(skipped, self._remembered, torch.cat(self._buffers))
            lengths = [len(buffer) for buffer in self._buffers]
            copy_each(self._buffers, list(kept.split(lengths)))


def _compile_mode(config: TrainConfig) -> str | None:
    """Return the mode for `torch.compile`, or None if the step is not compiled."""
    mode = config.run.compile
    if mode is False:
        return None
    # A CUDA graph's next replay would overwrite the gradients that accumulation must add up.
    if mode in _MODE_WITHOUT_CUDA_GRAPHS and config.optim.accumulate > 1:
        logger.warning(
            f"run.compile={mode} cannot use CUDA graphs with gradient accumulation (optim.accumulate), "
            "so the step is compiled without them"
        )
        return _MODE_WITHOUT_CUDA_GRAPHS[mode]
    return mode
