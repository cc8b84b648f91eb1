"""What a run starts from: its completed config and its initial model."""

import logging
import sys
from pathlib import Path

from torch import nn

from vmffl.errors import InputError
from vmffl.model import FaceModel
from vmffl.model.encoder import Encoder
from vmffl.model.runners import TorchRunner
from vmffl.model.spec import ModelCard, ModelSettings
from vmffl.model.teacher_link import TeacherLink
from vmffl.published import name_in
from vmffl.training.config import DataSettings, TrainConfig
from vmffl.training.dataset import with_lists_found
from vmffl.training.world import World

logger = logging.getLogger(__name__)


def resolve_config(config: TrainConfig, has_dataset: bool) -> tuple[TrainConfig, FaceModel | None]:
    """Return the completed config, and the model that its `init` names.

    The config's lists become absolute paths. With `init`, its model section becomes that of the model.
    """
    config = config.model_copy(update={"data": _resolve_data(config.data, has_dataset)})
    if config.init is None:
        return config, None
    refuse_own_folder("init", config.init, config.output)
    start = FaceModel.load(config.init, "cpu")
    model = _model_section(config, start)
    # The config is parsed again, since the loss must fit that network too.
    return TrainConfig.parse({**dict(config), "model": model}, config.init), start


def _resolve_data(data: DataSettings, has_dataset: bool) -> DataSettings:
    advice = "Set data.root=DIR to the location of your training images"
    if has_dataset:
        data = data.model_copy(update={"root": None, "list": None})
    elif data.root is None:
        raise InputError(f"'data.root' is required. {advice}")
    elif not data.root.exists():
        raise InputError(f"data.root: {data.root} does not exist. {advice}")
    return with_lists_found(data)


def refuse_own_folder(key: str, model: Path, output: Path) -> None:
    """Raise InputError if the model that a config's `key` names is one that the run would replace."""
    is_published = name_in(model) is not None
    if not is_published and output.resolve() in (model.resolve(), model.resolve().parent):
        raise InputError(
            f"{key} names a model in this run's own folder, {output}, where the run could overwrite it. "
            "Choose another --output"
        )


def _model_section(config: TrainConfig, start: FaceModel) -> ModelSettings:
    """Return the starting model's settings. Only the detector may differ, as the weights do not use it."""
    crop = config.model.crop
    crop_changes = {"detector": crop.detector} if "detector" in crop.model_fields_set else {}
    model = start.card.model.with_crop(**crop_changes)
    other_choices = config.model.model_dump(exclude_unset=True, exclude={"crop": {"detector"}})
    if any(other_choices.values()) and config.model != model:
        logger.warning(
            f"the network and the crop settings come from {config.init}, not from the config's model section"
        )
    return model


def starting_model(config: TrainConfig, start: FaceModel | None, world: World, resumes: bool) -> FaceModel:
    """Return the model to train, on this process's device, with the backbone weights of `start` if given."""
    weights = start.encoder.backbone.state_dict() if start is not None else None
    card = _starting_card(config, start)
    encoder = Encoder(card.model, card.has_head, pretrained=start is None and not resumes)
    if weights is not None:
        encoder.backbone.load_state_dict(weights)
    if config.run.sync_batch_norm and world.size > 1:
        _synchronise_batch_norm(encoder, world)
    encoder.to(world.device, memory_format=encoder.layout)  # type: ignore[call-overload]
    trained_on = start.trained_on if start is not None else []
    return FaceModel(card, TorchRunner(encoder), trained_on, world.device)


def _starting_card(config: TrainConfig, start: FaceModel | None) -> ModelCard:
    has_head = config.stage == "confidence"
    if start is None:
        return ModelCard(model=config.model, has_head=has_head, licence=None)
    card = ModelCard(model=config.model, has_head=has_head, licence=start.card.licence)
    if not has_head:
        return card
    # Training a head leaves the embeddings as they are, so what does not depend on κ stays valid.
    threshold = start.card.threshold
    if threshold is not None and threshold.score == "cosine" and threshold.pool != "kappa":
        card = card.model_copy(update={"threshold": threshold})
    kept = {"cluster_threshold": start.card.cluster_threshold, "teacher": start.card.teacher}
    return card.model_copy(update=kept)


def model_to_write(
    model: FaceModel, start: FaceModel | None, teacher: TeacherLink | None = None
) -> FaceModel:
    """Return the model to save: `start` if training has not changed its weights, and otherwise `model`.

    The thresholds and the κ of `start` are then still valid, and it has learned no new identities. Otherwise
    the model gets its link to the run's `teacher`.
    """
    if start is not None and not model.card.has_head and _has_same_backbone(model, start):
        card = start.card.model_copy(update={"model": model.card.model})  # The run may name another detector.
        return FaceModel(card, start.runner, start.trained_on, start.device)
    if teacher is None:
        return model
    return FaceModel(
        model.card.model_copy(update={"teacher": teacher}), model.runner, model.trained_on, model.device
    )


def check_frozen_backbone(config: TrainConfig, resumed: FaceModel, start: FaceModel | None) -> None:
    """Raise InputError if a resumed confidence run's `init` no longer has the checkpoint's backbone.

    The class directions and the thresholds come from `init`, and would not fit the checkpoint's embeddings.
    """
    if config.stage == "confidence" and start is not None and not _has_same_backbone(resumed, start):
        raise InputError(
            f"cannot resume {config.output}: {config.init} does not have the weights that this run started "
            "from. Set init to that model, or start again with --overwrite"
        )


def _has_same_backbone(model: FaceModel, start: FaceModel) -> bool:
    first_weights = start.encoder.backbone.state_dict()
    weights = model.encoder.backbone.state_dict()
    return all(tensor.cpu().equal(first_weights[name]) for name, tensor in weights.items())


def _synchronise_batch_norm(encoder: Encoder, world: World) -> None:
    if world.device.type != "cuda":
        raise InputError("run.sync_batch_norm: PyTorch synchronises batch norm only on GPUs. Set it to false")
    if "timm" in sys.modules:  # torch's own conversion would drop the activations inside timm's batch norms.
        from timm.layers import convert_sync_batchnorm

        convert_sync_batchnorm(encoder)
    else:
        nn.SyncBatchNorm.convert_sync_batchnorm(encoder)
