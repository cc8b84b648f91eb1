"""A whole run: check everything, train, and write the model and its report."""

import logging
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from vmffl.devices import reuse_freed_memory
from vmffl.errors import InputError, require_extra
from vmffl.model import FaceModel
from vmffl.model.encoder import Encoder
from vmffl.model.runners import TorchRunner
from vmffl.model.spec import ModelCard
from vmffl.training.batches import Batches
from vmffl.training.calibration import calibrate
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData, load_data, with_lists_found
from vmffl.training.loop import Loop
from vmffl.training.objective import create_objective
from vmffl.training.report import write_report
from vmffl.training.run_folder import RunFolder
from vmffl.training.stall import brevity_warning
from vmffl.training.step import Stepper
from vmffl.training.validation import Validator, open_benchmarks
from vmffl.training.world import World

logger = logging.getLogger(__name__)


def train(config: TrainConfig, resume: bool = False, overwrite: bool = False) -> RunFolder:
    """Run `config`, alone or as one of `torchrun`'s processes. Raises RunStopped if it ends early."""
    if resume and overwrite:
        raise InputError("choose one of --resume and --overwrite")
    if config.run.tensorboard:
        require_extra("tensorboard", "tensorboard")
    if not config.data.root.exists():
        raise InputError(
            f"data.root: {config.data.root} does not exist; name your photographs with data.root=DIR"
        )
    reuse_freed_memory()
    world, folder = World.from_environment(config.run.device), RunFolder(config.output)
    if not world.is_first:
        logging.getLogger("vmffl").setLevel(logging.ERROR)
    config, start = _resolved(config)
    with folder.claimed(resume, overwrite) if world.is_first else nullcontext():
        benchmarks = open_benchmarks(config)
        seen = start.trained_on if start and config.stage == "confidence" else None
        data = load_data(config.data, config.model.crop, str(world.device), seen)
        torch.manual_seed(config.seed)
        model = _starting_model(config, start, data, world)
        validator = Validator(config, benchmarks, model, data, world)
        batches = Batches(data, config, world)
        with world.joined():
            objective = create_objective(config, model, data)
            _check_parts(batches, objective)
            stepper = Stepper(objective, config.optim, config.run, world)
            loop = Loop(config, data, batches, stepper, validator, folder, world)
            if world.any(resume and folder.checkpoint.exists()):
                loop.resume()
            elif resume:
                logger.warning(f"{folder.path} has no checkpoint yet: starting from the first step")
            logger.info(
                f"Training on {len(data.train):,} images of {len(data.people):,} people: "
                f"steps {loop.step:,} to {loop.last_step:,}, "
                f"on {world.size} × {world.device.type} in {str(stepper.dtype)[6:]}"
            )
            if warning := brevity_warning(config, batches.sampler.steps_per_epoch):
                logger.warning(warning)
            if world.is_first:
                folder.begin(config, data.people, loop.step)
            try:
                loop.run()
                if world.is_first:
                    _finish(config, model, data, validator, folder, loop.step)
            finally:
                if world.is_first:
                    write_report(folder, config, data, validator.warnings + loop.warnings)
    return folder


def _resolved(config: TrainConfig) -> tuple[TrainConfig, FaceModel | None]:
    """The config with its lists found and, if it starts from a model, that model's network and crops."""
    config = config.model_copy(update={"data": with_lists_found(config.data)})
    if config.init is None:
        return config, None
    if config.output.resolve() in (config.init.resolve(), config.init.resolve().parent):
        raise InputError(
            f"init is the model of this run's own folder, {config.output}: give another --output"
        )
    start = FaceModel.load(config.init, "cpu")
    if "model" in config.model_fields_set and config.model != start.card.model:
        logger.warning(f"the network and crops are those of {config.init}, not of the config's model section")
    # Parsed again, since the loss must fit that network too.
    return TrainConfig.parse({**dict(config), "model": start.card.model}, config.init), start


def _starting_model(
    config: TrainConfig, start: FaceModel | None, data: TrainingData, world: World
) -> FaceModel:
    card = ModelCard(model=config.model, has_head=config.stage == "confidence")
    encoder, people = Encoder(card.model, card.has_head), data.people
    if start is not None:
        encoder.backbone.load_state_dict(start.encoder.backbone.state_dict())
        people = list(dict.fromkeys(start.trained_on + people))
        threshold = start.card.threshold
        if card.has_head and threshold and threshold.score == "cosine" and threshold.pool != "kappa":
            card = card.model_copy(update={"threshold": threshold})  # the embeddings stay as they were
    return FaceModel(card, TorchRunner(encoder.to(world.device)), people, world.device)


def _check_parts(batches: Batches, objective: nn.Module) -> None:
    needed = 2 if any(isinstance(module, _BatchNorm) for module in objective.modules()) else 1
    if batches.smallest_part < needed:
        raise InputError(
            f"a batch of {batches.sampler.batch_size} leaves a pass fewer than {needed} images when divided "
            "among the processes and optim.accumulate: raise optim.batch_size"
        )


def _finish(
    config: TrainConfig,
    model: FaceModel,
    data: TrainingData,
    validator: Validator,
    folder: RunFolder,
    step: int,
) -> None:
    if config.stage == "confidence":
        calibrate(model, data)
        folder.log({"step": step, **validator.verification_figures()})
    model.save(folder.model)
