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
from vmffl.model.file import is_onnx
from vmffl.model.onnx_runner import OnnxRunner
from vmffl.model.preprocessing import Preprocessing
from vmffl.model.runners import TorchRunner, noise_pixels
from vmffl.model.spec import ModelCard

_TOLERANCE = 1e-3  # The largest difference from torch in any component of an embedding.


def export_onnx(encoder: Encoder, card: ModelCard, path: Path) -> float:
    """Write an ONNX file. Return the largest difference between its embeddings and torch's."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra(module, "onnx")
    if not is_onnx(path):
        raise InputError(f"{path}: the name of an ONNX file must end in .onnx")
    check_outputs({".onnx": path}, [])
    encoder = copy.deepcopy(encoder).to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    program = _traced(encoder, card)
    # The graph itself flips the images, and normalises them for its backbone.
    graph_input = Preprocessing(crop=card.model.crop, mirror="none")
    header = {"version": VERSIONS["onnx"], "contents": card.without_program()}
    program.model.metadata_props.update(
        vmffl=json.dumps(header), preprocessing=json.dumps(graph_input.as_stated())
    )
    with replacing(path) as partial:
        program.save(partial, external_data=False)
        pixels = noise_pixels(2, card.model.crop)
        by_onnx = OnnxRunner(partial, torch.device("cpu"), None)(pixels).embeddings
        by_torch = TorchRunner(encoder)(pixels).embeddings
        difference = float(np.abs(by_onnx - by_torch).max())
        if not difference < _TOLERANCE:  # This refuses NaN too.
            raise InputError(
                f"{path} was not written: in ONNX this network differs from torch by {difference:.2g}"
            )
    return difference


def _traced(encoder: Encoder, card: ModelCard) -> "torch.onnx.ONNXProgram":
    output_names = ["embedding", "norm"]
    if card.has_head:
        output_names.append("kappa")
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # The exporter warns about its own code.
            program = torch.onnx.export(
                encoder,
                (torch.zeros(3, *card.model.input_shape, dtype=torch.float32),),
                input_names=["images"],
                output_names=output_names,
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
        node.metadata_props.clear()  # These are stack traces, which reveal local paths.
    return program
