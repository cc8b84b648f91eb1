"""The loss of an ensemble whose members' features are concatenated."""

import torch
from torch import Tensor, nn


class EnsembleLoss(nn.ModuleList):
    """A separate loss for each member of an ensemble, such as `vmffl.backbones.Ensemble`.

    The feature is split into equal parts, and each loss gets one part. A single loss on the whole feature
    would make the members depend on each other. The value is the mean of the members' losses, but the
    gradient is that of their sum, so each member learns as it would alone.

    Like `torch.nn.ModuleList`, it takes an iterable of modules, with one loss for each member.

    Example:
        >>> import torch
        >>> from vmffl.losses import EnsembleLoss, VMFMixtureLoss
        >>> loss = EnsembleLoss(VMFMixtureLoss(128, num_classes=10) for _ in range(4))
        >>> features = torch.randn(8, 4 * 128)
        >>> loss(features, torch.randint(10, (8,))).shape
        torch.Size([])
    """

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of a batch.

        Args:
            features: The concatenated features of the members, (N, members × d).
            labels: The class index of each feature, (N,).

        Returns:
            The mean of the members' losses.

        Raises:
            ValueError: `features` is not two-dimensional, or cannot be split equally among the members.
        """
        total = torch.stack([loss(part, labels) for loss, part in self._members(features)]).sum(0)
        gradient_only = total - total.detach()  # Its value is zero, and its gradient is that of the sum.
        mean = total.detach() / len(self)
        return gradient_only + mean

    def predict(self, features: Tensor) -> Tensor:
        """Predict the class of each feature by a majority vote. Each loss must have a `predict` method.

        Args:
            features: The concatenated features of the members, (N, members × d).

        Returns:
            The index of the class that most members predict, (N,).

        Raises:
            ValueError: `features` is not two-dimensional, or cannot be split equally among the members.
        """
        votes = [loss.predict(part) for loss, part in self._members(features)]  # type: ignore[operator]
        return torch.stack(votes).mode(0).values

    def _members(self, features: Tensor) -> list[tuple[nn.Module, Tensor]]:
        """Pair each member's loss with its part of the features."""
        if features.dim() != 2 or features.shape[1] % len(self) != 0:
            raise ValueError(
                f"features of shape {tuple(features.shape)} cannot be split equally among {len(self)} "
                "members. They must have the shape (N, members × d)."
            )
        return list(zip(self, features.chunk(len(self), 1), strict=True))
