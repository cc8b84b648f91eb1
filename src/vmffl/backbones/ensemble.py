"""Several networks side by side. On small data each one's errors are largely its own, and average out."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vmffl.backbones.base import Backbone


class _Bodies(nn.ModuleList):
    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([body(images) for body in self], dim=1)


class _Necks(nn.ModuleList):
    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([neck(own) for neck, own in zip(self, maps.chunk(len(self), 1), strict=True)], dim=1)


class Ensemble(Backbone):
    """The feature is the members' features end to end. Train it with `vmffl.losses.EnsembleLoss`."""

    def __init__(self, members: Sequence[Backbone]) -> None:
        if len({(member.map_shape, member.dim) for member in members}) != 1:
            raise ValueError("an ensemble needs members whose maps and features are all of one size")
        channels, rows, columns = members[0].map_shape
        super().__init__(
            _Bodies(member.body for member in members),
            _Necks(member.neck for member in members),
            (len(members) * channels, rows, columns),
            len(members) * members[0].dim,
        )
