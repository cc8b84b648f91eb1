"""The von Mises-Fisher distribution in `torch.distributions`, and comparing and fusing two or more."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributions import Distribution, constraints, register_kl

from vmffl.devices.hardware import narrowed, widened
from vmffl.vmf.normalizer import as_float_tensor, log_normalizer, mean_resultant_length
from vmffl.vmf.sphere import split_direction

# Wood's proposal is accepted with probability above 0.65, so all rounds fail once in 10^16 samples.
# With a fixed number of rounds, the host need not wait for a GPU after each one.
_ROUNDS = 36
# The gradient is a Gauss-Legendre sum with this many points, over this many widths of the density.
_QUADRATURE_POINTS = 48
_TAIL_WIDTHS = 12
_LENGTH_TOLERANCE = 1e-4  # How far from 1 a unit vector's length may be, unless its type is coarser.
_SMALLEST_SQUARED_KAPPA = 1e-200  # This floor keeps the gradient finite for opposite faces.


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

    def _terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return κ, log C_d(κ) and A_d(κ) in float64, since they nearly cancel at large κ."""
        kappa = widened(self.concentration)
        dim = self.event_shape[0]
        return kappa, log_normalizer(kappa, dim), mean_resultant_length(kappa, dim)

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
        kappa = widened(self.concentration)
        at_mode = log_normalizer(kappa, self.event_shape[0]) + kappa
        return narrowed(at_mode - kappa * _versine(self.loc, value), self.loc)

    def entropy(self) -> Tensor:
        """Compute the differential entropy, −log C_d(κ) − κ A_d(κ).

        Returns:
            The entropy in nats, of shape `batch_shape`.
        """
        kappa, log_constant, mean_length = self._terms()
        return narrowed(-log_constant - kappa * mean_length, self.loc)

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
        kappa = widened(self.concentration).expand(shape[:-1]).contiguous()
        angle = _Angle.apply(kappa, shape[-1]).unsqueeze(-1)
        tangent = _sample_tangent(loc, shape)
        sample = narrowed(angle.cos(), loc) * loc + narrowed(angle.sin(), loc) * tangent
        return split_direction(sample)[0].to(self.loc.dtype)


def _versine(first: Tensor, second: Tensor) -> Tensor:
    """Return 1 − cos of unit vectors from their difference, which stays precise when they are close."""
    return widened((first - second).square().sum(-1)) / 2


@register_kl(VonMisesFisher, VonMisesFisher)
def _kl(p: VonMisesFisher, q: VonMisesFisher) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ValueError(
            "the KL divergence needs two distributions of the same dimension, but they have the dimensions "
            f"{p.event_shape[0]} and {q.event_shape[0]}"
        )
    p_kappa, p_log_constant, p_mean_length = p._terms()
    q_kappa, q_log_constant, _ = q._terms()
    kappa_gap = p_kappa - q_kappa + q_kappa * _versine(p.loc, q.loc)  # This is κ_p − κ_q μ_pᵀμ_q.
    return narrowed(p_log_constant - q_log_constant + p_mean_length * kappa_gap, p.loc)


def mutual_likelihood_score(
    mu1: Tensor, kappa1: Tensor | float, mu2: Tensor, kappa2: Tensor | float, radius: float = 64
) -> Tensor:
    """Compute the mutual likelihood score (MLS) of two faces that are vMF distributions.

    The score is the log-likelihood that both faces have the same true embedding ("Hypersphere Face
    Uncertainty Learning", appendix D)::

        log C_d(κ₁) + log C_d(κ₂) − log C_d(‖κ₁μ₁ + κ₂μ₂‖) − d log r

    A higher score means a better match. The arguments are broadcast, so
    `mu1[:, None], kappa1[:, None], mu2, kappa2` scores all pairs.

    Args:
        mu1: The mean directions of the first faces, (..., d), of unit length.
        kappa1: Their concentrations, (...).
        mu2: The mean directions of the second faces, (..., d), of unit length.
        kappa2: Their concentrations, (...).
        radius: The radius r of the sphere. It only adds a constant to every score.

    Returns:
        The scores, (...). They are float64 if the device has that type, because typical scores lie near
        −1,000, where float32 would round close ones to the same value.

    Raises:
        ValueError: `mu1` and `mu2` have different dimensions d.

    Example:
        >>> import torch
        >>> from vmffl.vmf import mutual_likelihood_score
        >>> mu, kappa = torch.eye(128)[:3], torch.full((3,), 200.0)
        >>> scores = mutual_likelihood_score(mu[:, None], kappa[:, None], mu, kappa)
        >>> scores.shape, scores.argmax(1).tolist()
        (torch.Size([3, 3]), [0, 1, 2])
    """
    mu1 = torch.as_tensor(mu1)
    mu2 = torch.as_tensor(mu2)
    if mu1.shape[-1] != mu2.shape[-1]:
        raise ValueError(f"mu1 has {mu1.shape[-1]} dimensions and mu2 has {mu2.shape[-1]}")
    cosine = torch.einsum("...d,...d->...", widened(mu1), widened(mu2))
    score = mutual_likelihood_from_cosine(cosine, kappa1, kappa2, mu1.shape[-1], radius)
    return _on_device(score, mu1.device)


