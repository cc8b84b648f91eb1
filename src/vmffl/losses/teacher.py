"""The loss with which a student learns a teacher's embeddings (distillation)."""

import torch
from torch import Tensor, nn

from vmffl.vmf import split_direction

TEACHER_KAPPA = 16.0  # This is the paper's κ. A run's `teacher.weight` multiplies it.


def teacher_loss(features: Tensor, targets: Tensor, kappa: float = TEACHER_KAPPA) -> Tensor:
    """Compute the distillation loss κ (1 − cos θ) between a student's and a teacher's embeddings.

    θ is the angle between the two. The loss is the negative log-likelihood of the student's direction under a
    vMF distribution around the teacher's direction, minus its smallest possible value.

    Args:
        features: The student's features, (N, d). They need not be normalised.
        targets: The teacher's embeddings of the same inputs, (N, d). They need not be normalised.
        kappa: The concentration κ, which only scales the loss.

    Returns:
        The loss of each row, (N,).

    Raises:
        ValueError: `features` and `targets` have different shapes.

    Example:
        >>> import torch
        >>> from vmffl.losses import teacher_loss
        >>> student = torch.tensor([[2.0, 0.0], [0.0, 3.0]])
        >>> teacher = torch.tensor([[1.0, 0.0], [1.0, 0.0]])
        >>> teacher_loss(student, teacher).tolist()
        [0.0, 16.0]
    """
    if features.shape != targets.shape:
        raise ValueError(
            "features and targets must have the same shape, but have the shapes "
            f"{tuple(features.shape)} and {tuple(targets.shape)}"
        )
    return kappa * (1 - agreement(features, targets))


def agreement(features: Tensor, targets: Tensor) -> Tensor:
    """Return the cosine between each feature and its target, (N,), in at least float32."""
    directions, _ = split_direction(features)
    target_directions, _ = split_direction(targets)
    return (directions * target_directions).sum(-1)


class NoLoss(nn.Module):
    """A loss that is always zero, for a run that learns only from a teacher."""

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return zero."""
        return features.new_zeros((), dtype=torch.float32)
