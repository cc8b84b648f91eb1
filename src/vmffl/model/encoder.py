"""The network as it is used: crops in; mirrored-and-merged unit embeddings, norms and κ out."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vmffl.backbones import Backbone, Ensemble, create_backbone
from vmffl.model.spec import Mirror, ModelSettings

PIXEL_MEAN = PIXEL_SCALE = 127.5


def to_input(pixels: Tensor) -> Tensor:
    """(N, H, W, C) uint8 crops as (N, C, H, W) floats in [-1, 1]."""
    return pixels.permute(0, 3, 1, 2).float().sub_(PIXEL_MEAN).div_(PIXEL_SCALE)


def with_mirror(images: Tensor, mirror: Mirror) -> Tensor:
    return images if mirror == "none" else torch.cat([images, images.flip(-1)])


def merge_mirror(features: Tensor, mirror: Mirror) -> tuple[Tensor, Tensor]:
    """Unit embeddings and mean feature norms, from the features of `with_mirror`'s images."""
    views = features.reshape(1 if mirror == "none" else 2, -1, features.shape[-1])
    units = F.normalize(views, dim=-1)
    merged = units.amax(0) if mirror == "max" else units.sum(0)
    return F.normalize(merged, dim=-1), torch.linalg.vector_norm(views, dim=-1).mean(0)


class ConfidenceHead(nn.Module):
    """log κ from a backbone's last feature map.

    Calibration turns the layers' κ into scale / (1/κ + 1/ceiling); `offset` and `ceiling` are the logarithms.
    """

    ceiling: Tensor
    offset: Tensor

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        channels, rows, columns = backbone.map_shape
        last = nn.Linear(128, 1)
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 64, 1, bias=False),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * rows * columns, 128, bias=False),
            nn.BatchNorm1d(128),
            nn.ReLU(),
            last,
        )
        nn.init.zeros_(last.weight)
        nn.init.constant_(last.bias, math.log(backbone.dim))  # κ = d: a cosine of 0.62 with the class
        self.register_buffer("ceiling", torch.tensor(20.0))
        self.register_buffer("offset", torch.tensor(0.0))

    def forward(self, maps: Tensor) -> Tensor:
        log_kappa = self.layers(maps)[:, 0].float().clamp_min(-10)
        return self.offset + self.ceiling - F.softplus(self.ceiling - log_kappa)


class Encoder(nn.Module):
    def __init__(self, settings: ModelSettings, has_head: bool = False) -> None:
        super().__init__()
        height, width, channels = settings.crop.shape
        self.mirror = settings.mirror
        members = [
            create_backbone(settings.backbone, (channels, height, width)) for _ in range(settings.members)
        ]
        self.backbone = Ensemble(members) if len(members) > 1 else members[0]
        self.head = ConfidenceHead(self.backbone) if has_head else None

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Embeddings (N, d) and norms (N,), then κ (N,) if there is a head."""
        maps = self.backbone.forward_features(with_mirror(images, self.mirror))
        merged = merge_mirror(self.backbone.neck(maps), self.mirror)
        if self.head is None:
            return merged
        return *merged, self.head(maps).reshape(1 if self.mirror == "none" else 2, -1).mean(0).exp()
