"""The von Mises-Fisher distribution as a `torch.distributions.Distribution`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from vmffl.vmf.angle import sample_angle
from vmffl.vmf.normalizer import as_float_tensor, log_normalizer, mean_resultant_length
from vmffl.vmf.sphere import split_direction

_LENGTH_TOLERANCE = 1e-4  # How far from 1 a unit vector's length may be, unless its type is coarser.


class _Terms(NamedTuple):
    """The terms of the entropy and KL divergence. They are float64, since they nearly cancel at large κ."""

    kappa: Tensor
    log_constant: Tensor  # log C_d(κ)
    mean_length: Tensor  # A_d(κ)


class _UnitSphere(constraints.Constraint):
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        """Return whether each vector has unit length."""
        tolerance = max(_LENGTH_TOLERANCE, 2 * torch.finfo(value.dtype).eps)
        return (torch.linalg.vector_norm(value, dim=-1) - 1).abs() < tolerance

    def __repr__(self) -> str:
        return "UnitSphere()"


class VonMisesFisher(Distribution):
    """The von Mises-Fisher (vMF) distribution, with density C_d(κ) exp(κ μᵀx) on the unit sphere.

    It is a `torch.distributions.Distribution`. Sampling is reparameterised, so gradients flow to both μ and
    κ. `torch.distributions.kl_divergence` works between two vMF distributions of the same dimension.

    Args:
        loc: The mean direction μ, (..., d), with d ≥ 2. Each vector must have unit length.
        concentration: The concentration κ ≥ 0. It is broadcast against the leading dimensions of `loc`. A
            value of 0 gives the uniform distribution, and larger values concentrate it around μ.
        validate_args: Whether to check the parameters, and the values that are passed to `log_prob`. None
            uses PyTorch's global setting.

    Raises:
        ValueError: `loc` has fewer than 2 elements in its last dimension. With validation, also if it does
            not have unit length, or if `concentration` is negative.

    Example:
        >>> import torch
        >>> from vmffl.vmf import VonMisesFisher
        >>> distribution = VonMisesFisher(torch.tensor([0.0, 0.0, 1.0]), concentration=10.0)
        >>> distribution.rsample((5,)).shape
        torch.Size([5, 3])
        >>> round(distribution.log_prob(distribution.mode).item(), 3)
        0.465
    """

    arg_constraints = {"loc": _UnitSphere(), "concentration": constraints.nonnegative}  # noqa: RUF012
    support = _UnitSphere()
    has_rsample = True

    def __init__(self, loc: Tensor, concentration: Tensor | float, validate_args: bool | None = None) -> None:
        loc = as_float_tensor(loc)
        if loc.dim() < 1 or loc.shape[-1] < 2:
            raise ValueError(f"loc must have shape (..., d) with d ≥ 2, not {tuple(loc.shape)}")
        concentration = torch.as_tensor(concentration, dtype=loc.dtype, device=loc.device)
        batch_shape = torch.broadcast_shapes(loc.shape[:-1], concentration.shape)
        self.loc = loc.expand(*batch_shape, -1)
        self.concentration = concentration.expand(batch_shape)
        super().__init__(batch_shape, loc.shape[-1:], validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Distribution | None = None) -> "VonMisesFisher":
        """Broadcast the distribution to a larger batch shape, without copying its parameters.

        Args:
            batch_shape: The new batch shape.
            _instance: An instance to fill in, for a subclass that overrides this method. None creates one.

        Returns:
            A distribution with the new batch shape.
        """
        new = self._get_checked_instance(VonMisesFisher, _instance)
        new.loc = self.loc.expand(*batch_shape, -1)
        new.concentration = self.concentration.expand(tuple(batch_shape))
        super(VonMisesFisher, new).__init__(torch.Size(batch_shape), self.event_shape, validate_args=False)
        new._validate_args = self._validate_args
        return new

    @property
    def mode(self) -> Tensor:
        """The mean direction μ."""
        return self.loc

    @property
    def mean(self) -> Tensor:
        """The expected value A_d(κ) μ, which lies inside the sphere."""
        return self.loc * mean_resultant_length(self.concentration, self.event_shape[0]).unsqueeze(-1)

    def _terms(self) -> _Terms:
        kappa = self.concentration.double()
        dim = self.event_shape[0]
        return _Terms(kappa, log_normalizer(kappa, dim), mean_resultant_length(kappa, dim))

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the log density at points on the unit sphere.

        Args:
            value: The unit vectors, (..., d). The leading dimensions are broadcast against `batch_shape`.

        Returns:
            The log density with respect to the surface area of the sphere, (...).

        Raises:
            ValueError: Validation is on, and `value` has the wrong shape or does not have unit length.
        """
        if self._validate_args:
            self._validate_sample(value)
        kappa = self.concentration.double()
        at_mode = log_normalizer(kappa, self.event_shape[0]) + kappa
        return (at_mode - kappa * _versine(self.loc, value)).to(self.loc.dtype)

    def entropy(self) -> Tensor:
        """Compute the differential entropy, −log C_d(κ) − κ A_d(κ).

        Returns:
            The entropy in nats, of shape `batch_shape`.
        """
        terms = self._terms()
        return (-terms.log_constant - terms.kappa * terms.mean_length).to(self.loc.dtype)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw reparameterised samples, whose gradients with respect to μ and κ are unbiased.

        It uses the rejection sampler of Wood (1994). The gradient with respect to κ comes from implicit
        reparameterisation (Figurnov et al., 2018), and has no second derivative.

        Args:
            sample_shape: The shape of the samples to draw from each distribution in the batch.

        Returns:
            Unit vectors of shape `(*sample_shape, *batch_shape, d)`.
        """
        shape = self._extended_shape(torch.Size(sample_shape))
        loc = split_direction(self.loc)[0]
        angle = sample_angle(self.concentration.expand(shape[:-1]), shape[-1]).unsqueeze(-1)
        tangent = _sample_tangent(loc, shape)
        sample = angle.cos().to(loc.dtype) * loc + angle.sin().to(loc.dtype) * tangent
        return split_direction(sample)[0].to(self.loc.dtype)


def _sample_tangent(loc: Tensor, shape: torch.Size) -> Tensor:
    """Draw unit vectors uniformly from those that are perpendicular to `loc`."""
    noise = torch.randn(shape, dtype=loc.dtype, device=loc.device)
    if shape[-1] == 2:  # In a plane, projecting the noise would give gradients with no finite variance.
        side = noise[..., :1].sign()
        return side * torch.stack([-loc[..., 1], loc[..., 0]], dim=-1)
    perpendicular = noise - (noise * loc).sum(-1, keepdim=True) * loc
    return split_direction(perpendicular)[0]


def _versine(first: Tensor, second: Tensor) -> Tensor:
    """Return 1 − cos of unit vectors from their difference, which stays precise when they are close."""
    return (first - second).square().sum(-1).double() / 2


@register_kl(VonMisesFisher, VonMisesFisher)
def _kl(p: VonMisesFisher, q: VonMisesFisher) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ValueError(
            "the KL divergence needs two distributions of the same dimension, but they have the dimensions "
            f"{p.event_shape[0]} and {q.event_shape[0]}"
        )
    p_terms = p._terms()
    q_terms = q._terms()
    log_constant_ratio = p_terms.log_constant - q_terms.log_constant
    # This is κ_p − κ_q μ_pᵀμ_q.
    kappa_gap = p_terms.kappa - q_terms.kappa + q_terms.kappa * _versine(p.loc, q.loc)
    divergence = log_constant_ratio + p_terms.mean_length * kappa_gap
    return divergence.to(p.loc.dtype)
