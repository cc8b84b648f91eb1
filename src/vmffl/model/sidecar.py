"""The sidecar: a JSON file beside an ONNX file, which holds the threshold and κ that vmffl has fitted."""

import json
import logging
from pathlib import Path

from vmffl.files import VERSIONS, write_text
from vmffl.model.onnx_runner import card_from_json
from vmffl.model.spec import ModelCard
from vmffl.published import checksum

logger = logging.getLogger(__name__)


def sidecar_file(onnx_file: Path) -> Path:
    """Return the path of an ONNX file's sidecar."""
    return onnx_file.with_name(f"{onnx_file.name}.vmffl.json")


def write_sidecar(onnx_file: Path, card: ModelCard) -> None:
    """Store a model card beside an ONNX file, with that file's checksum."""
    header = {"version": VERSIONS["onnx"], "sha256": checksum(onnx_file), "contents": card.without_program()}
    write_text(sidecar_file(onnx_file), json.dumps(header, indent=1) + "\n")


def read_sidecar(onnx_file: Path) -> ModelCard | None:
    """Return the model card that is stored beside exactly this ONNX file, if there is one."""
    path = sidecar_file(onnx_file)
    if not path.exists():
        return None
    text = path.read_bytes()
    card = card_from_json(path, text)
    if json.loads(text).get("sha256") != checksum(onnx_file):
        logger.warning(f"{path} is not used: it is for an earlier {onnx_file.name}")
        return None
    return card


def is_valid_for(sidecar: ModelCard, card: ModelCard) -> bool:
    """Return whether a sidecar was fitted with the preprocessing that the model has now."""
    return sidecar.model.as_stated() == card.model.as_stated()


def with_sidecar(card: ModelCard, sidecar: ModelCard, onnx_file: Path) -> ModelCard:
    """Return an ONNX file's model card with its sidecar's fitted values and face detector."""
    if not is_valid_for(sidecar, card):
        logger.warning(f"{sidecar_file(onnx_file)} is not used: it was made with {sidecar.model.as_stated()}")
        return card
    settings = card.model.with_crop(detector=sidecar.model.crop.detector)
    return sidecar.model_copy(update={"model": settings})
