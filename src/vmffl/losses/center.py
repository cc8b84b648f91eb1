"""The center loss, one of the paper's baselines."""

import torch
from torch import Tensor, nn

from vmffl.losses.softmax import SoftmaxLoss


class SoftmaxCenterLoss(SoftmaxLoss):
    """Softmax plus `center_weight` × ½‖x − c_y‖²: Eq. 16, after Wen et al. (2016).

    As in their code, a center's gradient is Σ(c − x) / (1 + n) over its n faces, and depends neither on
    `center_weight` nor on the batch size. With the true gradient, the centers would hardly move.
    """

    def __init__(self, in_features: int, num_classes: int, center_weight: float = 0.008) -> None:
        super().__init__(in_features, num_classes)
        self.center_weight = center_weight
        self.centers = nn.Parameter(self.weight.detach()[torch.randperm(num_classes)])

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss of `features` (N, d) with integer `labels` (N,)."""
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
