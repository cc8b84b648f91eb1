"""Losses and margins by name. `vmffl.losses` does not import this module, so that it needs only torch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, get_args

from pydantic import Field
from torch import Tensor, nn

from vmffl import losses
from vmffl.errors import InputError
from vmffl.losses.margins import Margin
from vmffl.losses.teacher import NoLoss
from vmffl.plugins import load_plugins
from vmffl.registry import Function, Option, Part, PartSettings, Registry, SharedOption
from vmffl.settings import NonNegative, Positive

LOSSES: Registry[nn.Module] = Registry("loss", supplied=2)
MARGINS: Registry[Margin] = Registry("margin", supplied=0)


def register_loss(name: str) -> Callable[[Function], Function]:
    """Return a decorator that registers a loss, so that a config can select it with `loss.name`.

    Decorate a function or a class that is called as `create(in_features, num_classes, **options)`. vmffl
    supplies the feature dimension and the number of training identities. The result must be a
    `torch.nn.Module` whose `loss(features, labels)` returns the mean loss of a batch as a scalar tensor. If
    the module also has a method `predict(features)`, training reports its accuracy on held-out images.

    Every further argument becomes a key of the `loss` section, and is validated against its type annotation.
    Two arguments are built by vmffl:

    - `margin: Margin | None` receives the margin that `loss.margin` names. The loss must apply the margin,
      and add the result of its `norm_regularizer`.
    - `class_prior: Tensor | None` receives the relative frequency of each identity, (num_classes,), if
      `loss.class_prior` is true. Otherwise it receives None.

    Args:
        name: The value of `loss.name` that selects this loss.

    Returns:
        A decorator that registers its argument and returns it unchanged.

    Raises:
        InputError: `name` is empty or is not a string. The decorator raises it if `name` belongs to a
            built-in loss.

    Example:
        >>> import torch
        >>> import torch.nn.functional as F
        >>> from vmffl import register_loss
        >>> @register_loss("nearest_proxy")
        ... class NearestProxy(torch.nn.Module):
        ...     def __init__(self, in_features, num_classes, tau: float = 0.1):
        ...         super().__init__()
        ...         self.proxies = torch.nn.Parameter(torch.randn(num_classes, in_features))
        ...         self.tau = tau
        ...
        ...     def forward(self, features, labels):
        ...         cosines = F.normalize(features) @ F.normalize(self.proxies).T
        ...         return F.cross_entropy(cosines / self.tau, labels)
        >>> from vmffl.training import load_config
        >>> config = load_config("msceleb", ["loss.name=nearest_proxy", "loss.tau=0.05"])
        >>> config.loss.options()
        {'tau': 0.05}
    """
    return LOSSES.register(name)


def register_margin(name: str) -> Callable[[Function], Function]:
    """Return a decorator that registers a margin, so that a config can select it with `loss.margin`.

    Decorate a subclass of `vmffl.losses.Margin`, or a function that returns an instance of one. Each of its
    arguments becomes a key of the `loss` section, and is validated against its type annotation. The margin
    works with the loss `vmf`, and with any registered loss that has an argument `margin: Margin | None`.

    Args:
        name: The value of `loss.margin` that selects this margin.

    Returns:
        A decorator that registers its argument and returns it unchanged.

    Raises:
        InputError: `name` is empty or is not a string. The decorator raises it if `name` belongs to a
            built-in margin.

    Example:
        >>> from vmffl import register_margin
        >>> from vmffl.losses import Margin
        >>> @register_margin("squared")
        ... class Squared(Margin):
        ...     def __init__(self, m: float = 0.3):
        ...         super().__init__(m)
        ...
        ...     def forward(self, cosine, feature_norm, counted):
        ...         return cosine - self.m * cosine.square()
        >>> from vmffl.training import load_config
        >>> config = load_config("msceleb", ["loss.margin=squared", "loss.m=0.2"])
        >>> config.loss.margin, config.loss.m
        ('squared', 0.2)
    """
    return MARGINS.register(name)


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
    label_noise: bool = False,
) -> nn.Module:
    """The von Mises-Fisher (vMF) mixture loss (Hasnat et al., 2017).

    It is the cross-entropy of the logits κ cos θ, where θ is the angle between a feature and the direction of
    a class.

    Args:
        in_features: The feature dimension d, which vmffl supplies.
        num_classes: The number of training identities, which vmffl supplies.
        kappa: The concentration κ, which multiplies the cosines. Other papers call it the scale s. If it is
            `null`, κ is √(d/2), which is 16 for a feature dimension d of 512.
        learn_kappa: Learn κ during training, starting from `loss.kappa`. It has no weight decay, and
            `optim.kappa_rate` sets its learning rate.
        margin: The name of the margin for the true class: `cosface`, `arcface`, `adaface`, `magface`,
            `multiplier` or one that you registered. The margin's options, such as `loss.m`, are also keys of
            the `loss` section. If it is `null`, there is no margin.
        shard: Divide the class weights among the processes of a multi-GPU run, so that each process stores
            only its own part. It cannot be combined with `model.members` or `loss.sub_centers` above 1.
        sample_rate: The fraction of the classes that each training step uses (Partial FC; An et al., 2022),
            which always includes the classes in the batch. A value below 1 also divides the class weights as
            `loss.shard` does, with the same restrictions. It needs `optim.name` to be `sgd` or `muon`, and in
            both cases the class weights are updated by SGD.
        label_smoothing: The fraction of the target probability that is spread evenly over all classes, as in
            `torch.nn.CrossEntropyLoss`. With `loss.sample_rate` below 1, it is spread over the sampled
            classes.
        sub_centers: The number of directions for each class. Above 1, each class is an equal mixture of this
            many vMF distributions. That cannot be combined with `loss.shard`, `loss.sample_rate` below 1 or
            `optim.fit_directions`.
        class_prior: If `true`, add the logarithm of each identity's frequency to its logit (logit adjustment;
            Menon et al., 2021), so that frequent identities do not dominate rare ones. The frequencies are
            those in the training batches, so they depend on `data.balance`.
        init_std: The standard deviation of a normal distribution from which the initial class weights are
            drawn. Shorter weight vectors change direction faster under SGD. If it is `null`, the weights are
            drawn uniformly, and each class's vector has a length of about 1.
        label_noise: If `true`, estimate the share of wrong labels during training, and give those labels
            little weight. The run logs the estimate as `noise_rate`, and lists the images whose labels are
            probably wrong in `findings.csv`, which `data.exclude` can read.
    """
    create: Callable[..., nn.Module] = losses.VMFMixtureLoss
    if shard or sample_rate < 1:
        create = partial(losses.ShardedVMFMixtureLoss, sample_rate=sample_rate)
    return create(
        in_features,
        num_classes,
        kappa,
        learn_kappa,
        margin=margin,
        check_labels=False,  # vmffl makes the labels, and a check would wait for the GPU at every step.
        label_smoothing=label_smoothing,
        sub_centers=sub_centers,
        class_prior=class_prior,
        init_std=init_std,
        label_noise=label_noise,
    )


register_loss("softmax")(losses.SoftmaxLoss)


@register_loss("l2_softmax")
def _l2_softmax(in_features: int, num_classes: int, kappa: Positive | None = None) -> nn.Module:
    """L2-softmax: the softmax loss on features that are scaled to the length κ (Ranjan et al., 2017).

    The logits are wᵀ(κx/‖x‖) + b. Unlike in `vmf`, the class weights w are not normalised, and there is a
    bias b.

    Args:
        in_features: The feature dimension d, which vmffl supplies.
        num_classes: The number of training identities, which vmffl supplies.
        kappa: The length κ to which each feature is scaled. If it is `null`, κ is √(d/2), where d is the
            feature dimension.
    """
    return losses.L2SoftmaxLoss(in_features, num_classes, kappa)


@register_loss("unit_softmax")
def _unit_softmax(in_features: int, num_classes: int) -> nn.Module:
    """The softmax loss on features of unit length, which is `l2_softmax` with κ = 1.

    Args:
        in_features: The feature dimension, which vmffl supplies.
        num_classes: The number of training identities, which vmffl supplies.
    """
    return losses.L2SoftmaxLoss(in_features, num_classes, kappa=1)


@register_loss("center")
def _center(in_features: int, num_classes: int, center_weight: NonNegative = 0.008) -> nn.Module:
    """The softmax loss plus the center loss (Wen et al., 2016).

    The center loss is λ × ½‖x − c‖², where c is a learned center for the identity of the feature x.

    Args:
        in_features: The feature dimension, which vmffl supplies.
        num_classes: The number of training identities, which vmffl supplies.
        center_weight: The weight λ of the center loss, relative to the softmax loss.
    """
    return losses.SoftmaxCenterLoss(in_features, num_classes, center_weight)


@register_loss("triplet")
def _triplet(in_features: int, num_classes: int, triplet_margin: NonNegative = 0.2) -> nn.Module:
    """The triplet loss with semi-hard negatives (Schroff et al., 2015).

    It is max(0, ‖a − p‖² − ‖a − n‖² + margin) for the unit features of an anchor a, a positive p and a
    negative n. A batch must have several images of each identity, so `data.per_person` must be at least 2.

    Args:
        in_features: The feature dimension, which vmffl supplies. This loss does not use it.
        num_classes: The number of training identities, which vmffl supplies. This loss does not use it.
        triplet_margin: The margin, as a squared Euclidean distance between unit features.
    """
    return losses.TripletLoss(triplet_margin)


@register_loss("none")
def _none(in_features: int, num_classes: int) -> nn.Module:
    """No loss on the labels, for a run that learns only from `teacher.model`.

    The training images then need no identity labels.

    Args:
        in_features: The feature dimension, which vmffl supplies. It is not used.
        num_classes: The number of training identities, which vmffl supplies. It is not used.
    """
    return NoLoss()


@register_margin("cosface")
def _cosface(m: NonNegative = 0.35) -> Margin:
    """CosFace, the additive cosine margin cos θ − m (Wang et al., 2018).

    Args:
        m: The margin, which is subtracted from the cosine of the true class.
    """
    return losses.CosFace(m)


@register_margin("arcface")
def _arcface(m: NonNegative = 0.5, straight_through: bool = False) -> Margin:
    """ArcFace, the additive angular margin cos(θ + m) (Deng et al., 2019).

    Beyond θ = π − m, where cos(θ + m) would rise again, the value is cos θ − m sin m.

    Args:
        m: The margin in radians, which is added to the angle to the true class.
        straight_through: If `true`, the value is cos(θ + m) at every angle and the gradient is that of cos θ,
            as in InsightFace's `arcface_torch`. If `false`, the gradient is exact.
    """
    return losses.ArcFace(m, straight_through)


@register_margin("adaface")
def _adaface(m: NonNegative = 0.4) -> Margin:
    """AdaFace, a margin that adapts to the image quality (Kim et al., 2022).

    The value is cos(θ − mq) − m(1 + q). The quality q runs from −1 to 1, and is estimated from the feature
    norm. The margin moves from angular to additive as the quality rises.

    Args:
        m: The size of the margin.
    """
    return losses.AdaFace(m)


@register_margin("magface")
def _magface(
    min_norm: Positive = 10,
    max_norm: Positive = 110,
    min_margin: NonNegative = 0.45,
    max_margin: NonNegative = 0.8,
    regularizer_weight: NonNegative = 35,
) -> Margin:
    """MagFace, an angular margin that grows with the feature norm (Meng et al., 2021).

    The value is cos(θ + m(a)), where a is the feature norm, and the loss also gets the regulariser λ (1/a +
    a/u²). The norm thus becomes a measure of image quality. The defaults are those of the authors.

    The norm must be free to grow. A batch norm without a learned scale holds it near the square root of the
    feature dimension, so with `res27`, set `model.backbone.affine_feature` to `true`.

    Args:
        min_norm: The lower limit of the feature norm. As in the authors' code, a norm outside the limits is
            clamped, and gets no gradient.
        max_norm: The upper limit u of the feature norm. It must be above `loss.min_norm`.
        min_margin: The margin in radians at `loss.min_norm`.
        max_margin: The margin in radians at `loss.max_norm`. It must be at least `loss.min_margin`, and the
            margin rises linearly between the two.
        regularizer_weight: The weight λ of the regulariser. The authors use the default together with a
            `loss.kappa` of 64.
    """
    return losses.MagFace(min_norm, max_norm, min_margin, max_margin, regularizer_weight)


@register_margin("multiplier")
def _multiplier(m: NonNegative) -> Margin:
    """The true class's cosine multiplied by a factor, m cos θ (Eq. 18 of Hasnat et al., 2017).

    Args:
        m: The factor. Above 1, it raises a positive logit of the true class. That makes the training task
            easier, whereas the other margins make it harder.
    """
    return losses.TrueClassMultiplier(m)


LOSSES.mark_as_built_in()
MARGINS.mark_as_built_in()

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
    """The `loss` section, which selects the training loss and its margin, and sets their options.

    Besides the keys below, the section takes every option of the selected loss and of the selected margin.
    Every built-in loss accepts `loss.kappa`, `loss.center_weight` and `loss.triplet_margin`, and ignores
    those that it does not use, so that a study can switch between losses.

    Attributes:
        name: The loss: `vmf`, `softmax`, `l2_softmax`, `unit_softmax`, `center`, `triplet` or one that you
            registered. `none` is for a run without labels that learns only from `teacher.model`.
        kappa: The concentration κ of `vmf`, or the feature length of `l2_softmax`. If it is `null`, it is
            √(d/2), where d is the feature dimension.
        learn_kappa: Whether `vmf` learns κ during training.
        margin: The name of the margin of `vmf`. If it is `null`, there is no margin.
        m: The size of the margin. If it is `null`, the margin's own default is used.
        shard: Whether `vmf` divides the class weights among the processes.
        sample_rate: The fraction of the classes that `vmf` uses in each training step.
        center_weight: The weight λ of the center loss in `center`.
        triplet_margin: The margin of `triplet`.
    """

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
        """Whether the run needs identity labels. Only the loss `none` does not."""
        return self.name != "none"

    @classmethod
    def _find_part(cls, name: str, section: Mapping[str, object]) -> Part:
        loss = super()._find_part(name, section)
        description = loss.description
        options = loss.options
        if loss.is_built_in:
            options = _ACCEPTED_BY_EVERY_BUILT_IN | options
        if _takes(name, "class_prior", Tensor):
            options["class_prior"] = Option(bool, default=False)  # The frequencies come from the data.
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
    load_plugins()  # A plugin that takes a built-in name must be refused, and not passed over.
    options = settings.options()
    if _takes(settings.name, "class_prior", Tensor):
        options["class_prior"] = class_frequencies if options["class_prior"] else None
    if _takes(settings.name, "margin", Margin) and settings.margin is not None:
        options["margin"] = _create_margin(settings.margin, settings)
    loss = LOSSES.create(settings.name, dim, classes, **options)
    if not isinstance(loss, nn.Module):
        raise InputError(
            f"the function registered for the loss '{settings.name}' returned a {type(loss).__name__}, "
            "not a torch.nn.Module"
        )
    return loss


def _create_margin(name: str, settings: LossSettings) -> Margin:
    options = MARGINS.arguments(name, dict(settings))
    margin = MARGINS.create(name, **options)
    if not isinstance(margin, Margin):
        raise InputError(f"the margin '{name}' must be a subclass of vmffl.losses.Margin")
    return margin
