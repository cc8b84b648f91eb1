"""The loss of an ensemble whose members' features are concatenated."""

import torch
from torch import Tensor, nn


class EnsembleLoss(nn.ModuleList):
    """One loss for each member of an ensemble, applied to that member's equal part of the feature.

    One loss on the whole feature would let the members depend on each other. The value is the members' mean,
    but each member gets its whole gradient, and so learns as it would alone.

    >>> loss = EnsembleLoss(VMFMixtureLoss(128, num_classes) for _ in range(4))  # for features of width 512
    """

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the members' mean loss on `features` (N, members × d) with `labels` (N,)."""
        total = torch.stack([loss(part, labels) for loss, part in self._members(features)]).sum(0)
        gradient_only = total - total.detach()  # Its value is zero, and its gradient is that of the sum.
        mean = total.detach() / len(self)
        return gradient_only + mean

    def predict(self, features: Tensor) -> Tensor:
        """Return the class that most members choose, (N,)."""
        votes = [loss.predict(part) for loss, part in self._members(features)]  # type: ignore[operator]
        return torch.stack(votes).mode(0).values

    def _members(self, features: Tensor) -> list[tuple[nn.Module, Tensor]]:
        """Pair each member's loss with its part of the features."""
        if features.dim() != 2 or features.shape[1] % len(self) != 0:
            raise ValueError(
                f"features of shape {tuple(features.shape)} do not divide among {len(self)} members"
            )
        return list(zip(self, features.chunk(len(self), 1), strict=True))
