"""A whole run: check everything, train, and write the model and its report."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vmffl.data.loading import keeping_random_state
from vmffl.devices.torch_internals import BatchNorm
from vmffl.errors import InputError, require_extra
from vmffl.model import FaceModel
from vmffl.model.runners import TorchRunner
from vmffl.model.tensor_file import read_tensors
from vmffl.optim.average import WeightAverage
from vmffl.training.batches import Batches
from vmffl.training.best import Best
from vmffl.training.calibration import calibrate
from vmffl.training.checkpoint import read_progress
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData, load_data
from vmffl.training.loop import Loop
from vmffl.training.objective import create_objective
from vmffl.training.report import write_report
from vmffl.training.run_folder import Record, RunFolder
from vmffl.training.stall import brevity_warning
from vmffl.training.start import resolved, starting_model
from vmffl.training.step import Stepper
from vmffl.training.validation import Validator, open_benchmarks
from vmffl.training.world import World

logger = logging.getLogger(__name__)


def train(
    config: TrainConfig,
    resume: bool = False,
    overwrite: bool = False,
    *,
    dataset: Any = None,
    on_record: Callable[[Record], object] | None = None,
) -> RunFolder:
    """Run `config`, alone or as one of `torchrun`'s processes. Raises RunStopped if it ends early.

    `dataset` is any map-style dataset of (picture, label), in place of `data.root`. `on_record` is called,
    in the first process, with each line of `metrics.jsonl` as a dict.
    """
    if resume and overwrite:
        raise InputError("choose one of --resume and --overwrite")
    if config.run.tensorboard:
        require_extra("tensorboard", "tensorboard")
    world, folder = World.from_environment(config.run.device), RunFolder(config.output, on_record)
    with ExitStack() as stack:
        stack.enter_context(world.configured())
        stack.enter_context(keeping_random_state([world.device.index] if world.device.type == "cuda" else []))
        config, start = resolved(config, has_dataset=dataset is not None)
        if world.is_first:
            stack.enter_context(folder.claimed(resume, overwrite))
            folder.refuse_as_input(config.data.list, config.data.include, config.data.exclude)
        torch.manual_seed(config.seed)
        progress = read_progress(folder.checkpoint, config) if resume and folder.checkpoint.exists() else None
        model = starting_model(config, start, world, resumes=progress is not None)
        with keeping_random_state():  # a dataset's transforms must not change the loss's first weights
            benchmarks = open_benchmarks(config)
            seen = model.trained_on if config.stage == "confidence" else None
            data = load_data(config.data, config.model.crop, str(world.device), seen, dataset, progress)
        model.trained_on = list(dict.fromkeys(model.trained_on + data.people))

        average = WeightAverage(model.encoder, config.optim.ema) if config.optim.ema else None
        result = (
            FaceModel(model.card, TorchRunner(average.network), model.trained_on, world.device)
            if average
            else model
        )
        validator = Validator(config, benchmarks, result, data, world)
        batches = Batches(data, config, world)
        stack.enter_context(world.joined())
        objective = create_objective(config, model, data, resumes=progress is not None)
        _check_passes(batches, objective)
        loop = Loop(
            config, data, batches, Stepper(objective, config, world), average, validator, folder, world
        )
        if world.any(progress is not None):
            loop.resume()
        elif resume:
            logger.warning(f"{folder.path} has no checkpoint yet: starting from the first step")
        if warning := brevity_warning(config, batches.sampler.steps_per_epoch):
            logger.warning(warning)
        if not world.is_first:
            loop.run()
            return folder
        is_finished = loop.step >= loop.last_step and _holds(folder.model, result)
        folder.begin(config, data.people, loop.step)
        if is_finished:
            logger.info(f"This run had finished: {folder.model} stays as it is")
            return folder
        try:
            loop.run()
            _finish(config, data, validator, folder, loop)
        finally:
            write_report(folder, config, data, validator.warnings + loop.warnings)
    return folder


def _holds(path: Path, model: FaceModel) -> bool:
    """Whether the file has these weights. It may since have been given a threshold."""
    if not path.exists():
        return False
    stored = read_tensors(path, "model")[0]
    return all(name in stored and stored[name].equal(p.cpu()) for name, p in model.encoder.named_parameters())


def _check_passes(batches: Batches, objective: nn.Module) -> None:
    layers = objective.train().modules()
    needed = 2 if any(isinstance(layer, BatchNorm) and layer.training for layer in layers) else 1
    if batches.smallest_pass < needed:
        raise InputError(
            f"a batch of {batches.sampler.batch_size} leaves a pass fewer than {needed} images when divided "
            "among the processes and optim.accumulate: raise optim.batch_size"
        )


def _finish(
    config: TrainConfig, data: TrainingData, validator: Validator, folder: RunFolder, loop: Loop
) -> None:
    if config.stage == "confidence":
        calibrate(validator.model, data)
        folder.log({"step": loop.step, **validator.benchmark_metrics()})
    if folder.model.exists() and read_tensors(folder.model, "model", header_only=True)[1].get("threshold"):
        logger.warning(f"the threshold in {folder.model} was for its earlier weights: store one again")
    validator.model.save(folder.model)
    folder.forget_previous()
    if (best := loop.best) is not None and best.value is None:
        logger.warning(f"{best.key} was never measurable, so there is no {folder.best.name}")
    elif best is not None:
        if warning := _harm_warning(best, folder):
            loop.warnings.append(warning)
            logger.warning(warning)
        logger.info(f"{folder.best} is the model of step {best.step}, with {best.key} {best.value:.4f}")


def _harm_warning(best: Best, folder: RunFolder) -> str | None:
    values = {r["step"]: r[best.key] for r in folder.records() if r.get(best.key) is not None}
    if 0 not in values:
        return None
    start, last = values[0], values[max(values)]
    if not best.metric.is_better(start, than=last):
        return None
    remark = ", which has the starting weights" if best.step == 0 else ""
    return (
        f"training made things worse: {best.key} went from {start:.4f} to {last:.4f}. "
        f"Use {folder.best.name}{remark}, not {folder.model.name}"
    )
