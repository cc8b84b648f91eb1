"""The network as it is used: crops in; mirrored-and-merged unit embeddings, norms and κ out."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vmffl.backbones import BACKBONES, Backbone, Ensemble, Output, create_backbone
from vmffl.backbones.base import Traits, feature_and_map, traits_of
from vmffl.errors import InputError
from vmffl.model.preprocessing import MirrorMerge, Normalise
from vmffl.model.spec import ModelSettings

MAX_PARAMETERS = 2_000_000_000


def with_mirror(images: Tensor, mirror: MirrorMerge) -> Tensor:
    return images if mirror == "none" else torch.cat([images, images.flip(-1)])


def _views(outputs: Tensor, mirror: MirrorMerge) -> Tensor:
    return outputs[None] if mirror == "none" else outputs.unflatten(0, (2, outputs.shape[0] // 2))


def merge_mirror(features: Tensor, mirror: MirrorMerge) -> tuple[Tensor, Tensor]:
    """Unit embeddings and mean feature norms, from the features of `with_mirror`'s images."""
    views = _views(features, mirror)
    units = F.normalize(views, dim=-1)
    merged = units.amax(0) if mirror == "max" else units.sum(0)
    return F.normalize(merged, dim=-1), torch.linalg.vector_norm(views, dim=-1).mean(0)


class ConfidenceHead(nn.Module):
    """log κ from a backbone's last feature map (HypersFace; Li et al., Spherical Confidence Learning).

    Calibration turns the layers' κ into scale / (1/κ + 1/ceiling); `offset` and `ceiling` are the logarithms.
    """

    ceiling: Tensor
    offset: Tensor

    def __init__(self, traits: Traits) -> None:
        super().__init__()
        channels, rows, columns = traits.map_shape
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
        nn.init.constant_(last.bias, math.log(traits.dim))  # κ = d: a cosine of 0.62 with the class
        self.register_buffer("ceiling", torch.tensor(20.0))
        self.register_buffer("offset", torch.tensor(0.0))

    def forward(self, maps: Tensor) -> Tensor:
        log_kappa = self.layers(maps)[:, 0].float().clamp_min(-10)
        return self.offset + self.ceiling - F.softplus(self.ceiling - log_kappa)


def is_described(settings: ModelSettings) -> bool:
    """Whether the network is one of vmffl's own, whose shapes are known without running it."""
    return "/" not in settings.backbone.name and BACKBONES.is_built_in(settings.backbone.name)


def _create_member(settings: ModelSettings, pretrained: bool) -> tuple[nn.Module, Traits]:
    if is_described(settings) and torch.get_default_device().type != "meta":
        with torch.device("meta"):
            count = settings.members * sum(
                p.numel() for p in _create_member(settings, pretrained)[0].parameters()
            )
        if count > MAX_PARAMETERS:
            raise InputError(
                f"model: this network has {count:,} parameters, and the limit is {MAX_PARAMETERS:,}"
            )
    network = create_backbone(settings.backbone, settings.input_shape, pretrained).float()
    if is_described(settings):
        return network, Traits(network.dim, network.map_shape)
    name = f"the backbone '{settings.backbone.name}'"
    traits, dim = traits_of(network, settings.input_shape, name), settings.backbone.options().get("dim")
    if dim not in (None, traits.dim):
        raise InputError(f"{name} must give shape (N, dim) with dim={dim}, but gave (N, {traits.dim})")
    return network, traits


def _create_backbone(settings: ModelSettings, pretrained: bool) -> tuple[nn.Module, Traits]:
    members, (traits, *_) = zip(
        *(_create_member(settings, pretrained) for _ in range(settings.members)), strict=True
    )
    if len(members) == 1:
        return members[0], traits
    if not isinstance(members[0], Backbone):  # its feature stands for its map
        as_map = nn.Unflatten(1, (traits.dim, 1, 1))
        members = tuple(
            Backbone(nn.Sequential(member, as_map), nn.Flatten(), (traits.dim, 1, 1), traits.dim)
            for member in members
        )
    ensemble = Ensemble(members)
    return ensemble, Traits(ensemble.dim, ensemble.map_shape, traits.takes_channels_last)


class Encoder(nn.Module):
    """Takes (N, C, H, W) RGB or grey in [-1, 1], whatever the backbone does.

    `pretrained=False` downloads nothing. With `built`, that network serves instead of the settings'.
    """

    def __init__(
        self,
        settings: ModelSettings,
        has_head: bool = False,
        pretrained: bool = True,
        built: tuple[nn.Module, Traits] | None = None,
    ) -> None:
        super().__init__()
        self.crop, self.mirror, self.normalise = settings.crop, settings.mirror, Normalise(settings)
        self.backbone, self.traits = built or _create_backbone(settings, pretrained)
        self.head = ConfidenceHead(self.traits) if has_head else None

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), self.normalise.scale).device

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.traits.takes_channels_last else torch.contiguous_format

    def output(self, images: Tensor) -> Output:
        """Of these images alone, with no mirror."""
        images = self.normalise(images)
        if not self.traits.takes_channels_last:
            images = images.clone(memory_format=torch.contiguous_format)
        images = images if self.traits.dtype == torch.float32 else images.to(self.traits.dtype)
        if self.head is None:
            return Output(self.backbone(images))
        output = feature_and_map(self.backbone, images)
        return output._replace(log_kappa=self.head(output.map))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Embeddings (N, d) and norms (N,), then κ (N,) if there is a head."""
        output = self.output(with_mirror(images, self.mirror))
        merged = merge_mirror(output.feature.float(), self.mirror)
        if output.log_kappa is None:
            return merged
        return *merged, _views(output.log_kappa, self.mirror).mean(0).exp()
