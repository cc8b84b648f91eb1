"""Another project's ONNX file: its picture input, its embedding output, and what it expects."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vmffl.errors import InputError, require_extra
from vmffl.files import existing_file
from vmffl.model.preprocessing import Preprocessing

logger = logging.getLogger(__name__)
_TYPES = {"float": "float32", "double": "float64"}
_EMBEDDING = re.compile("emb|feat|descr|fc1", re.IGNORECASE)
_OTHER = re.compile("logit|prob|class|score|age$|gender|landmark|box", re.IGNORECASE)
_USUAL_SIZES = (128, 192, 256, 384, 512)


def read_graph(path: Path) -> Any:
    """Less the inputs that no node uses, and those that are weights, which could then not be folded."""
    require_extra("onnx", "onnx")
    import onnx

    existing_file(path)
    try:
        model = onnx.load(path)
    except Exception as error:  # protobuf's and onnx's errors share no narrower base
        raise InputError(f"{path}: truncated, or not an ONNX model ({error})") from None
    stored = {tensor.name for tensor in model.graph.initializer}
    used = {name for node in model.graph.node for name in node.input}
    has_subgraphs = any(attribute.HasField("g") for node in model.graph.node for attribute in node.attribute)
    inputs = [v for v in model.graph.input if v.name not in stored and (v.name in used or has_subgraphs)]
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
    return model


def open_session(path: Path, model: Any, device: torch.device, folded_to: Path | None = None) -> Any:
    """`folded_to` gets the graph with its constants and batch norms folded, in standard operators."""
    require_extra("onnxruntime", "onnx")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # So that quantised weights are folded too.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the detector needs the cores
    if folded_to is not None:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded_to)
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda":
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0, "use_tf32": 0}))
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise InputError(
            f"{path}: truncated, or not an ONNX model that onnxruntime can run ({error})"
        ) from None
    if device.type == "cuda" and "CUDAExecutionProvider" not in session.get_providers():
        raise InputError(f"{path}: {NO_CUDA}")
    return session


NO_CUDA = "this onnxruntime cannot use CUDA: install onnxruntime-gpu in its place, or give --device cpu"


@dataclass(frozen=True)
class Ports:
    picture: str
    dtype: str
    channels_last: bool
    batch: int | None  # if it is fixed
    unused: dict[str, np.ndarray]  # values for the inputs that the embedding does not depend on
    embedding: str = ""

    def feed(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """`images` is (N, C, H, W)."""
        images = images.transpose(0, 2, 3, 1) if self.channels_last else images
        images = images.round() if np.dtype(self.dtype).kind in "iu" else images
        return {**self.unused, self.picture: np.ascontiguousarray(images, self.dtype)}

    def features(self, session: Any, images: np.ndarray) -> np.ndarray:
        size, parts = self.batch or len(images), []
        for start in range(0, len(images), size):  # a fixed batch size is filled up by repeating pictures
            part = np.resize(images[start : start + size], (size, *images.shape[1:]))
            parts.append(session.run([self.embedding], self.feed(part))[0].reshape(size, -1))
        return np.concatenate(parts)[: len(images)].astype(np.float32)


def find_ports(path: Path, model: Any, session: Any, preprocessing: Preprocessing | None) -> Ports:
    inputs = session.get_inputs()
    pictures = [
        port
        for port in inputs
        if len(port.shape) == 4 and port.name in needed_for(model, session.get_outputs())
    ]
    if not pictures:
        raise InputError(f"{path} is no face model: none of its inputs is a batch of pictures")
    picture, others = pictures[0], [port for port in inputs if port is not pictures[0]]
    fixed = [size if isinstance(size, int) and size > 0 else None for size in picture.shape]
    channels_last = fixed[3] in (1, 3) and fixed[1] not in (1, 3)
    batch, taken = fixed[0], [fixed[3], *fixed[1:3]] if channels_last else fixed[1:]
    unused = {
        port.name: np.zeros([size if isinstance(size, int) else 1 for size in port.shape], _dtype(port))
        for port in others
    }
    # With other inputs of one row, the pictures go one at a time too.
    ports = Ports(picture.name, _dtype(picture), channels_last, batch or (1 if others else None), unused)

    given = preprocessing.input_shape if preprocessing else (3, 112, 112)
    trial = np.zeros([ports.batch or 2, *(size or usual for size, usual in zip(taken, given, strict=True))])
    embedding = _embedding(
        path, session, ports.feed(trial), len(trial), preprocessing.output if preprocessing else None
    )
    if needed := sorted(needed_for(model, [embedding]) & unused.keys()):
        raise InputError(
            f"{path}: its embedding also needs the input '{needed[0]}', and vmffl can give only a picture"
        )
    if preprocessing is None:
        raise InputError(
            f"{path} was not exported by vmffl, so state its preprocessing: --preprocessing arcface for "
            "InsightFace's (112×112 RGB in [-1, 1]), or what differs from that, as in "
            "'{color: bgr, mean: 0, std: 1}'"
        )
    if trial.shape[1:] != given:
        raise InputError(
            f"{path} takes input of shape {picture.shape}, but this preprocessing gives {['N', *given]}"
        )
    takes_pixels = np.dtype(ports.dtype).kind in "iu" or _scales_pixels(model, picture.name)
    if takes_pixels and np.min(preprocessing.std) > 16:
        raise InputError(
            f"{path} takes pixels from 0 to 255 and normalises them itself, so this preprocessing would "
            "do it twice: state --preprocessing '{mean: 0, std: 1}'"
        )
    return replace(ports, embedding=embedding)


def _dtype(port: Any) -> str:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    return _TYPES.get(name, name)


def needed_for(model: Any, outputs: list[Any]) -> set[str]:
    """The names of all that these outputs depend on."""
    needed = {getattr(output, "name", output) for output in outputs}
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
    return needed


def _embedding(path: Path, session: Any, feed: dict[str, np.ndarray], batch: int, wanted: str | None) -> str:
    names = [port.name for port in session.get_outputs()]
    try:
        outputs = dict(zip(names, map(np.asarray, session.run(None, feed)), strict=True))
    except Exception as error:
        raise InputError(f"{path} cannot run on a face crop; is it a detector? ({error})") from None
    sizes = {
        name: values[0].size
        for name, values in outputs.items()
        if values.dtype.kind == "f"
        and values.shape[:1] == (batch,)
        and max(values.shape[1:], default=0) == values[0].size > 1
    }
    if wanted is not None and wanted not in sizes:
        raise InputError(f"{path} has no embedding called '{wanted}'. Choose from: {', '.join(sizes)}")
    if not sizes:
        shapes = ", ".join(f"{name} {values.shape}" for name, values in list(outputs.items())[:4])
        raise InputError(
            f"{path} gives no embedding, one vector a picture; is it a detector? Its outputs: {shapes}"
        )
    likely = [name for name in sizes if _EMBEDDING.search(name) and not _OTHER.search(name)]
    likely = (
        [wanted] if wanted else likely or [name for name in sizes if not _OTHER.search(name)] or list(sizes)
    )
    chosen = next(
        (name for name in likely if sizes[name] in _USUAL_SIZES), max(likely, key=sizes.__getitem__)
    )
    if len(likely) > 1:
        logger.warning(
            f"{path}: the output '{chosen}' is taken as the embedding, of {', '.join(likely)}; the "
            "preprocessing key `output` chooses"
        )
    return chosen


def _scales_pixels(model: Any, picture: str) -> bool:
    """Whether the first nodes subtract or scale as only pixels from 0 to 255 would need."""
    from onnx.numpy_helper import to_array

    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {
        node.output[0]: node.attribute[0].t
        for node in model.graph.node
        if node.op_type == "Constant" and node.attribute[0].name == "value"
    }
    value = picture
    for node in (node for node in model.graph.node if value in node.input):
        amounts = [np.abs(to_array(constants[name])).mean() for name in node.input if name in constants]
        if node.op_type not in ("Cast", "Transpose", "Identity", "Gather", "Add", "Sub", "Mul", "Div"):
            break
        if amounts and node.op_type in ("Add", "Sub", "Mul", "Div"):
            if amounts[0] < 1 / 16 if node.op_type == "Mul" else amounts[0] > 16:
                return True
            if node.op_type == "Mul" and amounts[0] > 16:
                break  # it makes pixels of its input
        value = node.output[0]
    return False
