"""The network as it is used: from crops to unit embeddings, norms and κ."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vmffl.backbones import BACKBONES, Backbone, Ensemble, Output, create_backbone
from vmffl.backbones.base import Traits, crashes_in_channels_last, feature_and_map, traits_of
from vmffl.errors import InputError
from vmffl.model.card import ModelSettings
from vmffl.model.preprocessing import MirrorMerge, Normalise

MAX_PARAMETERS = 2_000_000_000
_LOWEST_LOG_KAPPA = -10
_NO_CEILING = 20.0  # Before calibration, the ceiling on log κ is too high to matter.


def with_flipped(images: Tensor, merge: MirrorMerge) -> Tensor:
    """Return the images followed by their horizontal flips, unless `merge` is "none"."""
    return images if merge == "none" else torch.cat([images, images.flip(-1)])


def _by_view(outputs: Tensor, merge: MirrorMerge) -> Tensor:
    """Reshape the outputs for `with_flipped`'s images to (1 or 2 views, N, ...)."""
    return outputs[None] if merge == "none" else outputs.unflatten(0, (2, outputs.shape[0] // 2))


def merge_flipped(features: Tensor, merge: MirrorMerge) -> tuple[Tensor, Tensor]:
    """Return unit embeddings and mean feature norms, from the features of `with_flipped`'s images."""
    views = _by_view(features, merge)
    units = F.normalize(views, dim=-1)
    merged = units.amax(0) if merge == "max" else units.sum(0)
    return F.normalize(merged, dim=-1), torch.linalg.vector_norm(views, dim=-1).mean(0)


class ConfidenceHead(nn.Module):
    """Predicts log κ from a backbone's last feature map.

    The method is that of HypersFace, and of Li et al.'s Spherical Confidence Learning.

    Calibration turns the layers' κ into scale / (1/κ + 1/ceiling). The buffers `offset` and `ceiling` hold
    the logarithms of the scale and the ceiling.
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
        # Every face starts at κ = dim, which means a cosine of 0.62 with its class.
        nn.init.constant_(last.bias, math.log(traits.dim))
        self.register_buffer("ceiling", torch.tensor(_NO_CEILING))
        self.register_buffer("offset", torch.tensor(0.0))

    def forward(self, maps: Tensor) -> Tensor:
        """Return log κ (N,) for feature maps (N, C, H, W)."""
        log_kappa = self.layers(maps)[:, 0].float().clamp_min(_LOWEST_LOG_KAPPA)
        return self.offset + self.ceiling - F.softplus(self.ceiling - log_kappa)


def is_described(settings: ModelSettings) -> bool:
    """Return whether the network is one of vmffl's own, whose shapes are known without running it."""
    return "/" not in settings.backbone.name and BACKBONES.is_built_in(settings.backbone.name)


def _check_size(settings: ModelSettings, pretrained: bool) -> None:
    """Count a built-in network's parameters without allocating them, and reject too large a network."""
    with torch.device("meta"):
        member = create_backbone(settings.backbone, settings.input_shape, pretrained)
    count = settings.members * sum(parameter.numel() for parameter in member.parameters())
    if count > MAX_PARAMETERS:
        raise InputError(f"model: this network has {count:,} parameters, and the limit is {MAX_PARAMETERS:,}")


def _create_member(settings: ModelSettings, pretrained: bool) -> tuple[nn.Module, Traits]:
    network = create_backbone(settings.backbone, settings.input_shape, pretrained).float()
    if is_described(settings):
        return network, Traits(network.dim, network.map_shape, not crashes_in_channels_last(network))
    name = f"the backbone '{settings.backbone.name}'"
    traits = traits_of(network, settings.input_shape, name)
    dim = settings.backbone.options().get("dim")
    if dim not in (None, traits.dim):
        raise InputError(f"{name} must give shape (N, dim) with dim={dim}, but gave (N, {traits.dim})")
    return network, traits


def _as_backbone(network: nn.Module, dim: int) -> Backbone:
    """An ensemble's members need feature maps. Another project's network gets its feature as a 1×1 map."""
    if isinstance(network, Backbone):
        return network
    map_shape = (dim, 1, 1)
    return Backbone(nn.Sequential(network, nn.Unflatten(1, map_shape)), nn.Flatten(), map_shape, dim)


def _create_backbone(settings: ModelSettings, pretrained: bool) -> tuple[nn.Module, Traits]:
    if is_described(settings) and torch.get_default_device().type != "meta":
        _check_size(settings, pretrained)
    members = [_create_member(settings, pretrained) for _ in range(settings.members)]
    if len(members) == 1:
        return members[0]
    ensemble = Ensemble([_as_backbone(network, traits.dim) for network, traits in members])
    _, member_traits = members[0]
    return ensemble, Traits(ensemble.dim, ensemble.map_shape, member_traits.takes_channels_last)


class Encoder(nn.Module):
    """A backbone with its normalisation and any κ head. It takes (N, C, H, W) RGB or grey in [-1, 1].

    `pretrained=False` downloads nothing. `built` is a network to use instead of the one in the settings.
    """

    def __init__(
        self,
        settings: ModelSettings,
        has_head: bool = False,
        pretrained: bool = True,
        built: tuple[nn.Module, Traits] | None = None,
    ) -> None:
        super().__init__()
        self.crop = settings.crop
        self.mirror = settings.mirror
        self.normalise = Normalise(settings)
        self.backbone, self.traits = built or _create_backbone(settings, pretrained)
        self.head = ConfidenceHead(self.traits) if has_head else None

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.parameters(), self.normalise.scale).device

    @property
    def layout(self) -> torch.memory_format:
        """The memory format in which the backbone runs best."""
        return torch.channels_last if self.traits.takes_channels_last else torch.contiguous_format

    def moved_to(self, device: torch.device) -> Self:
        """Move the weights to the device, in the memory format that suits them."""
        return self.to(device, memory_format=self.layout)  # type: ignore[call-overload]

    def output(self, images: Tensor) -> Output:
        """Return the network's output for these images, with no horizontal flip."""
        images = self.normalise(images)
        if not self.traits.takes_channels_last:
            images = images.clone(memory_format=torch.contiguous_format)
        if self.traits.dtype != torch.float32:
            images = images.to(self.traits.dtype)
        if self.head is None:
            return Output(self.backbone(images))
        output = feature_and_map(self.backbone, images)
        return output._replace(log_kappa=self.head(output.map))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return embeddings (N, d) and norms (N,), and then κ (N,) if there is a head."""
        output = self.output(with_flipped(images, self.mirror))
        embeddings, norms = merge_flipped(output.feature.float(), self.mirror)
        if output.log_kappa is None:
            return embeddings, norms
        kappa = _by_view(output.log_kappa, self.mirror).mean(0).exp()
        return embeddings, norms, kappa
