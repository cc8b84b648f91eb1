"""An ensemble of networks. On a small dataset their errors are largely independent, and average out."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vmffl.backbones.base import Backbone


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
