"""Losses and margins by name. Not imported by `vmffl.losses`, which must need only torch."""

from collections.abc import Mapping
from typing import Annotated, Any, get_args

from pydantic import Field
from torch import nn

from vmffl import losses
from vmffl.errors import InputError
from vmffl.losses import Margin
from vmffl.registry import Option, PartSettings, Registry
from vmffl.settings import NonNegative, Positive

LOSSES: Registry[nn.Module] = Registry("loss", supplied=2)
MARGINS: Registry[Margin] = Registry("margin", supplied=0)

register_loss = LOSSES.register
"""Register `create(in_features, num_classes, **options)`, which gives a `loss(features, labels)`."""
register_margin = MARGINS.register
"""Register `create(**options) -> Margin`. Its options are keys of the `loss` section."""


@register_loss("vmf")
def _vmf(
    in_features: int,
    num_classes: int,
    kappa: Positive | None = None,
    learn_kappa: bool = False,
    margin: Margin | None = None,
    shard: bool = False,
    sample_rate: Annotated[float, Field(gt=0, le=1)] = 1.0,
    label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0,
    sub_centers: Annotated[int, Field(ge=1, le=64)] = 1,
) -> nn.Module:
    arguments = in_features, num_classes, kappa, learn_kappa
    # The labels are our own, and checking them would wait for the GPU at every step.
    options: dict[str, Any] = {"margin": margin, "check_labels": False}
    options |= {"label_smoothing": label_smoothing, "sub_centers": sub_centers}
    if shard or sample_rate < 1:
        return losses.ShardedVMFMixtureLoss(*arguments, sample_rate=sample_rate, **options)
    return losses.VMFMixtureLoss(*arguments, **options)


register_loss("softmax")(losses.SoftmaxLoss)


@register_loss("l2_softmax")
def _l2_softmax(in_features: int, num_classes: int, kappa: Positive | None = None) -> nn.Module:
    return losses.L2SoftmaxLoss(in_features, num_classes, kappa)


@register_loss("unit_softmax")
def _unit_softmax(in_features: int, num_classes: int) -> nn.Module:
    return losses.L2SoftmaxLoss(in_features, num_classes, kappa=1)


@register_loss("center")
def _center(in_features: int, num_classes: int, center_weight: NonNegative = 0.008) -> nn.Module:
    return losses.SoftmaxCenterLoss(in_features, num_classes, center_weight)


@register_loss("triplet")
def _triplet(in_features: int, num_classes: int, triplet_margin: NonNegative = 0.2) -> nn.Module:
    return losses.TripletLoss(triplet_margin)


@register_margin("cosface")
def _cosface(m: NonNegative = 0.35) -> Margin:
    return losses.CosFace(m)


@register_margin("arcface")
def _arcface(m: NonNegative = 0.5) -> Margin:
    return losses.ArcFace(m)


@register_margin("adaface")
def _adaface(m: NonNegative = 0.4) -> Margin:
    return losses.AdaFace(m)


@register_margin("multiplier")
def _multiplier(m: NonNegative) -> Margin:
    return losses.TrueClassMultiplier(m)


# Every built-in loss accepts these and ignores the others', so that a study can switch among them.
_TOLERATED = {
    key: LOSSES.options(name)[key]
    for name, key in (("vmf", "kappa"), ("center", "center_weight"), ("triplet", "triplet_margin"))
}


def _takes_margin(name: str) -> bool:
    """An argument `margin: Margin` is chosen by name. One of another type is an ordinary option."""
    annotation = LOSSES.options(name).get("margin", Option(None)).annotation
    return Margin in (annotation, *get_args(annotation))


class LossSettings(PartSettings):
    registry = LOSSES

    name: str = "vmf"
    kappa: Any = None
    learn_kappa: Any = False
    margin: Any = None
    m: Any = None
    shard: Any = False
    sample_rate: Any = 1.0
    center_weight: Any = 0.008
    triplet_margin: Any = 0.2

    @classmethod
    def _offered(cls, name: str, values: Mapping[str, Any]) -> tuple[str, dict[str, Option]]:
        part, options = super()._offered(name, values)
        if LOSSES.is_built_in(name):
            options = _TOLERATED | options
        if not _takes_margin(name):
            return part, options
        options["margin"] = Option(str | None, None)
        if (margin := values.get("margin")) is None:
            return f"{part} without a margin", options
        return f"{part} with the margin {margin}", MARGINS.options(str(margin)) | options


def create_loss(settings: LossSettings, dim: int, classes: int) -> nn.Module:
    options = settings.options()
    if _takes_margin(settings.name) and settings.margin is not None:
        options["margin"] = MARGINS.create(
            settings.margin, **MARGINS.arguments(settings.margin, dict(settings))
        )
        if not isinstance(options["margin"], Margin):
            raise InputError(f"the margin '{settings.margin}' must be a subclass of vmffl.losses.Margin")
    loss = LOSSES.create(settings.name, dim, classes, **options)
    if not isinstance(loss, nn.Module):
        raise InputError(f"the loss '{settings.name}' gave a {type(loss).__name__}, not a torch.nn.Module")
    return loss
