"""One training step. Nothing in it waits for the device."""

import logging
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vmffl.data.augment import augment
from vmffl.devices import choose_dtype
from vmffl.devices.torch_internals import NormWithStatistics
from vmffl.model.preprocessing import to_input
from vmffl.training.batches import MicroBatch
from vmffl.training.config import TrainConfig
from vmffl.training.objective import Objective
from vmffl.training.optimizer import Optimizer
from vmffl.training.world import World
from vmffl.vmf import split_direction

logger = logging.getLogger(__name__)


class _Shared(nn.ModuleList):
    """The modules that every process holds whole, as one for DDP, which must see the forward pass."""

    def forward(self, run: Callable[..., tuple[Tensor, Tensor]], *arguments: object) -> tuple[Tensor, Tensor]:
        return run(*arguments)


class _Statistics:
    """Batch norm's running statistics, which a skipped step would otherwise leave overflowed."""

    def __init__(self, module: nn.Module) -> None:
        layers = [layer for layer in module.modules() if isinstance(layer, NormWithStatistics)]
        self._live = [b for layer in layers for b in (layer.running_mean, layer.running_var) if b is not None]

    def remember(self) -> None:
        if self._live:
            self._before = torch.cat(self._live)

    def restore_if(self, skipped: Tensor) -> None:
        if self._live:
            kept = torch.where(skipped, self._before, torch.cat(self._live))
            torch._foreach_copy_(self._live, kept.split([len(buffer) for buffer in self._live]))


def _compile_mode(config: TrainConfig) -> str | None:
    """A CUDA graph's next replay would overwrite the gradients that a batch's passes must add up."""
    without_graphs = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
    mode = config.run.compile or None
    if mode in without_graphs and config.optim.accumulate > 1:
        logger.warning(
            f"run.compile={mode} cannot use CUDA graphs with optim.accumulate, so it compiles without"
        )
        return without_graphs[str(mode)]
    return mode


class Stepper:
    def __init__(self, objective: Objective, config: TrainConfig, world: World) -> None:
        self.objective, self._augment, self._world = objective, config.augment, world
        self.dtype = choose_dtype(config.run.precision, world.device)
        self._layout = objective.layout if config.run.channels_last else torch.contiguous_format
        objective.to(world.device, memory_format=self._layout)  # type: ignore[call-overload]
        self.optimizer = Optimizer(objective, config.optim, world, self.dtype)
        shared = [objective.network] if objective.shard is not None else [objective.network, objective.loss]
        self._shared = world.replicate(_Shared(shared), find_unused=not config.has_only_built_in_parts)
        mode = _compile_mode(config)
        self._run = torch.compile(self.forward, mode=mode) if mode else self.forward
        self._features, self._statistics = torch.zeros(1, 1), _Statistics(objective)

    def __call__(self, passes: list[MicroBatch], rate_factor: float) -> Tensor:
        """Train on one batch. The result's mean over the processes is the batch's mean loss."""
        if self._run != self.forward:
            torch.compiler.cudagraph_mark_step_begin()
        self._statistics.remember()
        loss = self.accumulate(passes)
        self._statistics.restore_if(self.optimizer.step(rate_factor, loss))
        return loss

    def accumulate(self, passes: list[MicroBatch]) -> Tensor:
        """Leave the gradient of the whole batch's mean loss on every parameter."""
        self.objective.train()
        batch_size = sum(sum(batch.sizes) for batch in passes)
        losses = []
        for batch in passes:
            can_wait = isinstance(self._shared, DistributedDataParallel) and batch is not passes[-1]
            with self._shared.no_sync() if can_wait else nullcontext():  # type: ignore[operator]
                loss = self._summed_loss(batch) / batch_size
                self.optimizer.backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def _summed_loss(self, batch: MicroBatch) -> Tensor:
        """Weighted so that DDP's average counts every face once."""
        loss, self._features = self._shared(self._run, batch.pixels, batch.labels, batch.draws, batch.sizes)
        if self.objective.shard is not None:
            return loss * sum(batch.sizes)
        return loss * (len(batch.labels) * self._world.size)

    def forward(
        self, pixels: Tensor, labels: Tensor, draws: Tensor, sizes: list[int]
    ) -> tuple[Tensor, Tensor]:
        """Augmentation, network and loss: what `run.compile` makes one graph of."""
        images = augment(to_input(pixels), draws, self._augment).contiguous(memory_format=self._layout)
        # Inside another autocast block, the cache would keep the first step's weights for ever.
        with torch.autocast(
            self._world.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False
        ):
            loss, features = self.objective(images, labels, sizes)
        return loss, features.detach()

    def resultant_length(self) -> float:
        """How alike the last batch's features point: near 0 when spread over the sphere, 1 when collapsed."""
        return float(split_direction(self._features)[0].mean(0).norm())
