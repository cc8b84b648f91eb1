"""The published SFace model: its settings, and its conversion, which is made once and cached."""

import logging
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from vmffl.embeddings import Threshold
from vmffl.embeddings.scores import LikelihoodRatio
from vmffl.files.cache import cache_folder
from vmffl.files.published import PUBLISHED, checksum
from vmffl.files.reading import VERSIONS
from vmffl.files.writing import replacing, write_text
from vmffl.model.card import LengthKappa, ModelCard
from vmffl.model.encoder import Encoder
from vmffl.model.files import read_model, write_model
from vmffl.model.interchange.onnx_graph import open_session, read_graph
from vmffl.model.interchange.onnx_import import import_onnx
from vmffl.model.preprocessing import stated

logger = logging.getLogger(__name__)

_PREPROCESSING = {"mean": 0, "std": 1, "mirror": "none"}
_CARD = {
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


class SFace(NamedTuple):
    """SFace in the two forms that can run it."""

    card: ModelCard
    encoder: Encoder
    graph: bytes  # An ONNX file with its constants folded, for OpenCV.


def read_sface(path: Path) -> SFace:
    """Return SFace from one of its published ONNX files. It needs no cache, but loads faster with one."""
    try:
        return _read_conversion(path, cache_folder("models"))
    except OSError as error:
        logger.info(
            f"The cache cannot be used ({error}). To load sface faster, set VMFFL_CACHE to a writable folder."
        )
    with TemporaryDirectory() as folder:
        return _read_conversion(path, Path(folder))


def _read_conversion(path: Path, folder: Path) -> SFace:
    """Read the conversion in this folder, making it first if it is missing or damaged."""
    stem = folder / f"{checksum(path)[:32]}-{VERSIONS['model']}"
    imported = stem.with_suffix(".safetensors")
    graph = stem.with_suffix(".onnx")
    checksums = stem.with_suffix(".crc")

    is_cached = imported.exists() and graph.exists() and checksums.exists()
    if not is_cached or checksums.read_bytes() != _checksums_of(imported, graph).encode():
        _convert(path, imported, graph)
        write_text(checksums, _checksums_of(imported, graph))
    card, encoder, _ = read_model(imported)
    return SFace(card.model_copy(update=_CARD), encoder, graph.read_bytes())


def _convert(published: Path, imported: Path, graph: Path) -> None:
    with replacing(graph) as partial:  # In a read-only folder, this fails before the slow work.
        card, encoder, _ = import_onnx(published, stated(_PREPROCESSING))
        write_model(imported, card, encoder, trained_on=[])
        open_session(published, read_graph(published), torch.device("cpu"), folded_to=partial)


def _checksums_of(*paths: Path) -> str:
    return str([zlib.crc32(path.read_bytes()) for path in paths])
