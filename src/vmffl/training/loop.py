"""The training loop: steps, and between them logging, validation, checkpoints and stopping."""

import logging
import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from vmffl.data.loading import seed_all
from vmffl.devices.processes import StopRequests
from vmffl.devices.torch_internals import BatchNorm
from vmffl.errors import Diverged, InputError, RunStopped
from vmffl.losses import VMFMixtureLoss
from vmffl.losses.teacher import TEACHER_KAPPA
from vmffl.model.card import TeacherLink
from vmffl.training.checkpoint import Checkpoint, Progress, StoredBest
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.training.optimizer import rate_factor
from vmffl.training.run_folder import RunFolder, resume_advice
from vmffl.training.step import Batches, Stepper
from vmffl.training.validation import Best, MetricValues, Validator

logger = logging.getLogger(__name__)

_MOST_BAD_STEPS = 20  # In a row. This is enough for the fp16 loss scale to settle.
_SECONDS_BETWEEN_LINES = 30  # Between progress lines, where there is no progress bar.
_JUDGED_STEPS = (100, 200, 300)  # A run is checked for a stall at these steps, however seldom it logs.
_SETTLING_STEPS = 100  # A run gets this long to start learning.
_FEWEST_STEPS = 300  # A shorter run from scratch is warned about.
_NEAR_CHANCE = 0.9  # A loss above this fraction of the chance loss is hardly better than guessing.
# Limits on the mean resultant length. During a warm-up, it can exceed 0.999 and still recover.
_ALIKE = 0.9
_COLLAPSED = 0.9999
_SAMPLED_TARGETS = 10_000


@dataclass(frozen=True)
class Run:
    """What stays the same while a run trains."""

    config: TrainConfig
    data: TrainingData
    folder: RunFolder
    teacher: TeacherLink | None
    save_model: Callable[[Path], object]  # It writes the model with the weights that it has by then.


