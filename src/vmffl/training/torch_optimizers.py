"""Which torch optimiser trains which parameters, and at what learning rate."""

from typing import Any

import torch
from torch import nn

from vmffl.losses import parameter_groups
from vmffl.optim import Muon, SparseRowSGD
from vmffl.training.config import OptimSettings
from vmffl.training.objective import Objective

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
