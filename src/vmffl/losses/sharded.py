"""The vMF mixture loss with its classes divided among processes, and negatives sampled (Partial FC)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from vmffl.losses.vmf_mixture import VMFMixtureLoss

_SEED_BLOCK = 4096


def share(total: int, rank: int, ranks: int) -> slice:
    """One rank's part of `total` things; parts differ in size by at most one."""
    return slice(total * rank // ranks, total * (rank + 1) // ranks)


class _Exchange(torch.autograd.Function):
    """Sums over the ranks: the value on the way forward, the gradient on the way back, or both."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, value: bool, gradient_factor: int | None) -> Tensor:
        ctx.gradient_factor = gradient_factor
        return _summed(tensor) if value else tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad if ctx.gradient_factor is None else _summed(grad) * ctx.gradient_factor, None, None


def _summed(tensor: Tensor) -> Tensor:
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


class ShardedVMFMixtureLoss(VMFMixtureLoss):
    """Each process holds the rows `classes` of the weights, and all get the loss of the whole batch.

    Wrap the network in DistributedDataParallel, but not this loss. The gradient that reaches the features
    allows for DDP's averaging, so every parameter gets the gradient that one process would compute.

    With `sample_rate` below 1, a training step uses the batch's own classes and random others up to that
    share of each shard (An et al., 2022). The weights' gradient is then sparse: use `SparseRowSGD`.
    So that no shape depends on the labels, a shard always uses at least as many rows as the whole batch has
    faces, which in a small shard is more than that share. It also works without `torch.distributed`. Other
    arguments are those of `VMFMixtureLoss`.
    """

    def __init__(
        self, in_features: int, num_classes: int, *args: Any, sample_rate: float = 1, **kwargs: Any
    ) -> None:
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if not 0 < sample_rate <= 1:
            raise ValueError(f"sample_rate must be above 0 and at most 1, not {sample_rate}")
        if kwargs.get("sub_centers", 1) != 1:
            raise ValueError("sub_centers does not work with sharded or sampled classes")
        if num_classes < self.ranks:
            raise ValueError(f"{num_classes} classes cannot be divided among {self.ranks} processes")
        self.sample_rate = sample_rate
        self.classes = share(num_classes, self.rank, self.ranks)
        self._first_class = self.classes.start
        super().__init__(in_features, num_classes, *args, **kwargs)

    def _initial_weight(self) -> Tensor:
        """Seeded by blocks of classes, so that the same seed gives the same rows however they are divided."""
        seed, bound = int(torch.randint(1 << 30, (), device="cpu")), math.sqrt(3 / self.in_features)
        start, stop = self.classes.start, self.classes.stop
        weight = torch.empty(stop - start, self.in_features)
        for first in range(start - start % _SEED_BLOCK, stop, _SEED_BLOCK):
            generator = torch.Generator().manual_seed(seed + first)
            block = torch.empty(_SEED_BLOCK, self.in_features, device="cpu").uniform_(
                -bound, bound, generator=generator
            )
            low, high = max(first, start), min(first + _SEED_BLOCK, stop)
            weight[low - start : high - start] = block[low - first : high - first]
        return weight

    def forward(  # type: ignore[override]
        self,
        features: Tensor,
        labels: Tensor,
        batch_sizes: Sequence[int] | None = None,
        ref_emb: Any = None,
        ref_labels: Any = None,
    ) -> Tensor:
        """`batch_sizes` lists every rank's N; without it they are exchanged, which waits for the device."""
        is_mined = isinstance(batch_sizes, tuple) and any(
            torch.is_tensor(part) and part.dim() for part in batch_sizes
        )
        self._refuse_mining(batch_sizes if is_mined else None, ref_emb, ref_labels)
        if labels.is_floating_point() and labels.dim() == features.dim():
            raise ValueError(
                "probabilities do not work with sharded classes: for mixup, mix the two labels' losses"
            )
        directions, norms = self._split(features)
        labels = self._checked(labels, features)
        mine, total = self._place(len(labels), batch_sizes)
        both = _padded(torch.cat([directions, norms.detach()[:, None]], dim=1), mine, total)
        both = _Exchange.apply(both, True, self.ranks)
        loss = self._loss(both[:, :-1], both[:, -1].detach(), _summed(_padded(labels, mine, total)))
        return loss[mine].view(features.shape[:-1]) if self.reduction == "none" else loss

    def logits(self, features: Tensor) -> Tensor:
        """κ μ_jᵀx for this process's own `classes` only."""
        return super().logits(features)

    @torch.no_grad()
    def predict(self, features: Tensor) -> Tensor:
        """The nearest of all classes. Every process must call it."""
        directions = self._split(features)[0]
        mine, total = self._place(len(directions), None)
        best, index = self.logits(_summed(_padded(directions, mine, total))).max(1)
        winner = self._by_rank(best).argmax(0, keepdim=True)
        return self._by_rank(index + self.classes.start).gather(0, winner)[0, mine].view(features.shape[:-1])

    def _reduce_classes(self, directions: Tensor, kappa: Tensor, labels: Tensor) -> list[Tensor]:
        weight, labels = self.weight, labels - self.classes.start
        class_weight = None if self.class_weight is None else self.class_weight[self.classes]
        if self.training and self.sample_rate < 1:
            rows, labels = self._sample(labels)
            weight = F.embedding(rows, self.weight, sparse=True)  # type: ignore[assignment]
            class_weight = None if class_weight is None else class_weight[rows]
        kappa = _Exchange.apply(kappa, False, 1) if self.learn_kappa else kappa
        parts = torch.stack(self._fused(directions, weight, class_weight, kappa, labels))
        cosine, rivals, *sums = self._by_rank(parts).unbind(1)
        return [cosine.sum(0), rivals.logsumexp(0), *(part.sum(0) for part in sums)]

    def _sample(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The rows to use, and the labels as positions among them. Their number depends on no label."""
        count = len(self.weight)
        is_mine = (labels >= 0) & (labels < count)
        priority = torch.rand(count + 1, device=labels.device).index_fill_(0, labels.where(is_mine, count), 2)
        wanted = min(count, max(math.ceil(self.sample_rate * count), len(labels)))
        rows = priority[:count].topk(wanted, sorted=False).indices.sort().values
        return rows, torch.searchsorted(rows, labels).where(is_mine, -1)

    def _by_rank(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, stacked."""
        return _Exchange.apply(_padded(tensor[None], slice(self.rank, self.rank + 1), self.ranks), True, None)

    def _place(self, count: int, batch_sizes: Sequence[int] | None) -> tuple[slice, int]:
        if batch_sizes is None:
            own = torch.tensor(count, device=self.weight.device)
            batch_sizes = self._by_rank(own).tolist() if self.ranks > 1 else [count]
        start = sum(batch_sizes[: self.rank])
        return slice(start, start + count), sum(batch_sizes)


def _padded(tensor: Tensor, rows: slice, total: int) -> Tensor:
    """`tensor` at `rows` among zeros: summing these gathers uneven parts on any backend."""
    return F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (rows.start, total - rows.stop))
