"""The model card of an ONNX file: in the graph that vmffl exported, or in a sidecar file beside any graph."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from vmffl.errors import InputError
from vmffl.files.published import checksum
from vmffl.files.reading import VERSIONS, check_version
from vmffl.files.writing import write_text
from vmffl.model.card import ModelCard
from vmffl.model.interchange.onnx_graph import data_files
from vmffl.model.preprocessing import Preprocessing

if TYPE_CHECKING:
    from onnx import ModelProto

logger = logging.getLogger(__name__)


def header_of(card: ModelCard) -> dict[str, object]:
    """Return the JSON values in which an ONNX file or its sidecar stores a model card."""
    return {"version": VERSIONS["onnx"], "contents": card.without_program()}


def own_card(path: Path, graph: "ModelProto") -> ModelCard | None:
    """Return the model card in a graph that vmffl exported, or None for another project's graph."""
    for entry in graph.metadata_props:
        if entry.key == "vmffl":
            return _card_from_json(path, entry.value)
    return None


def _card_from_json(path: Path, text: str | bytes) -> ModelCard:
    """Parse a model card as an ONNX file or its sidecar stores it."""
    try:
        header = json.loads(text)
        version = header["version"]
        contents = header["contents"]
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path}: the model card in this file is damaged") from None
    check_version(path, "onnx", version)
    return ModelCard.parse_for_onnx(contents, path)


def sidecar_file(onnx_file: Path) -> Path:
    """Return the path of an ONNX file's sidecar."""
    return onnx_file.with_name(f"{onnx_file.name}.vmffl.json")


def write_sidecar(onnx_file: Path, card: ModelCard) -> None:
    """Store a model card beside an ONNX file, with the checksums of that file and of its external data."""
    header = {"sha256": checksum(onnx_file), "data_sha256": _data_checksums(onnx_file), **header_of(card)}
    write_text(sidecar_file(onnx_file), json.dumps(header, indent=1) + "\n")


def read_sidecar(onnx_file: Path) -> ModelCard | None:
    """Return the model card that is stored beside exactly this ONNX file, if there is one."""
    path = sidecar_file(onnx_file)
    if not path.exists():
        return None
    text = path.read_bytes()
    card = _card_from_json(path, text)
    header = json.loads(text)
    # New weights in an external data file can leave the ONNX file itself as it was.
    data = header.get("data_sha256")
    if header.get("sha256") != checksum(onnx_file) or (data and data != _data_checksums(onnx_file)):
        logger.warning(f"{path} is ignored, because {onnx_file.name} has changed since it was written")
        return None
    return card


def _data_checksums(onnx_file: Path) -> dict[str, str]:
    return {file.name: checksum(file) for file in data_files(onnx_file)}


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
