"""Finding the factor on a classifier's logits that calibrates its probabilities (temperature scaling)."""

import math
from collections.abc import Callable

# If the classes are perfectly separated, the loss keeps falling as the scale grows. The search stops at
# this summed loss, where N examples have a mean error probability of 1 / (2N). One misclassified example
# alone costs at least log 2, which is more, so the limit changes the result in no other case.
_LOWEST_SUMMED_LOSS = 0.5
_GOLDEN_SHARE = (math.sqrt(5) - 1) / 2


def best_scale(
    summed_loss: Callable[[float], float], lowest: float, highest: float, precision: float = 1e-4
) -> float:
    """Return the maximum-likelihood scale from `lowest` to `highest`, by golden-section search.

    `summed_loss(scale)` is the cross-entropy summed over the examples, and `precision` is relative.
    """

    def loss_at(log_scale: float) -> float:
        return max(summed_loss(math.exp(log_scale)), _LOWEST_SUMMED_LOSS)

    low = math.log(lowest)
    high = math.log(highest)
    left = high - _GOLDEN_SHARE * (high - low)
    right = low + _GOLDEN_SHARE * (high - low)
    left_loss = loss_at(left)
    right_loss = loss_at(right)
    while high - low > precision:
        if left_loss <= right_loss:  # Of two equally good scales, the smaller is kept.
            high = right
            right, right_loss = left, left_loss
            left = high - _GOLDEN_SHARE * (high - low)
            left_loss = loss_at(left)
        else:
            low = left
            left, left_loss = right, right_loss
            right = low + _GOLDEN_SHARE * (high - low)
            right_loss = loss_at(right)
    return math.exp((low + high) / 2)
