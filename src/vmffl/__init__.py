"""Embeddings on the sphere: the von Mises-Fisher mixture loss, and face verification built on it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vmffl.errors import InputError
    from vmffl.losses import VMFMixtureLoss, parameter_groups
    from vmffl.model import FaceModel

__version__ = "0.1.0"
__all__ = ["FaceModel", "InputError", "VMFMixtureLoss", "parameter_groups"]

# Imported on first use, so that the command line starts at once and the loss needs only torch.
_HOMES = {
    "FaceModel": "model",
    "InputError": "errors",
    "VMFMixtureLoss": "losses",
    "parameter_groups": "losses",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vmffl' has no attribute {name!r}")
    return getattr(import_module(f"vmffl.{_HOMES[name]}"), name)
