"""Exporting to ONNX, and running an ONNX file, ours or another project's."""

import copy
import hashlib
import json
import logging
import warnings
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveFloat

from vmffl.align import CropSettings
from vmffl.align.warp import TemplateName
from vmffl.errors import InputError, require_extra
from vmffl.files import existing_file, replacing
from vmffl.model.encoder import PIXEL_MEAN, PIXEL_SCALE, Encoder, merge_mirror, with_mirror
from vmffl.model.runners import TorchRunner, trial_pixels
from vmffl.model.spec import Mirror, ModelCard, ModelSettings
from vmffl.model.tensor_file import VERSIONS, check_version
from vmffl.settings import Settings, parse_yaml, read_yaml

_TOLERANCE = 1e-3


class Preprocessing(Settings):
    """A network's input is (pixel − mean) / std, (N, C, H, W). The defaults are InsightFace's."""

    template: TemplateName = "arcface"
    color: Literal["grey", "rgb", "bgr"] = "rgb"
    mean: float = 127.5
    std: PositiveFloat = 127.5
    mirror: Mirror = "mean"  # done outside the graph


def _own_preprocessing(crop: CropSettings) -> Preprocessing:
    return Preprocessing(
        template=crop.template, color=crop.color, mean=PIXEL_MEAN, std=PIXEL_SCALE, mirror="none"
    )


class OnnxRunner:
    def __init__(self, path: Path, session: Any, preprocessing: Preprocessing, is_ours: bool) -> None:
        self._path, self._session, self._preprocessing, self._is_ours = path, session, preprocessing, is_ours
        self._input = session.get_inputs()[0]

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        steps = self._preprocessing
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2).float().sub(steps.mean).div(steps.std)
        batch = (
            with_mirror(images.flip(1) if steps.color == "bgr" else images, steps.mirror).contiguous().numpy()
        )
        if self._is_ours:
            return self._session.run(None, {self._input.name: batch})
        batch = batch.astype(np.float16) if self._input.type == "tensor(float16)" else batch
        size = self._input.shape[0] if isinstance(self._input.shape[0], int) else len(batch)
        features = []
        for start in range(0, len(batch), size):  # a fixed batch size is filled up by repeating pictures
            part = np.resize(batch[start : start + size], (size, *batch.shape[1:]))
            features.append(self._session.run(None, {self._input.name: part})[0].reshape(size, -1))
        merged = merge_mirror(torch.from_numpy(np.concatenate(features)[: len(batch)]).float(), steps.mirror)
        return [output.numpy() for output in merged]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(str(self._preprocessing).encode())
        with self._path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
        # A graph may keep its weights in other files; its answer to a fixed picture covers those.
        digest.update(self(trial_pixels(1, _crop_settings(self._preprocessing)))[0].tobytes())
        return digest.hexdigest()


def _crop_settings(steps: Preprocessing) -> CropSettings:
    return CropSettings(template=steps.template, color="grey" if steps.color == "grey" else "rgb")


def open_onnx(path: Path, device: torch.device, preprocessing: str | None) -> tuple[ModelCard, OnnxRunner]:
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
        card = ModelCard.parse(header["contents"], path)
        return card, OnnxRunner(path, session, _own_preprocessing(card.model.crop), is_ours=True)

    steps = _stated(path, preprocessing)
    crop = _crop_settings(steps)
    wanted, found = [crop.shape[2], *crop.shape[:2]], session.get_inputs()[0].shape
    if len(found) != 4 or any(isinstance(f, int) and f != w for f, w in zip(found[1:], wanted, strict=True)):
        raise InputError(
            f"{path} takes input of shape {found}, but this preprocessing gives {['N', *wanted]}"
        )
    card = ModelCard(model=ModelSettings(crop=crop, mirror=steps.mirror))
    return card, OnnxRunner(path, session, steps, is_ours=False)


def _stated(path: Path, preprocessing: str | None) -> Preprocessing:
    if preprocessing is None:
        raise InputError(
            f"{path} was not exported by vmffl, so state its preprocessing: --preprocessing arcface for "
            "InsightFace's (112×112 RGB in [-1, 1]), or what differs from that, "
            "as in '{color: bgr, mean: 0, std: 1}'"
        )
    if preprocessing.lower() == "arcface":
        return Preprocessing()
    inline = preprocessing.lstrip().startswith("{")
    values = parse_yaml(preprocessing, "preprocessing") if inline else read_yaml(Path(preprocessing))
    return Preprocessing.parse(values, "preprocessing")


def export_onnx(encoder: Encoder, card: ModelCard, path: Path) -> float:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra(module, "onnx")
    if path.suffix.lower() != ".onnx":
        raise InputError(f"{path}: the name of an ONNX file must end in .onnx")
    encoder = copy.deepcopy(encoder).to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    crop = card.model.crop
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter's own deprecations
        program = torch.onnx.export(
            encoder,
            (torch.zeros(3, crop.shape[2], *crop.shape[:2]),),
            input_names=["images"],
            output_names=["embedding", "norm", "kappa"][: 2 + card.has_head],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props["vmffl"] = json.dumps(
        {"version": VERSIONS["onnx"], "contents": card.model_dump()}
    )
    program.model.metadata_props["preprocessing"] = _own_preprocessing(crop).model_dump_json()
    with replacing(path) as partial:
        program.save(partial, external_data=False)
        pixels = trial_pixels(2, crop)
        exported = open_onnx(partial, torch.device("cpu"), None)[1](pixels)[0]
        difference = float(np.abs(exported - TorchRunner(encoder)(pixels)[0]).max())
        if not difference < _TOLERANCE:
            raise RuntimeError(f"the exported network differs from torch by {difference:.2g}")
    return difference
