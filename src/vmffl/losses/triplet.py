import torch
from torch import Tensor, nn

from vmffl.vmf import split_direction


class TripletLoss(nn.Module):
    """max(0, ‖a − p‖² − ‖a − n‖² + margin) on unit features, over a batch's same-person pairs.

    Negatives are semi-hard (Schroff et al., 2015): the nearest that is farther than the positive, or else
    the farthest. A batch needs several faces of each person; without any triplet the loss is 0.
    """

    def __init__(self, margin: float = 0.2) -> None:
        super().__init__()
        self.margin = margin

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        directions = split_direction(features)[0]
        with torch.autocast(features.device.type, enabled=False):  # 16 bits would tie the distances
            distances = 2 - 2 * directions @ directions.T
        same = labels[:, None] == labels
        negatives = distances.masked_fill(same, 5).sort(dim=1).values  # 5 is beyond any distance
        last = (~same).sum(1, keepdim=True) - 1
        chosen = torch.searchsorted(negatives.detach(), distances.detach(), right=True).minimum(last)
        losses = (distances - negatives.gather(1, chosen.clamp_min(0)) + self.margin).relu()
        counted = same & (last >= 0) & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        return (losses * counted).sum() / counted.sum().clamp_min(1)
