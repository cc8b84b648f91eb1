"""The class-sized part of the vMF mixture loss, with Eq. 14-15 written by hand.

It reduces the (faces × classes) problem to two numbers a face: the cosine with its own class, and the
log-sum-exp of the logits of all others. Label smoothing adds a third. Margins, reductions and sharding are
then plain torch on those.
Cosines are scaled by 1/‖w‖ after the product, so no normalised copy of the weights ever exists.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# Cosines in a chunk. A CPU is fastest when a chunk stays in cache, a GPU when there are few kernels.
_CPU_CHUNK, _COMPILED_CPU_CHUNK = 1 << 20, 1 << 23
_CARD_BYTES_A_COSINE = 128  # with its four or five temporaries, a chunk takes about a seventh of the card
# On a CPU up to this many cosines are kept for the backward pass; more are computed a second time.
_KEPT_COSINES = 1 << 26
_EXCLUDED = -1e30  # finite, so that a face with no other class gives no NaN
_SMALLEST_EXPONENT = -60  # a probability below this is nothing, and as a denormal would be slow


def inverse_norms(weight: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(weight, dim=1)
    return norms.masked_fill(norms < 1e-18, 1).reciprocal()


def card_memory(device: torch.device) -> int:
    try:
        return torch.cuda.get_device_properties(device).total_memory
    except (AssertionError, RuntimeError, ValueError):  # fake or meta tensors
        return 8 << 30


def true_cosine_and_rivals(
    directions: Tensor,
    weight: Tensor,
    kappa: Tensor,
    labels: Tensor,
    chunk_size: int | None = None,
    shares: Tensor | None = None,
) -> list[Tensor]:
    """μ_yᵀx and log Σ_{j≠y} exp(κ μ_jᵀx), each (N,); with `shares` (classes,), also Σ_j share_j μ_jᵀx.

    A label outside `weight` gives a cosine of 0.
    """
    device = directions.device.type
    product_dtype = directions.dtype
    if device != "meta" and torch.is_autocast_enabled(device) and product_dtype != torch.float64:
        product_dtype = torch.get_autocast_dtype(device)
    if device == "cpu":
        in_chunk, kept = _COMPILED_CPU_CHUNK if torch.compiler.is_compiling() else _CPU_CHUNK, _KEPT_COSINES
    else:
        in_chunk = kept = min(card_memory(directions.device) // _CARD_BYTES_A_COSINE, 1 << 30)
    faces, dim = directions.shape
    size = chunk_size or max(1024, in_chunk // max(faces, dim // 4, 1))
    keep = faces * len(weight) <= kept
    with _without_autocast(device):
        outputs = _TrueCosineAndRivals.apply(
            directions, weight, kappa, labels, shares, size, keep, product_dtype
        )
    return list(outputs if shares is not None else outputs[:2])


def _without_autocast(device: str) -> AbstractContextManager[Any]:
    return nullcontext() if device == "meta" else torch.autocast(device, enabled=False)


def _chunks(labels: Tensor, classes: int, size: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's rows; then, (1, N) each, a row of the chunk for every face and whether it is its class."""
    for start in range(0, classes, size):
        stop = min(start + size, classes)
        nearest = labels.clamp(start, stop - 1)
        yield slice(start, stop), (nearest - start)[None], (nearest == labels)[None]


def _cosines(directions: Tensor, weight: Tensor, inverse: Tensor) -> Tensor:
    """(classes, N)."""
    return (weight.to(directions.dtype) @ directions.T).to(inverse.dtype).mul_(inverse[:, None])


def _set_own(table: Tensor, rows: Tensor, is_own: Tensor, values: Tensor | float) -> Tensor:
    return table.scatter_(0, rows, torch.where(is_own, values, table.gather(0, rows)))


class _TrueCosineAndRivals(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        directions: Tensor,
        weight: Tensor,
        kappa: Tensor,
        labels: Tensor,
        shares: Tensor | None,
        size: int,
        keep: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor]:
        lowered = directions.to(dtype)
        # Filled in place: small blocks kept between the chunks' large ones would stop those being reused.
        inverse, kept = directions.new_empty(len(weight)), []
        others = directions.new_full(labels.shape, _EXCLUDED)
        shared = torch.zeros_like(others)
        for chunk, rows, is_own in _chunks(labels, len(weight), size):
            inverse[chunk] = inverse_norms(weight[chunk].to(directions.dtype))
            cosines = _cosines(lowered, weight[chunk], inverse[chunk])
            logits = _set_own(cosines * kappa, rows, is_own, _EXCLUDED)
            top = logits.amax(0)
            total = logits.sub_(top).clamp_(min=_SMALLEST_EXPONENT).exp_().sum(0)
            others = torch.logaddexp(others, total.log_().add_(top))
            if shares is not None:
                shared = shared + shares[chunk] @ cosines
            if keep:
                kept.append(cosines)
        # In full precision even under autocast: margins and the loss of a well-placed face depend on it.
        nearest = labels.clamp(0, len(weight) - 1)
        own = (directions * weight[nearest]).sum(1) * inverse[nearest] * (nearest == labels)
        ctx.save_for_backward(lowered, weight, kappa, labels, shares, inverse, others, shared, *kept)
        ctx.size = size
        return own, others, shared

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_own: Tensor, grad_others: Tensor, grad_shared: Tensor
    ) -> tuple[Tensor | None, ...]:
        directions, weight, kappa, labels, shares, inverse, others, shared, *kept = ctx.saved_tensors
        grad_directions = torch.zeros_like(directions, dtype=inverse.dtype)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        # ∂L/∂κ is Σ cosine × ∂L/∂cosine / κ, less the terms that κ has no part in.
        pull = torch.zeros_like(kappa) if shares is None else -(grad_shared * shared).sum()
        scale = grad_others * kappa
        with _without_autocast(weight.device.type):
            for index, (chunk, rows, is_own) in enumerate(_chunks(labels, len(weight), ctx.size)):
                block, block_inverse = weight[chunk], inverse[chunk, None]
                lowered = block.to(directions.dtype)
                cosines = kept[index] if kept else _cosines(directions, lowered, inverse[chunk])
                exponents = torch.addcmul(-others, cosines, kappa).clamp_(_SMALLEST_EXPONENT, 0)
                grad = _set_own(exponents.exp_().mul_(scale), rows, is_own, grad_own)  # ∂L/∂cosine
                if shares is not None:
                    grad.addcmul_(shares[chunk, None], grad_shared)
                radial = torch.linalg.vecdot(grad, cosines)[:, None]
                if ctx.needs_input_grad[2]:
                    pull += radial.sum() - (grad_own * cosines.gather(0, rows) * is_own).sum()
                grad = grad.mul_(block_inverse).to(directions.dtype)
                grad_directions += grad.T @ lowered
                if grad_weight is not None:
                    # Eq. 15: normalising w removes the gradient's part along w.
                    along = -radial * block_inverse.square()
                    if grad.dtype == weight.dtype and not torch.compiler.is_compiling():
                        torch.mm(grad, directions, out=grad_weight[chunk]).addcmul_(block, along)
                    else:
                        grad_weight[chunk] = torch.addcmul(grad @ directions, block, along)
        return grad_directions, grad_weight, pull / kappa, None, None, None, None, None
