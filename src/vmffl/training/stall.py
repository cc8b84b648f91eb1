"""Warnings about a run that is too short or has stalled, with advice on what to change."""

import math

import numpy as np

from vmffl.losses.teacher import TEACHER_KAPPA
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData

JUDGED_STEPS = (100, 200, 300)  # A run is checked for a stall at these steps, however seldom it logs.
_SETTLING_STEPS = 100  # A run gets this long to start learning.
_FEWEST_STEPS = 300  # A shorter run from scratch is warned about.
_NEAR_CHANCE = 0.9  # A loss above this fraction of the chance loss is hardly better than guessing.
# Limits on the mean resultant length. During a warm-up, it can exceed 0.999 and still recover.
_ALIKE = 0.9
_COLLAPSED = 0.9999
_SAMPLED_TARGETS = 10_000


def chance_loss(labels: np.ndarray) -> float:
    """Return the loss of guessing identities by how many images they have, without looking at a face."""
    shares = np.bincount(labels) / len(labels)
    log_shares = np.log(shares.clip(min=1e-300))  # The floor avoids log 0 for a label without images.
    return float(-(shares * log_shares).sum())


def chance_loss_of_run(config: TrainConfig, data: TrainingData) -> float:
    """Return the loss of a run whose network gives the same feature for every face."""
    loss = chance_loss(data.train.labels) if data.uses_labels else 0
    if data.targets is not None:
        # The best such feature is the teacher's mean direction, whose mean cosine is the mean's length.
        sample = data.train.indices[:: len(data.train) // _SAMPLED_TARGETS + 1]
        best_cosine = float(np.linalg.norm(data.targets[sample].mean(axis=0)))
        loss += config.teacher.weight * TEACHER_KAPPA * (1 - best_cosine)
    return loss


def brevity_warning(config: TrainConfig, epoch_steps: int) -> str | None:
    """Return a warning if the epochs add up to too few steps, as they do on a very small data set."""
    optim = config.optim
    steps = optim.epochs * epoch_steps
    has_weights = config.init is not None or config.model.backbone.options().get("pretrained")
    is_from_scratch = config.stage == "confidence" or not has_weights
    if steps >= _FEWEST_STEPS or optim.max_steps or not is_from_scratch:
        return None
    factor = math.ceil(_FEWEST_STEPS / steps)
    changes = [f"optim.epochs={factor * optim.epochs}"]
    if optim.warmup_epochs:
        changes.append(f"optim.warmup_epochs={factor * optim.warmup_epochs:g}")
    if optim.schedule == "steps" and optim.milestones:
        # The milestones must move too, or the added epochs would have a learning rate of almost zero.
        milestones = ",".join(f"{factor * epoch:g}" for epoch in optim.milestones)
        changes.append(f'"optim.milestones=[{milestones}]"')
    return f"this run has only {steps} steps, which is too few to learn much. Try {' '.join(changes)}"


def stall_warning(
    config: TrainConfig, step: int, loss: float, chance: float, resultant_length: float, warmup: float = 0
) -> str | None:
    """Return a warning if, well past the start, all features point one way and the loss is near chance."""
    limit = _ALIKE if step >= warmup + _SETTLING_STEPS else _COLLAPSED
    if step < _SETTLING_STEPS or resultant_length < limit or loss < _NEAR_CHANCE * chance:
        return None
    changes = []
    if config.model.backbone.options().get("batch_norm") == "none" and config.init is None:
        changes.append(
            "batch norm on the feature (model.backbone.batch_norm=feature, the only difference between the "
            "recipes msceleb-stable and casia-stable and the paper's settings)"
        )
    if not warmup:
        changes.append("a warm-up (optim.warmup_steps=100)")
    changes.append(f"a lower learning rate (optim.lr={config.optim.lr / 10:g})")
    return (
        f"training has stalled: at step {step} the loss is {loss:.2f}, and chance level is {chance:.2f}. "
        "All features point in the same direction (mean resultant length "
        f"{resultant_length:.5f}). Start again with {', or '.join(changes)}"
    )
