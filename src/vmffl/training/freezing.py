"""Freezing the parameters and the layers that `optim.freeze` names."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from vmffl.devices.torch_internals import NormWithStatistics
from vmffl.errors import InputError

_MOST_LISTED_MODULES = 40  # In the error about a pattern that matches nothing.


def freeze(backbone: nn.Module, loss: nn.Module, patterns: Sequence[str]) -> list[nn.Module]:
    """Turn off the gradient of every parameter that a pattern matches.

    A pattern names parameters or a module, with or without the prefix `backbone.` that a model file has.
    Return the frozen layers that have buffers, such as batch norms. They must stay in evaluation mode.
    """
    parameters = dict(backbone.named_parameters("backbone", remove_duplicate=False))
    parameters |= loss.named_parameters("loss", remove_duplicate=False)
    owners = _owners_of_buffers(backbone, loss)
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in [*parameters, *owners]):
            modules = _outer_modules(parameters)[:_MOST_LISTED_MODULES]
            raise InputError(
                f"optim.freeze: '{pattern}' matches no parameter. "
                f"The parameters are in these modules: {', '.join(modules)}"
            )

    frozen = {parameter for name, parameter in parameters.items() if _matches_any(name, patterns)}
    for parameter in frozen:
        parameter.requires_grad_(False)

    frozen_layers = []
    for name, layer in owners.items():
        own_parameters = set(layer.parameters())
        is_named = bool(own_parameters & frozen) or _matches_any(name, patterns)
        if is_named and not any(parameter.requires_grad for parameter in own_parameters):
            frozen_layers.append(layer)
    return frozen_layers


def _owners_of_buffers(backbone: nn.Module, loss: nn.Module) -> dict[str, nn.Module]:
    """Return the layer that holds each buffer, by the buffer's name.

    In a loss only the norm layers count: in evaluation mode, the loss itself may compute something else.
    """
    layers = dict(backbone.named_modules(prefix="backbone", remove_duplicate=False))
    for name, layer in loss.named_modules(prefix="loss", remove_duplicate=False):
        if isinstance(layer, NormWithStatistics):
            layers[name] = layer
    return {
        buffer_name: layer
        for name, layer in layers.items()
        for buffer_name, _ in layer.named_buffers(name, recurse=False)
    }


def _matches_any(name: str, patterns: Sequence[str]) -> bool:
    return any(_matches(name, pattern) for pattern in patterns)


def _matches(name: str, pattern: str) -> bool:
    """Return whether the pattern names this tensor or a module around it."""
    if pattern in ("backbone", "backbone.*"):
        return name.startswith("backbone.")
    name = name.removeprefix("backbone.")
    spellings = pattern, pattern.removeprefix("backbone.")
    return any(fnmatchcase(name, spelling) or fnmatchcase(name, f"{spelling}.*") for spelling in spellings)


def _outer_modules(names: Iterable[str]) -> list[str]:
    """Return the distinct first two parts of these parameter names, such as `body.1`."""
    prefixes = [".".join(name.removeprefix("backbone.").split(".")[:2]) for name in names]
    return list(dict.fromkeys(prefixes))
