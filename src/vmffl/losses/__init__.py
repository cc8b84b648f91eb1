"""Losses and margins for training embeddings. Importing them needs only PyTorch and NumPy.

Each loss class is a module that is called as `loss(features, labels)`.
"""

from vmffl.losses.baselines import L2SoftmaxLoss, SoftmaxCenterLoss, SoftmaxLoss, TripletLoss
from vmffl.losses.confidence import confidence_loss
from vmffl.losses.ensemble import EnsembleLoss
from vmffl.losses.margins import AdaFace, ArcFace, CosFace, MagFace, Margin, TrueClassMultiplier
from vmffl.losses.sharded import ShardedVMFMixtureLoss
from vmffl.losses.teacher import teacher_loss
from vmffl.losses.vmf_mixture import VMFMixtureLoss, parameter_groups

__all__ = [
    "AdaFace",
    "ArcFace",
    "CosFace",
    "EnsembleLoss",
    "L2SoftmaxLoss",
    "MagFace",
    "Margin",
    "ShardedVMFMixtureLoss",
    "SoftmaxCenterLoss",
    "SoftmaxLoss",
    "TripletLoss",
    "TrueClassMultiplier",
    "VMFMixtureLoss",
    "confidence_loss",
    "parameter_groups",
    "teacher_loss",
]
