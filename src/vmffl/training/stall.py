"""Noticing a run that will not learn, or has stopped learning, and saying what to change."""

import math

import numpy as np

from vmffl.training.config import TrainConfig

_FIRST_JUDGED_STEP = 100
_FEWEST_STEPS = 300
_COLLAPSED = 0.9  # mean resultant length of a batch's features


def chance_loss(labels: np.ndarray) -> float:
    """The loss of guessing people by how many images they have, without looking at a face."""
    shares = np.bincount(labels) / len(labels)
    return float(-(shares * np.log(shares.clip(1e-300))).sum())


def brevity_warning(config: TrainConfig, epoch_steps: int) -> str | None:
    """A recipe's epochs are too few steps on a very small set."""
    steps = config.optim.epochs * epoch_steps
    has_weights = config.init is not None or config.model.backbone.options().get("pretrained")
    starts_afresh = config.stage == "confidence" or not has_weights
    if steps >= _FEWEST_STEPS or config.optim.max_steps or not starts_afresh:
        return None
    factor = math.ceil(_FEWEST_STEPS / steps)
    return (
        f"this run has only {steps} steps, too few to learn much: try "
        f"optim.epochs={factor * config.optim.epochs} "
        f"optim.warmup_epochs={factor * config.optim.warmup_epochs:g}"
    )


def stall_warning(
    config: TrainConfig, step: int, loss: float, chance: float, resultant_length: float
) -> str | None:
    """Stalled: well past the start, all features point one way and the loss is hardly better than chance."""
    if step < _FIRST_JUDGED_STEP or resultant_length < _COLLAPSED or loss < 0.9 * chance:
        return None
    changes = [f"a lower rate (optim.lr={config.optim.lr / 10:g})"]
    if not config.optim.warmup_epochs:
        changes[0] += " with warm-up (optim.warmup_epochs=1)"
    if config.model.backbone.options().get("batch_norm") == "none" and config.init is None:
        changes.insert(0, "batch norm on the feature (model.backbone.batch_norm=feature)")
    return (
        f"training has stalled: at step {step} the loss is {loss:.2f}, where guessing gives "
        f"{chance:.2f}, and all features point the same way (mean resultant length "
        f"{resultant_length:.3f}). Try {', or '.join(changes)}"
    )
