"""Opening whatever may name a model: `sface`, a `.safetensors` file, a run's folder or an ONNX file."""

import logging
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from vmffl.devices.hardware import choose_device
from vmffl.embeddings import Threshold
from vmffl.embeddings.scores import LikelihoodRatio
from vmffl.errors import InputError, setting
from vmffl.files.cache import cache_folder
from vmffl.files.published import PUBLISHED, checksum, name_in, published_file, recognise
from vmffl.files.reading import VERSIONS, existing_file
from vmffl.files.writing import write_text
from vmffl.model.card import EXTERNAL, LengthKappa, ModelCard, ModelSettings
from vmffl.model.encoder import Encoder
from vmffl.model.files import is_onnx, model_file, read_model, warn_if_not_the_best, write_model
from vmffl.model.interchange.onnx_card import read_sidecar, sidecar_file, with_sidecar
from vmffl.model.interchange.onnx_graph import runs_on_cuda
from vmffl.model.interchange.onnx_import import import_onnx
from vmffl.model.network import Network, OnnxRunner
from vmffl.model.preprocessing import Preprocessing, stated

logger = logging.getLogger(__name__)

_SFACE_PREPROCESSING = {"mean": 0, "std": 1, "mirror": "none"}
_SFACE_CARD = {
    "licence": PUBLISHED["sface"].licence,
    "threshold": Threshold(
        value=0.363, score="cosine", pool="mean", origin="OpenCV's for SFace", detector="yunet"
    ),
    # These two come from `vmffl calibrate` on LFW's peopleDevTrain.
    "length_kappa": LengthKappa(ceiling=256, length=10.773, power=4),
    "unsure_below": 105.2,
    "cluster_threshold": 0.49,  # This gives the best clusters on peopleDevTrain.
    # This is what scripts/studies/fit_sface_ratio.py prints.
    "likelihood_ratio": LikelihoodRatio(
        kappa_range=(52.4856, 183.0976),
        slopes=(3.8957, 9.8988, 10.3398),
        intercepts=(-0.7519, -1.6137, -3.8742),
        bounds=(-3.0734, 5.699),
        fitted_on="peopleDevTrain",
    ),
}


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
        card, encoder = read_sface(path)
        # On a CPU, onnxruntime is about twice as fast as torch.
        graph = OnnxRunner(path, device, card.model) if device.type == "cpu" else None
        network = Network(encoder.moved_to(device), device, graph, is_from_file=True)
    else:
        if device_name == "auto" and device.type == "cuda" and not runs_on_cuda():
            logger.warning(
                f"{path} runs on the CPU. To use the GPU, install onnxruntime-gpu instead of onnxruntime"
            )
            device = torch.device("cpu")
        graph = OnnxRunner(path, device, wanted)
        network = Network(None, device, graph, is_from_file=True)
        if graph.own_card is None:
            assert wanted is not None  # Otherwise the runner has asked for it.
            card = ModelCard(model=ModelSettings.without_backbone(wanted))
        elif given is None:
            card = graph.own_card
        else:
            raise InputError(
                f"{path} carries its own preprocessing, because vmffl exported it. Do not specify one"
            )
    if sidecar is not None:
        card = with_sidecar(card, sidecar, path, given)
    return card, network, ()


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
    """Return the file in which a model keeps its threshold and its calibration."""
    if name := name_in(path):
        raise InputError(
            f"the published model {name} is read-only. Make your own copy with `vmffl import {name} --output "
            f"{name}.safetensors`, and use that file as the model"
        )
    return sidecar_file(path) if is_onnx(path) else model_file(path)


def wanted_preprocessing(given: Preprocessing | None, sidecar: ModelCard | None) -> Preprocessing | None:
    """Return the preprocessing that the user gave, or else the one that the sidecar stores."""
    if given is not None:
        return given
    if sidecar is not None and sidecar.model.backbone.name == EXTERNAL:
        return sidecar.model.preprocessing
    return None


def read_sface(path: Path) -> tuple[ModelCard, Encoder]:
    """Return SFace in torch, from one of its published ONNX files. The conversion is cached if it can be."""
    name = f"{checksum(path)[:32]}-{VERSIONS['model']}"
    with suppress(OSError):
        converted = cache_folder("models") / f"{name}.safetensors"
        if converted.with_suffix(".crc").read_bytes() == _crc(converted).encode():
            card, encoder, _ = read_model(converted)
            return card.model_copy(update=_SFACE_CARD), encoder

    card, encoder, _ = import_onnx(path, stated(_SFACE_PREPROCESSING))
    try:
        converted = cache_folder("models") / f"{name}.safetensors"
        write_model(converted, card, encoder, trained_on=[])
        write_text(converted.with_suffix(".crc"), _crc(converted))
    except OSError as error:
        logger.info(
            f"The cache cannot be used ({error}). To load sface faster, set VMFFL_CACHE to a writable folder."
        )
    return card.model_copy(update=_SFACE_CARD), encoder.eval()


def _crc(path: Path) -> str:
    return str(zlib.crc32(path.read_bytes()))
