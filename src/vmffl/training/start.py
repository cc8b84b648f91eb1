"""What a run starts from: its config made whole, and its first model."""

import importlib
import logging
import sys

from torch import nn

from vmffl.errors import InputError
from vmffl.model import FaceModel
from vmffl.model.encoder import Encoder
from vmffl.model.runners import TorchRunner
from vmffl.model.spec import ModelCard
from vmffl.published import name_in
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import with_lists_found
from vmffl.training.world import World

logger = logging.getLogger(__name__)


def resolved(config: TrainConfig, has_dataset: bool) -> tuple[TrainConfig, FaceModel | None]:
    """The config with its lists found and, if it starts from a model, that model's network and crops."""
    data = config.data.model_copy(update={"root": None, "list": None}) if has_dataset else config.data
    if not has_dataset and (data.root is None or not data.root.exists()):
        problem = "'data.root' is required" if data.root is None else f"data.root: {data.root} does not exist"
        raise InputError(f"{problem}; name your photographs with data.root=DIR")
    config = config.model_copy(update={"data": with_lists_found(data)})
    if config.init is None:
        return config, None
    if not name_in(config.init) and config.output.resolve() in (
        config.init.resolve(),
        config.init.resolve().parent,
    ):
        raise InputError(
            f"init is the model of this run's own folder, {config.output}: give another --output"
        )
    start = FaceModel.load(config.init, "cpu")
    # The detector is no part of the weights.
    chosen = config.model.crop.model_dump(include={"detector"} & config.model.crop.model_fields_set)
    model = start.card.model.with_crop(**chosen)
    asked = config.model.model_dump(exclude_unset=True, exclude={"crop": {"detector"}})
    if any(asked.values()) and config.model != model:
        logger.warning(f"the network and crops are those of {config.init}, not of the config's model section")
    # Parsed again, since the loss must fit that network too.
    return TrainConfig.parse({**dict(config), "model": model}, config.init), start


def starting_model(config: TrainConfig, start: FaceModel | None, world: World, resumes: bool) -> FaceModel:
    weights = start.encoder.backbone.state_dict() if start else None
    card = ModelCard(
        model=config.model,
        has_head=config.stage == "confidence",
        licence=start.card.licence if start else None,
    )
    encoder = Encoder(card.model, card.has_head, pretrained=start is None and not resumes)
    if weights is not None:
        encoder.backbone.load_state_dict(weights)
    threshold = start.card.threshold if start else None
    if card.has_head and threshold and threshold.score == "cosine" and threshold.pool != "kappa":
        card = card.model_copy(update={"threshold": threshold})  # the embeddings stay as they were
    if card.has_head and start is not None:
        card = card.model_copy(update={"cluster_threshold": start.card.cluster_threshold})
    if config.run.sync_batch_norm and world.size > 1:
        _synchronise_batch_norm(encoder, world)
    encoder.to(world.device, memory_format=encoder.layout)  # type: ignore[call-overload]
    return FaceModel(card, TorchRunner(encoder), start.trained_on if start else (), world.device)


def _synchronise_batch_norm(encoder: Encoder, world: World) -> None:
    if world.device.type != "cuda":
        raise InputError("run.sync_batch_norm: torch does this only on GPUs; set it to false")
    if "timm" in sys.modules:  # torch's own conversion would drop the activations inside timm's batch norms
        importlib.import_module("timm.layers").convert_sync_batchnorm(encoder)
    else:
        nn.SyncBatchNorm.convert_sync_batchnorm(encoder)
