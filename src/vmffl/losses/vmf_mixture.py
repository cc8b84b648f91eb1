"""The von Mises-Fisher mixture loss: Eq. 9 of Hasnat et al., arXiv:1706.04264."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vmffl.devices import evaluating
from vmffl.devices.torch_internals import assert_on_device
from vmffl.losses.margins import Margin
from vmffl.losses.reduction import Classes, ReducedClasses, class_cosines, reduce_fused, reduce_plain
from vmffl.vmf import split_direction
from vmffl.vmf.logit_scale import best_scale
from vmffl.vmf.normalizer import as_float_tensor

Reduction = Literal["mean", "sum", "none"]
KAPPA_RATE = 1e-3  # The learning rate of a learned κ, relative to that of the other parameters.
_SMALLEST_KAPPA = 1e-3  # A learned κ is kept at or above this.
_LARGEST_FITTED_KAPPA = 1e6
_FIT_BLOCK_ROWS = 4096  # `fit_kappa` scores this many features at a time.


class VMFMixtureLoss(nn.Module):
    """Cross-entropy over the logits κ μ_jᵀx, with features and class directions both on the unit sphere.

    Args:
        in_features: the features' width d.
        num_classes: labels run from 0 to `num_classes` − 1.
        kappa: the shared concentration; None takes the paper's √(d/2).
        learn_kappa: make κ a parameter. Build the optimiser from `parameter_groups`, or κ runs away.
        margin: `CosFace()`, `ArcFace()` or another `Margin`.
        ignore_index, reduction, label_smoothing: as in `torch.nn.CrossEntropyLoss`.
        class_weight: that loss's `weight`, with one number for each class.
        class_prior: one positive number for each class, such as its count in the training set. The loss
            then adds the log prior to the logits (logit adjustment, Menon et al., 2021). See `logits`.
        sub_centers: make each class an equal mixture of this many vMFs, for noisy labels. Above 1 it uses
            the plain formula, and `weight` has that many consecutive rows for each class.
        init_std: draw the first class weights from a normal distribution with this standard deviation.
            By default their rows have about unit length. Shorter rows turn faster under SGD.
        fused: use the hand-written backward pass. False gives the plain formula, which is slower but
            has second derivatives and works with `torch.func`.
        chunk_size: the classes that the fused pass handles at a time; None chooses by the device.
        check_labels: raise on a label out of range. On a GPU this waits for the device in every call.
    """

    raw_kappa: Tensor
    class_weight: Tensor | None
    log_prior: Tensor | None
    _first_class = 0  # The class of the first row of `weight`. Only a shard starts elsewhere.

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        kappa: float | None = None,
        learn_kappa: bool = False,
        *,
        margin: Margin | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        fused: bool = True,
        chunk_size: int | None = None,
        check_labels: bool = True,
        label_smoothing: float = 0.0,
        class_weight: Tensor | Sequence[float] | None = None,
        sub_centers: int = 1,
        class_prior: Tensor | Sequence[float] | None = None,
        init_std: float | None = None,
    ) -> None:
        super().__init__()
        _check_positive("in_features", in_features)
        _check_positive("num_classes", num_classes)
        _check_positive("chunk_size", chunk_size)
        _check_positive("sub_centers", sub_centers)
        kappa = math.sqrt(in_features / 2) if kappa is None else float(kappa)
        if not 0 < kappa < math.inf:
            raise ValueError(f"kappa must be positive and finite, not {kappa}")
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
        if not isinstance(margin, Margin | None):
            raise TypeError(f"margin must be a Margin, such as vmffl.losses.CosFace(0.35), not {margin!r}")
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
        if init_std is not None and not 0 < init_std < math.inf:
            raise ValueError(f"init_std must be positive and finite, not {init_std}")
        if class_weight is not None:
            class_weight = _one_for_each_class("class_weight", class_weight, num_classes)
        log_prior = None if class_prior is None else _log_prior(class_prior, num_classes)

        self.register_buffer("class_weight", class_weight)
        self.register_buffer("log_prior", log_prior)
        self.label_smoothing = label_smoothing
        self.sub_centers = sub_centers
        self.in_features = in_features
        self.num_classes = num_classes
        self.learn_kappa = learn_kappa
        self.margin = margin
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.fused = fused
        self.chunk_size = chunk_size
        self.check_labels = check_labels
        self.init_std = init_std
        self.weight = nn.Parameter(self._initial_weight())
        if learn_kappa:
            self.raw_kappa = nn.Parameter(torch.tensor(kappa))
        else:
            self.register_buffer("raw_kappa", torch.tensor(kappa))

    def _initial_weight(self) -> Tensor:
        return self._filled_at_random(torch.empty(self.num_classes * self.sub_centers, self.in_features))

    def _filled_at_random(self, rows: Tensor, generator: torch.Generator | None = None) -> Tensor:
        if self.init_std is not None:
            return rows.normal_(std=self.init_std, generator=generator)
        bound = math.sqrt(3 / self.in_features)  # Caffe's "xavier" gives rows of about unit length.
        return rows.uniform_(-bound, bound, generator=generator)

    @property
    def kappa(self) -> Tensor:
        """The concentration, a scalar tensor. A learned one is reflected at zero, so it stays positive."""
        if self.learn_kappa:
            return self.raw_kappa.abs().clamp_min(_SMALLEST_KAPPA)
        return self.raw_kappa

    def __setstate__(self, state: dict[str, object]) -> None:
        """Restore a pickled loss. One from an earlier release gets the defaults of the options it lacks."""
        super().__setstate__({"label_smoothing": 0.0, "sub_centers": 1, "init_std": None, **state})
        self._buffers.setdefault("class_weight", None)
        self._buffers.setdefault("log_prior", None)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Keep this loss's prior if the state was saved without one. torch passes a copy of the state."""
        if self.log_prior is not None:
            state_dict.setdefault(prefix + "log_prior", self.log_prior)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def logits(self, features: Tensor, *, with_prior: bool = False) -> Tensor:
        """Return κ μ_jᵀx, (..., classes), for `features` (..., d). No margin is applied.

        These logits suit test data in which all classes are equally frequent. For test data that follows
        `class_prior`, set `with_prior`, which adds the log prior as in training.
        """
        directions, _ = self._split(features)
        logits = self.kappa * class_cosines(directions, self.weight, self.kappa, self.sub_centers)
        class_count = logits.shape[1]
        if with_prior and self.log_prior is not None:
            own_classes = slice(self._first_class, self._first_class + class_count)
            logits = logits + self.log_prior[own_classes].to(logits.dtype)
        return logits.view(*features.shape[:-1], class_count)

    @torch.no_grad()
    def predict(self, features: Tensor, *, with_prior: bool = False) -> Tensor:
        """Return the class with the largest of the `logits`, (...), for each of `features` (..., d)."""
        return self.logits(features, with_prior=with_prior).argmax(-1)

    @torch.no_grad()
    def fit_kappa(self, features: Tensor, labels: Tensor, *, balanced: bool = False) -> float:
        """Set κ to its maximum-likelihood value, which calibrates the softmax of `logits`, and return it.

        The margin, label smoothing and class weights play no part. If all N labels are predicted correctly,
        the likelihood has no maximum, and κ is set where the mean error probability is about 1 / (2N).

        Args:
            features: (..., d), of examples that were not trained on.
            labels: (...) integers.
            balanced: all classes are equally frequent in these examples, which do not follow `class_prior`.

        Raises:
            ValueError: A feature is not finite, or every label is `ignore_index`.
        """
        directions, labels = self._whole_batch(
            self._split(features)[0], self._checked_labels(labels, features)
        )
        counted = labels != self.ignore_index
        is_broken = counted & ~directions.isfinite().all(1)
        if is_broken.any():
            raise ValueError(f"row {int(is_broken.nonzero()[0])} of the features is not finite")
        if not counted.any():
            raise ValueError("fit_kappa needs at least one feature whose label is not ignored")
        direction_blocks = directions[counted].split(_FIT_BLOCK_ROWS)
        label_blocks = labels[counted].split(_FIT_BLOCK_ROWS)
        log_prior = None if balanced else self._log_prior_like(directions)

        def summed_loss(value: float) -> float:
            kappa = directions.new_tensor(value)
            total = 0.0
            for block, block_labels in zip(direction_blocks, label_blocks, strict=True):
                reduced = self._reduce_classes(block, kappa, block_labels, log_prior)
                true_logit = _true_logit(kappa * reduced.true_cosine, log_prior, block_labels)
                log_likelihoods = F.logsigmoid(true_logit - reduced.others_logsumexp)
                total -= float(log_likelihoods.cpu().double().sum())
            return total

        with evaluating(self):  # In training mode, a sharded loss may use only a sample of the classes.
            self.raw_kappa.fill_(best_scale(summed_loss, _SMALLEST_KAPPA, _LARGEST_FITTED_KAPPA))
        return float(self.kappa)

    @torch.no_grad()
    def fit_directions(self, features: Tensor, labels: Tensor) -> None:
        """Set each class that occurs to its maximum-likelihood direction: the mean of its unit features.

        `features` is (..., d), and `labels` is (...) integers.
        """
        if self.sub_centers > 1:
            raise ValueError(
                "fit_directions gives a class one direction, so it does not work with sub_centers"
            )
        directions = self._split(features)[0]
        labels = self._checked_labels(labels, features)
        rows = labels - self._first_class
        counted = (labels != self.ignore_index) & (rows >= 0) & (rows < len(self.weight))
        sums = directions.new_zeros(self.weight.shape).index_add_(0, rows[counted], directions[counted])
        means, lengths = split_direction(sums)
        self.weight.copy_(torch.where(lengths[:, None] > 0, means, self.weight))

    def forward(
        self,
        features: Tensor,
        labels: Tensor,
        indices_tuple: object = None,
        ref_emb: object = None,
        ref_labels: object = None,
    ) -> Tensor:
        """Return the loss: a scalar, or shape (...) with `reduction="none"`.

        Args:
            features: (..., d), of any length.
            labels: (...) integers, or (..., classes) probabilities.
            indices_tuple, ref_emb, ref_labels: pytorch-metric-learning passes these. They must be None.
        """
        self._refuse_mining(indices_tuple, ref_emb, ref_labels)
        if are_probabilities(labels, features):
            loss = self._loss_on_probabilities(labels, features)
        else:
            directions, norms = self._split(features)
            loss = self._loss_on_labels(directions, norms, self._checked_labels(labels, features))
        return loss.view(features.shape[:-1]) if self.reduction == "none" else loss

    def _refuse_mining(self, *mining_arguments: object) -> None:
        if any(argument is not None for argument in mining_arguments):
            raise ValueError(
                "VMFMixtureLoss compares each feature with the classes, so it cannot use a miner's "
                "indices_tuple, or ref_emb: give it no miner"
            )

    def _loss_on_labels(self, directions: Tensor, norms: Tensor, labels: Tensor) -> Tensor:
        counted = labels != self.ignore_index
        # An ignored label need not be a valid index, so it reads class 0. Its loss is dropped below.
        valid_labels = labels * counted
        kappa = self.kappa.to(directions.dtype)
        log_prior = self._log_prior_like(directions)
        cosine, others_logsumexp, smoothing = self._reduce_classes(directions, kappa, labels, log_prior)
        with_margin = cosine if self.margin is None else self.margin(cosine, norms, counted)
        true_logit = _true_logit(kappa * with_margin, log_prior, valid_labels)
        # The softmax of the true class is the sigmoid of its logit minus the others' log-sum-exp.
        cross_entropy = -F.logsigmoid(true_logit - others_logsumexp)

        if self.class_weight is None:
            face_weights = counted
            losses = cross_entropy
        else:
            face_weights = counted * self.class_weight[valid_labels].to(kappa.dtype)
            losses = face_weights * cross_entropy

        if smoothing is not None:
            # This is Σ_j w_j (log Σ exp − logit_j) over all classes, with the margin in the true logit.
            cosine_sum = smoothing.cosine_sum + face_weights * (with_margin - cosine)
            logit_sum = kappa * cosine_sum + smoothing.log_prior_sum
            all_logsumexp = cross_entropy + true_logit
            all_classes_loss = smoothing.weight_sum * all_logsumexp - logit_sum
            losses = losses.lerp(all_classes_loss / smoothing.class_count, self.label_smoothing)

        regularizer = None if self.margin is None else self.margin.norm_regularizer(norms)
        if regularizer is not None:
            losses = losses + face_weights * regularizer

        losses = torch.where(counted, losses, 0)
        if self.reduction == "none":
            return losses
        if self.reduction == "sum":
            return losses.sum()
        return losses.sum() / face_weights.sum()

    def _loss_on_probabilities(self, probabilities: Tensor, features: Tensor) -> Tensor:
        shape = (*features.shape[:-1], self.num_classes)
        if probabilities.shape != shape:
            raise ValueError(f"probabilities must have shape {shape}, not {tuple(probabilities.shape)}")
        if self.margin is not None:
            raise ValueError(
                "a margin needs one true class, not probabilities: for mixup, mix the two labels' losses"
            )
        logits = self.logits(features, with_prior=True).reshape(-1, self.num_classes)
        class_weight = None if self.class_weight is None else self.class_weight.to(logits)
        targets = probabilities.reshape(logits.shape).to(logits)
        return F.cross_entropy(
            logits, targets, class_weight, reduction=self.reduction, label_smoothing=self.label_smoothing
        )

    def _log_prior_like(self, directions: Tensor) -> Tensor | None:
        return None if self.log_prior is None else self.log_prior.to(directions.dtype)

    def _reduce_classes(
        self, directions: Tensor, kappa: Tensor, labels: Tensor, log_prior: Tensor | None
    ) -> ReducedClasses:
        return self._reduce(directions, Classes(self.weight, self.class_weight, log_prior), kappa, labels)

    def _reduce(self, directions: Tensor, classes: Classes, kappa: Tensor, labels: Tensor) -> ReducedClasses:
        """Reduce `classes`, which may be a shard or a sample. `labels` index those classes."""
        has_smoothing = self.label_smoothing > 0
        if self.fused and self.sub_centers == 1:
            return reduce_fused(directions, classes, kappa, labels, has_smoothing, self.chunk_size)
        cosines = class_cosines(directions, classes.weight, kappa, self.sub_centers)
        return reduce_plain(cosines, classes, kappa, labels, has_smoothing)

    def _whole_batch(self, directions: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the directions and labels of every process that shares this loss's classes."""
        return directions, labels

    def _split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Check the features, and return their directions (N, d) and lengths (N,)."""
        if features.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"features must have shape (..., in_features={self.in_features}), not {tuple(features.shape)}"
            )
        if not features.is_floating_point():
            raise TypeError(f"features must be floats, not {features.dtype}")
        rows = features if features.dim() == 2 else features.reshape(-1, self.in_features)
        return split_direction(rows.to(torch.promote_types(rows.dtype, self.weight.dtype)))

    def _checked_labels(self, labels: Tensor, features: Tensor) -> Tensor:
        """Check the labels, and return them as (N,) int64 on the features' device."""
        if labels.is_floating_point() or labels.dtype == torch.bool:
            raise TypeError(f"labels must be integer class numbers, not {labels.dtype}")
        if labels.shape != features.shape[:-1]:
            raise ValueError(
                f"labels must have shape {tuple(features.shape[:-1])} like the features, not "
                f"{tuple(labels.shape)}"
            )
        labels = labels.flatten().to(features.device, torch.long)
        if self.check_labels:
            self._check_label_range(labels)
        return labels

    def _check_label_range(self, labels: Tensor) -> None:
        is_wrong = ((labels < 0) | (labels >= self.num_classes)) & (labels != self.ignore_index)
        problem = f"is out of range: num_classes={self.num_classes} allows 0 to {self.num_classes - 1}"
        if torch.compiler.is_compiling():  # Reading a value on the host would break the graph.
            assert_on_device(~is_wrong.any(), f"a label {problem}")
        elif is_wrong.any():
            raise ValueError(f"label {labels[is_wrong][0].item()} {problem}")

    def parameter_groups(self, lr: float, kappa_rate: float = KAPPA_RATE) -> list[dict[str, Any]]:
        """Return `vmffl.parameter_groups` for this loss alone."""
        return parameter_groups(self, lr=lr, kappa_rate=kappa_rate)

    def extra_repr(self) -> str:
        """Describe the loss for `repr`."""
        return (
            f"in_features={self.in_features}, num_classes={self.num_classes}, learn_kappa={self.learn_kappa}"
        )


def are_probabilities(labels: Tensor, features: Tensor) -> bool:
    """Return whether `labels` holds class probabilities, rather than one class for each feature."""
    return labels.is_floating_point() and labels.dim() == features.dim()


def _check_positive(name: str, size: int | None) -> None:
    if size is not None and size < 1:
        raise ValueError(f"{name} must be positive, not {size}")


def _one_for_each_class(name: str, values: Tensor | Sequence[float], num_classes: int) -> Tensor:
    tensor = as_float_tensor(values).detach().clone()
    if tensor.shape != (num_classes,):
        raise ValueError(f"{name} must have shape ({num_classes},), not {tuple(tensor.shape)}")
    return tensor


def _log_prior(class_prior: Tensor | Sequence[float], num_classes: int) -> Tensor:
    """Check a prior, and return the logarithms of the probabilities that are proportional to it."""
    prior = _one_for_each_class("class_prior", class_prior, num_classes)
    is_valid = prior.isfinite() & (prior > 0)
    if not is_valid.all():
        first = int(is_valid.logical_not().nonzero()[0])
        raise ValueError(
            f"class_prior must be positive and finite, but is {prior[first]:g} for class {first}"
        )
    return prior.log().log_softmax(0)


def _true_logit(scaled_cosine: Tensor, log_prior: Tensor | None, labels: Tensor) -> Tensor:
    """Return the logit of each face's true class, from κ times its cosine. Every label must be a class."""
    if log_prior is None:
        return scaled_cosine
    return scaled_cosine + log_prior[labels]


def parameter_groups(*modules: nn.Module, lr: float, kappa_rate: float = KAPPA_RATE) -> list[dict[str, Any]]:
    """Return the optimiser's parameter groups for these modules, with any learned κ in a group of its own.

    That group has the learning rate `kappa_rate` × `lr`, and no weight decay. A scheduler that sets every
    group's learning rate, as `OneCycleLR` does, cancels this: give it one learning rate for each group.

    >>> optimizer = torch.optim.SGD(parameter_groups(network, loss, lr=0.1), weight_decay=5e-4)
    """
    together = nn.ModuleList(modules)  # It lists a shared module or parameter only once.
    kappas = [
        module.raw_kappa
        for module in together.modules()
        if isinstance(module, VMFMixtureLoss) and module.learn_kappa
    ]
    kappa_ids = {id(kappa) for kappa in kappas}
    others = [parameter for parameter in together.parameters() if id(parameter) not in kappa_ids]
    groups = [{"params": others, "lr": lr}]
    if kappas:
        groups.append({"params": kappas, "lr": lr * kappa_rate, "weight_decay": 0.0})
    return groups
