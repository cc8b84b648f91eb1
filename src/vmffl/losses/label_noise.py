"""A mixture model of right and wrong labels, which is fitted by online EM while a network trains."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_MEMORY = 400  # The statistics are moving averages over about this many examples.
_CLASS_MEMORY = 10  # The same for the statistic of each class.
_FIRST_RATE = 0.2
_LOWEST_RATE = 0.005  # At a prior of 0 or 1, no evidence could change the estimate.
_HIGHEST_RATE = 0.9
_SMALLEST_SHARE = 1e-4  # Every example enters the statistics with at least this weight, so they stay defined.
_SMALLEST_VARIANCE = 1e-6
_TRUST_OF_LEARNED_CLASS = 0.1
_OFFSET_STRIDE = 104_729  # It is prime, so that `other_classes` goes through every offset.


class NoiseModel(nn.Module):
    """Two normal distributions of the cosine between a feature and the direction of its labelled class.

    A wrong label is no closer to its feature than any other class is. So the mean and the variance for wrong
    labels are measured on other classes, and only the mean for right labels and the rate are latent. Every
    cosine here is centred: the feature's mean cosine with all classes has been subtracted from it.
    """

    sums: Tensor
    class_trust: Tensor
    updates: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        # With r as the posterior of a right label, and c and o as the cosines with the labelled class and
        # with another one, these are decaying sums of 1, r, r c, r o and r o².
        self.register_buffer("sums", 1e-3 * torch.tensor([1, 1 - _FIRST_RATE, 0, 0, 0]))
        self.register_buffer("class_trust", torch.zeros(num_classes))  # The mean trust in a class's labels.
        self.register_buffer("updates", torch.tensor(0))

    @property
    def rate(self) -> Tensor:
        """The estimated share of wrong labels."""
        return 1 - self.sums[1] / self.sums[0]

    def log_odds(self, cosines: Tensor) -> Tensor:
        """Return the log odds that labels with these cosines are right."""
        sums = self.sums.to(cosines.dtype)
        right_mean, wrong_mean, wrong_square = sums[2:] / sums[1]
        # A variance of their own would be so small for right labels that it rejected every hard example.
        variance = (wrong_square - wrong_mean.square()).clamp_min(_SMALLEST_VARIANCE)
        slope = (right_mean - wrong_mean).clamp_min(0) / variance
        prior = self.rate.clamp(_LOWEST_RATE, _HIGHEST_RATE).logit()
        return slope * (cosines - (right_mean + wrong_mean) / 2) - prior

    def other_classes(self, labels: Tensor) -> Tensor:
        """Return a class other than each label. It changes with each update, and takes no random numbers."""
        num_classes = len(self.class_trust)
        offset = 1 + self.updates * _OFFSET_STRIDE % (num_classes - 1)
        return (labels + offset) % num_classes

    def forward(
        self,
        cosines: Tensor,
        other_cosines: Tensor,
        labels: Tensor,
        counted: Tensor,
        summed: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Learn from a batch, and return a weight from 0 to 1 for the loss of each example.

        Args:
            cosines: The cosine of each example with its labelled class, (N,).
            other_cosines: Its cosine with the class that `other_classes` gives, (N,).
            labels: The labels, (N,). Each must be a class, even if it is not counted.
            counted: False for the examples to ignore, (N,).
            summed: A function that adds up a tensor over the processes that have parts of the batch.
        """
        counted = counted & cosines.isfinite() & other_cosines.isfinite()  # fp16 overflows now and then.
        log_odds = self.log_odds(cosines)
        right = log_odds.sigmoid().clamp_min(_SMALLEST_SHARE)
        # Trust is more cautious than the posterior, because a wrong label does more harm than a right one
        # does good. It also falls more slowly, so that a hard example can still be learned.
        trust = torch.where(counted, (log_odds / 2 - 2).sigmoid(), 0)

        ones = torch.ones_like(right)
        moments = [ones, right, right * cosines, right * other_cosines, right * other_cosines.square()]
        sums = torch.where(counted, torch.stack(moments), 0).sum(1)
        by_class = ones.new_zeros(2, len(self.class_trust))
        by_class.index_add_(1, labels, torch.stack([ones * counted, trust]))
        totals = summed(torch.cat([sums, by_class.flatten()]))  # One exchange serves both.
        sums = totals[: len(sums)]
        class_counts, class_sums = totals[len(sums) :].view(2, -1)

        self.sums.copy_(self.sums * (-sums[0] / _MEMORY).exp() + sums)
        class_step = 1 - (-class_counts / _CLASS_MEMORY).exp()
        self.class_trust.add_(class_step * (class_sums / class_counts.clamp_min(1) - self.class_trust))
        self.updates.add_(1)

        # If all the labels of a class look wrong, its direction has not been learned yet, and with low
        # weights it never would be. On clean data, that can lose most of the rare classes.
        class_trust = self.class_trust[labels].clamp_min(_SMALLEST_SHARE)
        relative_trust = trust / class_trust
        unlearned_weight = 1 - class_trust / _TRUST_OF_LEARNED_CLASS
        return torch.maximum(relative_trust, unlearned_weight).clamp_max(1)
