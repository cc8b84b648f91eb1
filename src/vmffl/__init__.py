"""Embeddings on the sphere: the von Mises-Fisher mixture loss, and face verification built on it."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vmffl.backbones import register_backbone
    from vmffl.benchmarks import register_benchmark
    from vmffl.curation.auditing import audit
    from vmffl.curation.clustering import cluster
    from vmffl.errors import InputError
    from vmffl.gallery.gallery import Gallery
    from vmffl.losses import VMFMixtureLoss, parameter_groups
    from vmffl.losses.factory import register_loss, register_margin
    from vmffl.model import FaceModel

__version__ = "0.1.0"
__all__ = [
    "FaceModel",
    "Gallery",
    "InputError",
    "VMFMixtureLoss",
    "audit",
    "cluster",
    "parameter_groups",
    "register_backbone",
    "register_benchmark",
    "register_loss",
    "register_margin",
]

# Each name is imported on first use, so that the command line starts at once and the loss needs only torch.
_MODULE_OF = {
    "FaceModel": "model",
    "Gallery": "gallery.gallery",
    "InputError": "errors",
    "VMFMixtureLoss": "losses",
    "audit": "curation.auditing",
    "cluster": "curation.clustering",
    "parameter_groups": "losses",
    "register_backbone": "backbones",
    "register_benchmark": "benchmarks",
    "register_loss": "losses.factory",
    "register_margin": "losses.factory",
}


def __getattr__(name: str) -> Any:
    """Import a public name or a subpackage when it is first used."""
    if name in _MODULE_OF:
        return getattr(import_module(f"vmffl.{_MODULE_OF[name]}"), name)
    is_public = name.isidentifier() and not name.startswith("_")
    if is_public and find_spec(f"vmffl.{name}") is not None:
        return import_module(f"vmffl.{name}")
    raise AttributeError(f"module 'vmffl' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Include the names that are not imported yet, for `help`, completion and the API reference."""
    return sorted({*globals(), *__all__})
