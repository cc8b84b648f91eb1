"""The loss with which a student learns a teacher's embeddings (distillation)."""

import torch
from torch import Tensor, nn

from vmffl.vmf import split_direction

TEACHER_KAPPA = 16.0  # This is the paper's κ. A run's `teacher.weight` multiplies it.


def teacher_loss(features: Tensor, targets: Tensor, kappa: float = TEACHER_KAPPA) -> Tensor:
    """Return κ (1 − cosine) for each row, (N,).

    This is −log vMF(x | μ, κ) minus its smallest value, where μ is the teacher's direction.

    Args:
        features: the student's features, (N, d), of any length.
        targets: the teacher's embeddings of the same inputs, (N, d), of any length.
        kappa: the concentration, which only scales the loss.
    """
    if features.shape != targets.shape:
        raise ValueError(
            f"the features have shape {tuple(features.shape)}, but the targets {tuple(targets.shape)}"
        )
    return kappa * (1 - agreement(features, targets))


def agreement(features: Tensor, targets: Tensor) -> Tensor:
    """Return the cosine between each feature and its target, (N,), in at least float32."""
    directions, _ = split_direction(features)
    target_directions, _ = split_direction(targets)
    return (directions * target_directions).sum(-1)


class NoLoss(nn.Module):
    """The loss on the labels of a run whose only target is a teacher."""

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return zero."""
        return features.new_zeros((), dtype=torch.float32)
