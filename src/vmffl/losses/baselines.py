"""The baselines of Hasnat et al. (2017), Table 2 and §4.3.4: the softmax, center and triplet losses."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vmffl.vmf import split_direction

_BEYOND_ANY_DISTANCE = 5  # The squared distance between unit vectors is at most 4.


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
