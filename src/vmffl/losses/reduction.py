"""Reducing all classes to the few numbers that the vMF mixture loss needs for each face."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vmffl.losses.fused import EXCLUDED_LOGIT, fused_terms, inverse_norms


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
    cosines = F.linear(directions, weight) * inverse_norms(weight)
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
    others_logsumexp = logits.masked_fill(is_true, EXCLUDED_LOGIT).logsumexp(1)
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
    """Give the result of `reduce_plain` from the unit features (N, d), one chunk of classes at a time."""
    smoothing_weights = None
    if has_smoothing:
        smoothing_weights = _smoothing_weights(classes.class_weight, len(classes.weight), like=directions)
    terms = fused_terms(
        directions, classes.weight, kappa, labels, chunk_size, smoothing_weights, classes.log_prior
    )
    smoothing = None
    if smoothing_weights is not None:
        smoothing = _smoothing_sums(terms.cosine_sum, smoothing_weights, classes.log_prior)
    return ReducedClasses(terms.true_cosine, terms.others_logsumexp, smoothing)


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
