"""Updating the weights: the optimisers, the learning rate schedule and the moving average."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from vmffl.devices.torch_internals import lerp_each, set_scaling, stored_values
from vmffl.losses import parameter_groups
from vmffl.optim import Muon, SparseRowSGD
from vmffl.training.config import OptimSettings
from vmffl.training.objective import Objective
from vmffl.training.world import World


def is_finite(tensor: Tensor) -> bool:
    """Return whether every number is finite. Unlike `isfinite`, this makes no copy of a large tensor."""
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    extremes = torch.stack([tensor.amin(), tensor.amax()])  # A sum of finite numbers could overflow.
    return bool(extremes.isfinite().all())


_FACTOR_PER_MILESTONE = 0.1


def warming_up(step: int, warmup: float) -> float:
    """Return a factor that rises linearly to 1 over `warmup` steps."""
    return min(1, (step + 1) / warmup)


def cosine(step: int, warmup: float, total: int) -> float:
    """Return a factor that falls along a half cosine, from 1 at step `warmup` to 0 at step `total`."""
    angle = math.pi * (step - warmup) / (total - warmup)
    return 0.5 * (1 + math.cos(angle))


def linear(step: int, warmup: float, total: int) -> float:
    """Return a factor that falls in a straight line, from 1 at step `warmup` to 0 at step `total`."""
    return 1 - (step - warmup) / (total - warmup)


def stepped(step: int, milestones: Iterable[float]) -> float:
    """Return a factor that starts at 1 and falls to a tenth at each milestone, which is given in steps."""
    passed = [milestone for milestone in milestones if step >= milestone]
    return _FACTOR_PER_MILESTONE ** len(passed)


Network = TypeVar("Network", bound=nn.Module)


class WeightAverage(Generic[Network]):
    """A copy of a network, in `network`, whose tensors follow the original's.

    It works like `swa_utils.AveragedModel`, which would round integer buffers, such as index tables, down.
    Those are copied. So are tensors that start with infinities, such as attention masks, whose average
    would be NaN.
    """

    def __init__(self, network: Network, decay: float) -> None:
        self._followed = network
        self._decay = decay
        self.network = copy.deepcopy(network).requires_grad_(False).eval()
        self._is_averaged = [
            tensor.is_floating_point() and is_finite(tensor) for tensor in _tensors_of(self.network)
        ]

    @torch.no_grad()
    def update(self, is_first: bool) -> None:
        """Move the average towards the followed network. The first update copies that network."""
        averages = []
        currents = []
        tensors = zip(_tensors_of(self.network), _tensors_of(self._followed), self._is_averaged, strict=True)
        for average, current, is_averaged in tensors:
            if is_first or not is_averaged:
                average.copy_(current)
            else:
                averages.append(average)
                currents.append(current)
        if averages:
            lerp_each(averages, currents, 1 - self._decay)


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


_ADAMW_BETA2 = 0.999  # This is torch's default. `optim.momentum` gives the first beta.
_ADAMW_SHARE = 1 / 6  # When it is used with Muon, AdamW takes this fraction of the learning rate.
_SMALLEST_RMS = 1e-3  # With `optim.relative`, this lets a tensor of zeros learn.


def create_optimizers(objective: Objective, settings: OptimSettings) -> list[torch.optim.Optimizer]:
    """Return optimisers that together train every parameter that is not frozen."""
    optimizers: list[torch.optim.Optimizer]
    if settings.name == "sgd":
        optimizers = [_sgd(objective, settings)]
    elif settings.relative:
        optimizers = [_relative_adamw(objective, settings)]
    elif settings.name == "adamw":
        groups = _remaining_groups(objective, settings.lr, taken=[])
        optimizers = [_adamw(groups, settings.lr, settings)]
    else:
        optimizers = _muon_and_adamw(objective, settings)

    if sampled := _sampled_class_weights(objective):
        # A value meant for decoupled weight decay is far too strong for SGD, and row lengths do not matter.
        weight_decay = settings.weight_decay if settings.name == "sgd" else 0
        optimizers.append(SparseRowSGD(sampled, settings.lr, settings.momentum, weight_decay))
    return optimizers


def _sgd(objective: Objective, settings: OptimSettings) -> torch.optim.SGD:
    groups = _remaining_groups(objective, settings.lr, taken=[])
    return torch.optim.SGD(
        groups, settings.lr, settings.momentum, weight_decay=settings.weight_decay, fused=True
    )


def _adamw(groups: list[dict[str, Any]], lr: float, settings: OptimSettings) -> torch.optim.AdamW:
    betas = settings.momentum, _ADAMW_BETA2
    return torch.optim.AdamW(groups, lr, betas=betas, weight_decay=settings.weight_decay, fused=True)


def _relative_adamw(objective: Objective, settings: OptimSettings) -> torch.optim.AdamW:
    """Return an AdamW in which each of the network's tensors learns in proportion to its root mean square.

    Where batch norms have been folded into the weights, the tensors differ in size by orders of magnitude.
    """
    network = _trained_parameters(objective.network)
    groups = _remaining_groups(objective, settings.lr, taken=network)
    for parameter in network:
        rms = parameter.detach().square().mean().sqrt().item()
        groups.append({"params": [parameter], "lr": settings.lr * max(rms, _SMALLEST_RMS)})
    return _adamw(groups, settings.lr, settings)


def _muon_and_adamw(objective: Objective, settings: OptimSettings) -> list[torch.optim.Optimizer]:
    """Return Muon for the network's matrices and kernels, and AdamW for its vectors and for the loss."""
    network = _trained_parameters(objective.network)
    matrices = [parameter for parameter in network if parameter.dim() > 1]
    vectors = [parameter for parameter in network if parameter.dim() <= 1]
    muon = Muon([{"params": matrices}], settings.lr, settings.momentum, settings.weight_decay)

    adamw_lr = _ADAMW_SHARE * settings.lr
    groups = _remaining_groups(objective, adamw_lr, taken=network)
    groups.append({"params": vectors, "weight_decay": 0.0})
    return [muon, _adamw(groups, adamw_lr, settings)]


