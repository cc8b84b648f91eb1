"""A whole run: check everything, train, and write the model and its report."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from torch import nn

from vmffl.calibration.ratio import FEWEST_IDENTITIES
from vmffl.data.loading import keeping_random_state, seed_all
from vmffl.devices.torch_internals import BatchNorm
from vmffl.errors import InputError, require_extra
from vmffl.model import FaceModel
from vmffl.model.encoder import Encoder
from vmffl.model.files import read_tensors
from vmffl.model.runners import TorchRunner
from vmffl.training.best import Best
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData, load_data
from vmffl.training.loop import Loop, brevity_warning
from vmffl.training.models import (
    add_ratio,
    calibrate,
    check_frozen_backbone,
    load_teacher,
    make_student,
    model_to_write,
    resolve_config,
    starting_model,
    with_teachers_dimension,
)
from vmffl.training.objective import create_objective
from vmffl.training.optimizer import WeightAverage
from vmffl.training.progress import check_teacher, read_progress, replaces_first_weights
from vmffl.training.report import write_report
from vmffl.training.run_folder import Record, RunFolder, values_by_step
from vmffl.training.step import Batches, Stepper
from vmffl.training.validation import Validator, open_benchmarks
from vmffl.training.world import World

logger = logging.getLogger(__name__)


def train(
    config: TrainConfig,
    resume: bool = False,
    overwrite: bool = False,
    *,
    dataset: object = None,
    on_record: Callable[[Record], object] | None = None,
) -> RunFolder:
    """Train a model or a confidence head, and write it to the run's folder, `config.output`.

    The config, the data and the validation benchmarks are checked before the first step. For distributed
    training, call this function in every process that `torchrun` starts. Only the first process writes to
    the run's folder.

    Args:
        config: The training config, usually from `load_config`.
        resume: Whether to continue from the checkpoint in the run's folder. If the run has no checkpoint yet,
            it starts from the first step. The config may differ from the checkpoint's only in `run`,
            `validation`, `data.cache`, `data.workers`, `loss.shard`, `optim.accumulate`, `optim.epochs`,
            `optim.max_steps` and the paths of files.
        overwrite: Whether to replace the run that is already in the folder.
        dataset: A map-style dataset of (image, label) pairs, which replaces `data.root` and `data.list`. An
            image is a PIL image, a path, or an array or tensor that is not normalised. A label is an integer
            or a name. With `loss.name: none`, the items may be images without labels. With None, the images
            come from `data.root`.
        on_record: A function that is called with each line of `metrics.jsonl` as a dict, in the first process
            only. Use it to send the metrics to your own logger.

    Returns:
        The run's folder. Its attributes `path`, `model`, `best`, `checkpoint`, `config`, `metrics` and
        `report` are the paths of the folder and its files. Its method `records()` returns the lines of
        `metrics.jsonl` as dicts.

    Raises:
        InputError: If the config or the data cannot be used, the checkpoint does not match them, both
            `resume` and `overwrite` are set, another run is using the folder, or the folder is not empty and
            neither option is set.
        RunStopped: If the run ends early because it receives Ctrl-C or SIGTERM, the loss or the weights
            diverge, or another process of the job ends.

    Example:
        Train a very small network for two steps, on whole images that are resized without face detection:

        >>> from vmffl.training import load_config, train
        >>> overrides = [
        ...     "data.root=photos",
        ...     "model.crop={template: resize, size: [32, 32]}",
        ...     "model.backbone.width=4",
        ...     "optim.max_steps=2",
        ... ]
        >>> run = train(load_config("small-data", overrides))
        >>> run.model.name, run.model.exists()
        ('model.safetensors', True)
        >>> run.records()[-1]["step"]
        2
    """
    if resume and overwrite:
        raise InputError("--resume and --overwrite cannot be used together. Choose one of them")
    if config.run.tensorboard:
        require_extra("tensorboard", "tensorboard")
    world = World.from_environment(config.run.device)
    folder = RunFolder(config.output, on_record)
    gpus = [world.device.index] if world.device.type == "cuda" else []
    with ExitStack() as stack:
        stack.enter_context(world.configured())
        stack.enter_context(keeping_random_state(gpus))
        config, start = resolve_config(config, has_dataset=dataset is not None)
        teacher = load_teacher(config, world.device)
        config = with_teachers_dimension(config, teacher)
        if world.is_first:
            stack.enter_context(folder.claimed(resume, overwrite))
            folder.refuse_as_input(config.data.list, config.data.include, config.data.exclude)

        # The model and the data.
        seed_all(config.seed)
        has_checkpoint = resume and folder.checkpoint.exists()
        progress = read_progress(folder.checkpoint, config) if has_checkpoint else None
        if progress is not None:
            check_teacher(progress, teacher, folder.checkpoint)
        model = starting_model(config, start, world, resumes=replaces_first_weights(progress, config))
        link = None if teacher is None else make_student(model, teacher, config)
        with keeping_random_state():  # A dataset's transforms must not change the loss's initial weights.
            benchmarks = open_benchmarks(config)
            seen = model.trained_on if config.stage == "confidence" else None
            data = load_data(
                config.data,
                config.model.crop,
                str(world.device),
                seen,
                dataset,
                progress,
                teacher=teacher,
                uses_labels=config.loss.uses_labels,
            )
        del teacher  # Its embeddings are all that the run needs, so its memory is freed.
        model.trained_on = list(dict.fromkeys(model.trained_on + data.people))

        # The parts of the loop.
        average = WeightAverage(model.encoder, config.optim.ema) if config.optim.ema else None
        validator = Validator(config, benchmarks, _model_to_save(model, average, world), data, world)
        batches = Batches(data, config, world)
        stack.enter_context(world.joined())
        objective = create_objective(config, model, data, resumes=has_checkpoint)
        _check_micro_batch_size(batches, objective)
        stepper = Stepper(objective, config, world)
        loop = Loop(config, data, batches, stepper, average, validator, folder, world, start, link)

        if world.any(has_checkpoint):
            loop.resume()
            check_frozen_backbone(config, model, start)
        elif resume:
            logger.warning(f"{folder.path} has no checkpoint yet, so training starts from the first step")
        if warning := brevity_warning(config, batches.sampler.steps_per_epoch):
            logger.warning(warning)
        if world.is_first:
            _run_and_write(config, data, validator, folder, loop, start)
        else:
            loop.run()
    return folder


def _model_to_save(model: FaceModel, average: WeightAverage[Encoder] | None, world: World) -> FaceModel:
    """Return the model that is validated and saved: the moving average, if the run keeps one."""
    if average is None:
        return model
    return FaceModel(model.card, TorchRunner(average.network), model.trained_on, world.device)


def _check_micro_batch_size(batches: Batches, objective: nn.Module) -> None:
    layers = objective.train().modules()
    trains_batch_norm = any(isinstance(layer, BatchNorm) and layer.training for layer in layers)
    needed = 2 if trains_batch_norm else 1
    if batches.smallest_micro_batch < needed:
        raise InputError(
            f"a batch of {batches.sampler.batch_size} images is too small to divide among the processes and "
            f"the gradient accumulation steps, because each forward pass needs at least {needed}. "
            "Increase optim.batch_size, or reduce optim.accumulate"
        )


def _run_and_write(
    config: TrainConfig,
    data: TrainingData,
    validator: Validator,
    folder: RunFolder,
    loop: Loop,
    start: FaceModel | None,
) -> None:
    """Run the loop in the first process, which alone writes to the run's folder."""
    has_no_work = loop.step >= loop.last_step and not loop.is_validation_due
    is_finished = has_no_work and _has_same_weights(folder.model, validator.model)
    folder.begin(config, data.people, loop.step)
    if is_finished:
        logger.info(f"This run has already finished, so {folder.model} is not changed")
        return
    try:
        loop.run()
        if config.stage == "confidence":
            seed_all(config.seed)  # A resumed run may get here without a step, and so without its seed.
            calibrate(validator.model, data)
            folder.log({"step": loop.step, **validator.benchmark_metrics(resample=True)})
            folder.save_bootstrap(validator.draws)
        model = model_to_write(validator.model, start, loop.teacher)
        _add_ratios(config, data, model, folder, start)
        _note_dropped_teacher(config, model, start)
        _save_model(model, folder)
        _announce_best(loop, folder)
    finally:
        write_report(folder, config, data, validator.warnings + loop.warnings)


