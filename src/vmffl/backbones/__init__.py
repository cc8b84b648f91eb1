"""Networks that map a face crop to a feature vector: built in, from timm, or registered by a plugin."""

from vmffl.backbones.base import Backbone, Ensemble, Output
from vmffl.backbones.casianet import CasiaNet
from vmffl.backbones.factory import BACKBONES, BackboneSettings, create_backbone, register_backbone
from vmffl.backbones.iresnet import IRESNET_BLOCKS, IResNet
from vmffl.backbones.mobilefacenet import MobileFaceNet
from vmffl.backbones.res27 import Res27

__all__ = [
    "BACKBONES",
    "IRESNET_BLOCKS",
    "Backbone",
    "BackboneSettings",
    "CasiaNet",
    "Ensemble",
    "IResNet",
    "MobileFaceNet",
    "Output",
    "Res27",
    "create_backbone",
    "register_backbone",
]
