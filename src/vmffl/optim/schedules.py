"""The share of the learning rate at a step, counted from 0."""

import math
from collections.abc import Iterable


def warming_up(step: int, warmup: float) -> float:
    return min(1, (step + 1) / warmup)


def cosine(step: int, warmup: float, total: int) -> float:
    return 0.5 * (1 + math.cos(math.pi * (step - warmup) / (total - warmup)))


def stepped(step: int, milestones: Iterable[float]) -> float:
    return 0.1 ** sum(step >= milestone for milestone in milestones)
