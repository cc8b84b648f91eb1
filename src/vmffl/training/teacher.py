"""A run's teacher: checking it, fitting the config to it, and recording it in the student."""

from pathlib import Path

import torch

from vmffl.errors import InputError
from vmffl.model import FaceModel
from vmffl.model.teacher_link import TeacherLink
from vmffl.training.config import TrainConfig
from vmffl.training.start import refuse_own_folder


def load_teacher(config: TrainConfig, device: torch.device) -> FaceModel | None:
    """Return the config's teacher, if it has one. It finds the same face in an image as the student does."""
    settings = config.teacher
    if settings.model is None:
        return None
    refuse_own_folder("teacher.model", settings.model, config.output)
    # "auto" is this process's GPU too, but lets an ONNX file run on the CPU if onnxruntime has no CUDA.
    device_name = "auto" if device.type == "cuda" else "cpu"
    try:
        teacher = FaceModel.load(settings.model, device_name, settings.preprocessing)
    except InputError as error:
        raise InputError(f"teacher.model: {error}") from None

    crop = config.model.crop
    if not crop.has_faces:
        return teacher
    model = teacher.card.model.with_crop(detector=crop.detector, face=crop.face)
    card = teacher.card.model_copy(update={"model": model})
    return FaceModel(card, teacher.runner, teacher.trained_on, teacher.device)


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
    student.trained_on += teacher.trained_on
    threshold = teacher.card.threshold
    return TeacherLink(
        name=_short_name(config.teacher.model),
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


def _short_name(path: Path) -> str:
    """Return the file's name. Every run uses the same file names, so a run's model keeps its folder name."""
    is_in_run = path.name in ("model.safetensors", "best.safetensors")
    return f"{path.parent.name}/{path.name}" if is_in_run else path.name


def _joined_licences(own: str | None, teachers: str | None) -> str | None:
    if own is None:
        return teachers
    if teachers is None or teachers in own:
        return own
    return f"{own}; {teachers}"
