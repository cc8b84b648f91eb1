"""Running an ONNX file with onnxruntime, whether vmffl or another project wrote it."""

import hashlib
import json
import platform
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from vmffl.devices.threads import Restartable
from vmffl.errors import InputError, require_extra
from vmffl.files.reading import check_version
from vmffl.model.card import ModelCard, ModelSettings
from vmffl.model.encoder import merge_flipped, with_flipped
from vmffl.model.interchange.onnx_graph import find_ports, open_session, read_graph
from vmffl.model.interchange.onnx_rewrites import write_prelus_as_convolutions
from vmffl.model.preprocessing import Normalise, Preprocessing, to_input
from vmffl.model.runners import Encoded

if TYPE_CHECKING:
    from onnx import ModelProto


class OnnxRunner:
    """Runs an ONNX file in its own precision. `preprocessing` is used only for another project's file."""

    is_fixed = True

    def __init__(self, path: Path, device: torch.device, preprocessing: Preprocessing | None) -> None:
        self._arguments = (path.absolute(), device, preprocessing)
        graph = read_graph(path)
        # The graph is hashed rather than the file, because its weights may be in other files.
        self._fingerprint = hashlib.sha256(graph.SerializeToString()).hexdigest()
        if device.type == "cpu" and platform.machine().lower() in ("x86_64", "amd64"):
            write_prelus_as_convolutions(graph)
        self._session = Restartable(partial(open_session, path, graph, device))
        card = own_card(path, graph)
        self.has_own_card = card is not None
        if card is None:
            self._ports = find_ports(path, graph, self._session.get(), preprocessing)
            assert preprocessing is not None  # Otherwise `find_ports` has asked for it.
            card = ModelCard(model=ModelSettings.without_backbone(preprocessing))
        self.card = card
        self._preprocessing = None if self.has_own_card else preprocessing

    def __reduce__(self) -> tuple[type["OnnxRunner"], tuple[Path, torch.device, Preprocessing | None]]:
        """A session cannot be pickled, so the other process opens the file again."""
        return OnnxRunner, self._arguments

    def __call__(self, pixels: np.ndarray, dtype: torch.dtype = torch.float32) -> Encoded:
        images = to_input(torch.from_numpy(pixels))
        if self._preprocessing is None:  # vmffl's own graphs flip and normalise the images themselves.
            return Encoded(*self._session.get().run(None, {"images": images.contiguous().numpy()}))
        merge = self._preprocessing.mirror
        images = Normalise(self._preprocessing)(with_flipped(images, merge))
        features = torch.from_numpy(self._ports.features(self._session.get(), images.numpy()))
        embeddings, norms = merge_flipped(features, merge)
        return Encoded(embeddings.numpy(), norms.numpy())

    def fingerprint(self) -> str:
        """Return a hash of the graph and its weights."""
        return self._fingerprint


def own_card(path: Path, graph: "ModelProto") -> ModelCard | None:
    """Return the model card in a graph that vmffl exported, or None for another project's graph."""
    for entry in graph.metadata_props:
        if entry.key == "vmffl":
            return card_from_json(path, entry.value)
    return None


def card_from_json(path: Path, text: str | bytes) -> ModelCard:
    """Parse a model card as an ONNX file or its sidecar stores it."""
    try:
        header = json.loads(text)
        version = header["version"]
        contents = header["contents"]
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path}: the model card in this file is damaged") from None
    check_version(path, "onnx", version)
    return ModelCard.parse_for_onnx(contents, path)


def runs_on_cuda() -> bool:
    """Return whether the installed onnxruntime can use a GPU."""
    require_extra("onnxruntime", "onnx")
    import onnxruntime

    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()
