"""Freezing the parameters that `optim.freeze` names."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from vmffl.errors import InputError

_MOST_LISTED_MODULES = 40  # In the error about a pattern that matches nothing.


def freeze_parameters(backbone: nn.Module, loss: nn.Module, patterns: Sequence[str]) -> None:
    """Turn off the gradient of every parameter that a pattern matches.

    A pattern names parameters or a module, with or without the prefix `backbone.` that a model file has.
    """
    backbone_parameters = dict(backbone.named_parameters())
    parameters = backbone_parameters | dict(loss.named_parameters(prefix="loss"))
    for pattern in patterns:
        if pattern in ("backbone", "backbone.*"):
            names = list(backbone_parameters)
        else:
            names = [name for name in parameters if _matches(name, pattern)]
        if not names:
            modules = _outer_modules(parameters)[:_MOST_LISTED_MODULES]
            raise InputError(
                f"optim.freeze: '{pattern}' matches no parameter. They are in: {', '.join(modules)}"
            )
        for name in names:
            parameters[name].requires_grad_(False)


def _matches(name: str, pattern: str) -> bool:
    spellings = pattern, pattern.removeprefix("backbone.")
    return any(fnmatchcase(name, spelling) or fnmatchcase(name, f"{spelling}.*") for spelling in spellings)


def _outer_modules(names: Iterable[str]) -> list[str]:
    """Return the distinct first two parts of these parameter names, such as `body.1`."""
    prefixes = [".".join(name.split(".")[:2]) for name in names]
    return list(dict.fromkeys(prefixes))
