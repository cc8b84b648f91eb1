"""What the two studies of label noise share: making wrong labels, the baselines and scoring the findings."""

from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vmffl import VMFMixtureLoss, register_loss
from vmffl.losses import Margin

SUB_CENTERS = 3
ANGLES = (55, 60, 65, 70, 75, 80)  # The second stage of sub-centers chooses among these. Deng et al. use 75°.
SIMILAR_CLASSES = 3


class Noise(NamedTuple):
    kind: Literal["swapped", "outside", "similar"]
    share: float

    def __str__(self) -> str:
        return f"{self.kind} {100 * self.share:.0f}" if self.share else "clean"


class Corrupted(NamedTuple):
    rows: np.ndarray  # Each example's row. The rows of the outside examples follow those of the clean set.
    labels: np.ndarray
    is_wrong: np.ndarray


def corrupt(labels: np.ndarray, noise: Noise, outside_count: int, embeddings: np.ndarray | None) -> Corrupted:
    """Make a random share of the labels wrong. The clean set's `embeddings` say which classes are similar."""
    random = np.random.default_rng(0)
    count = round(noise.share * len(labels))
    class_count = labels.max() + 1
    wrong = random.choice(len(labels), count, replace=False)
    rows = np.arange(len(labels))
    new_labels = labels.copy()
    if noise.kind == "swapped":
        new_labels[wrong] = (labels[wrong] + random.integers(1, class_count, count)) % class_count
    elif noise.kind == "outside":
        rows[wrong] = len(labels) + random.choice(outside_count, count, replace=False)
    else:
        means = np.stack([embeddings[labels == label].mean(0) for label in range(class_count)])
        means /= np.linalg.norm(means, axis=1, keepdims=True)
        nearest = np.argsort(-means @ means.T)[:, 1 : SIMILAR_CLASSES + 1]
        new_labels[wrong] = nearest[labels[wrong], random.integers(SIMILAR_CLASSES, size=count)]
    return Corrupted(rows, new_labels, np.isin(np.arange(len(labels)), wrong))


@register_loss("softmax_weighting")
class SoftmaxWeighting(VMFMixtureLoss):
    """The losses L of a batch, weighted by softmax(−0.2 L)."""

    def __init__(
        self, in_features: int, num_classes: int, kappa: float | None = None, margin: Margin | None = None
    ) -> None:
        super().__init__(in_features, num_classes, kappa, margin=margin, reduction="none")

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        losses = super().forward(features, labels)
        return (-0.2 * losses.detach()).softmax(0) @ losses


def sub_center_outliers(features: Tensor, labels: Tensor, weight: Tensor, angle: float) -> np.ndarray:
    """Flag the examples that lie beyond this angle from their class's most used sub-center.

    These are the examples that Deng et al. (2020) drop before they train again.
    """
    centers = F.normalize(weight).unflatten(0, (-1, SUB_CENTERS))
    cosines = torch.einsum("nd,nkd->nk", F.normalize(features), centers[labels])
    uses = torch.zeros(len(centers), SUB_CENTERS)
    uses.index_add_(0, labels, F.one_hot(cosines.argmax(1), SUB_CENTERS).float())
    with_dominant = cosines.gather(1, uses.argmax(1)[labels, None])[:, 0]
    return with_dominant.numpy() < np.cos(np.radians(angle))


def findings_row(noise: Noise, is_wrong: np.ndarray, rates: list[float], flags: list[np.ndarray]) -> str:
    """Return a table row with the means over the seeds of the rate, the findings, precision and recall."""
    found = np.sum(flags, axis=1)
    right = np.sum(np.array(flags) & is_wrong, axis=1)
    cells = [str(noise), f"{np.mean(rates):.3f}", f"{found.mean():.0f}", "", ""]
    if is_wrong.any():
        cells[3:] = f"{(right / found.clip(1)).mean():.3f}", f"{right.mean() / is_wrong.sum():.3f}"
    return f"| {' | '.join(cells)} |"


FINDINGS_HEADER = "| Labels | Estimated rate | Findings | Precision | Recall |\n|---|---|---|---|---|"
