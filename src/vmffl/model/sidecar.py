"""The sidecar: a JSON file beside an ONNX file, which holds its threshold and its calibration."""

import json
import logging
from pathlib import Path

from vmffl.files.published import checksum
from vmffl.files.reading import VERSIONS
from vmffl.files.writing import write_text
from vmffl.model.card import ModelCard
from vmffl.model.interchange.onnx_graph import data_files
from vmffl.model.onnx_runner import card_from_json
from vmffl.model.preprocessing import Preprocessing

logger = logging.getLogger(__name__)


def sidecar_file(onnx_file: Path) -> Path:
    """Return the path of an ONNX file's sidecar."""
    return onnx_file.with_name(f"{onnx_file.name}.vmffl.json")


def write_sidecar(onnx_file: Path, card: ModelCard) -> None:
    """Store a model card beside an ONNX file, with the checksums of that file and of its external data."""
    header = {
        "version": VERSIONS["onnx"],
        "sha256": checksum(onnx_file),
        "data_sha256": _data_checksums(onnx_file),
        "contents": card.without_program(),
    }
    write_text(sidecar_file(onnx_file), json.dumps(header, indent=1) + "\n")


def read_sidecar(onnx_file: Path) -> ModelCard | None:
    """Return the model card that is stored beside exactly this ONNX file, if there is one."""
    path = sidecar_file(onnx_file)
    if not path.exists():
        return None
    text = path.read_bytes()
    card = card_from_json(path, text)
    if not _is_for(onnx_file, json.loads(text)):
        logger.warning(f"{path} is ignored, because {onnx_file.name} has changed since it was written")
        return None
    return card


def _data_checksums(onnx_file: Path) -> dict[str, str]:
    return {file.name: checksum(file) for file in data_files(onnx_file)}


def _is_for(onnx_file: Path, header: dict[str, object]) -> bool:
    """Return whether a sidecar's checksums are those of the files as they are now."""
    if header.get("sha256") != checksum(onnx_file):
        return False
    # New weights in an external data file can leave the ONNX file itself as it was.
    stored = header.get("data_sha256")
    return not stored or stored == _data_checksums(onnx_file)


def with_sidecar(
    card: ModelCard, sidecar: ModelCard, onnx_file: Path, given: Preprocessing | None
) -> ModelCard:
    """Return an ONNX file's model card with its sidecar's fitted values.

    The face detector is the sidecar's too, unless the preprocessing that the user has `given` names one.
    """
    if sidecar.model.as_stated() != card.model.as_stated():
        logger.warning(
            f"{sidecar_file(onnx_file)} is ignored, because it was made with different preprocessing: "
            f"{sidecar.model.as_stated()}"
        )
        return card
    settings = card.model
    if given is None or "detector" not in given.crop.model_fields_set:
        settings = settings.with_crop(detector=sidecar.model.crop.detector)
    return sidecar.model_copy(update={"model": settings})
