"""Any network of timm (Wightman, "PyTorch Image Models"). Its classifier layer is the projection."""

from typing import TYPE_CHECKING, Any

from torch import nn

from vmffl.backbones.layers import Dim, Dropout
from vmffl.errors import InputError, require_extra, suggestion

if TYPE_CHECKING:
    from timm.models import PretrainedCfg


def _published_config(model: str) -> "PretrainedCfg":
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


def normalisation(model: str) -> dict[str, list[float]]:
    """Return the `mean` and `std` that a model was trained with, for pixels from 0 to 255."""
    config = _published_config(model)
    return {"mean": _in_pixels(config.mean), "std": _in_pixels(config.std)}


def _in_pixels(values: tuple[float, ...]) -> list[float]:
    return [round(255 * value, 4) for value in values]


def create(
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
    if _published_config(model).fixed_input_size:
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
