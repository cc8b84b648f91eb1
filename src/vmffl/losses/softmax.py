"""The softmax baselines of the paper's Table 2 and §4.3.4."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vmffl.vmf import split_direction


class SoftmaxLoss(nn.Module):
    """Cross-entropy over wᵀx + b."""

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__()
        bound = math.sqrt(3 / in_features)  # As in VMFMixtureLoss, so that only the loss differs.
        self.weight = nn.Parameter(torch.empty(num_classes, in_features).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def logits(self, features: Tensor) -> Tensor:
        """Return the logits (N, classes) of `features` (N, d)."""
        return F.linear(features, self.weight, self.bias)

    @torch.no_grad()
    def predict(self, features: Tensor) -> Tensor:
        """Return the most likely class of each feature, (N,)."""
        return self.logits(features).argmax(1)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss of `features` (N, d) with integer `labels` (N,)."""
        return F.cross_entropy(self.logits(features), labels.long())


class L2SoftmaxLoss(SoftmaxLoss):
    """Cross-entropy over wᵀ(κx/‖x‖) + b (Ranjan et al., 2017).

    κ = 1 is softmax on unit features, and None takes √(d/2), as `VMFMixtureLoss` does.
    """

    def __init__(self, in_features: int, num_classes: int, kappa: float | None = None) -> None:
        super().__init__(in_features, num_classes)
        self.kappa = math.sqrt(in_features / 2) if kappa is None else kappa

    def logits(self, features: Tensor) -> Tensor:
        """Return the logits (N, classes) of `features` (N, d), which are first scaled to length κ."""
        return super().logits(self.kappa * split_direction(features)[0])
