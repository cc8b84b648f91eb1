"""The training loop: steps, and between them logging, validation, checkpoints and stopping."""

import json
import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from vmffl.errors import Diverged, RunStopped
from vmffl.files import write_text
from vmffl.losses import VMFMixtureLoss
from vmffl.optim.average import WeightAverage
from vmffl.training.batches import Batches
from vmffl.training.best import Best
from vmffl.training.checkpoint import load_checkpoint, save_checkpoint
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.training.optimizer import rate_factor
from vmffl.training.run_folder import RunFolder
from vmffl.training.stall import JUDGED_STEPS, chance_loss, stall_warning
from vmffl.training.step import Stepper
from vmffl.training.validation import Validator
from vmffl.training.world import World

logger = logging.getLogger(__name__)
_MOST_BAD_STEPS = 20  # in a row; enough for an fp16 loss scale to find its level
_SECONDS_BETWEEN_LINES, _STEPS_BETWEEN_STOPS = 30, 100


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into a request to stop after this step. A second acts as usual."""
    requested = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def request(number: int, frame: object) -> None:
        requested.set()
        signal.signal(number, previous[number])

    previous: dict[int, Any] = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Loop:
    def __init__(
        self,
        config: TrainConfig,
        data: TrainingData,
        batches: Batches,
        stepper: Stepper,
        average: WeightAverage | None,
        validator: Validator,
        folder: RunFolder,
        world: World,
    ) -> None:
        self._config, self._data, self._batches = config, data, batches
        self._stepper, self._average = stepper, average
        self._validator, self._folder, self._world = validator, folder, world
        self._data_fingerprint, self._chance = data.fingerprint(), chance_loss(data.train.labels)
        self._epoch_steps = batches.sampler.steps_per_epoch
        planned = config.optim.epochs * self._epoch_steps
        self.last_step = min(planned, config.optim.max_steps or planned)
        self.step = self._saved_step = 0
        self.warnings: list[str] = []
        self.best = Best(validator.best_metric) if validator.best_metric else None
        self._losses: list[Tensor] = []
        self._seconds = 0.0  # spent on steps, over every start of this run
        self._since = self._last_line = time.monotonic()

    def resume(self) -> None:
        progress = load_checkpoint(
            self._folder.checkpoint, self._stepper, self._average, self._data_fingerprint
        )
        self.step = self._saved_step = progress["step"]
        self._seconds, self.warnings = progress["seconds"], progress["warnings"]
        if (
            self.best
            and (kept := progress.get("best"))
            and kept["key"] == self.best.key
            and self._folder.best.exists()
        ):
            self.best = Best(self.best.metric, kept["value"], kept["step"])

    def run(self) -> None:
        world = self._world
        logger.info(
            f"Training on {len(self._data.train):,} images of {len(self._data.people):,} people: "
            f"steps {self.step:,} to {self.last_step:,}, "
            f"on {world.size} × {world.device.type} in {str(self._stepper.dtype)[6:]}"
        )
        if self._config.validation.untrained and self.step == 0:
            self._validate()
        hidden = None if world.is_first else True
        self._bar = tqdm(
            desc="Training", total=self.last_step, initial=self.step, unit="step", disable=hidden
        )
        with (
            _stop_requests() as stop_requested,
            self._bar,
            closing(self._batches.steps(self.step, self.last_step)) as steps,
        ):
            self._since = time.monotonic()
            for passes in steps:
                # Seeded by step, so that sampled classes do not depend on where a run was resumed.
                torch.manual_seed(hash((self._config.seed, self.step, world.rank)))
                self._losses.append(self._stepper(passes, self._rate_factor(self.step)))
                if self._average is not None:
                    self._average.update(is_first=self.step == 0)
                self.step += 1
                self._bar.update()
                # Processes must agree to stop, and agreeing waits for the device.
                may_stop = world.size == 1 or self._every(
                    min(self._config.run.log_every, _STEPS_BETWEEN_STOPS)
                )
                self._between_steps(may_stop and world.any(stop_requested.is_set()))

    def _between_steps(self, asked_to_stop: bool) -> None:
        run, validation = self._config.run, self._config.validation
        is_last = self.step == self.last_step
        validating = is_last or self._every(
            validation.every_steps or validation.every_epochs * self._epoch_steps
        )
        ending = is_last or asked_to_stop
        # The best model's file must never be ahead of the checkpoint that says how good it is.
        is_due = (
            self._every(self._epoch_steps) or self._every(run.checkpoint_every) or (validating and self.best)
        )
        if not (validating or ending or is_due or self._every(run.log_every) or self.step in JUDGED_STEPS):
            return
        healthy = self._log()
        if ending and not healthy:
            raise self._diverged()
        if healthy and validating:
            self._validate()
        if healthy and (ending or is_due):
            self._save()
        if ending and not is_last:
            raise RunStopped(f"stopped at step {self.step} of {self.last_step}; go on with --resume")
        self._since = time.monotonic()

    def _every(self, steps: int) -> bool:
        return self.step % steps == 0

    def _rate_factor(self, step: int) -> float:
        return rate_factor(self._config.optim, step, self._epoch_steps)

    def _record(self, values: dict[str, float | None]) -> None:
        if self._world.is_first:
            self._folder.log({"step": self.step, "epoch": round(self.step / self._epoch_steps, 4), **values})

    def _log(self) -> bool:
        """Record the steps since the last call, and say whether the latest loss was finite."""
        losses = (self._world.sum(torch.stack(self._losses)) / self._world.size).cpu()
        loss, elapsed = float(losses[losses.isfinite()].mean()), time.monotonic() - self._since
        self._losses, self._seconds = [], self._seconds + elapsed
        speed, length = (
            len(losses) * self._batches.sampler.batch_size / elapsed,
            self._stepper.resultant_length(),
        )
        values = {"loss": loss, "lr": self._config.optim.lr * self._rate_factor(self.step - 1)}
        if isinstance(head := self._stepper.objective.first_loss, VMFMixtureLoss):
            values["kappa"] = head.kappa.item()
        self._record(
            {**values, "resultant_length": length, "images_per_second": speed, "seconds": self._seconds}
        )

        self._bar.set_postfix_str(f"loss {loss:.3f}, {speed:.0f} images/s", refresh=False)
        if self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            logger.info(f"step {self.step} of {self.last_step}: loss {loss:.3f}, {speed:.0f} images/s")
        if self._stepper.optimizer.counters["bad_steps"] >= _MOST_BAD_STEPS:
            raise self._diverged()
        warmup = self._config.optim.warmup(self._epoch_steps)
        warning = stall_warning(self._config, self.step, loss, self._chance, length, warmup)
        if warning and not self.warnings:
            self.warnings.append(warning)
            logger.warning(warning)
        return bool(losses[-1].isfinite())

    def _validate(self) -> None:
        if figures := self._validator(self._stepper.objective, resample=self.step == self.last_step):
            self._record(figures)
        if self._validator.draws:
            write_text(self._folder.bootstrap, json.dumps(self._validator.draws))
        if self.best and self._world.is_first and (best := self.best.after(figures, self.step)) != self.best:
            self.best = best
            self._validator.model.save(self._folder.best)

    def _save(self) -> None:
        progress = {
            "step": self.step,
            "seconds": self._seconds,
            "warnings": self.warnings,
            "best": self.best.stored() if self.best else None,
            "config": self._config.model_dump(mode="json"),
            "data": self._data_fingerprint,
            "left_out": self._data.left_out.tolist(),
        }
        if not save_checkpoint(self._folder.checkpoint, self._stepper, self._average, self._world, progress):
            raise self._diverged()
        self._saved_step = self.step

    def _diverged(self) -> Diverged:
        kept = (
            f"The checkpoint of step {self._saved_step} is kept"
            if self._saved_step
            else "No checkpoint was due yet"
        )
        advice = ", or run.precision=bf16 or fp32" if self._stepper.dtype == torch.float16 else ""
        return Diverged(
            f"the loss or the weights are not finite at step {self.step}. {kept}. "
            f"Start again with a lower optim.lr or with optim.warmup_steps{advice}"
        )
