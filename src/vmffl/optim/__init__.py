"""Optimisers and schedules. Importing them needs only torch."""

from vmffl.optim.muon import Muon
from vmffl.optim.sparse_sgd import SparseRowSGD

__all__ = ["Muon", "SparseRowSGD"]
