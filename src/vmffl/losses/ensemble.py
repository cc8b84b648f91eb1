import torch
from torch import Tensor, nn


class EnsembleLoss(nn.ModuleList):
    """A loss for each member of an ensemble, on that member's equal share of the feature.

    One loss on the whole feature would let the members lean on each other. The value is the members' mean,
    but each gets its whole gradient, and so learns as it would alone.

    >>> loss = EnsembleLoss(VMFMixtureLoss(128, people) for _ in range(4))  # for features of width 512
    """

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        total = torch.stack([loss(own, labels) for loss, own in self._shares(features)]).sum(0)
        return total - total.detach() + total.detach() / len(self)

    def predict(self, features: Tensor) -> Tensor:
        """The class that most members choose, (N,)."""
        return torch.stack([loss.predict(own) for loss, own in self._shares(features)]).mode(0).values  # type: ignore[operator]

    def _shares(self, features: Tensor) -> list[tuple[nn.Module, Tensor]]:
        if features.dim() != 2 or features.shape[1] % len(self):
            raise ValueError(
                f"features of shape {tuple(features.shape)} do not divide among {len(self)} members"
            )
        return list(zip(self, features.chunk(len(self), 1), strict=True))
