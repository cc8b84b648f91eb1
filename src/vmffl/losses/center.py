"""The center loss, one of the baselines of Hasnat et al. (2017)."""

import torch
from torch import Tensor, nn

from vmffl.losses.softmax import SoftmaxLoss


class SoftmaxCenterLoss(SoftmaxLoss):
    """The softmax loss plus the center loss, λ × ½‖x − c_y‖² (Wen et al., 2016).

    c_y is a learned center for the class y of the feature x. This is Eq. 16 of Hasnat et al. (2017).

    As in the code of Wen et al., the gradient of a center is Σ(c − x) / (1 + n), summed over the n features
    of its class in the batch. It depends neither on λ nor on the batch size. With the exact gradient, the
    centers would hardly move.

    Args:
        in_features: The feature dimension d.
        num_classes: The number of classes.
        center_weight: The weight λ of the center loss, relative to the softmax loss.
    """

    def __init__(self, in_features: int, num_classes: int, center_weight: float = 0.008) -> None:
        super().__init__(in_features, num_classes)
        self.center_weight = center_weight
        self.centers = nn.Parameter(self.weight.detach()[torch.randperm(num_classes)])

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of a batch.

        Args:
            features: The features, (N, d).
            labels: The class index of each feature, (N,).

        Returns:
            The mean loss, as a scalar tensor.
        """
        centers = self.centers.index_select(0, labels.long())
        # This term moves only the features.
        center_loss = (features - centers.detach()).square().sum(1).mean() / 2

        # This term moves only the centers.
        faces_in_class = (labels[:, None] == labels).sum(1)
        squared_distances = (centers - features.detach()).square().sum(1)
        center_update = (squared_distances / (1 + faces_in_class)).sum() / 2

        loss = super().forward(features, labels) + self.center_weight * center_loss
        gradient_only = center_update - center_update.detach()  # Its value is zero.
        return loss + gradient_only
