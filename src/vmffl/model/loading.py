"""Opening whatever may name a model: `sface`, a `.safetensors` file, a run's folder or an ONNX file."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from vmffl.devices.hardware import choose_device
from vmffl.errors import InputError, setting
from vmffl.files.published import name_in, published_file, recognise
from vmffl.files.reading import existing_file, file_stamp
from vmffl.files.writing import check_writable
from vmffl.model.card import EXTERNAL, ModelCard, ModelSettings
from vmffl.model.files import is_onnx, model_file, read_model, warn_if_not_the_best
from vmffl.model.interchange.onnx_card import read_sidecar, sidecar_file, with_sidecar
from vmffl.model.interchange.onnx_graph import OnlyOnCpu
from vmffl.model.network import Network, open_onnx
from vmffl.model.preprocessing import Preprocessing, stated
from vmffl.model.sface import open_sface

logger = logging.getLogger(__name__)


def open_model(
    name: Path, device_name: str | torch.device, preprocessing: str | None
) -> tuple[ModelCard, Network, Sequence[str]]:
    """Return a model's card, its network on the device, and the identities that it was trained on."""
    device = choose_device(device_name)
    path = find_model(name)
    is_published = name_in(name) is not None
    if preprocessing is not None and (is_published or not is_onnx(path)):
        raise InputError(
            f"{path} carries its own preprocessing. Specify the preprocessing only for another project's "
            "ONNX file"
        )
    if not is_published and not is_onnx(path):
        card, encoder, trained_on = read_model(path)
        return card, Network(encoder.moved_to(device), device, is_from_file=True), trained_on

    given = None if preprocessing is None else stated(preprocessing)
    sidecar = None if is_published else read_sidecar(path)
    wanted = wanted_preprocessing(given, sidecar)
    if wanted is None and recognise(path) == "sface":
        card, network = open_sface(path, device)
    else:
        try:
            graph, own_card = open_onnx(path, device, wanted)
        except OnlyOnCpu as error:
            if device_name != "auto":
                raise OnlyOnCpu(f"{error}, or pass {setting('device', 'cpu')}") from error
            logger.warning(f"{error}. Until then, it runs on the CPU")
            return open_model(name, "cpu", preprocessing)
        network = Network(None, device, graph, is_from_file=True)
        if own_card is None:
            assert wanted is not None  # Otherwise `open_onnx` has asked for it.
            card = ModelCard(model=ModelSettings.without_backbone(wanted))
        elif given is None:
            card = own_card
        else:
            raise InputError(
                f"{path} carries its own preprocessing, because vmffl exported it. Do not specify one"
            )
    if sidecar is not None:
        card = with_sidecar(card, sidecar, path, given)
    return card, network, ()


def is_published_sface(name: Path) -> bool:
    """Return whether a model's name or path is `sface` itself, with no model card of the user's."""
    is_its_file = is_onnx(name) and recognise(name) == "sface" and not sidecar_file(name).exists()
    return is_its_file or name_in(name) == "sface"


def find_model(name: Path) -> Path:
    """Return the file that a model's name or path stands for. A published model may be downloaded."""
    published_name = name_in(name)
    recognised = published_name or recognise(existing_file(model_file(name)))
    if recognised == "yunet":
        raise InputError(
            f"{name} is a face detector, not a face recognition model. To use it as the detector, pass "
            f"{setting('detector', 'yunet')}"
        )
    if name.is_dir():
        warn_if_not_the_best(name)
    return published_file(published_name) if published_name else model_file(name)


def card_file(path: Path) -> Path:
    """Return the file in which a model keeps its threshold and its calibration, which must be writable."""
    if name := name_in(path):
        raise InputError(
            f"the published model {name} is read-only. Make your own copy with `vmffl import {name} --output "
            f"{name}.safetensors`, and use that file as the model"
        )
    file = sidecar_file(path) if is_onnx(path) else model_file(path)
    check_writable(file)
    return file


def state_of(path: Path) -> dict[Path, str]:
    """Return the `file_stamp` of each file that a model's path may stand for, or "" for a missing one."""
    in_run = path / "best.safetensors", path / "model.safetensors"
    files = in_run if path.is_dir() else (path, sidecar_file(path))
    return {file.resolve(): file_stamp(file) if os.path.isfile(file) else "" for file in files}  # noqa: PTH113


def wanted_preprocessing(given: Preprocessing | None, sidecar: ModelCard | None) -> Preprocessing | None:
    """Return the preprocessing that the user gave, or else the one that the sidecar stores."""
    if given is not None:
        return given
    if sidecar is not None and sidecar.model.backbone.name == EXTERNAL:
        return sidecar.model.preprocessing
    return None