def _add_ratios(
    config: TrainConfig, data: TrainingData, model: FaceModel, folder: RunFolder, start: FaceModel | None
) -> None:
    """Fit a likelihood ratio for the final model and for the best model, and log what has changed."""
    seed_all(config.seed)  # A dataset's transforms then get the same random numbers after a resume.
    has_new_ratio = add_ratio(model, data)
    if config.validation.best and folder.best.exists():
        best = FaceModel.load(folder.best, model.device)
        if add_ratio(best, data):
            best.save(folder.best)
    _note_dropped_ratio(config, model, start)
    if has_new_ratio:
        logger.info("The trained model has a new likelihood ratio, fitted on the held-out identities")


def _note_dropped_ratio(config: TrainConfig, model: FaceModel, start: FaceModel | None) -> None:
    ratio = model.card.likelihood_ratio
    if start is None or start.card.likelihood_ratio in (None, ratio):
        return
    reason = "the κ head is new" if config.stage == "confidence" else "the weights have changed"
    if ratio is None:
        logger.warning(
            f"the likelihood ratio of the starting model {config.init} is dropped, because {reason}. "
            f"To fit a new one, run `vmffl calibrate`, or hold out at least {FEWEST_IDENTITIES} identities"
        )
    else:
        logger.info(f"The likelihood ratio of the starting model {config.init} is dropped, because {reason}")


