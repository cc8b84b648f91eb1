"""The learning rate schedule, and an optimiser step that skips bad gradients on the device."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vmffl.devices.torch_internals import set_scaling, stored_values
from vmffl.optim import schedules
from vmffl.training.config import OptimSettings
from vmffl.training.objective import Objective
from vmffl.training.torch_optimizers import create_optimizers
from vmffl.training.world import World

# An fp16 loss is multiplied by a scale, which halves after an overflow and doubles after many good steps.
_FIRST_LOSS_SCALE = 2.0**14
_GOOD_STEPS_TO_DOUBLE = 2000


def rate_factor(settings: OptimSettings, step: int, steps_per_epoch: int) -> float:
    """Return the factor for the learning rate at a step, counted from 0."""
    warmup = settings.warmup(steps_per_epoch)
    if step < warmup:
        return schedules.warming_up(step, warmup)
    if settings.schedule == "cosine":
        return schedules.cosine(step, warmup, settings.epochs * steps_per_epoch)
    if settings.schedule == "linear":
        return schedules.linear(step, warmup, settings.epochs * steps_per_epoch)
    return schedules.stepped(step, (epoch * steps_per_epoch for epoch in settings.milestones))


class ParameterState(NamedTuple):
    """A trained parameter, and what its optimiser keeps for it."""

    name: str
    parameter: nn.Parameter
    state: dict[str, Tensor]
    group: dict[str, Any]  # torch's parameter group, which has the learning rate.


class Optimizer:
    """SGD, AdamW or Muon. It scales fp16 losses itself: GradScaler would let class shards disagree."""

    def __init__(
        self, objective: Objective, settings: OptimSettings, world: World, dtype: torch.dtype
    ) -> None:
        self._objective = objective
        self._world = world
        self._clip = settings.clip
        self._clip_scope = settings.clip_scope
        self._optimizers = create_optimizers(objective, settings)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["initial_lr"] = group["lr"]
        if settings.name == "sgd":  # Fused SGD would leave these uninitialised if it skipped the first step.
            for trained in self.states():
                trained.state["momentum_buffer"] = torch.zeros_like(trained.parameter)
        self._scales_loss = dtype == torch.float16
        self.counters = {
            "loss_scale": torch.tensor(_FIRST_LOSS_SCALE if self._scales_loss else 1.0, device=world.device),
            "good_steps": torch.zeros((), device=world.device),  # In a row, as are the bad steps.
            "bad_steps": torch.zeros((), device=world.device),
        }

    def states(self) -> Iterator[ParameterState]:
        """Yield each trained parameter with its name and its state."""
        names = {parameter: name for name, parameter in self._objective.named_parameters()}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    yield ParameterState(names[parameter], parameter, optimizer.state[parameter], group)

    def learning_rates(self) -> dict[str, float]:
        """Return each trained parameter's learning rate before the schedule's factor, by its name."""
        return {trained.name: trained.group["initial_lr"] for trained in self.states()}

    def restore_learning_rates(self, rates: Mapping[str, float]) -> None:
        """Set the learning rates of the parameters that `rates` names."""
        for trained in self.states():
            if trained.name in rates:
                trained.group["initial_lr"] = rates[trained.name]

    def backward(self, loss: Tensor) -> None:
        """Add the loss's gradients, multiplied by the loss scale, to those of the parameters."""
        if self._scales_loss:
            loss = loss * self.counters["loss_scale"]
        loss.backward()

    def step(self, factor: float, loss: Tensor) -> Tensor:
        """Update at `factor` times the learning rate, unless the loss or a gradient is not finite.

        Return a boolean tensor that says whether the step was skipped.
        """
        gradient_norm, total_loss = self._over_all_processes(loss)
        is_bad = ~(gradient_norm + total_loss).isfinite()
        if self._clip is not None and self._clip_scope == "backbone":
            # The gradients still have the loss scale, so the limit needs it too.
            limit = self._clip * self.counters["loss_scale"]
            _clip_in_place(list(self._objective.network.parameters()), limit)
        divisor = self._gradient_divisor(gradient_norm)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * factor
            set_scaling(optimizer, divisor, is_bad.float())
            optimizer.step()
            optimizer.zero_grad()
        self._update_counters(is_bad)
        return is_bad

    def _gradient_divisor(self, gradient_norm: Tensor) -> Tensor | None:
        """Return the number that unscales and clips the gradients, or None if neither is needed."""
        loss_scale = self.counters["loss_scale"]
        if self._clip is not None and self._clip_scope == "all":
            # The optimisers divide by this number anyway, so clipping costs no pass over the gradients.
            finite_norm = gradient_norm.nan_to_num(nan=0, posinf=0)
            return torch.maximum(loss_scale, finite_norm / self._clip)
        return loss_scale if self._scales_loss else None

    def _update_counters(self, is_bad: Tensor) -> None:
        """Count the step and adapt the loss scale. An `if` on `is_bad` would wait for the device."""
        good_steps = self.counters["good_steps"]
        bad_steps = self.counters["bad_steps"]
        good_steps.add_(1).masked_fill_(is_bad, 0)
        bad_steps.add_(1).masked_fill_(~is_bad, 0)
        if self._scales_loss:
            growth = torch.where(good_steps % _GOOD_STEPS_TO_DOUBLE == 0, 2.0, 1.0)
            self.counters["loss_scale"].mul_(torch.where(is_bad, 0.5, growth))

    def _over_all_processes(self, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whole gradient's norm, counting every class shard once, and the sum of the losses."""
        shard = self._objective.shard
        replicated = list(self._objective.parameters())
        sharded = []
        if shard is not None:
            replicated = [parameter for parameter in replicated if parameter is not shard.weight]
            sharded = [shard.weight]
        replicated_norm = _gradient_norm(replicated, loss.device)
        shard_norm = _gradient_norm(sharded, loss.device)
        # One exchange between the processes serves both sums.
        squared_shard_norms, total_loss = self._world.sum(torch.stack([shard_norm.square(), loss.float()]))
        return torch.hypot(replicated_norm, squared_shard_norms.sqrt()), total_loss


def _clip_in_place(parameters: list[nn.Parameter], limit: Tensor) -> None:
    """Scale the parameters' gradients down to this norm. torch's function takes the limit only as a float."""
    relative_norm = _gradient_norm(parameters, limit.device) / limit
    torch.nn.utils.clip_grads_with_norm_(parameters, 1.0, relative_norm)


def _gradient_norm(parameters: list[nn.Parameter], device: torch.device) -> Tensor:
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not grads:
        return torch.zeros((), dtype=torch.float32, device=device)
    values = [stored_values(grad) if grad.is_sparse else grad for grad in grads]
    return torch.nn.utils.get_total_norm(values).float()
