"""Whatever `--model` may name, as a card and a runner; and keeping what is learned about a model with it."""

import json
import logging
import zlib
from pathlib import Path

import torch

from vmffl.devices import choose_device
from vmffl.embeddings import Threshold
from vmffl.errors import InputError
from vmffl.files import VERSIONS, cache_folder, existing_file, replacing, write_text
from vmffl.model.encoder import Encoder
from vmffl.model.file import model_file, read_model, write_model
from vmffl.model.onnx_graph import open_session, read_graph
from vmffl.model.onnx_import import import_onnx
from vmffl.model.onnx_runner import card_from_json, open_onnx, runs_on_cuda
from vmffl.model.preprocessing import stated
from vmffl.model.runners import OpenCvRunner, Runner, TorchRunner
from vmffl.model.spec import EXTERNAL, LengthKappa, ModelCard
from vmffl.model.torch_import import import_weights
from vmffl.published import PUBLISHED, checksum, name_in, published_file, recognise

logger = logging.getLogger(__name__)

_SFACE_INPUT = {"mean": 0, "std": 1, "mirror": "none"}
_SFACE_CARD = {
    "licence": PUBLISHED["sface"].licence,
    "threshold": Threshold(value=0.363, score="cosine", pool="mean", origin="OpenCV's for SFace"),
    # From `vmffl calibrate` on LFW's peopleDevTrain.
    "length_kappa": LengthKappa(ceiling=256, length=10.773, power=4),
    "unsure_below": 105.2,
    "cluster_threshold": 0.49,  # the best on peopleDevTrain
}


def open_model(
    path: Path, device_name: str | torch.device, preprocessing: str | None
) -> tuple[ModelCard, Runner, list[str], torch.device]:
    """The card, the runner, the people trained on, and the device."""
    device, is_named = choose_device(device_name), name_in(path) is not None
    path = _resolved(path)
    is_onnx = path.suffix.lower() == ".onnx"
    if preprocessing is not None and (is_named or not is_onnx):
        raise InputError(
            f"{path} carries its own preprocessing: state one only for another project's ONNX file"
        )
    if not is_onnx:
        card, encoder, people = read_model(path)
        return card, _on(device, encoder), people, device

    kept, steps = (
        None if is_named else _kept_card(path),
        None if preprocessing is None else stated(preprocessing),
    )
    runner: Runner
    if steps is None and (is_named or recognise(path) == "sface") and not (kept and kept.licence is None):
        card, encoder, graph = _sface(path)
        runner = _on(device, encoder)
        runner = OpenCvRunner(encoder, graph) if device.type == "cpu" else runner
    else:
        if device_name == "auto" and device.type == "cuda" and not runs_on_cuda():
            logger.warning(
                f"{path} runs on the CPU: for the GPU, install onnxruntime-gpu in place of onnxruntime"
            )
            device = torch.device("cpu")
        is_foreign = kept is not None and kept.model.backbone.name == EXTERNAL
        card, runner = open_onnx(
            path, device, steps or (kept.model.preprocessing if kept and is_foreign else None)
        )
    if kept is not None and kept.model.as_stated() != card.model.as_stated():
        logger.warning(f"{card_file(path)} is not used: it was made with {kept.model.as_stated()}")
    elif kept is not None:
        card = kept.model_copy(update={"model": card.model.with_crop(detector=kept.model.crop.detector)})
    return card, runner, [], device


def import_model(path: Path, preprocessing: str | None) -> tuple[ModelCard, Encoder, str]:
    """Another project's model as vmffl's own, and what was recognised, in words."""
    path, steps = _resolved(path), None if preprocessing is None else stated(preprocessing)
    if path.suffix.lower() != ".onnx":
        return import_weights(path, steps)
    if steps is None and recognise(path) == "sface":
        return *_sface(path)[:2], f"{_SFACE_CARD['licence']}; RGB input"
    kept = _kept_card(path)
    card, encoder, difference = import_onnx(path, steps or (kept.model.preprocessing if kept else None))
    if kept is not None and kept.model.as_stated() == card.model.as_stated():
        card = kept.model_copy(update={"model": card.model})
    found = f"ONNX graph: {encoder.traits.dim} dimensions; {card.model.channel_order.upper()} input"
    return card, encoder, f"{found}; within {difference:.1e} of onnxruntime"


def _resolved(path: Path) -> Path:
    name = name_in(path)
    if (name or recognise(existing_file(model_file(path)))) == "yunet":
        raise InputError(f"{path} is a face detector, not a model of faces: choose it with --detector yunet")
    return published_file(name) if name else model_file(path)


def _on(device: torch.device, encoder: Encoder) -> TorchRunner:
    return TorchRunner(encoder.to(device, memory_format=encoder.layout), is_fixed=True)  # type: ignore[call-overload]


def _sface(path: Path) -> tuple[ModelCard, Encoder, Path]:
    """Imported once, and then read from the cache. Also gives its folded graph."""
    stem = cache_folder("models") / f"{checksum(path)[:32]}-{VERSIONS['model']}"
    imported, graph, sums = (stem.with_suffix(suffix) for suffix in (".safetensors", ".onnx", ".crc"))

    def checksums() -> str:
        return str([zlib.crc32(file.read_bytes()) for file in (imported, graph)])

    if (
        not all(file.exists() for file in (imported, graph, sums))
        or sums.read_bytes() != checksums().encode()
    ):
        write_model(imported, *import_onnx(path, stated(_SFACE_INPUT))[:2], [])
        with replacing(graph) as partial:
            open_session(path, read_graph(path), torch.device("cpu"), folded_to=partial)
        write_text(sums, checksums())
    card, encoder, _ = read_model(imported)
    return card.model_copy(update=_SFACE_CARD), encoder, graph


def card_file(path: Path) -> Path:
    """Where a model keeps its threshold and calibration: in itself, or beside an ONNX file."""
    if name := name_in(path):
        raise InputError(
            f"nothing can be stored in the published {name}: make a copy of your own with "
            f"`vmffl import {name} --output {name}.safetensors`, and give that as --model"
        )
    return path.with_name(f"{path.name}.vmffl.json") if path.suffix.lower() == ".onnx" else model_file(path)


def write_card(path: Path, card: ModelCard) -> None:
    header = {"version": VERSIONS["onnx"], "sha256": checksum(path), "contents": card.without_program()}
    write_text(card_file(path), json.dumps(header, indent=1) + "\n")


def _kept_card(path: Path) -> ModelCard | None:
    file = card_file(path)
    if not file.exists():
        return None
    card = card_from_json(file, text := file.read_bytes())
    if json.loads(text).get("sha256") == checksum(path):
        return card
    logger.warning(f"{file} is not used: it is for an earlier {path.name}")
    return None
