"""The interface of a backbone, ensembles of them, and the properties that are found by running one.

Any module that maps images (N, channels, height, width) to features (N, dim) can be a backbone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vmffl.devices.inference import evaluating
from vmffl.errors import InputError

_TEST_BATCH_SIZE = 3  # The number of images that `traits_of` runs a network on.
_AVX512_FLOATS = 16  # With fewer channels than this, a oneDNN kernel in torch 2.14 has a segmentation fault.


class Output(NamedTuple):
    """The outputs of a network for a batch of N images.

    Attributes:
        feature: The features, (N, dim), which are not normalised.
        map: The last feature map, (N, channels, rows, columns), if a κ head needs it. Otherwise None.
        log_kappa: The logarithm of each image's concentration κ, (N,), if the network has a κ head. Otherwise
            None.
    """

    feature: Tensor
    map: Tensor | None = None
    log_kappa: Tensor | None = None


class Backbone(nn.Module):
    """A network in two parts, so that a κ head can read the feature map between them.

    It is the base class of vmffl's own networks. A backbone that you register may be any `torch.nn.Module`.

    Args:
        body: The module that maps images (N, channels, height, width) to the last feature map.
        neck: The module that maps that feature map to features (N, dim).
        map_shape: The shape of one image's feature map, as (channels, rows, columns).
        dim: The feature dimension.
    """

    def __init__(self, body: nn.Module, neck: nn.Module, map_shape: tuple[int, int, int], dim: int) -> None:
        super().__init__()
        self.body = body
        self.neck = neck
        self.map_shape = map_shape
        self.dim = dim

    def forward_features(self, images: Tensor) -> Tensor:
        """Compute the last feature map.

        Args:
            images: The preprocessed images, (N, channels, height, width).

        Returns:
            The output of `body`, of shape `(N, *map_shape)`.
        """
        return self.body(images)

    def forward(self, images: Tensor) -> Tensor:
        """Compute the features.

        Args:
            images: The preprocessed images, (N, channels, height, width).

        Returns:
            The features, (N, dim), which are not normalised.
        """
        return self.neck(self.body(images))


class Ensemble(Backbone):
    """A backbone whose feature is the concatenation of the features of several backbones.

    Its `dim` is the sum of the members' dimensions. Train it with `vmffl.losses.EnsembleLoss`, which gives
    each member its own loss.

    Args:
        members: The backbones, which all get the same images. They must have the same `dim` and the same
            `map_shape`.

    Raises:
        ValueError: There are no members, or they differ in `dim` or `map_shape`.
    """

    def __init__(self, members: Sequence[Backbone]) -> None:
        shapes = {(member.map_shape, member.dim) for member in members}
        if len(shapes) != 1:
            raise ValueError("an ensemble needs members that all have the same dim and the same map_shape")
        channels, rows, columns = members[0].map_shape
        super().__init__(
            body=_Bodies(member.body for member in members),
            neck=_Necks(member.neck for member in members),
            map_shape=(len(members) * channels, rows, columns),
            dim=len(members) * members[0].dim,
        )


class _Bodies(nn.ModuleList):
    def forward(self, images: Tensor) -> Tensor:
        """Return the members' maps, concatenated along the channels."""
        return torch.cat([body(images) for body in self], dim=1)


class _Necks(nn.ModuleList):
    def forward(self, maps: Tensor) -> Tensor:
        """Give each member's neck its own channels, and concatenate the features."""
        member_maps = maps.chunk(len(self), dim=1)
        features = [neck(member_map) for neck, member_map in zip(self, member_maps, strict=True)]
        return torch.cat(features, dim=1)


def feature_and_map(network: nn.Module, images: Tensor) -> Output:
    """Run any backbone, and return its feature together with a map for a κ head.

    The map comes from the network's `forward_features`, as in timm. Without that, it is the feature.
    """
    forward_features = getattr(network, "forward_features", None)
    if forward_features is None:
        feature = network(images)
        hidden = feature
    else:
        hidden = forward_features(images)
        head = network.neck if isinstance(network, Backbone) else getattr(network, "forward_head", None)
        feature = network(images) if head is None else head(hidden)
    if not isinstance(hidden, Tensor) or hidden.dim() not in (2, 3, 4):
        hidden = feature
    if hidden.dim() == 4 and getattr(network, "output_fmt", None) == "NHWC":
        hidden = hidden.flatten(1, 2)  # The positions of timm's channels-last maps are treated as tokens.
    # Tokens (N, tokens, channels) and a feature each become a map of one column.
    if hidden.dim() == 3:
        hidden = hidden.transpose(1, 2)[..., None]
    elif hidden.dim() != 4:
        hidden = hidden[..., None, None]
    return Output(feature, hidden)


@dataclass(frozen=True)
class Traits:
    """The shapes of a backbone's outputs, and the memory format and dtype of the inputs that it takes."""

    dim: int
    map_shape: tuple[int, ...]
    takes_channels_last: bool = True
    dtype: torch.dtype = torch.float32


def traits_of(network: nn.Module, input_shape: tuple[int, int, int], name: str) -> Traits:
    """Find a network's traits by running it, without changing it. `name` is for error messages."""
    parameter = next(network.parameters(), torch.empty(0, dtype=torch.float32))
    shape = (_TEST_BATCH_SIZE, *input_shape)
    images = torch.linspace(-1, 1, math.prod(shape)).view(shape).to(parameter)
    with torch.no_grad(), evaluating(network), torch.random.fork_rng([]):
        try:
            feature = network(images)
            _check_feature(feature)
            output = feature_and_map(network, images)
        except Exception as error:  # A user's code can raise anything.
            raise InputError.caused_by(
                f"{name} failed on images of shape {tuple(images.shape)}", error
            ) from error
        assert output.map is not None
        if output.feature.shape != feature.shape:
            raise InputError(f"{name}: forward_head(forward_features(images)) must equal forward(images)")
        return Traits(
            dim=feature.shape[1],
            map_shape=tuple(output.map.shape[1:]),
            takes_channels_last=_takes_channels_last(network, images),
            dtype=parameter.dtype,
        )


def _check_feature(feature: object) -> None:
    requirement = "it must return a tensor of shape (N, dim)"
    if not isinstance(feature, Tensor):
        raise InputError(f"{requirement}, but returned a {type(feature).__name__}")
    if feature.dim() != 2 or len(feature) != _TEST_BATCH_SIZE:
        raise InputError(f"{requirement}, but returned the shape {tuple(feature.shape)}")


def _takes_channels_last(network: nn.Module, images: Tensor) -> bool:
    """Return whether the network runs in channels-last format. One that flattens with `view` does not."""
    if crashes_in_channels_last(network):
        return False
    try:
        weights = {
            name: parameter.clone(memory_format=torch.channels_last)
            for name, parameter in network.named_parameters()
            if parameter.dim() >= 4
        }
        torch.func.functional_call(network, weights, images.clone(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True


def crashes_in_channels_last(network: nn.Module) -> bool:
    """Return whether a narrow, strided 1×1 convolution would crash torch's backward pass on a CPU."""
    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    return any(
        layer.kernel_size == (1, 1) and max(layer.stride) > 1 and layer.in_channels < _AVX512_FLOATS
        for layer in convolutions
    )
