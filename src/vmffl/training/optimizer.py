"""The schedule, and an optimiser step that skips bad gradients without asking the host."""

import math
from collections.abc import Iterator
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


def _groups_without(objective: Objective, others: set[nn.Parameter], rate: float) -> list[dict[str, Any]]:
    groups = parameter_groups(objective, lr=rate)
    groups[0]["params"] = [p for p in groups[0]["params"] if p.requires_grad and p not in others]
    return groups


def _sampled_classes(objective: Objective) -> list[nn.Parameter]:
    shard = objective.shard
    return [shard.weight] if shard is not None and shard.sample_rate < 1 else []


def _sgd_or_adamw(objective: Objective, settings: OptimSettings) -> list[torch.optim.Optimizer]:
    sampled = _sampled_classes(objective)
    rate, momentum, decay = settings.lr, settings.momentum, settings.weight_decay
    groups = _groups_without(objective, set(sampled), rate)
    if settings.name == "adamw":
        return [torch.optim.AdamW(groups, rate, (momentum, 0.999), weight_decay=decay, fused=True)]
    dense = torch.optim.SGD(groups, rate, momentum, weight_decay=decay, fused=True)
    return [dense, SparseRowSGD(sampled, rate, momentum, decay)] if sampled else [dense]


def _with_muon(objective: Objective, settings: OptimSettings) -> list[torch.optim.Optimizer]:
    """Muon for the network's layers. AdamW for the loss and, without decay, for biases, scales and slopes."""
    trained = [parameter for parameter in objective.network.parameters() if parameter.requires_grad]
    rate, momentum, decay = settings.lr, settings.momentum, settings.weight_decay
    sampled = _sampled_classes(objective)
    groups = _groups_without(objective, {*trained, *sampled}, _ADAMW_SHARE * rate)
    groups.append({"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0})
    return [
        Muon([p for p in trained if p.dim() > 1], rate, momentum, decay),
        torch.optim.AdamW(groups, _ADAMW_SHARE * rate, (momentum, 0.999), weight_decay=decay, fused=True),
        # A decoupled decay would be far too strong as SGD's, and the rows' lengths do not matter.
        *([SparseRowSGD(sampled, rate, momentum)] if sampled else []),
    ]


class Optimizer:
    """SGD, AdamW or Muon. It scales fp16 losses itself: GradScaler would let class shards disagree."""

    def __init__(
        self, objective: Objective, settings: OptimSettings, world: World, dtype: torch.dtype
    ) -> None:
        self._objective, self._world = objective, world
        self._optimizers = (_with_muon if settings.name == "muon" else _sgd_or_adamw)(objective, settings)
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