class Loop:
    """A run's steps from `step` to `last_step`. Every process has one."""

    def __init__(self, run: Run, stepper: Stepper, validator: Validator) -> None:
        self._run = run
        self._config = run.config
        self._stepper = stepper
        self._validator = validator
        self._team = stepper.team
        self._stop = StopRequests(stepper.team)
        self._batches = Batches(run.data, run.config, stepper.device, stepper.team)
        self._check_micro_batch_size()
        self._checkpoint = Checkpoint(run.folder.checkpoint, stepper)
        self._data_fingerprint = run.data.fingerprint()
        self._chance_loss = _chance_loss(run.config, run.data)

        self.epoch_steps = self._batches.sampler.steps_per_epoch
        self.step = 0  # The number of steps done.
        self.last_step = run.config.optim.epochs * self.epoch_steps
        if run.config.optim.max_steps is not None:
            self.last_step = min(self.last_step, run.config.optim.max_steps)
        self.warnings: list[str] = []
        self.is_validation_due = False  # For the present step.
        self._saved_step = 0
        self._unlogged_losses: list[Tensor] = []
        self._seconds = 0.0  # Spent on steps, over every start of this run.
        self._timing_since = time.monotonic()
        self._last_line_at = time.monotonic()

    def _check_micro_batch_size(self) -> None:
        layers = self._stepper.objective.train().modules()
        trains_batch_norm = any(isinstance(layer, BatchNorm) and layer.training for layer in layers)
        needed = 2 if trains_batch_norm else 1
        if self._batches.smallest_micro_batch < needed:
            raise InputError(
                f"a batch of {self._batches.sampler.batch_size} images is too small to divide among the "
                "processes and the gradient accumulation steps, because each forward pass needs at least "
                f"{needed}. Increase optim.batch_size, or reduce optim.accumulate"
            )

    def resume(self) -> None:
        """Restore the state of the run from the folder's checkpoint."""
        progress = self._checkpoint.restore(self._data_fingerprint)
        self.step = progress["step"]
        self._saved_step = progress["step"]
        self._seconds = progress["seconds"]
        self.warnings = progress["warnings"]
        self.is_validation_due = progress.get("is_validation_due", False)
        best = self._validator.best
        kept = progress.get("best")
        if best and kept and self._team.is_first and self._is_comparable(kept, best, progress):
            best.value = kept["value"]
            best.step = kept["step"]

    def _is_comparable(self, kept: StoredBest, best: Best, progress: Progress) -> bool:
        """Return whether the checkpoint's best value can be compared with the values that will follow."""
        path = self._run.folder.best
        if kept["key"] != best.metric.key or kept["value"] is None or not path.exists():
            return False
        before = progress["config"]
        now = self._config.model_dump(mode="json")
        has_same_benchmarks = before["validation"]["benchmarks"] == now["validation"]["benchmarks"]
        if has_same_benchmarks and before["data"] == now["data"]:
            return True
        # Files that have only moved give the same value again. Other images, pairs or scores do not.
        return self._validator.reproduces(path, kept["key"], kept["value"])

    def run(self) -> None:
        """Train to the last step. Raise RunStopped if asked to stop earlier, and Diverged on divergence."""
        dtype_name = str(self._stepper.dtype).removeprefix("torch.")
        logger.info(
            f"Training on {self._run.data.summary}: steps {self.step:,} to {self.last_step:,}, "
            f"on {self._team.size} × {self._stepper.device.type} in {dtype_name}"
        )
        with self._stop.listening():
            if self._config.validation.untrained and self.step == 0:
                self._validate()
            if self.is_validation_due:
                self._validate()
                self._save()
            self._run_steps()

    def _run_steps(self) -> None:
        hide_bar = None if self._team.is_first else True  # With None, tqdm shows it only on a terminal.
        self._bar = tqdm(
            desc="Training", total=self.last_step, initial=self.step, unit="step", disable=hide_bar
        )
        with self._bar, closing(self._batches.steps(self.step, self.last_step)) as steps:
            self._timing_since = time.monotonic()
            for micro_batches in steps:
                # The seed depends on the step, so that no random number depends on where a run was resumed.
                seed_all(hash((self._config.seed, self.step, self._team.rank)))
                factor = rate_factor(self._config.optim, self.step, self.epoch_steps)
                self._unlogged_losses.append(self._stepper(micro_batches, factor))
                self.step += 1
                self._bar.update()
                self._between_steps(self._stop.is_agreed())

    def _between_steps(self, asked_to_stop: bool) -> None:
        """Log, validate, save and stop, as far as each is due after this step."""
        run = self._config.run
        validation = self._config.validation
        is_last = self.step == self.last_step
        is_ending = is_last or asked_to_stop
        steps_between_validations = validation.every_steps or validation.every_epochs * self.epoch_steps
        should_validate = is_last or self._every(steps_between_validations)
        should_save = is_ending or self._every(self.epoch_steps) or self._every(run.checkpoint_every)
        should_log = (
            should_validate or should_save or self._every(run.log_every) or self.step in _JUDGED_STEPS
        )
        if not should_log:
            return

        is_finite = self._log()
        if is_ending and not is_finite:
            raise self._diverged()
        if is_finite and should_validate and self._validator.measures_anything:
            # A validation may take longer than a scheduler waits, so the steps are saved before it.
            self.is_validation_due = True
            self._save()
            self._validate()
            self._save()
        elif is_finite and should_save:
            self._save()
        if asked_to_stop:
            raise self._stopped()
        self._timing_since = time.monotonic()

    def _every(self, steps: int) -> bool:
        return self.step % steps == 0

    def _record(self, values: MetricValues) -> None:
        if self._team.is_first:
            epoch = round(self.step / self.epoch_steps, 4)
            self._run.folder.log({"step": self.step, "epoch": epoch, **values})

    def _log(self) -> bool:
        """Record and check the steps since the last call, and return whether the latest loss was finite."""
        optim = self._config.optim
        losses = (self._team.sum(torch.stack(self._unlogged_losses)) / self._team.size).cpu()
        self._unlogged_losses = []
        loss = float(losses[losses.isfinite()].mean())
        elapsed = time.monotonic() - self._timing_since  # Read only now that the device has caught up.
        self._seconds += elapsed
        speed = len(losses) * self._batches.sampler.batch_size / elapsed
        resultant_length = self._stepper.resultant_length()

        lr = optim.lr * rate_factor(optim, self.step - 1, self.epoch_steps)
        values: MetricValues = {"loss": loss, "lr": lr}
        first_loss = self._stepper.objective.first_loss
        if isinstance(first_loss, VMFMixtureLoss):
            values["kappa"] = first_loss.kappa.item()
        if estimators := self._stepper.objective.noise_estimators:
            values["noise_rate"] = statistics.mean(float(loss.noise_rate or 0) for loss in estimators)
        values |= {"resultant_length": resultant_length, "images_per_second": speed, "seconds": self._seconds}
        self._record(values)

        status = f"loss {loss:.3f}, {speed:.0f} images/s"
        self._bar.set_postfix_str(status, refresh=False)
        if self._bar.disable and time.monotonic() - self._last_line_at > _SECONDS_BETWEEN_LINES:
            self._last_line_at = time.monotonic()
            logger.info(f"step {self.step} of {self.last_step}: {status}")

        if self._stepper.optimizer.counters["bad_steps"] >= _MOST_BAD_STEPS:
            raise self._diverged()
        warmup = optim.warmup(self.epoch_steps)
        warning = stall_warning(self._config, self.step, loss, self._chance_loss, resultant_length, warmup)
        if warning and not self.warnings:
            self.warnings.append(warning)
            logger.warning(warning)
        return bool(losses[-1].isfinite())

    def _validate(self) -> None:
        """Measure the model, and write it if it is the best so far."""
        # Only the final metrics get bootstrap samples. A confidence run measures those after calibration.
        is_final = self.step == self.last_step and self._config.stage == "backbone"
        metrics = self._validator(self._stepper.objective, self._stop, resample=is_final)
        if metrics is None:
            raise self._stopped()
        self.is_validation_due = False
        if metrics:
            self._record(metrics)
        folder = self._run.folder
        folder.save_bootstrap(self._validator.draws)

        best = self._validator.best
        if best and self._team.is_first and best.is_beaten_by(metrics.get(best.metric.key)):
            if best.value is None:  # Any best model in the folder has not been compared with this one.
                folder.keep_earlier_best()
            self._run.save_model(folder.best)
            best.value = metrics[best.metric.key]
            best.step = self.step

    def _save(self) -> None:
        if self._checkpoint.has_diverged():
            raise self._diverged()
        best = self._validator.best
        teacher = self._run.teacher
        progress = Progress(
            step=self.step,
            seconds=self._seconds,
            warnings=self.warnings,
            best=StoredBest(key=best.metric.key, value=best.value, step=best.step) if best else None,
            is_validation_due=self.is_validation_due,
            config=self._config.model_dump(mode="json"),
            data=self._data_fingerprint,
            left_out=self._run.data.left_out.tolist(),
            teacher=teacher.model_dump(mode="json") if teacher else None,
        )
        self._checkpoint.save(progress)
        self._saved_step = self.step

    def _stopped(self) -> RunStopped:
        self._team.wait_for_all()  # A launcher may kill the first process as soon as another one ends.
        return RunStopped(f"stopped at step {self.step} of {self.last_step}; {resume_advice()}")

    def _diverged(self) -> Diverged:
        if self._saved_step > 0:
            kept = f"The checkpoint of step {self._saved_step} is kept"
        else:
            kept = "No checkpoint had been saved yet"
        advice = ", or set run.precision to bf16 or fp32" if self._stepper.dtype == torch.float16 else ""
        return Diverged(
            f"training has diverged: the loss or the weights are not finite at step {self.step}. {kept}. "
            f"Start again with a lower learning rate (optim.lr) or a warm-up (optim.warmup_steps){advice}"
        )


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
            "batch norm on the feature (model.backbone.batch_norm=feature, as in msceleb and casia)"
        )
    if not warmup:
        changes.append("a warm-up (optim.warmup_steps=100)")
    changes.append(f"a lower learning rate (optim.lr={config.optim.lr / 10:g})")
    return (
        f"training has stalled: at step {step} the loss is {loss:.2f}, and chance level is {chance:.2f}. "
        "All features point in the same direction (mean resultant length "
        f"{resultant_length:.5f}). Start again with {', or '.join(changes)}"
    )


def _chance_loss(config: TrainConfig, data: TrainingData) -> float:
    """Return the loss of a run whose network gives the same feature for every face."""
    loss = 0.0
    if data.uses_labels:  # The best guess is then by how many images each identity has.
        shares = np.bincount(data.train.labels) / len(data.train)
        log_shares = np.log(shares.clip(min=1e-300))  # The floor avoids log 0 for a label without images.
        loss -= float((shares * log_shares).sum())
    if data.targets is not None:
        # The best such feature is the teacher's mean direction, whose mean cosine is the mean's length.
        sample = data.train.indices[:: len(data.train) // _SAMPLED_TARGETS + 1]
        best_cosine = float(np.linalg.norm(data.targets[sample].mean(axis=0)))
        loss += config.teacher.weight * TEACHER_KAPPA * (1 - best_cosine)
    return loss
