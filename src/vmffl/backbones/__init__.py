"""Networks from a crop to a feature. Each gives its last feature map too, for the confidence head."""

from vmffl.backbones.base import Backbone
from vmffl.backbones.casianet import CasiaNet
from vmffl.backbones.ensemble import Ensemble
from vmffl.backbones.factory import BackboneSettings, create_backbone
from vmffl.backbones.iresnet import IRESNET_BLOCKS, IResNet
from vmffl.backbones.res27 import Res27

__all__ = [
    "IRESNET_BLOCKS",
    "Backbone",
    "BackboneSettings",
    "CasiaNet",
    "Ensemble",
    "IResNet",
    "Res27",
    "create_backbone",
]
