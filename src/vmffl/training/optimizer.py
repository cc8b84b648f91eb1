"""Updating the weights: the optimisers, the learning rate schedule and the moving average."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from vmffl.devices.processes import Team
from vmffl.devices.torch_internals import (
    ScalingOptimizer,
    fused_steps_obey_scaling,
    lerp_each,
    set_scaling,
    stored_values,
)
from vmffl.losses import parameter_groups
from vmffl.optim import Muon, SparseRowSGD
from vmffl.training.config import OptimSettings
from vmffl.training.objective import Objective

Network = TypeVar("Network", bound=nn.Module)

_FACTOR_PER_MILESTONE = 0.1
_ADAMW_BETA2 = 0.999  # This is torch's default. `optim.momentum` gives the first beta.
_ADAMW_SHARE = 1 / 6  # When it is used with Muon, AdamW takes this fraction of the learning rate.
_SMALLEST_RMS = 1e-3  # With `optim.relative`, this lets a tensor of zeros learn.
# An fp16 loss is multiplied by a scale, which halves after an overflow and doubles after many good steps.
_FIRST_LOSS_SCALE = 2.0**14
_GOOD_STEPS_TO_DOUBLE = 2000


def rate_factor(settings: OptimSettings, step: int, steps_per_epoch: int) -> float:
    """Return the factor for the learning rate at a step, counted from 0."""
    warmup = settings.warmup(steps_per_epoch)
    if step < warmup:
        return min(1, (step + 1) / warmup)
    decay_steps = settings.epochs * steps_per_epoch - warmup
    if settings.schedule == "cosine":
        return 0.5 * (1 + math.cos(math.pi * (step - warmup) / decay_steps))
    if settings.schedule == "linear":
        return 1 - (step - warmup) / decay_steps
    passed = [epoch for epoch in settings.milestones if step >= epoch * steps_per_epoch]
    return _FACTOR_PER_MILESTONE ** len(passed)


class ParameterState(NamedTuple):
    """A trained parameter, and what its optimiser keeps for it."""

    name: str
    parameter: nn.Parameter
    state: dict[str, Tensor]
    group: dict[str, Any]  # torch's parameter group, which has the learning rate.


class Optimizer:
    """SGD, AdamW or Muon. It scales fp16 losses itself: GradScaler would let class shards disagree."""

    def __init__(
        self,
        objective: Objective,
        settings: OptimSettings,
        device: torch.device,
        dtype: torch.dtype,
        team: Team,
    ) -> None:
        self._objective = objective
        self._team = team
        self._clip = settings.clip
        self._clip_scope = settings.clip_scope
        self._optimizers = _torch_optimizers(objective, settings)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["initial_lr"] = group["lr"]
        if settings.name == "sgd":  # Fused SGD would leave these uninitialised if it skipped the first step.
            for trained in self.states():
                trained.state["momentum_buffer"] = torch.zeros_like(trained.parameter)
        self._scales_loss = dtype == torch.float16
        self._device_can_skip = fused_steps_obey_scaling(device)
        self.counters = {
            "loss_scale": torch.tensor(_FIRST_LOSS_SCALE if self._scales_loss else 1.0, device=device),
            "good_steps": torch.zeros((), device=device),  # In a row, as are the bad steps.
            "bad_steps": torch.zeros((), device=device),
        }

    def states(self) -> Iterator[ParameterState]:
        """Yield each trained parameter with its name and its state."""
        names = {parameter: name for name, parameter in self._objective.named_parameters()}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    yield ParameterState(names[parameter], parameter, optimizer.state[parameter], group)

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
        loss_scale = self.counters["loss_scale"]
        if self._clip is not None and self._clip_scope == "backbone":
            network = list(self._objective.network.parameters())
            # The gradients still have the loss scale, so the limit needs it too. torch takes only a float.
            relative_norm = _gradient_norm(network, loss.device) / (self._clip * loss_scale)
            torch.nn.utils.clip_grads_with_norm_(network, 1.0, relative_norm)
        divisor = loss_scale if self._scales_loss else None
        if self._clip is not None and self._clip_scope == "all":
            # The optimisers divide by this number anyway, so clipping costs no pass over the gradients.
            divisor = torch.maximum(loss_scale, gradient_norm.nan_to_num(nan=0, posinf=0) / self._clip)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"] * factor
            if self._device_can_skip or isinstance(optimizer, ScalingOptimizer):
                set_scaling(optimizer, divisor, is_bad.float())
                optimizer.step()
            elif not is_bad:  # Here the host has to wait for the device.
                if divisor is not None:
                    _divide_gradients(optimizer, divisor)
                optimizer.step()
            optimizer.zero_grad()
        self._update_counters(is_bad)
        return is_bad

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
        """Return the whole gradient's norm, with every process's local part, and the sum of the losses."""
        local = self._objective.local_parameters
        common = _without(self._objective.parameters(), local)
        common_norm = _gradient_norm(common, loss.device)
        local_norm = _gradient_norm(local, loss.device)
        # One exchange between the processes serves both sums.
        squared_local_norms, total_loss = self._team.sum(torch.stack([local_norm.square(), loss.float()]))
        return torch.hypot(common_norm, squared_local_norms.sqrt()), total_loss


def _divide_gradients(optimizer: torch.optim.Optimizer, divisor: Tensor) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.grad.div_(divisor)


def _gradient_norm(parameters: list[nn.Parameter], device: torch.device) -> Tensor:
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not grads:
        return torch.zeros((), dtype=torch.float32, device=device)
    values = [stored_values(grad) if grad.is_sparse else grad for grad in grads]
    return torch.nn.utils.get_total_norm(values).float()


def _without(parameters: Iterable[nn.Parameter], excluded: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    excluded = set(excluded)  # A list would compare the tensors' values.
    return [parameter for parameter in parameters if parameter not in excluded]


def _torch_optimizers(objective: Objective, settings: OptimSettings) -> list[torch.optim.Optimizer]:
    """Return optimisers that together train every parameter that is not frozen."""
    lr = settings.lr
    frozen = [parameter for parameter in objective.parameters() if not parameter.requires_grad]
    network = _without(objective.network.parameters(), frozen)
    sparse = _without(objective.sparse_parameters, frozen)

    def groups_without(taken: list[nn.Parameter], lr: float) -> list[dict[str, Any]]:
        groups = parameter_groups(objective, lr=lr, kappa_rate=settings.kappa_rate)
        return [group | {"params": _without(group["params"], frozen + sparse + taken)} for group in groups]

    def adamw(groups: list[dict[str, Any]], lr: float) -> torch.optim.AdamW:
        betas = settings.momentum, _ADAMW_BETA2
        return torch.optim.AdamW(groups, lr, betas=betas, weight_decay=settings.weight_decay, fused=True)

    optimizers: list[torch.optim.Optimizer]
    if settings.name == "sgd":
        groups = groups_without([], lr)
        optimizers = [
            torch.optim.SGD(groups, lr, settings.momentum, weight_decay=settings.weight_decay, fused=True)
        ]
    elif settings.name == "muon":
        matrices = [parameter for parameter in network if parameter.dim() > 1]
        muon = Muon([{"params": matrices}], lr, settings.momentum, settings.weight_decay)
        groups = groups_without(network, _ADAMW_SHARE * lr)
        groups.append({"params": _without(network, matrices), "weight_decay": 0.0})
        optimizers = [muon, adamw(groups, _ADAMW_SHARE * lr)]
    elif settings.relative:
        # Where batch norms have been folded into the weights, tensors differ in size by orders of magnitude.
        groups = groups_without(network, lr)
        for parameter in network:
            rms = parameter.detach().square().mean().sqrt().item()
            groups.append({"params": [parameter], "lr": lr * max(rms, _SMALLEST_RMS)})
        optimizers = [adamw(groups, lr)]
    else:
        optimizers = [adamw(groups_without([], lr), lr)]

    if sparse:
        # A value meant for decoupled weight decay is far too strong for SGD, and row lengths do not matter.
        weight_decay = settings.weight_decay if settings.name == "sgd" else 0
        optimizers.append(SparseRowSGD(sparse, lr, settings.momentum, weight_decay))
    return optimizers


class WeightAverage(Generic[Network]):
    """A copy of a network, in `network`, whose tensors follow the original's.

    It works like `swa_utils.AveragedModel`, which would round integer buffers, such as index tables, down.
    Those are copied. So are tensors that start with infinities, such as attention masks, whose average
    would be NaN.
    """

    def __init__(self, network: Network, decay: float) -> None:
        self._followed = network
        self._decay = decay
        self._has_started = False
        self.network = copy.deepcopy(network).requires_grad_(False).eval()
        self._is_averaged = [
            tensor.is_floating_point() and is_finite(tensor) for tensor in _tensors_of(self.network)
        ]

    def restore(self, state: dict[str, Tensor]) -> None:
        """Continue from this state dict of `network`."""
        self.network.load_state_dict(state)
        self._has_started = True

    @torch.no_grad()
    def update(self) -> None:
        """Move the average towards the followed network. The first update copies that network."""
        averages = []
        currents = []
        tensors = zip(_tensors_of(self.network), _tensors_of(self._followed), self._is_averaged, strict=True)
        for average, current, is_averaged in tensors:
            if self._has_started and is_averaged:
                averages.append(average)
                currents.append(current)
            else:
                average.copy_(current)
        if averages:
            lerp_each(averages, currents, 1 - self._decay)
        self._has_started = True


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def is_finite(tensor: Tensor) -> bool:
    """Return whether every number is finite. Unlike `isfinite`, this makes no copy of a large tensor."""
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    extremes = torch.stack([tensor.amin(), tensor.amax()])  # A sum of finite numbers could overflow.
    return bool(extremes.isfinite().all())
