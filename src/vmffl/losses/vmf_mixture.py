"""The von Mises-Fisher mixture loss: Eq. 9 of Hasnat et al., arXiv:1706.04264."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vmffl.losses.fused import inverse_norms, true_cosine_and_rivals
from vmffl.losses.margins import Margin
from vmffl.vmf import split_direction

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
        ignore_index, reduction: as in `torch.nn.CrossEntropyLoss`.
        fused: use the hand-written backward pass. False gives the plain formula, which is slower but
            has second derivatives and works with `torch.func`.
        chunk_size: classes worked through at a time when fused; None suits the device.
        check_labels: raise on a label out of range. On a GPU this waits for the device once a call.
    """

    raw_kappa: Tensor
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
    ) -> None:
        super().__init__()
        for name, size in (
            ("in_features", in_features),
            ("num_classes", num_classes),
            ("chunk_size", chunk_size),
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
        return torch.empty(self.num_classes, self.in_features).uniform_(-bound, bound)

    @property
    def kappa(self) -> Tensor:
        """The concentration, a scalar tensor. A learned one is reflected at zero, so it stays positive."""
        return self.raw_kappa.abs().clamp_min(_SMALLEST_KAPPA) if self.learn_kappa else self.raw_kappa

    def logits(self, features: Tensor) -> Tensor:
        """κ μ_jᵀx, (N, classes), without any margin."""
        directions, _ = self._split(features)
        return self.kappa * self._cosines(directions)

    @torch.no_grad()
    def predict(self, features: Tensor) -> Tensor:
        """The nearest class of each feature, (N,)."""
        return self.logits(features).argmax(1)

    @torch.no_grad()
    def fit_directions(self, features: Tensor, labels: Tensor) -> None:
        """Set each class that occurs to its maximum-likelihood direction: the mean of its unit features."""
        directions, labels = (
            self._split(features)[0],
            self._checked(labels, len(features)) - self._first_class,
        )
        counted = (
            (labels >= 0) & (labels < len(self.weight)) & (labels + self._first_class != self.ignore_index)
        )
        sums = torch.zeros_like(self.weight).index_add_(
            0, labels[counted], directions[counted].to(self.weight.dtype)
        )
        means, lengths = split_direction(sums)
        self.weight.copy_(torch.where(lengths[:, None] > 0, means, self.weight))

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """`features` is (N, in_features), of any length; `labels` is (N,), of any integer type."""
        directions, norms = self._split(features)
        return self._loss(directions, norms, self._checked(labels, len(features)))

    def _loss(self, directions: Tensor, norms: Tensor, labels: Tensor) -> Tensor:
        counted = labels != self.ignore_index
        kappa = self.kappa.to(directions.dtype)
        own, others = self._true_cosine_and_rivals(directions, kappa, labels)
        if self.margin is not None:
            own = self.margin(own, norms, counted)
        losses = torch.where(counted, -F.logsigmoid(kappa * own - others), 0)
        if self.reduction == "none":
            return losses
        return losses.sum() if self.reduction == "sum" else losses.sum() / counted.sum()

    def _true_cosine_and_rivals(
        self, directions: Tensor, kappa: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.fused:
            return true_cosine_and_rivals(directions, self.weight, kappa, labels, self.chunk_size)
        cosines = self._cosines(directions)
        is_own = labels[:, None] == torch.arange(self.num_classes, device=labels.device)
        return (cosines * is_own).sum(1), (kappa * cosines).masked_fill(is_own, -1e30).logsumexp(1)

    def _cosines(self, directions: Tensor) -> Tensor:
        weight = self.weight.to(directions.dtype)
        return F.linear(directions, weight) * inverse_norms(weight)

    def _split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        if features.dim() != 2 or features.shape[1] != self.in_features:
            raise ValueError(
                f"features must have shape (N, in_features={self.in_features}), not {tuple(features.shape)}"
            )
        if not features.is_floating_point():
            raise TypeError(f"features must be floats, not {features.dtype}")
        return split_direction(features.to(torch.promote_types(features.dtype, self.weight.dtype)))

    def _checked(self, labels: Tensor, count: int) -> Tensor:
        if labels.is_floating_point() or labels.dtype == torch.bool:
            raise TypeError(f"labels must be integer class numbers, not {labels.dtype}")
        if labels.shape != (count,):
            raise ValueError(
                f"labels must have shape ({count},) like the features, not {tuple(labels.shape)}"
            )
        labels = labels.long()
        if self.check_labels:
            wrong = ((labels < 0) | (labels >= self.num_classes)) & (labels != self.ignore_index)
            expected = f"is out of range: num_classes={self.num_classes} allows 0 to {self.num_classes - 1}"
            if torch.compiler.is_compiling():
                torch._assert_async(~wrong.any(), f"a label {expected}")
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
