"""Learning rate schedules. Each returns the factor for the learning rate at a step, counted from 0."""

import math
from collections.abc import Iterable

_FACTOR_PER_MILESTONE = 0.1


def warming_up(step: int, warmup: float) -> float:
    """Return a factor that rises linearly to 1 over `warmup` steps."""
    return min(1, (step + 1) / warmup)


def cosine(step: int, warmup: float, total: int) -> float:
    """Return a factor that falls along a half cosine, from 1 at step `warmup` to 0 at step `total`."""
    angle = math.pi * (step - warmup) / (total - warmup)
    return 0.5 * (1 + math.cos(angle))


def linear(step: int, warmup: float, total: int) -> float:
    """Return a factor that falls in a straight line, from 1 at step `warmup` to 0 at step `total`."""
    return 1 - (step - warmup) / (total - warmup)


def stepped(step: int, milestones: Iterable[float]) -> float:
    """Return a factor that starts at 1 and falls to a tenth at each milestone, which is given in steps."""
    passed = [milestone for milestone in milestones if step >= milestone]
    return _FACTOR_PER_MILESTONE ** len(passed)
