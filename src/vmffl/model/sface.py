"""The published model `sface`: what was fitted for it, and its conversion, which is cached if it can be."""

import logging
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from vmffl.devices.threads import Restartable
from vmffl.embeddings import Threshold
from vmffl.embeddings.calibration import LengthKappa, NonMatedScores
from vmffl.embeddings.scores import LikelihoodRatio
from vmffl.files.cache import cache_folder
from vmffl.files.published import PUBLISHED, checksum
from vmffl.files.reading import VERSIONS
from vmffl.files.writing import replacing, write_text
from vmffl.model.card import ModelCard
from vmffl.model.encoder import Encoder
from vmffl.model.files import read_model, write_model
from vmffl.model.interchange.onnx_graph import open_session, read_graph
from vmffl.model.interchange.onnx_import import import_onnx
from vmffl.model.interchange.onnx_ports import Ports
from vmffl.model.interchange.onnx_rewrites import batch_the_last_layer, speed_up_for_cpu
from vmffl.model.network import Network, OnnxRunner
from vmffl.model.preprocessing import stated

logger = logging.getLogger(__name__)

_PREPROCESSING = {"mean": 0, "std": 1, "mirror": "none", "detector": "yunet"}
_CARD = {
    "licence": PUBLISHED["sface"].licence,
    "threshold": Threshold(
        value=0.363, score="cosine", pool="mean", origin="OpenCV's for SFace", detector="yunet"
    ),
    "cluster_threshold": 0.49,  # On peopleDevTrain, its BCubed F-measure is within 0.004 of the best.
    # This comes from `vmffl calibrate` on LFW's peopleDevTrain, with MTCNN.
    "length_kappa": LengthKappa(ceiling=256, length=10.773, power=4),
    # The rest is what scripts/studies/calibrate_sface.py prints.
    "unsure_below": 91.7,
    "non_mated": NonMatedScores(mean=0.08562, quantiles=(0.19914, 0.29127, 0.35858, 0.41444, 0.46838)),
    "likelihood_ratio": LikelihoodRatio(
        kappa_range=(49.7934, 177.0515),
        slopes=(3.88, 9.7927, 11.2675),
        intercepts=(-0.7006, -1.4838, -4.0304),
        bounds=(-3.0734, 5.699),
        fitted_on="peopleDevTrain",
    ),
}


class SFace(NamedTuple):
    """SFace in the two forms that can run it."""

    card: ModelCard
    encoder: Encoder
    graph: bytes  # For onnxruntime on a CPU, where that is about twice as fast as torch.


def read_sface(path: Path) -> SFace:
    """Return SFace from one of its published ONNX files.

    The graph is cached too, because merely importing the `onnx` package takes over half a second.
    """
    with suppress(OSError):
        model_file, graph_file, crc_file = _cached_files(path)
        graph = graph_file.read_bytes()
        if crc_file.read_bytes() == _crc(model_file, graph).encode():
            card, encoder, _ = read_model(model_file)
            return SFace(card.model_copy(update=_CARD), encoder, graph)

    card, encoder, _ = import_onnx(path, stated(_PREPROCESSING))
    published = read_graph(path)
    speed_up_for_cpu(published)
    batch_the_last_layer(published)
    graph = published.SerializeToString()
    try:
        model_file, graph_file, crc_file = _cached_files(path)
        write_model(model_file, card, encoder, trained_on=[])
        with replacing(graph_file) as unfinished:
            unfinished.write_bytes(graph)
        write_text(crc_file, _crc(model_file, graph))
    except OSError as error:
        logger.info(
            f"The cache cannot be used ({error}). To load sface faster, set VMFFL_CACHE to a writable folder."
        )
    return SFace(card.model_copy(update=_CARD), encoder.eval(), graph)


def open_sface(path: Path, device: torch.device) -> tuple[ModelCard, Network]:
    """Return SFace's card, and its network on the device."""
    card, encoder, graph = read_sface(path)
    runner = None
    if device.type == "cpu":
        sessions = Restartable(partial(open_session, path, graph, device))
        (image,) = sessions.get().get_inputs()
        (embedding,) = sessions.get().get_outputs()
        ports = Ports(image.name, "float32", channels_last=False, batch_size=None, embedding=embedding.name)
        runner = OnnxRunner(sessions, checksum(path), card.model, ports)
    return card, Network(encoder.moved_to(device), device, runner, is_from_file=True)


def _cached_files(published: Path) -> list[Path]:
    stem = cache_folder("models") / f"sface-{checksum(published)[:32]}-{VERSIONS['model']}"
    return [stem.with_suffix(suffix) for suffix in (".safetensors", ".onnx", ".crc")]


def _crc(model_file: Path, graph: bytes) -> str:
    return f"{zlib.crc32(model_file.read_bytes())} {zlib.crc32(graph)}"
