"""Backbones by name: vmffl's own, every network of timm, and a user's."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from vmffl.backbones.casianet import CasiaNet
from vmffl.backbones.graph import graph
from vmffl.backbones.iresnet import IRESNET_BLOCKS, IResNet
from vmffl.backbones.layers import Activation, BatchNorm, Dim, Dropout
from vmffl.backbones.mobilefacenet import MobileFaceNet
from vmffl.backbones.res27 import Padding, Res27
from vmffl.errors import InputError, require_extra, suggestion
from vmffl.registry import Function, PartSettings, Registry, SharedOption

if TYPE_CHECKING:
    from timm.models import PretrainedCfg

ModelKeys = Mapping[str, object]  # Keys of a config's `model` section, with their values.

_ARCFACE = {"crop": {"template": "arcface", "color": "rgb"}}

BACKBONES: Registry[nn.Module] = Registry("backbone", supplied=1)
_DEFAULT_PREPROCESSING: dict[str, ModelKeys | Callable[[str], ModelKeys]] = {}


def register_backbone(
    name: str, preprocessing: ModelKeys | Callable[[str], ModelKeys] | None = None
) -> Callable[[Function], Function]:
    """Return a decorator that registers a backbone, so that `model.backbone.name` can select it.

    Decorate a function or a class that is called as `create(input_shape, **options)`. vmffl supplies
    `input_shape`, which is (channels, height, width). The result must be a `torch.nn.Module` that maps images
    (N, channels, height, width) to features (N, dim). It need not be a subclass of `Backbone`. The pixels lie
    in [−1, 1], unless `model.mean` and `model.std` set another scaling.

    Every further argument becomes a key of the `model.backbone` section, and is validated against its type
    annotation. An option named `dim` must equal the feature dimension. An option named `pretrained` is set to
    False when the weights will be loaded from a model file or a checkpoint.

    A κ head reads the feature map or the tokens that the module's `forward_features(images)` returns. Without
    that method, it reads the feature. If the module also has `forward_head`, as timm's networks do, it runs
    once for each batch instead of twice.

    The backbone must be registered in every process that loads a model that uses it. An ONNX export of the
    model does not need it.

    Args:
        name: The value of `model.backbone.name` that selects this backbone. A name that ends in `/`, such as
            `timm/`, registers a family of backbones. The function then receives the text after the slash as
            an extra first argument.
        preprocessing: This backbone's defaults for keys of the `model` section, such as
            `{"crop": {"color": "rgb"}, "mean": 0, "std": 255}`. For a family, it may be a function that takes
            the text after the slash and returns them. None keeps the general defaults.

    Returns:
        A decorator that registers its argument and returns it unchanged.

    Raises:
        InputError: `name` is empty or is not a string. The decorator raises it if `name` belongs to a
            built-in backbone.

    Example:
        >>> import math
        >>> import torch
        >>> from vmffl import register_backbone
        >>> from vmffl.backbones import BackboneSettings, create_backbone
        >>> @register_backbone("linear")
        ... def linear(input_shape, dim: int = 128):
        ...     projection = torch.nn.Linear(math.prod(input_shape), dim)
        ...     return torch.nn.Sequential(torch.nn.Flatten(), projection)
        >>> network = create_backbone(BackboneSettings(name="linear", dim=32))
        >>> network(torch.zeros(2, 1, 112, 96)).shape
        torch.Size([2, 32])
    """
    register = BACKBONES.register(name)

    def decorator(function: Function) -> Function:
        register(function)
        _DEFAULT_PREPROCESSING[name] = preprocessing or {}
        return function

    return decorator


def default_preprocessing(name: str) -> ModelKeys:
    """Return the keys of the `model` section that a backbone was registered with."""
    BACKBONES.find(name)  # This loads the plugins if necessary, and rejects an unknown name.
    prefix, slash, member = name.partition("/")
    defaults = _DEFAULT_PREPROCESSING.get(name) or _DEFAULT_PREPROCESSING.get(prefix + slash, {})
    return defaults(member) if callable(defaults) else defaults


class BackboneSettings(PartSettings):
    """The `model.backbone` section, which selects the network and sets its options.

    Besides the keys below, the section takes every option of the selected backbone. Not every backbone has
    every key below. A key that is `null` takes the backbone's own default.

    Attributes:
        name: The backbone: `res27`, `casianet`, `mobilefacenet`, `iresnet18`, `iresnet34`, `iresnet50`,
            `iresnet100`, `iresnet200`, `timm/NAME` or one that you registered. `graph` is a network that
            `vmffl import` converted from ONNX. For `mobilefacenet`, the IResNets and timm's networks, the
            default crop has the `arcface` template and `rgb` colour.
        dim: The feature dimension. If it is `null`, it is the backbone's default. With `teacher.model` and
            without `init`, it is then the teacher's dimension divided by `model.members`.
        width: The number of channels of the first convolution.
        blocks: The number of residual blocks in each stage.
        activation: The activation function, `prelu` or `relu`. Only `res27` and `casianet` have this key.
        padding: How the convolutions are padded, `same` or `caffe`. Only `res27` has this key.
        batch_norm: Where batch normalisation is used: `none`, `feature` or `all`. Only `res27` and `casianet`
            have this key.
        downsample: The factor by which the input is reduced before the first convolution.
        strided: The number of initial stages that use a strided convolution instead of pooling. Only `res27`
            has this key.
        dropout: The dropout probability.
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
    """Build the backbone that a `model.backbone` section describes.

    Args:
        settings: The name of the backbone and its options.
        input_shape: The shape of one input image, as (channels, height, width).
        pretrained: False overrides the backbone's own `pretrained` option, if it has one. That avoids a
            download when the weights will be loaded from a file. True leaves the option as it is in
            `settings`.

    Returns:
        A `torch.nn.Module` that maps images (N, channels, height, width) to features (N, dim).

    Raises:
        InputError: The backbone could not be built with these options, or its registered function did not
            return a `torch.nn.Module`.

    Example:
        >>> import torch
        >>> from vmffl.backbones import BackboneSettings, create_backbone
        >>> settings = BackboneSettings(name="res27", dim=64, width=4)
        >>> network = create_backbone(settings, input_shape=(1, 112, 96))
        >>> network(torch.zeros(2, 1, 112, 96)).shape
        torch.Size([2, 64])
    """
    options = settings.options()
    if not pretrained and "pretrained" in options:
        options["pretrained"] = False
    network = BACKBONES.create(settings.name, input_shape, **options)
    if not isinstance(network, nn.Module):
        raise InputError(
            f"the function registered for the backbone '{settings.name}' returned a "
            f"{type(network).__name__}, not a torch.nn.Module"
        )
    return network


