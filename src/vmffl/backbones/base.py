"""What a network gives. Any module from (N, channels, height, width) to (N, dim) can be a backbone."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vmffl.devices import evaluating
from vmffl.errors import InputError


class Output(NamedTuple):
    feature: Tensor  # (N, dim), of any length
    map: Tensor | None = None  # (N, channels, rows, columns), where a κ head needs it
    log_kappa: Tensor | None = None  # (N,)


class Backbone(nn.Module):
    """`body` takes (N, channels, height, width) to a map; `neck` takes the map to (N, dim)."""

    def __init__(self, body: nn.Module, neck: nn.Module, map_shape: tuple[int, int, int], dim: int) -> None:
        super().__init__()
        self.body, self.neck = body, neck
        self.map_shape, self.dim = map_shape, dim

    def forward_features(self, images: Tensor) -> Tensor:
        return self.body(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.neck(self.body(images))


def feature_and_map(network: Any, images: Tensor) -> Output:
    """The map is `forward_features`'s, as in timm. Tokens, or a lone feature, become a map of one column."""
    if not hasattr(network, "forward_features"):
        feature = found = network(images)
    else:
        found = network.forward_features(images)
        finish = network.neck if isinstance(network, Backbone) else getattr(network, "forward_head", None)
        feature = network(images) if finish is None else finish(found)
    if not isinstance(found, Tensor) or found.dim() not in (2, 3, 4):
        found = feature
    if found.dim() == 4 and getattr(network, "output_fmt", None) == "NHWC":
        found = found.flatten(1, 2)
    if found.dim() == 4:
        return Output(feature, found)
    return Output(feature, found.transpose(1, 2)[..., None] if found.dim() == 3 else found[..., None, None])


@dataclass(frozen=True)
class Traits:
    dim: int
    map_shape: tuple[int, ...]
    takes_channels_last: bool = True
    dtype: torch.dtype = torch.float32


def traits_of(network: nn.Module, input_shape: tuple[int, int, int], name: str) -> Traits:
    """Try a network on three pictures, leaving it as it was. `name` is for any error message."""
    like = next(network.parameters(), torch.empty(0, dtype=torch.float32))
    images = torch.linspace(-1, 1, 3 * math.prod(input_shape)).view(3, *input_shape).to(like)
    with torch.no_grad(), evaluating(network), torch.random.fork_rng([]):
        try:
            feature = network(images)
            if not isinstance(feature, Tensor) or feature.dim() != 2 or len(feature) != 3:
                found = (
                    f"shape {tuple(feature.shape)}"
                    if isinstance(feature, Tensor)
                    else f"a {type(feature).__name__}"
                )
                raise InputError(f"it must give a tensor of shape (N, dim), but gave {found}")
            output = feature_and_map(network, images)
        except Exception as error:  # a user's code can raise anything
            raise InputError.caused_by(
                f"{name}, on pictures of shape {tuple(images.shape)}", error
            ) from error
        assert output.map is not None
        if output.feature.shape != feature.shape:
            raise InputError(f"{name}: forward_head(forward_features(images)) must equal forward(images)")
        return Traits(
            feature.shape[1], tuple(output.map.shape[1:]), _takes_channels_last(network, images), like.dtype
        )


def _takes_channels_last(network: nn.Module, images: Tensor) -> bool:
    """Code that flattens a map with `view` does not."""
    try:
        weights = {
            name: p.clone(memory_format=torch.channels_last)
            for name, p in network.named_parameters()
            if p.dim() >= 4
        }
        torch.func.functional_call(network, weights, images.clone(memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True
