"""The von Mises-Fisher mixture loss: Eq. 9 of Hasnat et al., arXiv:1706.04264."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vmffl.devices.torch_internals import assert_on_device
from vmffl.losses.fused import inverse_norms, true_cosine_and_rivals
from vmffl.losses.margins import Margin
from vmffl.vmf import split_direction
from vmffl.vmf.normalizer import as_float_tensor

Reduction = Literal["mean", "sum", "none"]
KAPPA_RATE = 1e-3
_SMALLEST_KAPPA = 1e-3


class VMFMixtureLoss(nn.Module):
    """Cross-entropy over the logits κ μ_jᵀx, with features and class directions both on the unit sphere.

    Args:
        in_features: the features' width d.
        num_classes: labels run from 0 to `num_classes` − 1.
        kappa: the shared concentration; None takes the paper's √(d/2).
        learn_kappa: make κ a parameter. Build the optimiser from `parameter_groups`, or κ runs away.
        margin: `CosFace()`, `ArcFace()` or another `Margin`.
        ignore_index, reduction, label_smoothing: as in `torch.nn.CrossEntropyLoss`.
        class_weight: its `weight`, one number a class.
        sub_centers: make each class an equal mixture of this many vMFs, for noisy labels. Above 1 it takes
            the plain formula, and `weight` has that many rows a class, one after another.
        fused: use the hand-written backward pass. False gives the plain formula, which is slower but
            has second derivatives and works with `torch.func`.
        chunk_size: classes worked through at a time when fused; None suits the device.
        check_labels: raise on a label out of range. On a GPU this waits for the device once a call.
    """

    raw_kappa: Tensor
    class_weight: Tensor | None
    _first_class = 0  # of `weight`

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
        for name, size in (
            ("in_features", in_features),
            ("num_classes", num_classes),
            ("chunk_size", chunk_size),
            ("sub_centers", sub_centers),
        ):
            if size is not None and size < 1:
                raise ValueError(f"{name} must be positive, not {size}")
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
            class_weight = as_float_tensor(class_weight).detach().clone()  # type: ignore[arg-type]
            if class_weight.shape != (num_classes,):
                raise ValueError(
                    f"class_weight must have shape ({num_classes},), not {tuple(class_weight.shape)}"
                )
        self.register_buffer("class_weight", class_weight)
        self.label_smoothing, self.sub_centers = label_smoothing, sub_centers
        self.in_features, self.num_classes, self.learn_kappa = in_features, num_classes, learn_kappa
        self.margin, self.ignore_index, self.reduction = margin, ignore_index, reduction
        self.fused, self.chunk_size, self.check_labels = fused, chunk_size, check_labels
        self.weight = nn.Parameter(self._initial_weight())
        if learn_kappa:
            self.raw_kappa = nn.Parameter(torch.tensor(kappa))
        else:
            self.register_buffer("raw_kappa", torch.tensor(kappa))

    def _initial_weight(self) -> Tensor:
        bound = math.sqrt(3 / self.in_features)  # Caffe's "xavier": rows of about unit length
        return torch.empty(self.num_classes * self.sub_centers, self.in_features).uniform_(-bound, bound)

    @property
    def kappa(self) -> Tensor:
        """The concentration, a scalar tensor. A learned one is reflected at zero, so it stays positive."""
        return self.raw_kappa.abs().clamp_min(_SMALLEST_KAPPA) if self.learn_kappa else self.raw_kappa

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A loss pickled before these options existed has their defaults."""
        super().__setstate__({"label_smoothing": 0.0, "sub_centers": 1} | state)
        self._buffers.setdefault("class_weight", None)

    def logits(self, features: Tensor) -> Tensor:
        """κ μ_jᵀx, (..., classes), without any margin."""
        directions, _ = self._split(features)
        logits = self.kappa * self._cosines(directions)
        return logits.view(*features.shape[:-1], logits.shape[1])

    @torch.no_grad()
    def predict(self, features: Tensor) -> Tensor:
        """The nearest class of each feature, (...)."""
        return self.logits(features).argmax(-1)

    @torch.no_grad()
    def fit_directions(self, features: Tensor, labels: Tensor) -> None:
        """Set each class that occurs to its maximum-likelihood direction: the mean of its unit features."""
        if self.sub_centers > 1:
            raise ValueError(
                "fit_directions gives a class one direction, so it does not work with sub_centers"
            )
        directions, labels = self._split(features)[0], self._checked(labels, features)
        rows = labels - self._first_class
        counted = (labels != self.ignore_index) & (rows >= 0) & (rows < len(self.weight))
        sums = directions.new_zeros(self.weight.shape).index_add_(0, rows[counted], directions[counted])
        means, lengths = split_direction(sums)
        self.weight.copy_(torch.where(lengths[:, None] > 0, means, self.weight))

    def forward(
        self,
        features: Tensor,
        labels: Tensor,
        indices_tuple: Any = None,
        ref_emb: Any = None,
        ref_labels: Any = None,
    ) -> Tensor:
        """`features` is (..., d), of any length; `labels` is (...) integers or (..., classes) probabilities.

        The other arguments are pytorch-metric-learning's, and must be None.
        """
        self._refuse_mining(indices_tuple, ref_emb, ref_labels)
        directions, norms = self._split(features)
        if labels.is_floating_point() and labels.dim() == features.dim():
            loss = self._loss_on_probabilities(directions, labels, features)
        else:
            loss = self._loss(directions, norms, self._checked(labels, features))
        return loss.view(features.shape[:-1]) if self.reduction == "none" else loss

    def _refuse_mining(self, *given: Any) -> None:
        if any(argument is not None for argument in given):
            raise ValueError(
                "VMFMixtureLoss compares each feature with the classes, so it cannot use a miner's "
                "indices_tuple, or ref_emb: give it no miner"
            )

    def _loss(self, directions: Tensor, norms: Tensor, labels: Tensor) -> Tensor:
        counted = labels != self.ignore_index
        kappa = self.kappa.to(directions.dtype)
        cosine, rivals, *smoothing = self._reduce_classes(directions, kappa, labels)
        with_margin = cosine if self.margin is None else self.margin(cosine, norms, counted)
        surprise = -F.logsigmoid(kappa * with_margin - rivals)
        weights = (
            counted
            if self.class_weight is None
            else counted * self.class_weight[labels * counted].to(kappa.dtype)
        )
        losses = surprise if self.class_weight is None else weights * surprise
        if self.label_smoothing:
            # Σ_j w_j (log Σ exp − logit_j) over all classes, in which the true class's logit has its margin.
            cosine_sum, weight_sum, classes = smoothing
            logit_sum = kappa * (cosine_sum + weights * (with_margin - cosine))
            everyone = weight_sum * (surprise + kappa * with_margin) - logit_sum
            losses = losses.lerp(everyone / classes, self.label_smoothing)
        losses = torch.where(counted, losses, 0)
        if self.reduction == "none":
            return losses
        return losses.sum() if self.reduction == "sum" else losses.sum() / weights.sum()

    def _loss_on_probabilities(self, directions: Tensor, probabilities: Tensor, features: Tensor) -> Tensor:
        wanted = (*features.shape[:-1], self.num_classes)
        if probabilities.shape != wanted:
            raise ValueError(f"probabilities must have shape {wanted}, not {tuple(probabilities.shape)}")
        if self.margin is not None:
            raise ValueError(
                "a margin needs one true class, not probabilities: for mixup, mix the two labels' losses"
            )
        logits = self.kappa * self._cosines(directions)
        weight = None if self.class_weight is None else self.class_weight.to(logits)
        options: dict[str, Any] = {"reduction": self.reduction, "label_smoothing": self.label_smoothing}
        return F.cross_entropy(logits, probabilities.reshape(logits.shape).to(logits), weight, **options)

    def _reduce_classes(self, directions: Tensor, kappa: Tensor, labels: Tensor) -> list[Tensor]:
        """Each (N,): the true class's cosine, and the log-sum-exp of the other classes' logits.

        With smoothing, also Σ_j w_j cos_j, Σ_j w_j and the number of classes.
        """
        if self.fused and self.sub_centers == 1:
            return self._fused(directions, self.weight, self.class_weight, kappa, labels)
        cosines = self._cosines(directions)
        is_true = labels[:, None] == torch.arange(self.num_classes, device=labels.device)
        reduced = [(cosines * is_true).sum(1), (kappa * cosines).masked_fill(is_true, -1e30).logsumexp(1)]
        if not self.label_smoothing:
            return reduced
        shares = (
            cosines.new_ones(self.num_classes) if self.class_weight is None else self.class_weight.to(cosines)
        )
        return [*reduced, (cosines * shares).sum(1), *_totals(shares, len(labels))]

    def _fused(
        self, directions: Tensor, rows: Tensor, class_weight: Tensor | None, kappa: Tensor, labels: Tensor
    ) -> list[Tensor]:
        if not self.label_smoothing:
            return true_cosine_and_rivals(directions, rows, kappa, labels, self.chunk_size)
        shares = directions.new_ones(len(rows)) if class_weight is None else class_weight.to(directions)
        reduced = true_cosine_and_rivals(directions, rows, kappa, labels, self.chunk_size, shares)
        return [*reduced, *_totals(shares, len(labels))]

    def _cosines(self, directions: Tensor) -> Tensor:
        """(N, classes). A class of sub-centers has log-mean-exp(κ cos) / κ over them."""
        weight = self.weight.to(directions.dtype)
        cosines = F.linear(directions, weight) * inverse_norms(weight)
        if self.sub_centers == 1:
            return cosines
        logits = self.kappa * cosines.unflatten(1, (self.num_classes, self.sub_centers))
        return (logits.logsumexp(2) - math.log(self.sub_centers)) / self.kappa

    def _split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Directions (N, d) and lengths (N,)."""
        if features.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"features must have shape (..., in_features={self.in_features}), not {tuple(features.shape)}"
            )
        if not features.is_floating_point():
            raise TypeError(f"features must be floats, not {features.dtype}")
        rows = features if features.dim() == 2 else features.reshape(-1, self.in_features)
        return split_direction(rows.to(torch.promote_types(rows.dtype, self.weight.dtype)))

    def _checked(self, labels: Tensor, features: Tensor) -> Tensor:
        """(N,) int64."""
        if labels.is_floating_point() or labels.dtype == torch.bool:
            raise TypeError(f"labels must be integer class numbers, not {labels.dtype}")
        if labels.shape != features.shape[:-1]:
            raise ValueError(
                f"labels must have shape {tuple(features.shape[:-1])} like the features, not "
                f"{tuple(labels.shape)}"
            )
        labels = labels.flatten().to(features.device, torch.long)
        if self.check_labels:
            wrong = ((labels < 0) | (labels >= self.num_classes)) & (labels != self.ignore_index)
            expected = f"is out of range: num_classes={self.num_classes} allows 0 to {self.num_classes - 1}"
            if torch.compiler.is_compiling():
                assert_on_device(~wrong.any(), f"a label {expected}")
            elif wrong.any():
                raise ValueError(f"label {labels[wrong][0].item()} {expected}")
        return labels

    def parameter_groups(self, lr: float, kappa_rate: float = KAPPA_RATE) -> list[dict[str, Any]]:
        """`vmffl.parameter_groups` for this loss alone."""
        return parameter_groups(self, lr=lr, kappa_rate=kappa_rate)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, num_classes={self.num_classes}, learn_kappa={self.learn_kappa}"
        )


def _totals(shares: Tensor, count: int) -> list[Tensor]:
    return [shares.sum().expand(count), shares.new_full((count,), len(shares))]


def parameter_groups(*modules: nn.Module, lr: float, kappa_rate: float = KAPPA_RATE) -> list[dict[str, Any]]:
    """Optimiser groups for these modules, with any learned κ apart: at `kappa_rate` × lr, without decay.

    A scheduler that sets every group's rate, as `OneCycleLR` does, cancels that: give it a rate a group.

    >>> optimizer = torch.optim.SGD(parameter_groups(network, loss, lr=0.1), weight_decay=5e-4)
    """
    together = nn.ModuleList(modules)
    kappas = [m.raw_kappa for m in together.modules() if isinstance(m, VMFMixtureLoss) and m.learn_kappa]
    rest = [parameter for parameter in together.parameters() if all(parameter is not k for k in kappas)]
    groups: list[dict[str, Any]] = [{"params": rest, "lr": lr}]
    if kappas:
        groups.append({"params": kappas, "lr": lr * kappa_rate, "weight_decay": 0.0})
    return groups
