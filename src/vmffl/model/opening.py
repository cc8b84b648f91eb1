"""Opening whatever `--model` may name. Each kind of model has one small opener."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from vmffl.devices.hardware import choose_device
from vmffl.errors import InputError
from vmffl.files.published import name_in, published_file, recognise
from vmffl.files.reading import existing_file
from vmffl.model.card import EXTERNAL, ModelCard
from vmffl.model.encoder import Encoder
from vmffl.model.files import is_onnx, model_file, read_model, warn_if_not_the_best
from vmffl.model.interchange.onnx_graph import NO_CUDA
from vmffl.model.onnx_runner import OnnxRunner, runs_on_cuda
from vmffl.model.preprocessing import Preprocessing, stated
from vmffl.model.runners import OpenCvRunner, Runner, TorchRunner
from vmffl.model.sface import read_sface
from vmffl.model.sidecar import read_sidecar, sidecar_file, with_sidecar

logger = logging.getLogger(__name__)


class OpenedModel(NamedTuple):
    """The parts of a `FaceModel`."""

    card: ModelCard
    runner: Runner
    device: torch.device
    trained_on: Sequence[str] = ()


def open_model(name: Path, device_name: str | torch.device, preprocessing: str | None) -> OpenedModel:
    """Open `sface`, a `.safetensors` model, a run's folder or an ONNX file."""
    device = choose_device(device_name)
    path = find_model(name)
    is_published = name_in(name) is not None
    if preprocessing is not None and (is_published or not is_onnx(path)):
        raise InputError(
            f"{path} carries its own preprocessing. Specify the preprocessing only for another project's "
            "ONNX file"
        )
    if is_published:
        return _open_sface(path, device)
    if not is_onnx(path):
        return _open_safetensors(path, device)

    given = None if preprocessing is None else stated(preprocessing)
    sidecar = read_sidecar(path)
    wanted = wanted_preprocessing(given, sidecar)
    if wanted is None and recognise(path) == "sface":
        opened = _open_sface(path, device)
    else:
        opened = _open_onnx(path, device, wanted, may_use_cpu=device_name == "auto")
    if given is not None and isinstance(opened.runner, OnnxRunner) and opened.runner.has_own_card:
        raise InputError(
            f"{path} carries its own preprocessing, because vmffl exported it. Do not specify one"
        )
    if sidecar is None:
        return opened
    return opened._replace(card=with_sidecar(opened.card, sidecar, path, given))


def find_model(name: Path) -> Path:
    """Return the file that a model's name or path stands for. A published model may be downloaded."""
    published_name = name_in(name)
    recognised = published_name or recognise(existing_file(model_file(name)))
    if recognised == "yunet":
        raise InputError(
            f"{name} is a face detector, not a face recognition model. To use it as the detector, pass "
            "--detector yunet"
        )
    if name.is_dir():
        warn_if_not_the_best(name)
    return published_file(published_name) if published_name else model_file(name)


def card_file(path: Path) -> Path:
    """Return the file in which a model keeps its threshold and its calibration."""
    if name := name_in(path):
        raise InputError(
            f"the published model {name} is read-only. Make your own copy with `vmffl import {name} --output "
            f"{name}.safetensors`, and pass that file as --model"
        )
    return sidecar_file(path) if is_onnx(path) else model_file(path)


def wanted_preprocessing(given: Preprocessing | None, sidecar: ModelCard | None) -> Preprocessing | None:
    """Return the preprocessing that the user gave, or else the one that the sidecar stores."""
    if given is not None:
        return given
    if sidecar is not None and sidecar.model.backbone.name == EXTERNAL:
        return sidecar.model.preprocessing
    return None


def _open_safetensors(path: Path, device: torch.device) -> OpenedModel:
    card, encoder, trained_on = read_model(path)
    return OpenedModel(card, _torch_runner(encoder, device), device, trained_on)


def _open_sface(path: Path, device: torch.device) -> OpenedModel:
    sface = read_sface(path)
    runner = _torch_runner(sface.encoder, device)
    if device.type == "cpu":
        runner = OpenCvRunner(runner.read_only_encoder, sface.graph)
    return OpenedModel(sface.card, runner, device)


def _open_onnx(
    path: Path, device: torch.device, preprocessing: Preprocessing | None, may_use_cpu: bool
) -> OpenedModel:
    if device.type == "cuda" and not runs_on_cuda():
        if not may_use_cpu:
            raise InputError(f"{path}: {NO_CUDA}")
        logger.warning(
            f"{path} runs on the CPU. To use the GPU, install onnxruntime-gpu instead of onnxruntime"
        )
        device = torch.device("cpu")
    runner = OnnxRunner(path, device, preprocessing)
    return OpenedModel(runner.card, runner, device)


def _torch_runner(encoder: Encoder, device: torch.device) -> TorchRunner:
    encoder.to(device, memory_format=encoder.layout)  # type: ignore[call-overload]
    return TorchRunner(encoder, is_fixed=True)
