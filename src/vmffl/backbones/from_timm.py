"""Any network of timm (Wightman, "PyTorch Image Models"), its classifier serving as the projection."""

from typing import Any

from torch import nn

from vmffl.backbones.layers import Dim, Dropout
from vmffl.errors import InputError, require_extra, suggestion


def _published(model: str) -> Any:
    """What timm knows of a model. Only its own list is asked: `hf-hub:` in a model file fetches nothing."""
    require_extra("timm", "timm")
    import timm

    if not timm.is_model(model):
        architecture = model.partition(".")[0]
        nearest = suggestion(architecture, timm.list_models(), otherwise="See timm.list_models().")
        raise InputError(f"there is no backbone 'timm/{model}'. {nearest}")
    try:
        return timm.get_pretrained_cfg(model) or timm.models.PretrainedCfg()
    except RuntimeError:
        tags = timm.list_pretrained(f"{model.partition('.')[0]}.*")
        raise InputError(f"there is no backbone 'timm/{model}'. {suggestion(model, tags)}") from None


def normalisation(model: str) -> dict[str, Any]:
    published = _published(model)
    return {key: [round(255 * value, 4) for value in getattr(published, key)] for key in ("mean", "std")}


def create(
    model: str,
    input_shape: tuple[int, int, int],
    dim: Dim | None = None,
    pretrained: bool = False,
    dropout: Dropout = 0.0,
) -> nn.Module:
    """Without `dim`, the feature is the network's own, unprojected."""
    options: dict[str, Any] = {"in_chans": input_shape[0], "num_classes": dim or 0}
    if _published(model).fixed_input_size:
        options["img_size"] = input_shape[1:]
    if dropout:
        options["drop_rate"] = dropout
    import timm

    if not pretrained:
        return timm.create_model(model, **options)
    try:
        return timm.create_model(model, pretrained=True, **options)
    except Exception as error:  # the hub's client, timm and the network each have errors of their own
        raise InputError.caused_by(
            f"could not download or load the weights of timm/{model}", error
        ) from error
