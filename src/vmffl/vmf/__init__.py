"""The von Mises-Fisher (vMF) distribution in PyTorch, and scikit-learn estimators that use it.

The functions stay numerically accurate at the high dimensions and concentrations of embeddings.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from vmffl.vmf.distribution import (
    VonMisesFisher,
    fuse,
    mutual_likelihood_from_cosine,
    mutual_likelihood_score,
)
from vmffl.vmf.normalizer import estimate_kappa, log_normalizer, mean_resultant_length
from vmffl.vmf.sphere import split_direction

if TYPE_CHECKING:
    from vmffl.vmf.classifier import VMFClassifier
    from vmffl.vmf.mixture import VMFMixture

__all__ = [
    "VMFClassifier",
    "VMFMixture",
    "VonMisesFisher",
    "estimate_kappa",
    "fuse",
    "log_normalizer",
    "mean_resultant_length",
    "mutual_likelihood_from_cosine",
    "mutual_likelihood_score",
    "split_direction",
]

_MODULE_OF_ESTIMATOR = {"VMFClassifier": "classifier", "VMFMixture": "mixture"}


def __getattr__(name: str) -> type:
    """Import an estimator on first use, because it imports scikit-learn."""
    if name not in _MODULE_OF_ESTIMATOR:
        raise AttributeError(f"module 'vmffl.vmf' has no attribute {name!r}")
    return getattr(import_module(f"vmffl.vmf.{_MODULE_OF_ESTIMATOR[name]}"), name)


def __dir__() -> list[str]:
    """Include the estimators that are not imported yet, for `help`, completion and the API reference."""
    return sorted({*globals(), *__all__})
