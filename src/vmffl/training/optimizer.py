"""The schedule, and an optimiser step that skips bad gradients without asking the host."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vmffl.devices.torch_internals import set_scaling, stored_values
from vmffl.losses import parameter_groups
from vmffl.optim import Muon, SparseRowSGD, schedules
from vmffl.training.config import OptimSettings
from vmffl.training.objective import Objective
from vmffl.training.world import World

_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**14, 2000
_SMALLEST_SIZE = 1e-3  # so that a tensor of zeros can learn
_ADAMW_SHARE = 1 / 6  # of Muon's rate


def rate_factor(settings: OptimSettings, step: int, steps_per_epoch: int) -> float:
    """The share of the learning rate at a step, counted from 0."""
    warmup = settings.warmup(steps_per_epoch)
    if step < warmup:
        return schedules.warming_up(step, warmup)
    if settings.schedule == "cosine":
        return schedules.cosine(step, warmup, settings.epochs * steps_per_epoch)
    return schedules.stepped(step, (epoch * steps_per_epoch for epoch in settings.milestones))


def _create_optimizers(objective: Objective, settings: OptimSettings) -> list[torch.optim.Optimizer]:
    """Muon takes the network's layers alone, and leaves the rest to AdamW. Sampled classes learn by SGD."""
    rate, momentum, decay = settings.lr, settings.momentum, settings.weight_decay
    shard = objective.shard
    sampled = (
        [shard.weight] if shard is not None and shard.sample_rate < 1 and shard.weight.requires_grad else []
    )

    def groups_without(others: list[nn.Parameter], lr: float) -> list[dict[str, Any]]:
        groups, taken = parameter_groups(objective, lr=lr), {*others, *sampled}
        for group in groups:
            group["params"] = [p for p in group["params"] if p.requires_grad and p not in taken]
        return groups

    adamw = partial(torch.optim.AdamW, betas=(momentum, 0.999), weight_decay=decay, fused=True)
    optimizers: list[torch.optim.Optimizer]
    if settings.name == "sgd":
        optimizers = [
            torch.optim.SGD(groups_without([], rate), rate, momentum, weight_decay=decay, fused=True)
        ]
    elif settings.relative:  # a folded graph's tensors differ in size by orders of magnitude
        network = [p for p in objective.network.parameters() if p.requires_grad]
        each = [
            {"params": [p], "lr": rate * max(p.detach().square().mean().sqrt().item(), _SMALLEST_SIZE)}
            for p in network
        ]
        optimizers = [adamw([*groups_without(network, rate), *each], rate)]
    elif settings.name == "adamw":
        optimizers = [adamw(groups_without([], rate), rate)]
    else:
        network = [p for p in objective.network.parameters() if p.requires_grad]
        vectors = {"params": [p for p in network if p.dim() <= 1], "weight_decay": 0.0}
        optimizers = [
            Muon([{"params": [p for p in network if p.dim() > 1]}], rate, momentum, decay),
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
        self._objective, self._world, self._clip = objective, world, settings.clip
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

    def step(self, factor: float, loss: Tensor) -> Tensor:
        """Update at `factor` times the rate, unless the loss or a gradient is not finite: then say so."""
        norm, loss = self._over_all_processes(loss)
        is_bad = ~(norm + loss).isfinite()
        scale, good, bad = self.counters.values()
        divisor = scale if self._scales_loss else None
        if self._clip is not None:  # the optimisers divide by this anyway, so clipping costs no pass
            divisor = torch.maximum(scale, norm.nan_to_num(0, 0) / self._clip)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * factor
            set_scaling(optimizer, divisor, is_bad.float())
            optimizer.step()
            optimizer.zero_grad()
        bad.add_(1).mul_(is_bad)
        good.add_(1).mul_(~is_bad)
        if self._scales_loss:
            scale.mul_(torch.where(is_bad, 0.5, torch.where(good % _GROWTH_INTERVAL == 0, 2.0, 1.0)))
        return is_bad

    def _over_all_processes(self, loss: Tensor) -> tuple[Tensor, Tensor]:
        """The whole gradient's norm, which counts every class shard once, and the sum of the losses."""
        shard = self._objective.shard
        own_rows = [] if shard is None else [shard.weight]
        shared = [p for p in self._objective.parameters() if all(p is not rows for rows in own_rows)]
        shared_norm, own_norm = (_gradient_norm(parameters, loss) for parameters in (shared, own_rows))
        own_squares, loss = self._world.sum(torch.stack([own_norm.square(), loss.float()]))
        return torch.hypot(shared_norm, own_squares.sqrt()), loss


def _gradient_norm(parameters: list[nn.Parameter], like: Tensor) -> Tensor:
    grads = [stored_values(p.grad) if p.grad.is_sparse else p.grad for p in parameters if p.grad is not None]
    return torch.nn.utils.get_total_norm(grads).float() if grads else like.new_zeros((), dtype=torch.float32)
