"""The κ below which a face is reported as unsure."""

import numpy as np

_UNSURE_SHARE = 0.01  # This fraction of clean faces falls below the limit.


def unsure_limit(clean_kappa: np.ndarray) -> float:
    """Return the limit, given the κ of faces that were not degraded."""
    return float(np.quantile(clean_kappa, _UNSURE_SHARE))
