"""What each stage trains: a network, and a loss on its output."""

import numpy as np
import torch
from torch import Tensor, nn

from vmffl.losses import (
    AdaFace,
    ArcFace,
    CosFace,
    EnsembleLoss,
    L2SoftmaxLoss,
    ShardedVMFMixtureLoss,
    SoftmaxCenterLoss,
    SoftmaxLoss,
    TripletLoss,
    TrueClassMultiplier,
    VMFMixtureLoss,
    confidence_loss,
)
from vmffl.model import FaceModel
from vmffl.model.encoder import Encoder
from vmffl.training.config import LossSettings, TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.vmf import split_direction

_MARGINS = {"cosface": CosFace, "arcface": ArcFace, "adaface": AdaFace, "multiplier": TrueClassMultiplier}


class Objective(nn.Module):
    def __init__(self, network: nn.Module, loss: nn.Module) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    @property
    def first_loss(self) -> nn.Module:
        """The loss, or that of an ensemble's first member."""
        return self.loss[0] if isinstance(self.loss, EnsembleLoss) else self.loss

    @property
    def shard(self) -> ShardedVMFMixtureLoss | None:
        return self.loss if isinstance(self.loss, ShardedVMFMixtureLoss) else None


def create_objective(config: TrainConfig, model: FaceModel, data: TrainingData) -> Objective:
    encoder = model.encoder
    if config.stage == "confidence":
        return Objective(_HeadOnFrozenBackbone(encoder), _ConfidenceLoss(_class_directions(model, data)))
    members = config.model.members
    losses = [
        create_loss(config.loss, encoder.backbone.dim // members, len(data.people)) for _ in range(members)
    ]
    return Objective(encoder.backbone, EnsembleLoss(losses) if members > 1 else losses[0])


def create_loss(settings: LossSettings, dim: int, classes: int) -> nn.Module:
    match settings.name:
        case "softmax":
            return SoftmaxLoss(dim, classes)
        case "l2_softmax":
            return L2SoftmaxLoss(dim, classes, settings.kappa)
        case "unit_softmax":
            return L2SoftmaxLoss(dim, classes, kappa=1)
        case "center":
            return SoftmaxCenterLoss(dim, classes, settings.center_weight)
        case "triplet":
            return TripletLoss(settings.triplet_margin)
    margin = None
    if settings.margin is not None:
        margin = _MARGINS[settings.margin](*([] if settings.m is None else [settings.m]))
    arguments = dim, classes, settings.kappa, settings.learn_kappa
    # The labels are our own, and checking them would wait for the GPU at every step.
    if settings.shard or settings.sample_rate < 1:
        return ShardedVMFMixtureLoss(
            *arguments, margin=margin, check_labels=False, sample_rate=settings.sample_rate
        )
    return VMFMixtureLoss(*arguments, margin=margin, check_labels=False)


def _class_directions(model: FaceModel, data: TrainingData) -> Tensor:
    """Each person's mean direction: the vMF's estimate of μ, which needs no training checkpoint."""
    sums = torch.zeros(len(data.people), model.encoder.backbone.dim)
    labels = torch.from_numpy(data.train.labels.astype(np.int64))
    for batch in model.embed_stored(data.crops, data.train.indices):
        sums.index_add_(0, labels[: len(batch)], torch.from_numpy(batch.embeddings))
        labels = labels[len(batch) :]
    return split_direction(sums)[0]


class _HeadOnFrozenBackbone(nn.Module):
    """Gives (N, d + 1): the feature, then log κ."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        assert encoder.head is not None
        self.backbone, self.head = encoder.backbone.requires_grad_(False), encoder.head

    def train(self, mode: bool = True) -> "_HeadOnFrozenBackbone":
        super().train(mode)
        self.backbone.eval()  # or its batch statistics, and so every embedding, would drift
        return self

    def forward(self, images: Tensor) -> Tensor:
        maps = self.backbone.forward_features(images)
        return torch.cat([self.backbone.neck(maps).float(), self.head(maps)[:, None]], dim=1)


class _ConfidenceLoss(nn.Module):
    directions: Tensor

    def __init__(self, directions: Tensor) -> None:
        super().__init__()
        self.register_buffer("directions", directions, persistent=False)

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        dim = self.directions.shape[1]
        cosines = (split_direction(outputs[:, :-1])[0] * self.directions[labels]).sum(1)
        return confidence_loss(outputs[:, -1].exp(), cosines, dim).mean() / dim
