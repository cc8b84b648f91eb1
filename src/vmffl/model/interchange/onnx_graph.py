"""Reading an ONNX file, and opening it in onnxruntime."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from vmffl.devices import cuda
from vmffl.errors import InputError, require_extra, setting
from vmffl.files.reading import existing_file
from vmffl.model.interchange.onnx_rewrites import standardise

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession


DETECTOR_KEY = "vmffl_detector"
"""The metadata entry that only a file from `vmffl export --with-detector` has."""

# Importing onnxruntime otherwise starts a telemetry thread, which a forked child waits for when it exits.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_LOG_ONLY_FATAL_ERRORS = 4


class OnlyOnCpu(InputError):
    """onnxruntime cannot use the chosen device, but could use the CPU."""


def load_onnx(path: Path) -> "ModelProto":
    """Return the model in an ONNX file, with all its weights."""
    model = _without_external_data(path)
    files = _existing_data_files(path, model)
    from onnx.external_data_helper import load_external_data_for_model

    try:
        load_external_data_for_model(model, str(path.absolute().parent))
    except Exception as error:  # The errors of onnx share no narrower base class.
        names = ", ".join(file.name for file in files)
        raise InputError(f"{path}: its external data file {names} cannot be read ({error})") from None
    return model


def data_files(path: Path) -> list[Path]:
    """Return the external data files of an ONNX file. Most ONNX files have none."""
    return _existing_data_files(path, _without_external_data(path))


def _without_external_data(path: Path) -> "ModelProto":
    require_extra("onnx", "onnx")
    import onnx

    existing_file(path)
    try:
        return onnx.load(path, load_external_data=False)
    except Exception as error:  # The errors of protobuf and onnx share no narrower base class.
        raise InputError(f"{path}: truncated, or not an ONNX model ({error})") from None


def _existing_data_files(path: Path, model: "ModelProto") -> list[Path]:
    external = [tensor for tensor in model.graph.initializer if tensor.data_location == tensor.EXTERNAL]
    names = {entry.value for tensor in external for entry in tensor.external_data if entry.key == "location"}
    files = [path.parent / name for name in sorted(names)]
    for file in files:
        if not file.is_file():
            raise InputError(
                f"{path}: its weights are in the external data file {file}, which is missing. "
                "Copy that file too, and keep its name"
            )
    return files


def read_graph(path: Path) -> "ModelProto":
    """Read an ONNX file, and bring its graph into the standard form."""
    model = load_onnx(path)
    if any(entry.key == DETECTOR_KEY for entry in model.metadata_props):
        raise InputError(
            f"{path} is from `vmffl export --with-detector`. It takes whole photographs, and only other "
            "programs can use it. In vmffl, use the model that it was exported from, with "
            f"{setting('detector', 'yunet')}"
        )
    try:
        standardise(model)
    except Exception as error:  # A malformed node can raise nearly anything.
        raise InputError(f"{path}: not a valid ONNX graph ({error})") from None
    return model


def open_session(
    path: Path,
    graph: bytes,
    device: torch.device,
    threads: int | None = None,
    folded_to: Path | None = None,
) -> "InferenceSession":
    """Open a serialised graph in onnxruntime, with torch's number of threads. `path` is only for messages.

    With `folded_to`, also write the graph there in standard operators, with constants and batch norms folded.
    """
    require_extra("onnxruntime", "onnx")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or torch.get_num_threads()
    options.log_severity_level = _LOG_ONLY_FATAL_ERRORS
    # This lets quantised weights be folded too.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # Between runs, idle threads must not spin, because the face detector needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if folded_to is not None:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded_to)
    providers: list[str | tuple[str, dict[str, int]]] = ["CPUExecutionProvider"]
    has_gpu_build = cuda.ONNX_PROVIDER in onnxruntime.get_available_providers()
    if cuda.is_cuda(device) and has_gpu_build:
        providers.insert(0, cuda.onnx_provider(device))
    elif cuda.is_cuda(device):
        raise OnlyOnCpu(f"{path}: the installed onnxruntime cannot use CUDA. Replace it with onnxruntime-gpu")
    elif device.type != "cpu":
        raise OnlyOnCpu(f"{path}: an ONNX file cannot run on {device.type}. Convert it with `vmffl import`")
    try:
        session = onnxruntime.InferenceSession(graph, options, providers)
    except Exception as error:  # The errors of onnxruntime share no narrower base class.
        raise InputError(
            f"{path}: truncated, or not an ONNX model that onnxruntime can run ({error})"
        ) from None
    # onnxruntime lists the providers that it was built with, and falls back to the CPU if one does not load.
    if cuda.is_cuda(device) and cuda.ONNX_PROVIDER not in session.get_providers():
        raise OnlyOnCpu(
            f"{path}: onnxruntime-gpu is installed, but could not load its CUDA libraries. Install the "
            "versions of CUDA and cuDNN that it was built for"
        )
    return session
