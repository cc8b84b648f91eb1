"""Backbones by name."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from vmffl.backbones import from_timm
from vmffl.backbones.casianet import CasiaNet
from vmffl.backbones.graph import graph
from vmffl.backbones.iresnet import IRESNET_BLOCKS, IResNet
from vmffl.backbones.layers import Activation, BatchNorm
from vmffl.backbones.mobilefacenet import MobileFaceNet
from vmffl.backbones.res27 import Padding, Res27
from vmffl.errors import InputError
from vmffl.registry import Function, PartSettings, Registry
from vmffl.registry.sections import SharedOption

ModelKeys = Mapping[str, object]  # Keys of a config's `model` section, with their values.

BACKBONES: Registry[nn.Module] = Registry("backbone", supplied=1)
_DEFAULT_PREPROCESSING: dict[str, ModelKeys | Callable[[str], ModelKeys]] = {}


def register_backbone(
    name: str, preprocessing: ModelKeys | Callable[[str], ModelKeys] | None = None
) -> Callable[[Function], Function]:
    """Register `create(input_shape, **options)`, whose module takes (N, *input_shape) to (N, dim).

    `preprocessing` holds the keys of the `model` section that this network wants by default, as in
    `{"crop": {"color": "rgb"}, "mean": 0, "std": 255}`. For a family such as `timm/`, it may be a function
    that returns them, given the text after the slash.
    """
    register = BACKBONES.register(name)

    def decorator(function: Function) -> Function:
        register(function)
        _DEFAULT_PREPROCESSING[name] = preprocessing or {}
        return function

    return decorator


def default_preprocessing(name: str) -> ModelKeys:
    """Return the keys of the `model` section that a backbone was registered with."""
    BACKBONES.find(name)  # This loads the plugins if necessary, and refuses an unknown name.
    prefix, slash, member = name.partition("/")
    defaults = _DEFAULT_PREPROCESSING.get(name) or _DEFAULT_PREPROCESSING.get(prefix + slash, {})
    return defaults(member) if callable(defaults) else defaults


_ARCFACE = {"crop": {"template": "arcface", "color": "rgb"}}
register_backbone("res27")(Res27)
register_backbone("casianet")(CasiaNet)
for _name, _blocks in IRESNET_BLOCKS.items():
    register_backbone(_name, _ARCFACE)(partial(IResNet, blocks=_blocks))
register_backbone("mobilefacenet", _ARCFACE)(MobileFaceNet)
register_backbone("graph", _ARCFACE)(graph)
register_backbone("timm/", lambda model: _ARCFACE | from_timm.normalisation(model))(from_timm.create)
BACKBONES.mark_as_built_in()


class BackboneSettings(PartSettings):
    """The `model.backbone` section: the name of a backbone, and its options.

    An option that is None has the network's own default. `options()` returns the values that are used.
    """

    registry = BACKBONES

    name: str = "res27"

    # Stored models list all of these keys. A new option needs only an argument of its function, not a field.
    dim: SharedOption[int | None] = None
    width: SharedOption[int | None] = None
    blocks: SharedOption[tuple[int, ...] | None] = None
    activation: SharedOption[Activation | None] = None
    padding: SharedOption[Padding | None] = None
    batch_norm: SharedOption[BatchNorm | None] = None
    downsample: SharedOption[int | None] = None
    strided: SharedOption[int | None] = None
    dropout: SharedOption[float | None] = None


def create_backbone(
    settings: BackboneSettings, input_shape: tuple[int, int, int] = (1, 112, 96), pretrained: bool = True
) -> Any:
    """Build a backbone: a module that takes (N, *input_shape) to (N, dim).

    `input_shape` is channels, height and width.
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
