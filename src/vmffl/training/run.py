"""A whole run: check everything, train, and write the model and its report."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import torch

from vmffl.data.loading import keeping_random_state, seed_all
from vmffl.devices.cuda import turn_on_autotuning
from vmffl.devices.inference import FULL_PRECISION_ON_CPU
from vmffl.devices.processes import Team, backend_for, local_device
from vmffl.errors import InputError, require_extra, setting
from vmffl.model import FaceModel
from vmffl.model.card import ModelCard
from vmffl.model.files import model_file, read_tensors
from vmffl.model.network import Network
from vmffl.training.checkpoint import read_progress, with_detector_of
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import load_data
from vmffl.training.loop import Loop, Run, brevity_warning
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
from vmffl.training.run_folder import Record, RunFolder, resume_advice, values_by_step, write_report
from vmffl.training.step import Stepper
from vmffl.training.validation import Best, Validator, open_benchmarks
from vmffl.training.wrong_labels import find_wrong_labels

logger = logging.getLogger(__name__)

_TIMEOUT = timedelta(hours=2)  # The others wait this long while the first process validates.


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
        The run's folder. Its attributes `path`, `model`, `best`, `checkpoint`, `config`, `metrics`,
        `findings` and `report` are the paths of the folder and its files. Its method `records()` returns the
        lines of `metrics.jsonl` as dicts.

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
        raise InputError(
            f"{setting('resume')} and {setting('overwrite')} cannot be used together. Choose one of them"
        )
    if config.run.tensorboard:
        require_extra("tensorboard", "tensorboard")
    team = Team.from_environment()
    device = local_device(config.run.device)
    folder = RunFolder(config.output, on_record)
    with ExitStack() as stack:
        stack.enter_context(_training_settings(device, team))
        stack.enter_context(keeping_random_state(device))
        has_checkpoint = resume and folder.checkpoint.exists()
        keeps_detector = has_checkpoint and "detector" not in config.model.crop.model_fields_set
        config, start = resolve_config(config, has_dataset=dataset is not None)
        if keeps_detector:  # That of `init` may have changed since the run began.
            config = with_detector_of(folder.checkpoint, config)
        teacher = load_teacher(config, device)
        config = with_teachers_dimension(config, teacher)
        if team.is_first:
            stack.enter_context(folder.claimed(resume, overwrite))
            folder.refuse_as_input(config.data.list, config.data.include, config.data.exclude)

        # The model and the data.
        seed_all(config.seed)
        progress = read_progress(folder.checkpoint, config, teacher) if has_checkpoint else None
        # An old checkpoint lacks the learning rates, which `optim.relative` takes from the first weights.
        resumes = progress is not None and ("learning_rates" in progress or not config.optim.relative)
        model = starting_model(config, start, device, team, resumes)
        link = None if teacher is None else make_student(model, teacher, config)
        with keeping_random_state():  # A dataset's transforms must not change the loss's initial weights.
            benchmarks = open_benchmarks(config)
            seen = model.trained_on if config.stage == "confidence" else None
            data = load_data(
                config.data,
                config.model.crop,
                str(device),
                seen,
                dataset,
                progress,
                teacher=teacher,
                uses_labels=config.loss.uses_labels,
                wants_unseen=config.validation.chooses_by_held_out_people,
            )
        del teacher  # Its embeddings are all that the run needs, so its memory is freed.
        model.trained_on = model.trained_on.with_more(data.people)

        # The parts of the loop.
        average = None
        validated = model
        if config.optim.ema:
            average = WeightAverage(model.encoder, config.optim.ema)
            validated = FaceModel(model.card, Network(average.network, device), model.trained_on)
        validator = Validator(config, benchmarks, validated, data, team)
        stack.enter_context(team.joined(backend_for(device), _TIMEOUT, resume_advice()))
        objective = create_objective(config, model, data, resumes=has_checkpoint)

        def save_model(path: Path) -> None:
            model_to_write(validated, start, link).save(path)

        run = Run(config, data, folder, link, save_model)
        stepper = Stepper(objective, config, device, team, average)
        loop = Loop(run, stepper, validator)

        if team.any(has_checkpoint):
            loop.resume()
            check_frozen_backbone(config, model, start)
        elif resume:
            logger.warning(f"{folder.path} has no checkpoint yet, so training starts from the first step")
        if warning := brevity_warning(config, loop.epoch_steps):
            logger.warning(warning)
        has_no_work = loop.step >= loop.last_step and not loop.is_validation_due
        is_finished = team.is_first and has_no_work and _has_same_weights(folder.model, validator.model)
        if team.is_first:
            folder.begin(config, data.people, loop.step)
        if team.any(is_finished):
            logger.info(f"This run has already finished, so {folder.model} is not changed")
        elif team.is_first:
            _run_and_write(run, loop, stepper, validator, start)
        else:
            loop.run()
            find_wrong_labels(stepper, data, config)
    return folder


@contextmanager
def _training_settings(device: torch.device, team: Team) -> Iterator[None]:
    """Apply the process-wide settings that training needs, and restore the caller's afterwards."""
    log = logging.getLogger("vmffl")
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if not team.is_first:
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        if device.type == "cpu":  # A GPU keeps its TF32, without which float32 training is much slower.
            stack.enter_context(FULL_PRECISION_ON_CPU)
        else:
            stack.enter_context(torch.accelerator.device_index(device.index))
            turn_on_autotuning(stack)
        yield


