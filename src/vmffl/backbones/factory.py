"""Backbones by name."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from vmffl.backbones import from_timm
from vmffl.backbones.casianet import CasiaNet
from vmffl.backbones.graph import graph
from vmffl.backbones.iresnet import IRESNET_BLOCKS, IResNet
from vmffl.backbones.mobilefacenet import MobileFaceNet
from vmffl.backbones.res27 import Res27
from vmffl.errors import InputError
from vmffl.registry import Function, PartSettings, Registry

ModelKeys = Mapping[str, Any]

BACKBONES: Registry[nn.Module] = Registry("backbone", supplied=1)
_USUAL: dict[str, ModelKeys | Callable[[str], ModelKeys]] = {}


def register_backbone(
    name: str, preprocessing: ModelKeys | Callable[[str], ModelKeys] | None = None
) -> Callable[[Function], Function]:
    """Register `create(input_shape, **options)`, whose module takes (N, *input_shape) to (N, dim).

    `preprocessing` holds the keys of the `model` section that this network wants by default, as in
    `{"crop": {"color": "rgb"}, "mean": 0, "std": 255}`.
    """
    register = BACKBONES.register(name)

    def decorator(function: Function) -> Function:
        register(function)
        _USUAL[name] = preprocessing or {}
        return function

    return decorator


def usual_preprocessing(name: str) -> ModelKeys:
    BACKBONES.find(name)
    family, slash, member = name.partition("/")
    usual = _USUAL.get(name) or _USUAL.get(family + slash, {})
    return usual(member) if callable(usual) else usual


_ARCFACE = {"crop": {"template": "arcface", "color": "rgb"}}
register_backbone("res27")(Res27)
register_backbone("casianet")(CasiaNet)
for _name, _blocks in IRESNET_BLOCKS.items():
    register_backbone(_name, _ARCFACE)(partial(IResNet, blocks=_blocks))
register_backbone("mobilefacenet", _ARCFACE)(MobileFaceNet)
register_backbone("graph", _ARCFACE)(graph)
register_backbone("timm/", lambda model: _ARCFACE | from_timm.normalisation(model))(from_timm.create)


class BackboneSettings(PartSettings):
    """An option that is None is as the network was published."""

    registry = BACKBONES

    name: str = "res27"
    dim: Any = None
    width: Any = None
    blocks: Any = None
    activation: Any = None
    padding: Any = None
    batch_norm: Any = None
    downsample: Any = None
    strided: Any = None
    dropout: Any = None


def create_backbone(
    settings: BackboneSettings, input_shape: tuple[int, int, int] = (1, 112, 96), pretrained: bool = True
) -> Any:
    """`input_shape` is channels, height and width.

    `pretrained=False` turns off an option of that name, for a network whose weights will come from a file.
    """
    options = settings.options()
    if not pretrained and "pretrained" in options:
        options["pretrained"] = False
    network = BACKBONES.create(settings.name, input_shape, **options)
    if not isinstance(network, nn.Module):
        raise InputError(
            f"the backbone '{settings.name}' gave a {type(network).__name__}, not a torch.nn.Module"
        )
    return network
