"""Embeddings on the sphere: the von Mises-Fisher mixture loss, and face verification built on it."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vmffl.backbones import register_backbone
    from vmffl.benchmarks import register_benchmark
    from vmffl.embeddings import Gallery
    from vmffl.errors import InputError
    from vmffl.losses import VMFMixtureLoss, parameter_groups
    from vmffl.losses.factory import register_loss, register_margin
    from vmffl.model import FaceModel

__version__ = "0.1.0"
__all__ = [
    "FaceModel",
    "Gallery",
    "InputError",
    "VMFMixtureLoss",
    "parameter_groups",
    "register_backbone",
    "register_benchmark",
    "register_loss",
    "register_margin",
]

# Imported on first use, so that the command line starts at once and the loss needs only torch.
_HOMES = {
    "FaceModel": "model",
    "Gallery": "embeddings",
    "InputError": "errors",
    "VMFMixtureLoss": "losses",
    "parameter_groups": "losses",
    "register_backbone": "backbones",
    "register_benchmark": "benchmarks",
    "register_loss": "losses.factory",
    "register_margin": "losses.factory",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"vmffl.{_HOMES[name]}"), name)
    if name.isidentifier() and not name.startswith("_") and find_spec(f"vmffl.{name}"):
        return import_module(f"vmffl.{name}")
    raise AttributeError(f"module 'vmffl' has no attribute {name!r}")
