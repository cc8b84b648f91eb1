"""The von Mises-Fisher distribution, exact at embedding sizes, in pure torch."""

from typing import TYPE_CHECKING

from vmffl.vmf.distribution import VonMisesFisher
from vmffl.vmf.normalizer import estimate_kappa, log_normalizer, mean_resultant_length
from vmffl.vmf.posterior import fuse, mutual_likelihood_from_cosine, mutual_likelihood_score
from vmffl.vmf.sphere import split_direction

if TYPE_CHECKING:
    from vmffl.vmf.mixture import VMFMixture

__all__ = [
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


def __getattr__(name: str) -> type["VMFMixture"]:
    """Import `VMFMixture` on first use, because it imports scikit-learn."""
    if name != "VMFMixture":
        raise AttributeError(f"module 'vmffl.vmf' has no attribute {name!r}")
    from vmffl.vmf.mixture import VMFMixture

    return VMFMixture
