"""Optimisers for your own training loop. Importing them needs only PyTorch."""

from vmffl.optim.muon import Muon
from vmffl.optim.sparse_sgd import SparseRowSGD

__all__ = ["Muon", "SparseRowSGD"]
