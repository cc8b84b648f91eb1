"""Exporting a model to ONNX, and checking the result against torch."""

import copy
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from vmffl.errors import InputError, require_extra
from vmffl.files.writing import check_outputs, replacing
from vmffl.model.card import ModelCard
from vmffl.model.encoder import Encoder
from vmffl.model.files import is_onnx
from vmffl.model.interchange.onnx_card import header_of
from vmffl.model.network import noise_pixels, open_onnx, run_in_torch
from vmffl.model.preprocessing import Preprocessing

_TOLERANCE = 1e-3  # The largest difference from torch in any component of an embedding.


def export_onnx(encoder: Encoder, card: ModelCard, path: Path) -> float:
    """Write an ONNX file. Return the largest difference between its embeddings and torch's."""
    check_export(path)
    encoder = exportable_copy(encoder)
    output_names = ["embedding", "norm", "kappa"] if card.has_head else ["embedding", "norm"]
    program = traced(
        encoder,
        torch.zeros(3, *card.model.input_shape, dtype=torch.float32),
        card,
        input_names=["images"],
        output_names=output_names,
        dynamic_shapes=({0: "batch"},),
    )
    # The graph itself flips the images, and normalises them for its backbone.
    graph_input = Preprocessing(crop=card.model.crop, mirror="none")
    program.model.metadata_props.update(
        vmffl=json.dumps(header_of(card)), preprocessing=json.dumps(graph_input.as_stated())
    )
    with replacing(path) as partial:
        program.save(partial, external_data=False)
        pixels = noise_pixels(2, card.model.crop)
        runner, _ = open_onnx(partial, torch.device("cpu"), preprocessing=None)
        by_onnx = runner(pixels).embeddings
        by_torch = run_in_torch(encoder, pixels).embeddings
        difference = float(np.abs(by_onnx - by_torch).max())
        if not difference < _TOLERANCE:  # This rejects NaN too.
            raise InputError(
                f"{path} was not written: the exported network's embeddings differ from torch's by "
                f"{difference:.2g}, which is too large"
            )
    return difference


def check_export(path: Path) -> None:
    """Raise an `InputError` unless the packages for an export are installed and `path` can take the file."""
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require_extra(module, "onnx")
    if not is_onnx(path):
        raise InputError(f"{path}: the name of an ONNX file must end in .onnx")
    check_outputs({".onnx": path}, [])


def exportable_copy(encoder: Encoder) -> Encoder:
    """Return a copy on the CPU and in evaluation mode, so that an export leaves the original as it is."""
    return copy.deepcopy(encoder).to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]


def traced(
    network: nn.Module, example: torch.Tensor, card: ModelCard, **options: Any
) -> "torch.onnx.ONNXProgram":
    """Convert a network to ONNX. `options` are those of `torch.onnx.export`."""
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # The exporter warns about its own code.
            program = torch.onnx.export(network, (example,), dynamo=True, verbose=False, **options)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export the backbone '{card.model.backbone.name}': {cause}") from error
    finally:
        exporter_log.setLevel(level)
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # These are stack traces, which reveal local paths.
    return program