def _run_and_write(
    run: Run, loop: Loop, stepper: Stepper, validator: Validator, start: FaceModel | None
) -> None:
    """Run the loop in the first process, which alone writes to the run's folder."""
    config, data, folder = run.config, run.data, run.folder
    if validator.best is None and model_file(folder.path) == folder.best:
        folder.keep_earlier_best()  # Otherwise the folder would stand for it, whatever this run learns.
    try:
        loop.run()
        findings = find_wrong_labels(stepper, data, config)
        if findings is not None:
            folder.save_findings(findings)
            logger.info(
                f"{len(findings):,} of {len(data.train):,} labels are probably wrong. Review "
                f"{folder.findings}, and leave those images out of another run with data.exclude"
            )
        if config.stage == "confidence":
            seed_all(config.seed)  # A resumed run may get here without a step, and so without its seed.
            calibrate(validator.model, data)
            folder.log({"step": loop.step, **validator.benchmark_metrics(resample=True)})
            folder.save_bootstrap(validator.draws)
        _write_models(run, model_to_write(validator.model, start, run.teacher), start)
        if validator.best is not None:
            _announce_best(validator.best, folder, loop.warnings)
    finally:
        write_report(folder, config, data, validator.warnings + loop.warnings)


def _write_models(run: Run, model: FaceModel, start: FaceModel | None) -> None:
    """Give the final and the best model a likelihood ratio, save them, and say what must be fitted again."""
    config, data, folder = run.config, run.data, run.folder
    seed_all(config.seed)  # A dataset's transforms then get the same random numbers after a resume.
    if add_ratio(model, data):
        logger.info(f"The trained model has a new likelihood ratio, fitted on the held-out {data.classes}")
    if config.validation.best and folder.best.exists():
        best = FaceModel.load(folder.best, model.device)
        if add_ratio(best, data):
            best.save(folder.best)

    earlier_cards = {} if start is None else {config.init: start.card}
    if folder.model.exists():  # A finished run was resumed for more steps.
        _, contents = read_tensors(folder.model, "model", header_only=True)
        earlier_cards[folder.model] = ModelCard.parse(contents, folder.model)
    for path, card in earlier_cards.items():
        if warning := model.card.loss_since(card, f"the weights are no longer those of {path}"):
            logger.warning(warning)
    model.save(folder.model)
    folder.forget_previous()


def _announce_best(best: Best, folder: RunFolder, warnings: list[str]) -> None:
    """Log which model is the best. If the metric was better before training, add that to the warnings."""
    key = best.metric.key
    if best.value is None:
        logger.warning(f"{key} could not be measured at any validation, so there is no {folder.best.name}")
        return
    values = values_by_step(folder.records(), key)
    if 0 in values and best.metric.is_better(values[0], than=values[max(values)]):
        remark = " (the starting weights)" if best.step == 0 else ""
        warnings.append(
            f"training made the model worse: {key} went from {values[0]:.4f} to {values[max(values)]:.4f}. "
            f"The better model is {folder.best.name}{remark}"
        )
        logger.warning(warnings[-1])
    logger.info(f"{folder.best} is the model of step {best.step}, with {key} {best.value:.4f}")


def _has_same_weights(path: Path, model: FaceModel) -> bool:
    """Return whether the file has this model's weights. It may since have been given a threshold."""
    if not path.exists():
        return False
    stored, _ = read_tensors(path, "model")
    return all(
        name in stored and stored[name].equal(parameter.cpu())
        for name, parameter in model.encoder.named_parameters()
    )
