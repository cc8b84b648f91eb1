"""The schedule, and an optimiser step that skips bad gradients without asking the host."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vmffl.losses import Muon, SparseRowSGD, parameter_groups
from vmffl.training.config import OptimSettings
from vmffl.training.objective import Objective
from vmffl.training.world import World

_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**14, 2000
_ADAMW_SHARE = 1 / 6  # of Muon's rate


def rate_factor(settings: OptimSettings, step: int, steps_per_epoch: int) -> float:
    """The share of the learning rate at a step, counted from 0."""
    warmup, total = settings.warmup_epochs * steps_per_epoch, settings.epochs * steps_per_epoch
    if step < warmup:
        return min(1, (step + 1) / warmup)
    if settings.schedule == "cosine":
        return 0.5 * (1 + math.cos(math.pi * (step - warmup) / (total - warmup)))
    return 0.1 ** sum(step >= epoch * steps_per_epoch for epoch in settings.milestones)


def _create_optimizers(objective: Objective, settings: OptimSettings) -> list[torch.optim.Optimizer]:
    """Muon takes the network's layers alone, and leaves the rest to AdamW. Sampled classes learn by SGD."""
    rate, momentum, decay = settings.lr, settings.momentum, settings.weight_decay
    shard = objective.shard
    sampled = [shard.weight] if shard is not None and shard.sample_rate < 1 else []

    def groups_without(others: list[nn.Parameter], lr: float) -> list[dict[str, Any]]:
        groups, taken = parameter_groups(objective, lr=lr), {*others, *sampled}
        groups[0]["params"] = [p for p in groups[0]["params"] if p.requires_grad and p not in taken]
        return groups

    adamw = partial(torch.optim.AdamW, betas=(momentum, 0.999), weight_decay=decay, fused=True)
    optimizers: list[torch.optim.Optimizer]
    if settings.name == "sgd":
        optimizers = [
            torch.optim.SGD(groups_without([], rate), rate, momentum, weight_decay=decay, fused=True)
        ]
    elif settings.name == "adamw":
        optimizers = [adamw(groups_without([], rate), rate)]
    else:
        network = [p for p in objective.network.parameters() if p.requires_grad]
        vectors = {"params": [p for p in network if p.dim() == 1], "weight_decay": 0.0}
        optimizers = [
            Muon([p for p in network if p.dim() > 1], rate, momentum, decay),
            adamw([*groups_without(network, _ADAMW_SHARE * rate), vectors], _ADAMW_SHARE * rate),
        ]
    if sampled:
        # A decoupled decay would be far too strong as SGD's, and the rows' lengths do not matter.
        optimizers.append(SparseRowSGD(sampled, rate, momentum, decay if settings.name == "sgd" else 0))
    return optimizers


class Optimizer:
    """SGD, AdamW or Muon. It scales fp16 losses itself: GradScaler would let class shards disagree."""

    def __init__(
        self, objective: Objective, settings: OptimSettings, world: World, dtype: torch.dtype
    ) -> None:
        self._objective, self._world = objective, world
        self._optimizers = _create_optimizers(objective, settings)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["initial_lr"] = group["lr"]
        if settings.name == "sgd":  # fused SGD would leave these as garbage if it skipped the first step
            for _, parameter, state in self.states():
                state["momentum_buffer"] = torch.zeros_like(parameter)
        self._scales_loss = dtype == torch.float16
        self.counters = {
            "loss_scale": torch.tensor(_FIRST_SCALE if self._scales_loss else 1.0, device=world.device),
            "good_steps": torch.zeros((), device=world.device),  # in a row, as are the bad ones
            "bad_steps": torch.zeros((), device=world.device),
        }

    def states(self) -> Iterator[tuple[str, nn.Parameter, dict[str, Tensor]]]:
        """Each trained parameter's name, the parameter, and the optimiser's state for it."""
        names = {parameter: name for name, parameter in self._objective.named_parameters()}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                yield from ((names[p], p, optimizer.state[p]) for p in group["params"])

    def backward(self, loss: Tensor) -> None:
        (loss * self.counters["loss_scale"] if self._scales_loss else loss).backward()

    def step(self, factor: float, loss: Tensor) -> None:
        """Update at `factor` times the rate, unless the loss or a gradient is anywhere not finite."""
        grads = [p.grad for p in self._objective.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm([g._values() if g.is_sparse else g for g in grads])
        is_bad = ~self._world.sum(norm + loss).isfinite()
        scale, good, bad = self.counters.values()
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * factor
            optimizer.found_inf = is_bad.float()  # type: ignore[attr-defined]
            optimizer.grad_scale = scale if self._scales_loss else None  # type: ignore[attr-defined]
            optimizer.step()
            optimizer.zero_grad()
        bad.add_(1).mul_(is_bad)
        good.add_(1).mul_(~is_bad)
        if self._scales_loss:
            scale.mul_(torch.where(is_bad, 0.5, torch.where(good % _GROWTH_INTERVAL == 0, 2.0, 1.0)))