def mutual_likelihood_from_cosine(
    cosine: Tensor, kappa1: Tensor | float, kappa2: Tensor | float, dim: int, radius: float = 64
) -> Tensor:
    """Compute `mutual_likelihood_score` from the cosines of the mean directions.

    Use it when one matrix product has already given the cosines of many pairs. The first three arguments are
    broadcast.

    Args:
        cosine: The cosine μ₁ᵀμ₂ of each pair, (...).
        kappa1: The concentration of the first face of each pair, (...).
        kappa2: The concentration of the second face of each pair, (...).
        dim: The embedding dimension d.
        radius: The radius r of the sphere. It only adds the constant −d log r to every score.

    Returns:
        The scores, (...), in float64 if the device has that type.

    Raises:
        ValueError: `dim` is below 2.
    """
    wide = widened(cosine)
    first, second = (_like(kappa, wide) for kappa in (kappa1, kappa2))
    # The product of the two densities has the concentration ‖κ₁μ₁ + κ₂μ₂‖.
    squared_joint_kappa = (first - second).square() + 2 * first * second * (1 + wide)
    joint_kappa = squared_joint_kappa.clamp_min(_SMALLEST_SQUARED_KAPPA).sqrt()
    separate = log_normalizer(first, dim) + log_normalizer(second, dim)
    return _on_device(separate - log_normalizer(joint_kappa, dim) - dim * math.log(radius), cosine.device)


def _like(kappa: Tensor | float, wide: Tensor) -> Tensor:
    if isinstance(kappa, Tensor):
        return kappa.to(wide.device).double()
    return torch.as_tensor(kappa, dtype=torch.float64, device=wide.device)


def _on_device(score: Tensor, device: torch.device) -> Tensor:
    """A score that had to be computed on the CPU returns to its device in float32."""
    return score if score.device == device else score.float().to(device)


def fuse(mu: Tensor, kappa: Tensor) -> tuple[Tensor, Tensor]:
    """Fuse several observations of one identity into one vMF distribution.

    The result satisfies κμ = Σ κ_i μ_i ("Hypersphere Face Uncertainty Learning", appendix C), so an
    observation with a higher concentration has more weight. The result can be fused again with further
    observations, and their order does not matter.

    Args:
        mu: The mean directions of the n observations, (..., n, d), of unit length.
        kappa: Their concentrations, (..., n).

    Returns:
        The fused mean direction, (..., d), and its concentration, (...). Observations that cancel exactly
        give κ = 0 and the direction of the first one.

    Raises:
        ValueError: The shapes do not match, or n is 0.

    Example:
        >>> import torch
        >>> from vmffl.vmf import fuse
        >>> mu, kappa = fuse(torch.tensor([[1.0, 0.0], [0.0, 1.0]]), torch.tensor([30.0, 40.0]))
        >>> [round(value, 2) for value in mu.tolist()], round(kappa.item(), 2)
        ([0.6, 0.8], 50.0)
    """
    mu = torch.as_tensor(mu)
    kappa = torch.as_tensor(kappa)
    if mu.dim() < 2 or mu.shape[:-1] != kappa.shape or mu.shape[-2] == 0:
        raise ValueError(
            f"mu and kappa must have the shapes (..., n, d) and (..., n) with n ≥ 1, "
            f"not {tuple(mu.shape)} and {tuple(kappa.shape)}"
        )
    weighted_sum = (widened(kappa).unsqueeze(-1) * widened(mu)).sum(-2)
    direction, length = split_direction(weighted_sum)
    length = length.to(torch.promote_types(mu.dtype, torch.float32)).to(mu.device)
    return torch.where(length.unsqueeze(-1) > 0, narrowed(direction, mu), mu[..., 0, :]), length


