from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from vmffl.vmf.angle import sample_angle
from vmffl.vmf.normalizer import as_float_tensor, log_normalizer, mean_resultant_length
from vmffl.vmf.sphere import split_direction


class _UnitSphere(constraints.Constraint):
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        tolerance = max(1e-4, 2 * torch.finfo(value.dtype).eps)
        return (torch.linalg.vector_norm(value, dim=-1) - 1).abs() < tolerance

    def __repr__(self) -> str:
        return "UnitSphere()"


class VonMisesFisher(Distribution):
    """The density C_d(κ) exp(κ μᵀx) on the unit sphere.

    Args:
        loc: the mean direction μ, (..., d), of unit length.
        concentration: κ ≥ 0, broadcast against `loc` less its last dimension.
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
        new = self._get_checked_instance(VonMisesFisher, _instance)
        new.loc = self.loc.expand(*batch_shape, -1)
        new.concentration = self.concentration.expand(tuple(batch_shape))
        super(VonMisesFisher, new).__init__(torch.Size(batch_shape), self.event_shape, validate_args=False)
        new._validate_args = self._validate_args
        return new

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def mean(self) -> Tensor:
        """A_d(κ) μ, which lies inside the sphere."""
        return self.loc * mean_resultant_length(self.concentration, self.event_shape[0]).unsqueeze(-1)

    def _terms(self) -> tuple[Tensor, Tensor, Tensor]:
        """κ, log C_d(κ) and A_d(κ) in float64: log C and κ cancel almost wholly when κ is large."""
        kappa, dim = self.concentration.double(), self.event_shape[0]
        return kappa, log_normalizer(kappa, dim), mean_resultant_length(kappa, dim)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        kappa = self.concentration.double()
        at_mode = log_normalizer(kappa, self.event_shape[0]) + kappa
        return (at_mode - kappa * _versine(self.loc, value)).to(self.loc.dtype)

    def entropy(self) -> Tensor:
        kappa, log_constant, length = self._terms()
        return (-log_constant - kappa * length).to(self.loc.dtype)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Samples whose gradients, in μ and in κ, are unbiased."""
        shape = self._extended_shape(torch.Size(sample_shape))
        loc = split_direction(self.loc)[0]
        angle = sample_angle(self.concentration.expand(shape[:-1]), shape[-1]).unsqueeze(-1)
        tangent = torch.randn(shape, dtype=loc.dtype, device=loc.device)
        if shape[-1] == 2:  # projecting would give gradients without a variance
            tangent = tangent[..., :1].sign() * torch.stack([-loc[..., 1], loc[..., 0]], dim=-1)
        else:
            tangent = split_direction(tangent - (tangent * loc).sum(-1, keepdim=True) * loc)[0]
        sample = angle.cos().to(loc.dtype) * loc + angle.sin().to(loc.dtype) * tangent
        return split_direction(sample)[0].to(self.loc.dtype)


def _versine(first: Tensor, second: Tensor) -> Tensor:
    """1 − cos of unit vectors, from their difference, which keeps its digits when they are close."""
    return (first - second).square().sum(-1).double() / 2


@register_kl(VonMisesFisher, VonMisesFisher)
def _kl(p: VonMisesFisher, q: VonMisesFisher) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ValueError(f"the spheres differ: {p.event_shape[0]} and {q.event_shape[0]} dimensions")
    (p_kappa, p_log, p_length), (q_kappa, q_log, _) = p._terms(), q._terms()
    divergence = p_log - q_log + p_length * (p_kappa - q_kappa + q_kappa * _versine(p.loc, q.loc))
    return divergence.to(p.loc.dtype)
