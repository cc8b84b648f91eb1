"""The triplet loss, one of the baselines of Hasnat et al. (2017)."""

import torch
from torch import Tensor, nn

from vmffl.vmf import split_direction

_BEYOND_ANY_DISTANCE = 5  # The squared distance between unit vectors is at most 4.


class TripletLoss(nn.Module):
    """The triplet loss with semi-hard negatives (Schroff et al., 2015).

    The loss of one triplet is max(0, ‖a − p‖² − ‖a − n‖² + margin), on features that are normalised to unit
    length. Every ordered pair of features of the same identity in the batch is an anchor a and a positive p.
    The negative n is the nearest feature of another identity that is farther from a than p is. If there is
    none, it is the farthest feature of another identity.

    A batch must therefore have several images of each identity.

    Args:
        margin: The margin, as a squared Euclidean distance between unit features.
    """

    def __init__(self, margin: float = 0.2) -> None:
        super().__init__()
        self.margin = margin

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of a batch.

        Args:
            features: The features, (N, d). They need not be normalised.
            labels: The identity of each feature, (N,).

        Returns:
            The mean loss over the triplets, as a scalar tensor. It is 0 if the batch has no triplet.
        """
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
