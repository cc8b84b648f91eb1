"""The triplet loss, one of the paper's baselines."""

import torch
from torch import Tensor, nn

from vmffl.vmf import split_direction

_BEYOND_ANY_DISTANCE = 5  # The squared distance between unit vectors is at most 4.


class TripletLoss(nn.Module):
    """max(0, ‖a − p‖² − ‖a − n‖² + margin) on unit features, over a batch's pairs of the same identity.

    Negatives are semi-hard (Schroff et al., 2015): the nearest that is farther than the positive, or else
    the farthest. A batch needs several faces of each identity. Without any triplet, the loss is 0.
    """

    def __init__(self, margin: float = 0.2) -> None:
        super().__init__()
        self.margin = margin

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the mean loss over the triplets of `features` (N, d) with `labels` (N,)."""
        directions = split_direction(features)[0]
        with torch.autocast(features.device.type, enabled=False):  # In 16 bits, distances would tie.
            distances = 2 - 2 * directions @ directions.T

        # In each (N, N) table, a row is an anchor. Its negatives are sorted from the nearest.
        same = labels[:, None] == labels
        negatives = distances.masked_fill(same, _BEYOND_ANY_DISTANCE).sort(dim=1).values
        farthest = (~same).sum(1, keepdim=True) - 1  # It is -1 for an anchor without negatives.
        chosen = torch.searchsorted(negatives.detach(), distances.detach(), right=True).minimum(farthest)
        losses = (distances - negatives.gather(1, chosen.clamp_min(0)) + self.margin).relu()

        # A triplet needs a negative, and a positive other than the anchor itself.
        is_triplet = same & (farthest >= 0)
        is_triplet = is_triplet & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        return (losses * is_triplet).sum() / is_triplet.sum().clamp_min(1)
