"""The part of the vMF mixture loss that grows with the classes, with and without a hand-written gradient.

It reduces the (classes × faces) table of cosines to two numbers for each face: the cosine with its true
class, and the log-sum-exp of the logits of all other classes. Label smoothing adds a third. Margins,
reductions and sharding are then plain torch on those numbers.

`reduce_plain` does so with ordinary autograd. `reduce_fused` computes the table one chunk of classes at a
time. Cosines are scaled by 1/‖w‖ after the matrix product, so no normalised copy of the weights ever exists.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from vmffl.devices.hardware import total_memory

# The number of cosines in one chunk. On a CPU it should fit the cache. A GPU is faster with large chunks.
_CPU_CHUNK_COSINES = 1 << 20
_COMPILED_CPU_CHUNK_COSINES = 1 << 23
_MAX_GPU_CHUNK_COSINES = 1 << 30
_GPU_BYTES_PER_COSINE = 128  # With its four or five temporaries, a chunk takes about a seventh of the memory.
_MIN_CHUNK_CLASSES = 1024
# On a CPU, up to this many cosines are kept for the backward pass. More are computed a second time.
_CPU_KEPT_COSINES = 1 << 26

_EXCLUDED_LOGIT = -1e30  # It is finite, so that a face with no other class gives no NaN.
_SMALLEST_EXPONENT = -60  # A smaller probability is negligible, and would be slow as a denormal number.
_ZERO_NORM = 1e-18  # A shorter row of the weights counts as zero.


class Classes(NamedTuple):
    """The classes that take part in a step: all of them, a shard, or a sample."""

    weight: Tensor  # (classes × sub-centers, d)
    class_weight: Tensor | None  # (classes,)
    log_prior: Tensor | None  # (classes,)


class SmoothingSums(NamedTuple):
    """The sums over classes that label smoothing needs, with class weights w. Each has shape (N,)."""

    cosine_sum: Tensor  # Σ_j w_j μ_jᵀx
    log_prior_sum: Tensor  # Σ_j w_j log π_j
    weight_sum: Tensor  # Σ_j w_j
    class_count: Tensor


class ReducedClasses(NamedTuple):
    """All that the loss needs to know about the classes, for each face."""

    true_cosine: Tensor  # (N,): μ_yᵀx
    others_logsumexp: Tensor  # (N,): log Σ_{j≠y} π_j exp(κ μ_jᵀx), where π_j is 1 without a prior
    smoothing: SmoothingSums | None  # None without label smoothing


def class_cosines(directions: Tensor, weight: Tensor, kappa: Tensor, sub_centers: int) -> Tensor:
    """Return the cosines (N, classes). With sub-centers, a class's is log-mean-exp(κ cos) / κ."""
    weight = weight.to(directions.dtype)
    cosines = F.linear(directions, weight) * _inverse_norms(weight)
    if sub_centers == 1:
        return cosines
    logits = kappa * cosines.unflatten(1, (len(weight) // sub_centers, sub_centers))
    return (logits.logsumexp(2) - math.log(sub_centers)) / kappa


def reduce_plain(
    cosines: Tensor, classes: Classes, kappa: Tensor, labels: Tensor, has_smoothing: bool
) -> ReducedClasses:
    """Reduce the whole table of `cosines` (N, classes) with ordinary autograd. `labels` index its columns."""
    class_count = cosines.shape[1]
    is_true = labels[:, None] == torch.arange(class_count, device=labels.device)
    true_cosine = (cosines * is_true).sum(1)
    logits = kappa * cosines
    if classes.log_prior is not None:
        logits = logits + classes.log_prior
    others_logsumexp = logits.masked_fill(is_true, _EXCLUDED_LOGIT).logsumexp(1)
    if not has_smoothing:
        return ReducedClasses(true_cosine, others_logsumexp, None)
    smoothing_weights = _smoothing_weights(classes.class_weight, class_count, like=cosines)
    smoothing = _smoothing_sums((cosines * smoothing_weights).sum(1), smoothing_weights, classes.log_prior)
    return ReducedClasses(true_cosine, others_logsumexp, smoothing)


def reduce_fused(
    directions: Tensor,
    classes: Classes,
    kappa: Tensor,
    labels: Tensor,
    has_smoothing: bool,
    chunk_size: int | None,
) -> ReducedClasses:
    """Give the result of `reduce_plain` from the unit features (N, d), one chunk of classes at a time.

    A label that is no row of the weights gives a true cosine of 0. Without a `chunk_size`, the number of
    classes in a chunk suits the device.
    """
    faces, dim = directions.shape
    weight, class_weight, log_prior = classes
    smoothing_weights = None
    if has_smoothing:
        smoothing_weights = _smoothing_weights(class_weight, len(weight), like=directions)
    matmul_dtype = _matmul_dtype(directions)
    chunk_cosines, kept_cosines = _cosine_limits(directions.device)
    if not chunk_size:
        # In a small batch, a chunk's (classes, d) weights are larger than its cosines, so they count too.
        cosines_per_class = max(faces, dim // 4, 1)
        chunk_size = max(_MIN_CHUNK_CLASSES, chunk_cosines // cosines_per_class)
    keep_cosines = faces * len(weight) <= kept_cosines
    inputs = directions, weight, kappa, labels, smoothing_weights, log_prior
    with _without_autocast(directions.device.type):
        true_cosine, others_logsumexp, cosine_sum = _FusedFunction.apply(
            *inputs, chunk_size, keep_cosines, matmul_dtype
        )
    smoothing = None
    if smoothing_weights is not None:
        smoothing = _smoothing_sums(cosine_sum, smoothing_weights, log_prior)
    return ReducedClasses(true_cosine, others_logsumexp, smoothing)


def _smoothing_weights(class_weight: Tensor | None, num_classes: int, like: Tensor) -> Tensor:
    """Return each class's weight in label smoothing, with the type and device of `like`."""
    if class_weight is None:
        return like.new_ones(num_classes)
    return class_weight.to(like)


def _smoothing_sums(cosine_sum: Tensor, smoothing_weights: Tensor, log_prior: Tensor | None) -> SmoothingSums:
    faces = len(cosine_sum)
    if log_prior is None:
        log_prior_sum = smoothing_weights.new_zeros(faces)
    else:
        log_prior_sum = (smoothing_weights * log_prior).sum().expand(faces)
    weight_sum = smoothing_weights.sum().expand(faces)
    class_count = smoothing_weights.new_full((faces,), len(smoothing_weights))
    return SmoothingSums(cosine_sum, log_prior_sum, weight_sum, class_count)


def _inverse_norms(weight: Tensor) -> Tensor:
    """Return 1/‖w‖ for each row of `weight`, and 1 for a zero row."""
    norms = torch.linalg.vector_norm(weight, dim=1)
    return norms.masked_fill(norms < _ZERO_NORM, 1).reciprocal()


def _matmul_dtype(directions: Tensor) -> torch.dtype:
    """Return the type that autocast would give a matrix product with `directions`."""
    device_type = directions.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type) and directions.dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return directions.dtype


def _cosine_limits(device: torch.device) -> tuple[int, int]:
    """Return how many cosines a chunk may have, and how many may be kept for the backward pass."""
    if device.type != "cpu":
        limit = min(total_memory(device) // _GPU_BYTES_PER_COSINE, _MAX_GPU_CHUNK_COSINES)
        return limit, limit
    if torch.compiler.is_compiling():
        return _COMPILED_CPU_CHUNK_COSINES, _CPU_KEPT_COSINES
    return _CPU_CHUNK_COSINES, _CPU_KEPT_COSINES


def _without_autocast(device_type: str) -> AbstractContextManager[object]:
    if device_type == "meta":
        return nullcontext()
    return torch.autocast(device_type, enabled=False)


class _Chunk(NamedTuple):
    """A range of classes, and where each face's true class is in it."""

    classes: slice
    true_row: Tensor  # (1, N): the true class's row in the chunk, or the nearest row if it is outside.
    has_true_class: Tensor  # (1, N): whether the true class is inside the chunk.


def _chunks(labels: Tensor, num_classes: int, chunk_size: int) -> Iterator[_Chunk]:
    for start in range(0, num_classes, chunk_size):
        stop = min(start + chunk_size, num_classes)
        nearest = labels.clamp(start, stop - 1)
        yield _Chunk(slice(start, stop), (nearest - start)[None], (nearest == labels)[None])


def _cosines(directions: Tensor, weight: Tensor, inverse_norm: Tensor) -> Tensor:
    """Return (classes, N) cosines in the type of `inverse_norm`, multiplied in the type of `directions`."""
    products = (weight.to(directions.dtype) @ directions.T).to(inverse_norm.dtype)
    return products.mul_(inverse_norm[:, None])


def _add_log_prior(table: Tensor, chunk: _Chunk, log_prior: Tensor | None) -> Tensor:
    """Add each class's log prior in place to a chunk's (classes, N) table, and return it."""
    if log_prior is None:
        return table
    return table.add_(log_prior[chunk.classes, None])


def _set_true_class(table: Tensor, chunk: _Chunk, values: Tensor | float) -> Tensor:
    """Write `values` in place at each face's true class in a chunk's (classes, N) table, and return it."""
    replacements = torch.where(chunk.has_true_class, values, table.gather(0, chunk.true_row))
    return table.scatter_(0, chunk.true_row, replacements)


def _true_class_sum(table: Tensor, chunk: _Chunk, factors: Tensor) -> Tensor:
    """Return the sum of factor × the table's entry at the true class, over the faces that have it here."""
    return (factors * table.gather(0, chunk.true_row) * chunk.has_true_class).sum()


def _logsumexp_in_place(logits: Tensor) -> Tensor:
    """Return `logits.logsumexp(0)`, overwriting `logits` instead of copying them."""
    largest = logits.amax(0)
    total = logits.sub_(largest).clamp_(min=_SMALLEST_EXPONENT).exp_().sum(0)
    return total.log_().add_(largest)


class _Context(Protocol):
    """The part of autograd's context that `_FusedFunction` uses."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    chunk_size: int

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `saved_tensors`."""


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        directions: Tensor,
        weight: Tensor,
        kappa: Tensor,
        labels: Tensor,
        smoothing_weights: Tensor | None,
        log_prior: Tensor | None,
        chunk_size: int,
        keep_cosines: bool,
        matmul_dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each face's `true_cosine`, `others_logsumexp` and `cosine_sum` (0 without smoothing)."""
        cast_directions = directions.to(matmul_dtype)
        # This is filled in place: small allocations between the chunks' large ones would prevent their reuse.
        inverse_norm = directions.new_empty(len(weight))
        others_logsumexp = directions.new_full(labels.shape, _EXCLUDED_LOGIT)
        cosine_sum = torch.zeros_like(others_logsumexp)
        kept_cosines = []
        for chunk in _chunks(labels, len(weight), chunk_size):
            inverse_norm[chunk.classes] = _inverse_norms(weight[chunk.classes].to(directions.dtype))
            cosines = _cosines(cast_directions, weight[chunk.classes], inverse_norm[chunk.classes])
            logits = _add_log_prior(cosines * kappa, chunk, log_prior)
            other_logits = _set_true_class(logits, chunk, _EXCLUDED_LOGIT)
            others_logsumexp = torch.logaddexp(others_logsumexp, _logsumexp_in_place(other_logits))
            if smoothing_weights is not None:
                cosine_sum = cosine_sum + smoothing_weights[chunk.classes] @ cosines
            if keep_cosines:
                kept_cosines.append(cosines)

        # The true cosine has full precision even under autocast, because margins and small losses need it.
        nearest = labels.clamp(0, len(weight) - 1)
        true_cosine = (directions * weight[nearest]).sum(1) * inverse_norm[nearest]
        true_cosine = true_cosine * (nearest == labels)  # It is zero for a label outside `weight`.

        inputs = (cast_directions, weight, kappa, labels, smoothing_weights, log_prior)
        ctx.save_for_backward(*inputs, inverse_norm, others_logsumexp, cosine_sum, *kept_cosines)
        ctx.chunk_size = chunk_size
        return true_cosine, others_logsumexp, cosine_sum

    @staticmethod
    @once_differentiable
    def backward(
        ctx: _Context, grad_true_cosine: Tensor, grad_others: Tensor, grad_cosine_sum: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Return the gradients of the directions, the weights and κ."""
        directions, weight, kappa, labels, smoothing_weights, log_prior, *results = ctx.saved_tensors
        inverse_norm, others_logsumexp, cosine_sum, *kept_cosines = results
        weight_needs_grad = ctx.needs_input_grad[1]
        kappa_needs_grad = ctx.needs_input_grad[2]

        grad_directions = torch.zeros_like(directions, dtype=inverse_norm.dtype)
        grad_weight = torch.empty_like(weight) if weight_needs_grad else None
        # κ ∂L/∂κ is Σ cosine × ∂L/∂cosine, minus the terms of the two outputs that do not depend on κ.
        if smoothing_weights is None:
            grad_log_kappa = torch.zeros_like(kappa)
        else:
            grad_log_kappa = -(grad_cosine_sum * cosine_sum).sum()
        softmax_scale = grad_others * kappa

        with _without_autocast(weight.device.type):
            for index, chunk in enumerate(_chunks(labels, len(weight), ctx.chunk_size)):
                rows = weight[chunk.classes]
                row_scale = inverse_norm[chunk.classes, None]
                cast_rows = rows.to(directions.dtype)
                if kept_cosines:
                    cosines = kept_cosines[index]
                else:
                    cosines = _cosines(directions, cast_rows, inverse_norm[chunk.classes])

                # `grad` is ∂L/∂cosine. For the other classes, it is proportional to their softmax.
                log_softmax = torch.addcmul(-others_logsumexp, cosines, kappa)
                log_softmax = _add_log_prior(log_softmax, chunk, log_prior).clamp_(_SMALLEST_EXPONENT, 0)
                grad = _set_true_class(log_softmax.exp_().mul_(softmax_scale), chunk, grad_true_cosine)
                if smoothing_weights is not None:
                    grad.addcmul_(smoothing_weights[chunk.classes, None], grad_cosine_sum)

                radial = torch.linalg.vecdot(grad, cosines)[:, None]  # Σ cosine × ∂L/∂cosine for each class
                if kappa_needs_grad:
                    grad_log_kappa += radial.sum() - _true_class_sum(cosines, chunk, grad_true_cosine)

                # From here, `grad` is ∂L/∂(wᵀx).
                grad = grad.mul_(row_scale).to(directions.dtype)
                grad_directions += grad.T @ cast_rows
                if grad_weight is not None:
                    # Eq. 15: normalising w removes the part of its gradient that lies along w.
                    along_rows = -radial * row_scale.square()
                    if grad.dtype == weight.dtype and not torch.compiler.is_compiling():
                        # This is the same sum as below, without its temporaries.
                        torch.mm(grad, directions, out=grad_weight[chunk.classes]).addcmul_(rows, along_rows)
                    else:
                        grad_weight[chunk.classes] = torch.addcmul(grad @ directions, rows, along_rows)
        return grad_directions, grad_weight, grad_log_kappa / kappa, None, None, None, None, None, None