def _sample_tangent(loc: Tensor, shape: torch.Size) -> Tensor:
    """Draw unit vectors uniformly from those that are perpendicular to `loc`."""
    noise = torch.randn(shape, dtype=loc.dtype, device=loc.device)
    if shape[-1] == 2:  # In a plane, projecting the noise would give gradients with no finite variance.
        side = noise[..., :1].sign()
        return side * torch.stack([-loc[..., 1], loc[..., 0]], dim=-1)
    perpendicular = noise - (noise * loc).sum(-1, keepdim=True) * loc
    return split_direction(perpendicular)[0]


class _Angle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kappa: Tensor, dim: int) -> Tensor:
        """Draw the angles."""
        angle = _draw(kappa, dim)
        ctx.save_for_backward(angle, kappa)
        ctx.dim = dim
        return angle

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """Return the gradient of κ, by implicit reparameterisation."""
        angle, kappa = ctx.saved_tensors
        return grad * _slope(angle, kappa, ctx.dim), None


def _draw(kappa: Tensor, dim: int) -> Tensor:
    """Run Wood's (1994) rejection sampler, in terms of 1 − cos θ so that a large κ loses no digits."""
    m = dim - 1
    b = m / (2 * kappa + (4 * kappa**2 + m**2).sqrt())
    gamma = torch.distributions.Gamma(
        torch.full_like(kappa, m / 2), torch.ones_like(kappa), validate_args=False
    )
    angle = torch.zeros_like(kappa)
    accepted = torch.zeros_like(kappa, dtype=torch.bool)
    for _ in range(_ROUNDS):
        first, second = gamma.sample((2,))
        z = first / (first + second)  # Beta(m/2, m/2)
        denominator = 1 - z + b * z
        log_acceptance = 2 * kappa * b * (1 / (1 + b) - z / denominator)
        log_acceptance = log_acceptance + m * ((1 + b) / (2 * denominator)).log()
        # An element takes each round's proposal until one has been accepted.
        angle = torch.where(accepted, angle, 2 * torch.atan2((b * z).sqrt(), (1 - z).sqrt()))
        accepted |= torch.rand_like(kappa).log() <= log_acceptance
        if kappa.is_cpu and accepted.all():
            break
    return angle


def _slope(angle: Tensor, kappa: Tensor, dim: int) -> Tensor:
    """Return dθ/dκ at a fixed quantile (Figurnov et al., 2018): −∫₀^θ (cos t − A) p(t) dt / p(θ).

    The integral over all angles is zero, so it is taken over the tail on θ's side of the mean,
    where the integrand has one sign and dies away within a few widths of the density.
    """
    mean_cosine = mean_resultant_length(kappa, dim)
    reach = _TAIL_WIDTHS / (kappa + dim).sqrt()
    # The tail runs from θ to θ + span: towards 0 if θ is nearer to the mode than the mean is, or else to π.
    span = torch.where(
        angle.cos() > mean_cosine, -torch.minimum(reach, angle), torch.minimum(reach, math.pi - angle)
    )
    total = torch.zeros_like(angle)
    for node, weight in _quadrature():
        t = angle + node * span
        # This is log p(t) − log p(θ), with cos t − cos θ written as a product of sines.
        log_density_ratio = -2 * kappa * ((t + angle) / 2).sin() * (node * span / 2).sin()
        if dim > 2:
            log_density_ratio += (dim - 2) * (t.sin() / angle.sin()).log()
        total += weight * (t.cos() - mean_cosine) * log_density_ratio.exp()
    return torch.where(span == 0, 0, total * span)


@cache
def _quadrature() -> list[tuple[float, float]]:
    """Return the Gauss-Legendre nodes and weights for the interval [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_POINTS)
    return list(zip(((nodes + 1) / 2).tolist(), (weights / 2).tolist(), strict=True))
