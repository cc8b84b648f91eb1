"""One training step. Nothing in it waits for the device."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vmffl.devices import choose_dtype
from vmffl.training.batches import Part
from vmffl.training.config import OptimSettings, RunSettings
from vmffl.training.objective import Objective
from vmffl.training.optimizer import Optimizer
from vmffl.training.world import World
from vmffl.vmf import split_direction


class Stepper:
    def __init__(self, objective: Objective, optim: OptimSettings, run: RunSettings, world: World) -> None:
        self.objective, self._world = objective, world
        self.dtype = choose_dtype(run.precision, world.device)
        self._layout = torch.channels_last if run.channels_last else torch.contiguous_format
        if world.device.type == "cuda":
            torch.backends.cudnn.benchmark = True
        objective.to(world.device, memory_format=self._layout)  # type: ignore[call-overload]
        self.optimizer = Optimizer(objective, optim, world, self.dtype)
        network = world.replicate(objective.network)
        self._loss = objective.loss if objective.shard is not None else world.replicate(objective.loss)
        self._replicas = [
            module for module in (network, self._loss) if isinstance(module, DistributedDataParallel)
        ]
        self._network: nn.Module = torch.compile(network, mode=run.compile) if run.compile else network  # type: ignore[assignment]
        self._outputs = torch.zeros(1, 1)

    def __call__(self, parts: list[Part], rate_factor: float) -> Tensor:
        """Train on one batch. The result's mean over the processes is the batch's mean loss."""
        loss = self.accumulate(parts)
        self.optimizer.step(rate_factor, loss)
        return loss

    def accumulate(self, parts: list[Part]) -> Tensor:
        """Leave the gradient of the whole batch's mean loss on every parameter."""
        self.objective.train()
        batch_size = sum(sum(part.sizes) for part in parts)
        losses = []
        for part in parts:
            with ExitStack() as stack:
                for replica in self._replicas if part is not parts[-1] else []:
                    stack.enter_context(replica.no_sync())
                loss = self._forward(part) / batch_size
                self.optimizer.backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def _forward(self, part: Part) -> Tensor:
        """The part's summed loss, weighted so that DDP's average counts every face once."""
        with torch.autocast(self._world.device.type, self.dtype, enabled=self.dtype != torch.float32):
            outputs = self._network(part.images.contiguous(memory_format=self._layout))
            self._outputs = outputs.detach()
            if self.objective.shard is not None:
                return self._loss(outputs, part.labels, part.sizes) * sum(part.sizes)
            return self._loss(outputs, part.labels) * (len(part.labels) * self._world.size)

    def resultant_length(self) -> float:
        """How alike the last batch's features point: near 0 when spread over the sphere, 1 when collapsed."""
        return float(split_direction(self._outputs)[0].mean(0).norm())
