"""A run's models: the one that it starts from, its teacher, and the one that it writes."""

import logging
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from vmffl.backbones import BACKBONES, BackboneSettings
from vmffl.calibration.kappa import calibrate_head
from vmffl.calibration.non_mated import non_mated_of_crops
from vmffl.calibration.ratio import fit_ratio, pairs_of_crops, shortage_of_identities
from vmffl.calibration.samples import few_of_each
from vmffl.devices.processes import Team
from vmffl.errors import InputError, setting
from vmffl.files.published import name_in
from vmffl.model import FaceModel
from vmffl.model.card import HELD_OUT, ModelCard, ModelSettings, TeacherLink
from vmffl.model.encoder import Encoder
from vmffl.model.interchange.onnx_graph import OnlyOnCpu
from vmffl.model.network import Network
from vmffl.settings import flattened
from vmffl.training.config import KEYS_FREE_OF_WEIGHTS, DataSettings, TrainConfig
from vmffl.training.dataset import TrainingData, with_lists_found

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
            f"Choose another {setting('output')}"
        )


def _model_section(config: TrainConfig, start: FaceModel) -> ModelSettings:
    """Return the starting model's settings with the config's choices, or refuse those that it cannot have."""
    model = start.card.model
    actual = _by_key(model)
    wanted = _by_key(config.model)
    for key in flattened(config.model.model_dump(exclude_unset=True), "model."):
        if wanted.get(key) == actual.get(key) or _is_recorded_default(config.model.backbone, key):
            continue
        if key not in KEYS_FREE_OF_WEIGHTS:
            has = f"has {actual[key]}" if key in actual else "has no such setting"
            raise InputError(
                f"{key} is {wanted.get(key)}, but the starting model {config.init} {has}. Remove that key, "
                "or remove init to train a new network"
            )
        model = model.with_crop(**{key.removeprefix("model.crop."): wanted[key]})
    return model


def _by_key(model: ModelSettings) -> dict[str, object]:
    """Return the settings by their dotted keys, with the backbone's defaults for its unset options."""
    backbone = {"name": model.backbone.name, **model.backbone.options()}
    return flattened(model.model_dump() | {"backbone": backbone}, "model.")


def _is_recorded_default(backbone: BackboneSettings, key: str) -> bool:
    """Validation adds the defaults of some of a backbone's options, which the user has not chosen."""
    name = key.removeprefix("model.backbone.")
    option = BACKBONES.options(backbone.name).get(name)
    extra = backbone.model_extra or {}
    return option is not None and name in extra and extra[name] == option.default


def starting_model(
    config: TrainConfig, start: FaceModel | None, device: torch.device, team: Team, resumes: bool
) -> FaceModel:
    """Return the model to train, on this process's device, with the backbone weights of `start` if given."""
    weights = start.encoder.backbone.state_dict() if start is not None else None
    has_head = config.stage == "confidence"
    card = ModelCard(model=config.model, has_head=has_head, licence=start.card.licence if start else None)
    if has_head and start is not None:
        # The backbone is frozen, so only κ is new. The run fits a likelihood ratio that uses the new κ.
        new = {"model": config.model, "has_head": True, "likelihood_ratio": None}
        card = ModelCard(**dict(start.card.without_kappa()) | new)
    encoder = Encoder(card.model, card.has_head, pretrained=start is None and not resumes)
    if weights is not None:
        encoder.backbone.load_state_dict(weights)
    if config.run.sync_batch_norm and team.size > 1:
        _synchronise_batch_norm(encoder, device)
    trained_on = start.trained_on if start is not None else []
    return FaceModel(card, Network(encoder.moved_to(device), device), trained_on)


def model_to_write(
    model: FaceModel, start: FaceModel | None, teacher: TeacherLink | None = None
) -> FaceModel:
    """Return the model to save: `start` if training has not changed its weights, and otherwise `model`.

    The thresholds and the κ of `start` are then still valid, and it has learned no new identities. Otherwise
    the model gets its link to the run's `teacher`.
    """
    if start is not None and not model.card.has_head and _has_same_backbone(model, start):
        card = start.card.model_copy(update={"model": model.card.model})  # The run may name another detector.
        return FaceModel(card, Network(start.encoder, start.device), start.trained_on)
    if teacher is None:
        return model
    card = model.card.model_copy(update={"teacher": teacher})
    return FaceModel(card, Network(model.encoder, model.device), model.trained_on)


def check_frozen_backbone(config: TrainConfig, resumed: FaceModel, start: FaceModel | None) -> None:
    """Raise InputError if a resumed confidence run's `init` no longer has the checkpoint's backbone.

    The class directions and the thresholds come from `init`, and would not fit the checkpoint's embeddings.
    """
    if config.stage == "confidence" and start is not None and not _has_same_backbone(resumed, start):
        raise InputError(
            f"cannot resume {config.output}: {config.init} does not have the weights that this run started "
            f"from. Set init to that model, or start again with {setting('overwrite', True)}"
        )


def _has_same_backbone(model: FaceModel, start: FaceModel) -> bool:
    first_weights = start.encoder.backbone.state_dict()
    weights = model.encoder.backbone.state_dict()
    return all(tensor.cpu().equal(first_weights[name]) for name, tensor in weights.items())