def _trained_parameters(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _sampled_class_weights(objective: Objective) -> list[nn.Parameter]:
    """Return the class weights if each step samples them. They then learn by SGD, from sparse gradients."""
    shard = objective.shard
    if shard is not None and shard.sample_rate < 1 and shard.weight.requires_grad:
        return [shard.weight]
    return []


def _remaining_groups(objective: Objective, lr: float, taken: list[nn.Parameter]) -> list[dict[str, Any]]:
    """Return torch's parameter groups for everything that is not frozen, sampled or `taken`."""
    excluded = {*taken, *_sampled_class_weights(objective)}
    groups = parameter_groups(objective, lr=lr)
    for group in groups:
        group["params"] = [
            parameter
            for parameter in group["params"]
            if parameter.requires_grad and parameter not in excluded
        ]
    return groups


# An fp16 loss is multiplied by a scale, which halves after an overflow and doubles after many good steps.
_FIRST_LOSS_SCALE = 2.0**14
_GOOD_STEPS_TO_DOUBLE = 2000


def rate_factor(settings: OptimSettings, step: int, steps_per_epoch: int) -> float:
    """Return the factor for the learning rate at a step, counted from 0."""
    warmup = settings.warmup(steps_per_epoch)
    if step < warmup:
        return warming_up(step, warmup)
    if settings.schedule == "cosine":
        return cosine(step, warmup, settings.epochs * steps_per_epoch)
    if settings.schedule == "linear":
        return linear(step, warmup, settings.epochs * steps_per_epoch)
    return stepped(step, (epoch * steps_per_epoch for epoch in settings.milestones))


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
