"""Exporting a model to ONNX, and checking the result against torch."""

import copy
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch

from vmffl.errors import InputError, require_extra
from vmffl.files import VERSIONS, check_outputs, replacing
from vmffl.model.encoder import Encoder
from vmffl.model.onnx_runner import open_onnx
from vmffl.model.preprocessing import Preprocessing
from vmffl.model.runners import TorchRunner, trial_pixels
from vmffl.model.spec import ModelCard

_TOLERANCE = 1e-3


def export_onnx(encoder: Encoder, card: ModelCard, path: Path) -> float:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra(module, "onnx")
    if path.suffix.lower() != ".onnx":
        raise InputError(f"{path}: the name of an ONNX file must end in .onnx")
    check_outputs({".onnx": path}, [])
    encoder = copy.deepcopy(encoder).to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    program = _traced(encoder, card)
    # The graph itself mirrors, and normalises for its backbone.
    graph_input = Preprocessing(crop=card.model.crop, mirror="none")
    header = {"version": VERSIONS["onnx"], "contents": card.without_program()}
    program.model.metadata_props.update(
        vmffl=json.dumps(header), preprocessing=json.dumps(graph_input.as_stated())
    )
    with replacing(path) as partial:
        program.save(partial, external_data=False)
        pixels = trial_pixels(2, card.model.crop)
        exported = open_onnx(partial, torch.device("cpu"), None)[1](pixels)[0]
        difference = float(np.abs(exported - TorchRunner(encoder)(pixels)[0]).max())
        if not difference < _TOLERANCE:
            raise InputError(
                f"{path} was not written: in ONNX this network differs from torch by {difference:.2g}"
            )
    return difference


def _traced(encoder: Encoder, card: ModelCard) -> "torch.onnx.ONNXProgram":
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # the exporter's own deprecations
            program = torch.onnx.export(
                encoder,
                (torch.zeros(3, *card.model.input_shape, dtype=torch.float32),),
                input_names=["images"],
                output_names=["embedding", "norm", "kappa"][: 2 + card.has_head],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export the backbone '{card.model.backbone.name}': {cause}") from error
    finally:
        exporter_log.setLevel(level)
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program
