"""The Bessel function I_ν in the forms that the vMF needs. All but one need float64 tensors.

With s = √(ν² + κ²), Debye's uniform expansion (DLMF §10.41) is

    log(I_ν(κ) / κ^ν) = s − ν log(ν + s) − ½ log(2πs) + log Σ_k u_k(ν/s) / ν^k.

It holds down to κ = 0, so there is no branch on κ, and its terms fall as ν^-k. It is used at an order
of at least 32, from which the stable downward recurrence reaches smaller ones.
"""

import math
from fractions import Fraction
from functools import cache

import torch
from torch import Tensor

_LOWEST_ORDER = 32
_TOLERANCE = 1e-16
_FACTORS_PER_LOG = 8  # A product of ratios is moved into its logarithm this often, before it can underflow.


@cache
def _debye_polynomial(k: int) -> tuple[Fraction, ...]:
    """Coefficients of u_k(p), lowest power first (DLMF 10.41.9)."""
    if k == 0:
        return (Fraction(1),)
    result = [Fraction(0)] * (3 * k + 1)
    for power, value in enumerate(_debye_polynomial(k - 1)):
        result[power + 1] += value * (Fraction(power, 2) + Fraction(1, 8 * (power + 1)))
        result[power + 3] -= value * (Fraction(power, 2) + Fraction(5, 8 * (power + 3)))
    return tuple(result)


@cache
def _series(order: float) -> tuple[tuple[float, ...], ...]:
    """Σ_k u_k(p) / ν^k as one polynomial in p, then its first two derivatives."""
    # On [0, 1], |u_k| is below 0.1 for k up to 12.
    terms = math.ceil(math.log(0.1 / _TOLERANCE) / math.log(order))
    total = [Fraction(0)] * (3 * terms - 2)
    for k in range(terms):
        for power, value in enumerate(_debye_polynomial(k)):
            total[power] += value / Fraction(order) ** k
    first = [power * value for power, value in enumerate(total)][1:]
    second = [power * value for power, value in enumerate(first)][1:]
    return tuple(tuple(map(float, polynomial)) for polynomial in (total, first, second))


def _horner(coefficients: tuple[float, ...], p: Tensor) -> Tensor:
    result = p * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result.add_(coefficient).mul_(p)
    return result.add_(coefficients[0])


def _raised(order: float) -> tuple[float, int]:
    """Return the order at which to use the expansion, and the recurrence steps from there to `order`."""
    steps = max(0, math.ceil(_LOWEST_ORDER - order))
    return order + steps, steps


def _debye_ratio(kappa: Tensor, order: float) -> Tensor:
    """I_{ν+1} / (κ I_ν): the expansion's derivative, over κ."""
    s = (kappa * kappa).add_(order**2).sqrt_()
    p = order / s
    series, slope, _ = _series(order)
    correction = _horner(slope, p).div_(_horner(series, p)).mul_(p).add_(0.5).div_(s).div_(s)
    return s.add_(order).reciprocal_().sub_(correction)


def log_scaled_bessel(kappa: Tensor, order: float) -> Tensor:
    """Return log(I_ν(κ) / κ^ν)."""
    top, steps = _raised(order)
    s = (kappa * kappa).add_(top**2).sqrt_()
    result = _horner(_series(top)[0], top / s).square_().div_(s).div_(2 * math.pi).log_().mul_(0.5)
    result.sub_((s + top).log_(), alpha=top).add_(s)
    if steps:
        square = kappa * kappa
        ratio = _debye_ratio(kappa, top)
        product = torch.ones_like(kappa)
        for step in range(steps):
            product.mul_(ratio.mul_(square).add_(2 * (top - step)).reciprocal_())
            if (step + 1) % _FACTORS_PER_LOG == 0 or step == steps - 1:
                result.sub_(product.log_())
                product.fill_(1)
    return result


def log_bessel_growth(kappa: Tensor, order: float) -> Tensor:
    """Return `log_scaled_bessel` at κ, less its value at 0, less κ. It is differentiable.

    Each term is written as its change since κ = 0, so that nothing large cancels, and float32 is enough.
    """
    top, steps = _raised(order)
    square = kappa * kappa
    s = (square + top**2).sqrt()
    rise = square / (s + top)  # s − ν
    p = top / s
    series, slope, _ = _series(top)
    result = -2 * top * kappa / (s + top + kappa)  # s − ν − κ
    result = result - top * (rise / (2 * top)).log1p() - (rise / top).log1p() / 2
    tail = _polynomial((0.0, *series[1:]), p)  # The series, less its first term, which is 1.
    result = result + ((tail - sum(series[1:])) / sum(series)).log1p()
    if steps:
        ratio = 1 / (s + top) - (0.5 + p * _polynomial(slope, p) / (1 + tail)) / s**2
        for step in range(steps):
            twice_order = 2 * (top - step)
            result = result + (square * ratio / twice_order).log1p()
            ratio = 1 / (twice_order + square * ratio)
    return result


def bessel_ratio(kappa: Tensor, order: float) -> Tensor:
    """Return I_{ν+1}(κ) / I_ν(κ)."""
    top, steps = _raised(order)
    square = kappa * kappa
    ratio = _debye_ratio(kappa, top)
    for step in range(steps):
        ratio.mul_(square).add_(2 * (top - step)).reciprocal_()
    return ratio.mul_(kappa)


def bessel_ratio_slope(kappa: Tensor, order: float) -> Tensor:
    """Return the derivative of `bessel_ratio`, itself differentiable.

    The textbook formula, 1 − A² − (2ν+1)A/κ, loses precision through cancellation at large κ.
    """
    top, steps = _raised(order)
    square = kappa * kappa
    s = (square + top**2).sqrt()
    p = top / s
    series, first, second = (_polynomial(coefficients, p) for coefficients in _series(top))
    growth = p * first / series
    growth_slope = growth + p * p * second / series - growth * growth  # by log p
    ratio = 1 / (s + top) - (0.5 + growth) / s**2
    slope = p / (s + top) + ((1 + 2 * growth + growth_slope) * square / s**2 - 0.5 - growth) / s**2
    for step in range(steps):
        twice_order = 2 * (top - step)
        ratio = 1 / (twice_order + square * ratio)
        slope = (twice_order - square * slope) * ratio * ratio
    return slope


def _polynomial(coefficients: tuple[float, ...], p: Tensor) -> Tensor:
    """`_horner` without writing in place, for autograd."""
    result = torch.zeros_like(p)
    for coefficient in reversed(coefficients):
        result = result * p + coefficient
    return result
