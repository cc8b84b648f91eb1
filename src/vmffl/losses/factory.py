"""Losses and margins by name. `vmffl.losses` does not import this module, so that it needs only torch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, get_args

from pydantic import Field
from torch import Tensor, nn

from vmffl import losses
from vmffl.errors import InputError
from vmffl.losses import Margin
from vmffl.losses.teacher import NoLoss
from vmffl.registry import Option, PartSettings, Registry
from vmffl.registry.sections import Part, SharedOption
from vmffl.settings import NonNegative, Positive

LOSSES: Registry[nn.Module] = Registry("loss", supplied=2)
MARGINS: Registry[Margin] = Registry("margin", supplied=0)

register_loss = LOSSES.register
"""Register `create(in_features, num_classes, **options)`, which returns a module `loss(features, labels)`."""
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
    class_prior: Tensor | None = None,
    init_std: Positive | None = None,
) -> nn.Module:
    create: Callable[..., nn.Module] = losses.VMFMixtureLoss
    if shard or sample_rate < 1:
        create = partial(losses.ShardedVMFMixtureLoss, sample_rate=sample_rate)
    return create(
        in_features,
        num_classes,
        kappa,
        learn_kappa,
        margin=margin,
        check_labels=False,  # The labels are our own, and checking them would wait for the GPU at every step.
        label_smoothing=label_smoothing,
        sub_centers=sub_centers,
        class_prior=class_prior,
        init_std=init_std,
    )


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


@register_loss("none")
def _none(in_features: int, num_classes: int) -> nn.Module:
    return NoLoss()


@register_margin("cosface")
def _cosface(m: NonNegative = 0.35) -> Margin:
    return losses.CosFace(m)


@register_margin("arcface")
def _arcface(m: NonNegative = 0.5, straight_through: bool = False) -> Margin:
    return losses.ArcFace(m, straight_through)


@register_margin("adaface")
def _adaface(m: NonNegative = 0.4) -> Margin:
    return losses.AdaFace(m)


@register_margin("magface")
def _magface(
    min_norm: Positive = 10,
    max_norm: Positive = 110,
    min_margin: NonNegative = 0.45,
    max_margin: NonNegative = 0.8,
    regularizer_weight: NonNegative = 35,
) -> Margin:
    return losses.MagFace(min_norm, max_norm, min_margin, max_margin, regularizer_weight)


@register_margin("multiplier")
def _multiplier(m: NonNegative) -> Margin:
    return losses.TrueClassMultiplier(m)


LOSSES.mark_as_built_in(replaceable=["none"])
MARGINS.mark_as_built_in(replaceable=["magface"])

# Every built-in loss accepts these and ignores those it has no use for, so a study can switch among them.
_ACCEPTED_BY_EVERY_BUILT_IN = {
    "kappa": LOSSES.options("vmf")["kappa"],
    "center_weight": LOSSES.options("center")["center_weight"],
    "triplet_margin": LOSSES.options("triplet")["triplet_margin"],
}


def _takes(name: str, argument: str, of_type: type) -> bool:
    """Return whether a loss has an argument that vmffl builds. One of another type is an ordinary option."""
    option = LOSSES.options(name).get(argument)
    if option is None:
        return False
    return option.annotation is of_type or of_type in get_args(option.annotation)


class LossSettings(PartSettings):
    """The `loss` section: the name of a loss, its options, and the name and options of its margin."""

    registry = LOSSES

    name: str = "vmf"

    # Stored configs list all of these keys. A new option needs only an argument of its function, not a field.
    kappa: SharedOption[float | None] = None
    learn_kappa: SharedOption[bool] = False
    margin: SharedOption[str | None] = None
    m: SharedOption[float | None] = None
    shard: SharedOption[bool] = False
    sample_rate: SharedOption[float] = 1.0
    center_weight: SharedOption[float] = 0.008
    triplet_margin: SharedOption[float] = 0.2

    @property
    def uses_labels(self) -> bool:
        """Whether the run needs identities. Only the built-in loss `none` does not."""
        return self.name != "none" or not LOSSES.is_built_in(self.name)

    @classmethod
    def _find_part(cls, name: str, section: Mapping[str, object]) -> Part:
        loss = super()._find_part(name, section)
        description = loss.description
        options = loss.options
        if loss.is_built_in:
            options = _ACCEPTED_BY_EVERY_BUILT_IN | options
        if _takes(name, "class_prior", Tensor):
            options["class_prior"] = Option(bool, default=False)  # The training data gives the numbers.
        if _takes(name, "margin", Margin):
            options["margin"] = Option(str | None, default=None)  # A config gives the margin's name.
            margin = section.get("margin")
            if margin is None:
                description += " without a margin"
            else:
                description += f" with the margin {margin}"
                options = MARGINS.options(str(margin)) | options
        return Part(description, options, loss.is_built_in)


def create_loss(
    settings: LossSettings, dim: int, classes: int, class_frequencies: Tensor | None = None
) -> nn.Module:
    """Build the loss for features of size `dim`. `class_frequencies` (classes,) is for `loss.class_prior`."""
    options = settings.options()
    if _takes(settings.name, "class_prior", Tensor):
        options["class_prior"] = class_frequencies if options["class_prior"] else None
    if _takes(settings.name, "margin", Margin) and settings.margin is not None:
        options["margin"] = _create_margin(settings.margin, settings)
    loss = LOSSES.create(settings.name, dim, classes, **options)
    if not isinstance(loss, nn.Module):
        raise InputError(f"the loss '{settings.name}' gave a {type(loss).__name__}, not a torch.nn.Module")
    return loss


def _create_margin(name: str, settings: LossSettings) -> Margin:
    options = MARGINS.arguments(name, dict(settings))
    margin = MARGINS.create(name, **options)
    if not isinstance(margin, Margin):
        raise InputError(f"the margin '{name}' must be a subclass of vmffl.losses.Margin")
    return margin