def _synchronise_batch_norm(encoder: Encoder, device: torch.device) -> None:
    if device.type == "cpu":
        raise InputError("run.sync_batch_norm: PyTorch synchronises batch norm only on GPUs. Set it to false")
    if "timm" in sys.modules:  # torch's own conversion would drop the activations inside timm's batch norms.
        from timm.layers import convert_sync_batchnorm

        convert_sync_batchnorm(encoder)
    else:
        nn.SyncBatchNorm.convert_sync_batchnorm(encoder)


def load_teacher(config: TrainConfig, device: torch.device) -> FaceModel | None:
    """Return the config's teacher, if it has one. It finds the same face in an image as the student does."""
    settings = config.teacher
    if settings.model is None:
        return None
    refuse_own_folder("teacher.model", settings.model, config.output)
    try:
        try:
            teacher = FaceModel.load(settings.model, device, settings.preprocessing)
        except OnlyOnCpu as error:
            logger.warning(f"the teacher runs on the CPU. {error.__cause__}")
            teacher = FaceModel.load(settings.model, "cpu", settings.preprocessing)
    except InputError as error:
        raise InputError(f"teacher.model: {error}") from None

    crop = config.model.crop
    if crop.has_faces:
        model = teacher.card.model.with_crop(detector=crop.detector, face=crop.face)
        teacher.card = teacher.card.model_copy(update={"model": model})
    return teacher


def with_teachers_dimension(config: TrainConfig, teacher: FaceModel | None) -> TrainConfig:
    """Return the config with the teacher's dimension, if the backbone has a `dim` that was left unset."""
    backbone = config.model.backbone
    is_unset = "dim" in backbone.options() and backbone.dim is None
    if teacher is None or config.init is not None or not is_unset:
        return config
    dim = len(teacher.signature()) // config.model.members
    model = config.model.model_copy(update={"backbone": backbone.model_copy(update={"dim": dim})})
    return config.model_copy(update={"model": model})


def make_student(student: FaceModel, teacher: FaceModel, config: TrainConfig) -> TeacherLink:
    """Check the dimensions, and give the student its teacher's licence and identities. Return the link.

    A model drops a link when its weights change, so the link is added only when the model is written.
    """
    assert config.teacher.model is not None
    _check_dimension(student.encoder.traits.dim, len(teacher.signature()), config)
    licence = _joined_licences(student.card.licence, teacher.card.licence)
    student.card = student.card.model_copy(update={"licence": licence})
    # A student learns what its teacher has memorised, so it cannot be tested on those identities either.
    student.trained_on = student.trained_on.with_more(teacher.trained_on)
    threshold = teacher.card.threshold
    return TeacherLink(
        name=name_in(config.teacher.model) or "its teacher",
        signature=teacher.signature().tolist(),
        threshold=threshold if threshold is not None and threshold.score == "cosine" else None,
    )


def _check_dimension(student_dim: int, teacher_dim: int, config: TrainConfig) -> None:
    if student_dim == teacher_dim:
        return
    members = config.model.members
    if config.init is not None:
        remedy = "Choose another model for init, or another teacher"
    elif "dim" not in config.model.backbone.options():
        remedy = "Choose another backbone, or another teacher"
    elif teacher_dim % members == 0:
        remedy = f"Set model.backbone.dim={teacher_dim // members}"
    else:
        remedy = f"Set model.members=1 model.backbone.dim={teacher_dim}"
    raise InputError(
        f"the student's embeddings have dimension {student_dim}, but those of the teacher "
        f"{config.teacher.model} have dimension {teacher_dim}. {remedy}"
    )


def _joined_licences(own: str | None, teachers: str | None) -> str | None:
    if own is None:
        return teachers
    if teachers is None or teachers in own:
        return own
    return f"{own}; {teachers}"


def calibrate(model: FaceModel, data: TrainingData) -> None:
    """Calibrate a new head on the held-out identities, or on the training faces if those are too few."""
    has_enough_unseen = data.unseen.has_both_kinds_of_pair
    faces = data.unseen if has_enough_unseen else data.train
    faces = faces.where(few_of_each(faces.labels))
    can_scale = has_enough_unseen and faces.has_both_kinds_of_pair
    calibrate_head(model, data.crops, faces.indices, faces.labels, can_scale)


def add_ratio(model: FaceModel, data: TrainingData) -> bool:
    """Fit a likelihood ratio and the non-mated scores, if there is no ratio and enough identities are unseen.

    Return whether a ratio was fitted.
    """
    # The model that the run started from may have been trained on some of them.
    known = set(model.trained_on.among(data.unseen_people.values()))
    new_labels = [label for label, name in data.unseen_people.items() if name not in known]
    faces = data.unseen.where(np.isin(data.unseen.labels, new_labels))
    if model.card.likelihood_ratio is not None or shortage_of_identities(faces.labels):
        return False
    pairs = pairs_of_crops(model, data.crops, faces.indices, faces.labels)
    ratio = fit_ratio(pairs, fitted_on=HELD_OUT)
    non_mated = non_mated_of_crops(model, data.crops, faces.indices, faces.labels)
    model.card = model.card.model_copy(update={"likelihood_ratio": ratio, "non_mated": non_mated})
    return True
