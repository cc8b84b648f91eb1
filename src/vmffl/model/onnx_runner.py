"""Running an ONNX file, ours or another project's."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vmffl.errors import InputError, require_extra
from vmffl.files import check_version
from vmffl.model.encoder import merge_mirror, with_mirror
from vmffl.model.onnx_graph import NO_CUDA, find_ports, open_session, read_graph
from vmffl.model.preprocessing import Normalise, Preprocessing, to_input
from vmffl.model.spec import ModelCard, ModelSettings
from vmffl.registry import UNCHECKED


class OnnxRunner:
    is_fixed = True

    def __init__(self, path: Path, device: torch.device, preprocessing: Preprocessing | None) -> None:
        self.path, self._device, self._stated = path.absolute(), device, preprocessing
        model = read_graph(path)
        self._digest = hashlib.sha256(
            model.SerializeToString()
        ).hexdigest()  # with any weights in other files
        self._session = open_session(path, model, device)
        self.card = own_card(path, model)
        self._ports = None
        if self.card is None:
            self._ports = find_ports(path, model, self._session, preprocessing)
        elif preprocessing is not None:
            raise InputError(f"{path} carries its own preprocessing: state none")

    def __reduce__(self) -> tuple[Any, ...]:
        """A session cannot be pickled, so the other process opens the file again."""
        return OnnxRunner, (self.path, self._device, self._stated)

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        images = to_input(torch.from_numpy(pixels))
        if self._ports is None or self._stated is None:
            return self._session.run(None, {"images": images.contiguous().numpy()})
        images = Normalise(self._stated)(with_mirror(images, self._stated.mirror))
        features = torch.from_numpy(self._ports.features(self._session, images.numpy()))
        return [output.numpy() for output in merge_mirror(features, self._stated.mirror)]

    def fingerprint(self) -> str:
        return self._digest


def own_card(path: Path, model: Any) -> ModelCard | None:
    """The card of a file that vmffl exported."""
    text = next((entry.value for entry in model.metadata_props if entry.key == "vmffl"), None)
    return None if text is None else card_from_json(path, text)


def card_from_json(path: Path, text: str | bytes) -> ModelCard:
    try:
        header = json.loads(text)
        version, contents = header["version"], header["contents"]
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path}: its description is damaged") from None
    check_version(path, "onnx", version)
    return ModelCard.parse(contents, path, UNCHECKED)  # the graph needs no plugin


def open_onnx(
    path: Path, device: torch.device, preprocessing: Preprocessing | None
) -> tuple[ModelCard, OnnxRunner]:
    if device.type == "cuda" and not runs_on_cuda():
        raise InputError(f"{path}: {NO_CUDA}")
    runner = OnnxRunner(path, device, preprocessing)
    if runner.card is not None:
        return runner.card, runner
    assert preprocessing is not None
    return ModelCard(model=ModelSettings.without_backbone(preprocessing)), runner


def runs_on_cuda() -> bool:
    require_extra("onnxruntime", "onnx")
    import onnxruntime

    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()
