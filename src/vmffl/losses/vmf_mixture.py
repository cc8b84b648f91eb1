"""The von Mises-Fisher mixture loss: Eq. 9 of Hasnat et al., arXiv:1706.04264."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vmffl.devices.torch_internals import assert_on_device
from vmffl.losses.fused import EXCLUDED_LOGIT, fused_terms, inverse_norms
from vmffl.losses.margins import Margin
from vmffl.vmf import split_direction
from vmffl.vmf.normalizer import as_float_tensor

Reduction = Literal["mean", "sum", "none"]
KAPPA_RATE = 1e-3  # The learning rate of a learned κ, relative to that of the other parameters.
_SMALLEST_KAPPA = 1e-3  # A learned κ is kept at or above this.


class SmoothingSums(NamedTuple):
    """The sums over classes that label smoothing needs, with class weights w. Each has shape (N,)."""

    cosine_sum: Tensor  # Σ_j w_j μ_jᵀx
    weight_sum: Tensor  # Σ_j w_j
    class_count: Tensor


class ReducedClasses(NamedTuple):
    """All that the loss needs to know about the classes, for each face."""

    true_cosine: Tensor  # (N,): μ_yᵀx
    others_logsumexp: Tensor  # (N,): log Σ_{j≠y} exp(κ μ_jᵀx)
    smoothing: SmoothingSums | None  # None without label smoothing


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
        sub_centers: make each class an equal mixture of this many vMFs, for noisy labels. Above 1 it uses
            the plain formula, and `weight` has that many consecutive rows for each class.
        fused: use the hand-written backward pass. False gives the plain formula, which is slower but
            has second derivatives and works with `torch.func`.
        chunk_size: the classes that the fused pass handles at a time; None chooses by the device.
        check_labels: raise on a label out of range. On a GPU this waits for the device in every call.
    """

    raw_kappa: Tensor
    class_weight: Tensor | None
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
        if class_weight is not None:
            class_weight = as_float_tensor(class_weight).detach().clone()
            if class_weight.shape != (num_classes,):
                raise ValueError(
                    f"class_weight must have shape ({num_classes},), not {tuple(class_weight.shape)}"
                )

        self.register_buffer("class_weight", class_weight)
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
        self.weight = nn.Parameter(self._initial_weight())
        if learn_kappa:
            self.raw_kappa = nn.Parameter(torch.tensor(kappa))
        else:
            self.register_buffer("raw_kappa", torch.tensor(kappa))

    def _initial_weight(self) -> Tensor:
        bound = math.sqrt(3 / self.in_features)  # Caffe's "xavier" gives rows of about unit length.
        return torch.empty(self.num_classes * self.sub_centers, self.in_features).uniform_(-bound, bound)

    @property
    def kappa(self) -> Tensor:
        """The concentration, a scalar tensor. A learned one is reflected at zero, so it stays positive."""
        if self.learn_kappa:
            return self.raw_kappa.abs().clamp_min(_SMALLEST_KAPPA)
        return self.raw_kappa

    def __setstate__(self, state: dict[str, object]) -> None:
        """Restore a pickled loss. One from an earlier release gets the defaults of the options it lacks."""
        super().__setstate__({"label_smoothing": 0.0, "sub_centers": 1, **state})
        self._buffers.setdefault("class_weight", None)

    def logits(self, features: Tensor) -> Tensor:
        """Return κ μ_jᵀx, (..., classes), for `features` (..., d). No margin is applied."""
        directions, _ = self._split(features)
        logits = self.kappa * self._cosines(directions, self.weight)
        return logits.view(*features.shape[:-1], logits.shape[1])

    @torch.no_grad()
    def predict(self, features: Tensor) -> Tensor:
        """Return the nearest class, (...), of each of `features` (..., d)."""
        return self.logits(features).argmax(-1)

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
        directions, norms = self._split(features)
        if are_probabilities(labels, features):
            loss = self._loss_on_probabilities(directions, labels, features)
        else:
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
        kappa = self.kappa.to(directions.dtype)
        cosine, others_logsumexp, smoothing = self._reduce_classes(directions, kappa, labels)
        with_margin = cosine if self.margin is None else self.margin(cosine, norms, counted)
        # The softmax of the true class is the sigmoid of its logit minus the others' log-sum-exp.
        cross_entropy = -F.logsigmoid(kappa * with_margin - others_logsumexp)

        if self.class_weight is None:
            face_weights = counted
            losses = cross_entropy
        else:
            # An ignored label need not be a valid index, so it reads class 0, and then gets a weight of 0.
            face_weights = counted * self.class_weight[labels * counted].to(kappa.dtype)
            losses = face_weights * cross_entropy

        if smoothing is not None:
            # This is Σ_j w_j (log Σ exp − logit_j) over all classes, with the margin in the true logit.
            logit_sum = kappa * (smoothing.cosine_sum + face_weights * (with_margin - cosine))
            all_logsumexp = cross_entropy + kappa * with_margin
            all_classes_loss = smoothing.weight_sum * all_logsumexp - logit_sum
            losses = losses.lerp(all_classes_loss / smoothing.class_count, self.label_smoothing)

        losses = torch.where(counted, losses, 0)
        if self.reduction == "none":
            return losses
        if self.reduction == "sum":
            return losses.sum()
        return losses.sum() / face_weights.sum()

    def _loss_on_probabilities(self, directions: Tensor, probabilities: Tensor, features: Tensor) -> Tensor:
        shape = (*features.shape[:-1], self.num_classes)
        if probabilities.shape != shape:
            raise ValueError(f"probabilities must have shape {shape}, not {tuple(probabilities.shape)}")
        if self.margin is not None:
            raise ValueError(
                "a margin needs one true class, not probabilities: for mixup, mix the two labels' losses"
            )
        logits = self.kappa * self._cosines(directions, self.weight)
        class_weight = None if self.class_weight is None else self.class_weight.to(logits)
        targets = probabilities.reshape(logits.shape).to(logits)
        return F.cross_entropy(
            logits, targets, class_weight, reduction=self.reduction, label_smoothing=self.label_smoothing
        )

    def _reduce_classes(self, directions: Tensor, kappa: Tensor, labels: Tensor) -> ReducedClasses:
        return self._reduce_rows(directions, self.weight, self.class_weight, kappa, labels)

    def _reduce_rows(
        self, directions: Tensor, weight: Tensor, class_weight: Tensor | None, kappa: Tensor, labels: Tensor
    ) -> ReducedClasses:
        """Reduce the classes in `weight`, which may be a shard or a sample. `labels` index those classes."""
        if self.fused and self.sub_centers == 1:
            return self._reduce_fused(directions, weight, class_weight, kappa, labels)
        return self._reduce_plain(directions, weight, class_weight, kappa, labels)

    def _reduce_plain(
        self, directions: Tensor, weight: Tensor, class_weight: Tensor | None, kappa: Tensor, labels: Tensor
    ) -> ReducedClasses:
        cosines = self._cosines(directions, weight)
        classes = cosines.shape[1]
        is_true = labels[:, None] == torch.arange(classes, device=labels.device)
        true_cosine = (cosines * is_true).sum(1)
        others_logsumexp = (kappa * cosines).masked_fill(is_true, EXCLUDED_LOGIT).logsumexp(1)
        smoothing = None
        if self.label_smoothing:
            smoothing_weights = _smoothing_weights(class_weight, classes, like=cosines)
            smoothing = _smoothing_sums((cosines * smoothing_weights).sum(1), smoothing_weights)
        return ReducedClasses(true_cosine, others_logsumexp, smoothing)

    def _reduce_fused(
        self, directions: Tensor, weight: Tensor, class_weight: Tensor | None, kappa: Tensor, labels: Tensor
    ) -> ReducedClasses:
        if not self.label_smoothing:
            terms = fused_terms(directions, weight, kappa, labels, self.chunk_size)
            return ReducedClasses(terms.true_cosine, terms.others_logsumexp, None)
        smoothing_weights = _smoothing_weights(class_weight, len(weight), like=directions)
        terms = fused_terms(directions, weight, kappa, labels, self.chunk_size, smoothing_weights)
        smoothing = _smoothing_sums(terms.cosine_sum, smoothing_weights)
        return ReducedClasses(terms.true_cosine, terms.others_logsumexp, smoothing)

    def _cosines(self, directions: Tensor, weight: Tensor) -> Tensor:
        """Return the cosines (N, classes). With sub-centers, a class's is log-mean-exp(κ cos) / κ."""
        weight = weight.to(directions.dtype)
        cosines = F.linear(directions, weight) * inverse_norms(weight)
        if self.sub_centers == 1:
            return cosines
        logits = self.kappa * cosines.unflatten(1, (self.num_classes, self.sub_centers))
        return (logits.logsumexp(2) - math.log(self.sub_centers)) / self.kappa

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


def _smoothing_weights(class_weight: Tensor | None, num_classes: int, like: Tensor) -> Tensor:
    """Return each class's weight in label smoothing, with the type and device of `like`."""
    if class_weight is None:
        return like.new_ones(num_classes)
    return class_weight.to(like)


def _smoothing_sums(cosine_sum: Tensor, smoothing_weights: Tensor) -> SmoothingSums:
    faces = len(cosine_sum)
    weight_sum = smoothing_weights.sum().expand(faces)
    class_count = smoothing_weights.new_full((faces,), len(smoothing_weights))
    return SmoothingSums(cosine_sum, weight_sum, class_count)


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