def _note_dropped_teacher(config: TrainConfig, model: FaceModel, start: FaceModel | None) -> None:
    if start is not None and start.card.teacher is not None and model.card.teacher is None:
        logger.warning(
            "this run had no teacher, so the trained model's embeddings cannot be compared with those of "
            f"{start.card.teacher.name}, the teacher of {config.init}. To keep them comparable, train with "
            "teacher.model"
        )


def _has_same_weights(path: Path, model: FaceModel) -> bool:
    """Return whether the file has this model's weights. It may since have been given a threshold."""
    if not path.exists():
        return False
    stored, _ = read_tensors(path, "model")
    return all(
        name in stored and stored[name].equal(parameter.cpu())
        for name, parameter in model.encoder.named_parameters()
    )


def _save_model(model: FaceModel, folder: RunFolder) -> None:
    if folder.model.exists():
        _, earlier_card = read_tensors(folder.model, "model", header_only=True)
        if earlier_card.get("threshold") not in (None, model.card.model_dump(mode="json")["threshold"]):
            logger.warning(
                f"the threshold in {folder.model} is dropped, because it was chosen for its earlier weights. "
                "Store a new one with `vmffl eval --store-threshold`"
            )
    model.save(folder.model)
    folder.forget_previous()


def _announce_best(loop: Loop, folder: RunFolder) -> None:
    best = loop.best
    if best is None:
        return
    if best.value is None:
        logger.warning(
            f"{best.key} could not be measured at any validation, so there is no {folder.best.name}"
        )
        return
    if warning := _harm_warning(best, folder):
        loop.warnings.append(warning)
        logger.warning(warning)
    logger.info(f"{folder.best} is the model of step {best.step}, with {best.key} {best.value:.4f}")


def _harm_warning(best: Best, folder: RunFolder) -> str | None:
    """Return a warning if the metric was better before training than after it."""
    values = values_by_step(folder.records(), best.key)
    if 0 not in values:
        return None
    start = values[0]
    last = values[max(values)]
    if not best.metric.is_better(start, than=last):
        return None
    remark = " (the starting weights)" if best.step == 0 else ""
    return (
        f"training made the model worse: {best.key} went from {start:.4f} to {last:.4f}. "
        f"Use {folder.best.name}{remark} instead of {folder.model.name}"
    )
