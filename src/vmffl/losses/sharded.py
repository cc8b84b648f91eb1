"""The vMF mixture loss with its classes divided among processes, and negatives sampled (Partial FC)."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from vmffl.devices.processes import share
from vmffl.losses.fused import Classes, ReducedClasses, SmoothingSums
from vmffl.losses.vmf_mixture import VMFMixtureLoss, are_probabilities, summed

_CLASSES_PER_SEED = 4096  # The initial weights are drawn in blocks of this many classes.
_SEED_LIMIT = 1 << 30
_ALWAYS_SAMPLED = 2  # This priority is above every random one, which is below 1.


class ShardedVMFMixtureLoss(VMFMixtureLoss):
    """A `VMFMixtureLoss` for distributed training, with the class weights divided among processes.

    Each process stores the weights of one shard, which is a range of the classes. Every process must call the
    loss, and gets the loss of the global batch. Create it after `torch.distributed` is initialised. Without
    `torch.distributed`, it works in one process that has all classes.

    Wrap the network in `DistributedDataParallel` (DDP), but do not wrap this loss. The gradient of the
    features compensates for DDP's averaging, so every parameter gets the gradient that a single process would
    compute.

    With `reduction="none"`, each process gets the losses of its own features, and must call `backward`. The
    gradients are those of the sum of the values on which the processes call it. For a mean, divide by the
    global batch size.

    For `fit_kappa`, every process passes its own features, and gets the κ that fits the features of all
    processes. Every process must also call `wrong_label_probability`, for its own features.
    With `fused=False`, second derivatives and `torch.func` work only without `torch.distributed`.

    Args:
        in_features: The feature dimension d.
        num_classes: The total number of classes in all shards.
        *args: Further positional arguments of `VMFMixtureLoss`.
        sample_rate: The fraction of each shard's classes that a training step uses (Partial FC; An et al.,
            2022). The step uses the classes in the batch, and randomly chosen others. Below 1, the gradient
            of the weights is sparse, so update them with `SparseRowSGD`. To keep tensor shapes independent of
            the labels, a shard never samples fewer classes than the global batch size. A small shard may thus
            use more than this fraction, or all of its classes.
        **kwargs: Further keyword arguments of `VMFMixtureLoss`. `sub_centers` must be 1.

    Attributes:
        classes: The slice of the classes whose weights this process stores.

    Raises:
        ValueError: `sample_rate` is not above 0 and at most 1, `sub_centers` is not 1, or there are fewer
            classes than processes.
    """

    def __init__(
        self, in_features: int, num_classes: int, *args: Any, sample_rate: float = 1, **kwargs: Any
    ) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.ranks = dist.get_world_size() if dist.is_initialized() else 1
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
        """Seed each block of classes, so that one seed gives the same rows however they are divided."""
        seed = int(torch.randint(_SEED_LIMIT, (), device="cpu"))
        start = self.classes.start
        stop = self.classes.stop
        weight = torch.empty(stop - start, self.in_features)
        for block_start in range(start - start % _CLASSES_PER_SEED, stop, _CLASSES_PER_SEED):
            generator = torch.Generator().manual_seed(seed + block_start)
            block = torch.empty(_CLASSES_PER_SEED, self.in_features, device="cpu")
            self._filled_at_random(block, generator)
            # The classes from `low` to `high` are in both the block and this shard.
            low = max(block_start, start)
            high = min(block_start + _CLASSES_PER_SEED, stop)
            weight[low - start : high - start] = block[low - block_start : high - block_start]
        return weight

    def local_parameters(self) -> list[nn.Parameter]:
        """List the parameters of which each process stores only its own rows.

        Every other parameter is the same in all processes, and so is its gradient. The norm of the whole
        gradient therefore counts the local parameters of every process, and the other parameters once.

        Returns:
            A list that holds `weight`.
        """
        return [self.weight]

    def sparse_parameters(self) -> list[nn.Parameter]:
        """List the parameters that get sparse gradients, and so need `vmffl.optim.SparseRowSGD`.

        Returns:
            A list that holds `weight` if `sample_rate` is below 1, and is empty otherwise.
        """
        return [self.weight] if self.sample_rate < 1 else []

    def forward(  # type: ignore[override]
        self,
        features: Tensor,
        labels: Tensor,
        batch_sizes: Sequence[int] | None = None,
        ref_emb: object = None,
        ref_labels: object = None,
    ) -> Tensor:
        """Compute the loss of the global batch. Every process must call this method.

        Args:
            features: This process's features, (..., d). They need not be normalised.
            labels: The index of each feature's class among all `num_classes`, (...).
            batch_sizes: The number of features in each process, in the order of the ranks. With None, the
                processes exchange these numbers, which synchronises with the device.
            ref_emb: It must be None. It exists for compatibility with pytorch-metric-learning.
            ref_labels: It must be None, like `ref_emb`.

        Returns:
            The loss of the features of all processes, as a scalar tensor. With `reduction="none"`, the loss
            of each of this process's features, (...).

        Raises:
            ValueError: A shape is wrong, a label is out of range, the labels are class probabilities, or a
                miner or reference embeddings are used.
            TypeError: The features are not floating-point numbers, or the class indices are not integers.
        """
        # pytorch-metric-learning passes a miner's tuple of index tensors in the position of `batch_sizes`.
        is_mined = isinstance(batch_sizes, tuple) and any(
            torch.is_tensor(part) and part.dim() > 0 for part in batch_sizes
        )
        self._refuse_mining(batch_sizes if is_mined else None, ref_emb, ref_labels)
        if are_probabilities(labels, features):
            raise ValueError(
                "class probabilities do not work with sharded classes. For mixup, compute the loss for each "
                "of the two labels, and mix the two losses."
            )
        directions, norms = self._split(features)
        labels = self._checked_labels(labels, features)
        own_rows, total = self._place_in_batch(len(labels), batch_sizes)

        # The norms are sent as a last column, which saves one all-reduce.
        batch = _padded(torch.cat([directions, norms[:, None]], dim=1), own_rows, total)
        # The factor cancels DDP's division of the network's gradients by the number of ranks.
        batch = _all_reduce(batch, sum_value=True, gradient_factor=self.ranks)
        all_directions = batch[:, :-1]
        # Every rank computes a margin's whole gradient for the norms, so only a face's own rank passes it on.
        all_norms = batch[:, -1].detach().slice_scatter(batch[own_rows, -1], 0, own_rows.start, own_rows.stop)
        all_labels = summed(_padded(labels, own_rows, total))

        loss = self._loss_on_labels(all_directions, all_norms, all_labels)
        if self.reduction != "none":
            return loss
        # Every shard takes part in every face's loss, so each rank needs the gradients of all the losses.
        loss = _all_reduce(loss, sum_value=False, gradient_factor=1)
        return loss[own_rows].view(features.shape[:-1])

    def logits(self, features: Tensor, *, with_prior: bool = False) -> Tensor:
        """Compute the logits κ μ_jᵀx of this process's classes only, without the margin.

        Args:
            features: The features, (..., d). They need not be normalised.
            with_prior: Add the log prior, as in `VMFMixtureLoss.logits`.

        Returns:
            The logits, with one entry in the last dimension for each class in `classes`.
        """
        return super().logits(features, with_prior=with_prior)

    @torch.no_grad()
    def predict(self, features: Tensor, *, with_prior: bool = False) -> Tensor:
        """Predict the class of each feature among all classes. Every process must call this method.

        Args:
            features: This process's features, (..., d). They need not be normalised.
            with_prior: Take `class_prior` into account, as in `VMFMixtureLoss.logits`.

        Returns:
            The index of the class with the largest logit, (...).
        """
        directions = self._split(features)[0]
        own_rows, total = self._place_in_batch(len(directions), None)
        all_directions = summed(_padded(directions, own_rows, total))
        best_logit, best_row = self.logits(all_directions, with_prior=with_prior).max(1)
        best_rank = self._all_gather(best_logit).argmax(0, keepdim=True)
        best_class_by_rank = self._all_gather(best_row + self.classes.start)
        best_class = best_class_by_rank.gather(0, best_rank)[0, own_rows]
        return best_class.view(features.shape[:-1])

    def _centred_cosines(self, directions: Tensor, classes: Tensor) -> Tensor:
        return summed(super()._centred_cosines(directions, classes))

    def _sum_over_batch_parts(self, tensor: Tensor) -> Tensor:
        return tensor  # Every process already has the whole batch.

    def _whole_batch(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, slice]:
        directions, labels, _ = super()._whole_batch(features, labels)
        own_rows, total = self._place_in_batch(len(labels), None)
        all_directions = summed(_padded(directions, own_rows, total))
        return all_directions, summed(_padded(labels, own_rows, total)), own_rows

    def _reduce_classes(
        self, directions: Tensor, kappa: Tensor, labels: Tensor, log_prior: Tensor | None
    ) -> ReducedClasses:
        weight: Tensor = self.weight
        labels = labels - self.classes.start
        used: slice | Tensor = self.classes  # These indices count among all classes.
        if self.training and self.sample_rate < 1:
            rows, labels = self._sample_classes(labels)
            weight = F.embedding(rows, self.weight, sparse=True)
            used = rows + self.classes.start
        classes = Classes(
            weight,
            class_weight=None if self.class_weight is None else self.class_weight[used],
            log_prior=None if log_prior is None else log_prior[used],
        )
        if self.learn_kappa:
            # Each rank computes only its own classes' part of κ's gradient.
            kappa = _all_reduce(kappa, sum_value=False, gradient_factor=1)
        return self._combine_shards(self._reduce(directions, classes, kappa, labels))

    def _combine_shards(self, shard: ReducedClasses) -> ReducedClasses:
        """Combine every rank's reduction of its own classes, in one exchange."""
        terms = [shard.true_cosine, shard.others_logsumexp]
        if shard.smoothing is not None:
            terms.extend(shard.smoothing)
        cosines, logsumexps, *smoothing_sums = self._all_gather(torch.stack(terms)).unbind(1)
        true_cosine = cosines.sum(0)  # It is zero in every shard but the one with the true class.
        others_logsumexp = logsumexps.logsumexp(0)
        smoothing = None
        if shard.smoothing is not None:
            smoothing = SmoothingSums(*[by_rank.sum(0) for by_rank in smoothing_sums])
        return ReducedClasses(true_cosine, others_logsumexp, smoothing)

    def _sample_classes(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows to use, and each label's position among them, or -1 if it is not in this shard.

        The number of rows does not depend on the labels' values.
        """
        shard_size = len(self.weight)
        is_in_shard = (labels >= 0) & (labels < shard_size)
        # The labels of other shards all point at one spare entry at the end.
        priority = torch.rand(shard_size + 1, device=labels.device)
        priority.index_fill_(0, labels.where(is_in_shard, shard_size), _ALWAYS_SAMPLED)
        count = max(math.ceil(self.sample_rate * shard_size), len(labels))
        count = min(shard_size, count)
        rows = priority[:shard_size].topk(count, sorted=False).indices.sort().values
        return rows, torch.searchsorted(rows, labels).where(is_in_shard, -1)

    def _all_gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's `tensor`, stacked in a new first dimension."""
        padded = _padded(tensor[None], slice(self.rank, self.rank + 1), self.ranks)
        return _all_reduce(padded, sum_value=True, gradient_factor=None)

    def _place_in_batch(self, faces: int, batch_sizes: Sequence[int] | None) -> tuple[slice, int]:
        """Return the rows of this rank's faces in the whole batch, and the size of that batch."""
        if batch_sizes is None:
            own_size = torch.tensor(faces, device=self.weight.device)
            batch_sizes = self._all_gather(own_size).tolist() if self.ranks > 1 else [faces]
        start = sum(batch_sizes[: self.rank])
        return slice(start, start + faces), sum(batch_sizes)


class _Context(Protocol):
    """What `_AllReduce` keeps in autograd's context."""

    gradient_factor: int | None


class _AllReduce(torch.autograd.Function):
    """A sum over the ranks: of the value in the forward pass, the gradient in the backward pass, or both."""

    @staticmethod
    def forward(ctx: _Context, tensor: Tensor, sum_value: bool, gradient_factor: int | None) -> Tensor:
        """Return the sum of `tensor` over the ranks, or a copy without `sum_value`."""
        ctx.gradient_factor = gradient_factor
        return summed(tensor) if sum_value else tensor.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor, None, None]:
        """Return the gradient's sum over the ranks times the factor, or this rank's if there is no factor."""
        if ctx.gradient_factor is not None:
            grad = summed(grad) * ctx.gradient_factor
        return grad, None, None


def _all_reduce(tensor: Tensor, *, sum_value: bool, gradient_factor: int | None) -> Tensor:
    if not dist.is_initialized():
        return tensor
    return _AllReduce.apply(tensor, sum_value, gradient_factor)


def _padded(tensor: Tensor, rows: slice, total: int) -> Tensor:
    """Place `tensor` at `rows` among `total` rows of zeros.

    Summing these over the ranks gathers parts of unequal sizes, and works on every backend.
    """
    later_dimensions = (0, 0) * (tensor.dim() - 1)  # `F.pad` lists the last dimension first.
    return F.pad(tensor, (*later_dimensions, rows.start, total - rows.stop))
