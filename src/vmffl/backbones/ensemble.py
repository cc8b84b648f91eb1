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
    """A backbone whose feature is the concatenation of its members' features.

    All members must have the same `dim` and `map_shape`. Train it with `vmffl.losses.EnsembleLoss`.
    """

    def __init__(self, members: Sequence[Backbone]) -> None:
        shapes = {(member.map_shape, member.dim) for member in members}
        if len(shapes) != 1:
            raise ValueError("an ensemble needs members whose maps and features are all of one size")
        channels, rows, columns = members[0].map_shape
        super().__init__(
            body=_Bodies(member.body for member in members),
            neck=_Necks(member.neck for member in members),
            map_shape=(len(members) * channels, rows, columns),
            dim=len(members) * members[0].dim,
        )
