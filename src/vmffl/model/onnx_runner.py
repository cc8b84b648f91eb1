"""Running an ONNX file, ours or another project's."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vmffl.errors import InputError, require_extra
from vmffl.files import check_version, existing_file
from vmffl.model.encoder import merge_mirror, with_mirror
from vmffl.model.preprocessing import Normalise, Preprocessing, stated, to_input
from vmffl.model.runners import trial_pixels
from vmffl.model.spec import ModelCard, ModelSettings
from vmffl.registry import UNCHECKED


class OnnxRunner:
    def __init__(
        self, path: Path, device: torch.device, session: Any, preprocessing: Preprocessing, is_ours: bool
    ) -> None:
        self._path, self._session, self._preprocessing, self._is_ours = (
            path.absolute(),
            session,
            preprocessing,
            is_ours,
        )
        self._device, self._input = device, session.get_inputs()[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """A session cannot be pickled, so the other process opens the file again."""
        return _reopened, (self._path, self._device, None if self._is_ours else self._preprocessing)

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        images, mirror = to_input(torch.from_numpy(pixels)), self._preprocessing.mirror
        if self._is_ours:
            return self._session.run(None, {self._input.name: images.contiguous().numpy()})
        batch = Normalise(self._preprocessing)(with_mirror(images, mirror)).contiguous().numpy()
        batch = batch.astype(np.float16) if self._input.type == "tensor(float16)" else batch
        size = self._input.shape[0] if isinstance(self._input.shape[0], int) else len(batch)
        features = []
        for start in range(0, len(batch), size):  # a fixed batch size is filled up by repeating pictures
            part = np.resize(batch[start : start + size], (size, *batch.shape[1:]))
            features.append(self._session.run(None, {self._input.name: part})[0].reshape(size, -1))
        merged = merge_mirror(torch.from_numpy(np.concatenate(features)[: len(batch)]).float(), mirror)
        return [output.numpy() for output in merged]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(str(self._preprocessing).encode())
        with self._path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
        # A graph may keep its weights in other files; its answer to a fixed picture covers those.
        digest.update(self(trial_pixels(1, self._preprocessing.crop))[0].tobytes())
        return digest.hexdigest()


def _reopened(path: Path, device: torch.device, preprocessing: Preprocessing | None) -> OnnxRunner:
    return open_onnx(path, device, preprocessing)[1]


def open_onnx(
    path: Path, device: torch.device, preprocessing: str | Preprocessing | None
) -> tuple[ModelCard, OnnxRunner]:
    require_extra("onnxruntime", "onnx")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    on_gpu = device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    providers = (
        [("CUDAExecutionProvider", {"device_id": device.index or 0})] if on_gpu else ["CPUExecutionProvider"]
    )
    existing_file(path)
    try:
        session = onnxruntime.InferenceSession(path, options, providers)
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise InputError(
            f"{path}: truncated, or not an ONNX model that onnxruntime can run ({error})"
        ) from None

    metadata = session.get_modelmeta().custom_metadata_map
    if "vmffl" in metadata:
        if preprocessing is not None:
            raise InputError(f"{path} carries its own preprocessing: state none")
        header = json.loads(metadata["vmffl"])
        check_version(path, "onnx", header["version"])
        card = ModelCard.parse(header["contents"], path, UNCHECKED)  # the graph needs no plugin
        return card, OnnxRunner(path, device, session, card.model, is_ours=True)

    if preprocessing is None:
        raise InputError(
            f"{path} was not exported by vmffl, so state its preprocessing: --preprocessing arcface for "
            "InsightFace's (112×112 RGB in [-1, 1]), or what differs from that, "
            "as in '{color: bgr, mean: 0, std: 1}'"
        )
    steps = stated(preprocessing)
    wanted, found = steps.input_shape, session.get_inputs()[0].shape
    if len(found) != 4 or any(isinstance(f, int) and f != w for f, w in zip(found[1:], wanted, strict=True)):
        raise InputError(
            f"{path} takes input of shape {found}, but this preprocessing gives {['N', *wanted]}"
        )
    return ModelCard(model=ModelSettings.without_backbone(steps)), OnnxRunner(
        path, device, session, steps, is_ours=False
    )
