"""The softmax baselines of Hasnat et al. (2017), Table 2 and §4.3.4."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vmffl.vmf import split_direction


class SoftmaxLoss(nn.Module):
    """The plain softmax loss, which is the cross-entropy of the logits wᵀx + b.

    Neither the feature x nor the class weights w are normalised.

    Args:
        in_features: The feature dimension d. In a training run, vmffl supplies it.
        num_classes: The number of classes. In a training run, vmffl supplies the number of identities.
    """

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__()
        bound = math.sqrt(3 / in_features)  # As in VMFMixtureLoss, so that only the loss differs.
        self.weight = nn.Parameter(torch.empty(num_classes, in_features).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def logits(self, features: Tensor) -> Tensor:
        """Compute the logits wᵀx + b of every class.

        Args:
            features: The features, (N, d).

        Returns:
            The logits, (N, num_classes).
        """
        return F.linear(features, self.weight, self.bias)

    @torch.no_grad()
    def predict(self, features: Tensor) -> Tensor:
        """Predict the class of each feature.

        Args:
            features: The features, (N, d).

        Returns:
            The index of the class with the largest logit, (N,).
        """
        return self.logits(features).argmax(1)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of a batch.

        Args:
            features: The features, (N, d).
            labels: The class index of each feature, (N,).

        Returns:
            The mean cross-entropy, as a scalar tensor.
        """
        return F.cross_entropy(self.logits(features), labels.long())


class L2SoftmaxLoss(SoftmaxLoss):
    """L2-softmax, which is the cross-entropy of the logits wᵀ(κx/‖x‖) + b (Ranjan et al., 2017).

    Unlike in `VMFMixtureLoss`, the class weights w are not normalised, and there is a bias b.

    Args:
        in_features: The feature dimension d.
        num_classes: The number of classes.
        kappa: The length κ to which each feature is scaled. None means √(d/2), as in `VMFMixtureLoss`. A
            value of 1 gives the softmax loss on unit features.
    """

    def __init__(self, in_features: int, num_classes: int, kappa: float | None = None) -> None:
        super().__init__(in_features, num_classes)
        self.kappa = math.sqrt(in_features / 2) if kappa is None else kappa

    def logits(self, features: Tensor) -> Tensor:
        """Compute the logits wᵀ(κx/‖x‖) + b of every class.

        Args:
            features: The features, (N, d). They need not be normalised.

        Returns:
            The logits, (N, num_classes).
        """
        return super().logits(self.kappa * split_direction(features)[0])