def _timm(
    model: str,
    input_shape: tuple[int, int, int],
    dim: Dim | None = None,
    pretrained: bool = False,
    dropout: Dropout = 0.0,
) -> nn.Module:
    """Any network of the timm library, including vision transformers.

    Write its timm name after the slash, as in `timm/resnet18.a1_in1k`. It needs the `timm` extra.
    `model.mean` and `model.std` default to the network's own values. It takes 112×112 RGB crops with the
    `arcface` template, unless `model.crop` sets other values.

    Args:
        model: The name of the network in timm, which is the text after `timm/`. An optional tag after a dot
            selects the pretrained weights.
        input_shape: The shape of one input image, as (channels, height, width). vmffl supplies it from
            `model.crop`.
        dim: The feature dimension, to which a linear layer projects the network's own feature. If it is
            `null`, there is no projection.
        pretrained: Start from the published weights, which are downloaded from Hugging Face once. The saved
            model then loads offline.
        dropout: The dropout probability before the projection.
    """
    options: dict[str, Any] = {"in_chans": input_shape[0], "num_classes": dim or 0}
    if _timm_config(model).fixed_input_size:
        options["img_size"] = input_shape[1:]
    if dropout:
        options["drop_rate"] = dropout
    import timm

    if not pretrained:
        return timm.create_model(model, **options)
    try:
        return timm.create_model(model, pretrained=True, **options)
    except Exception as error:  # The hub's client, timm and the connection each raise their own errors.
        raise InputError.caused_by(
            f"could not download or load the weights of timm/{model}", error
        ) from error


def _timm_preprocessing(model: str) -> ModelKeys:
    """Return ArcFace's crop, with the mean and std that a model was trained with, for pixels up to 255."""
    config = _timm_config(model)
    return {
        **_ARCFACE,
        "mean": [round(255 * value, 4) for value in config.mean],
        "std": [round(255 * value, 4) for value in config.std],
    }


def _timm_config(model: str) -> "PretrainedCfg":
    """Return timm's description of a model.

    Only timm's own list is consulted, so a name such as `hf-hub:...` in a model file downloads nothing.
    """
    require_extra("timm", "timm")
    import timm

    architecture = model.partition(".")[0]  # The text after the dot is a tag that chooses the weights.
    if not timm.is_model(model):
        nearest = suggestion(architecture, timm.list_models(), otherwise="See timm.list_models().")
        raise InputError(f"there is no backbone 'timm/{model}'. {nearest}")
    try:
        return timm.get_pretrained_cfg(model) or timm.models.PretrainedCfg()
    except RuntimeError:
        tags = timm.list_pretrained(f"{architecture}.*")
        raise InputError(f"there is no backbone 'timm/{model}'. {suggestion(model, tags)}") from None


register_backbone("res27")(Res27)
register_backbone("casianet")(CasiaNet)
for _name, _blocks in IRESNET_BLOCKS.items():
    register_backbone(_name, _ARCFACE)(partial(IResNet, blocks=_blocks))
register_backbone("mobilefacenet", _ARCFACE)(MobileFaceNet)
register_backbone("graph", _ARCFACE)(graph)
register_backbone("timm/", _timm_preprocessing)(_timm)
BACKBONES.mark_as_built_in()
