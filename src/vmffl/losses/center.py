import torch
from torch import Tensor, nn

from vmffl.losses.softmax import SoftmaxLoss


class SoftmaxCenterLoss(SoftmaxLoss):
    """Softmax plus `center_weight` × ½‖x − c_y‖²: Eq. 16, after Wen et al. (2016).

    As in their code, a center's gradient is Σ(c − x) / (1 + n) over its n faces, whatever `center_weight`
    and the batch's size. Under the true gradient, the centers would hardly move.
    """

    def __init__(self, in_features: int, num_classes: int, center_weight: float = 0.008) -> None:
        super().__init__(in_features, num_classes)
        self.center_weight = center_weight
        self.centers = nn.Parameter(self.weight.detach()[torch.randperm(num_classes)])

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        centers = self.centers.index_select(0, labels.long())
        spread = (features - centers.detach()).square().sum(1).mean() / 2
        counts = (labels[:, None] == labels).sum(1)
        pull = ((centers - features.detach()).square().sum(1) / (1 + counts)).sum() / 2
        return super().forward(features, labels) + self.center_weight * spread + (pull - pull.detach())
