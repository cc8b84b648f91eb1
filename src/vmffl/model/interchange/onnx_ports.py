"""Finding the image input and the embedding output of another project's ONNX graph."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from vmffl.errors import InputError, setting
from vmffl.model.interchange.onnx_card import read_sidecar
from vmffl.model.interchange.onnx_rewrites import constants_of, needed_for
from vmffl.model.preprocessing import Preprocessing

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto
    from onnxruntime import InferenceSession, NodeArg


_NUMPY_TYPE_NAMES = {"float": "float32", "double": "float64"}  # ONNX's other names are NumPy's.

_CHANNEL_COUNTS = (1, 3)
_USUAL_INPUT_SHAPE = (3, 112, 112)
_PROBE_BATCH_SIZE = 3  # A graph is seldom traced on this many images, so it does not pass by chance.
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSumSquare")

# Of several outputs, the embedding is recognised by its name.
_EMBEDDING_NAME = re.compile("emb|feat|descr|fc1", re.IGNORECASE)
_OTHER_NAME = re.compile("logit|prob|class|score|age$|gender|landmark|box", re.IGNORECASE)
_USUAL_EMBEDDING_SIZES = (128, 192, 256, 384, 512)

# A mean or standard deviation above this is taken to be meant for pixels from 0 to 255.
_PIXEL_SCALE = 16
_REARRANGING_OPERATORS = ("Cast", "Transpose", "Identity", "Gather")
_ARITHMETIC_OPERATORS = ("Add", "Sub", "Mul", "Div")


@dataclass(frozen=True)
class Ports:
    """How to give images to a graph, and which of its outputs is the embedding."""

    image: str  # The name of the image input.
    dtype: str
    channels_last: bool
    batch_size: int | None  # None if the graph takes any.
    # Values for the inputs that the embedding does not depend on.
    unused_inputs: dict[str, np.ndarray] = field(default_factory=dict)
    embedding: str = ""  # The name of the embedding output.

    @property
    def probe_size(self) -> int:
        """The number of images with which the graph is tried."""
        return _PROBE_BATCH_SIZE if self.batch_size is None else self.batch_size

    def feed(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """Return the values of all the graph's inputs, for `images` (N, C, H, W)."""
        if self.channels_last:
            images = images.transpose(0, 2, 3, 1)
        if _is_integer(self.dtype):
            images = images.round()
        return {**self.unused_inputs, self.image: np.ascontiguousarray(images, self.dtype)}

    def features(self, session: "InferenceSession", images: np.ndarray) -> np.ndarray:
        """Return the float32 features (N, dim) of `images` (N, C, H, W)."""
        batch_size = len(images) if self.batch_size is None else self.batch_size
        parts = []
        for start in range(0, len(images), batch_size):
            # `np.resize` fills up a short last batch by repeating its images.
            batch = np.resize(images[start : start + batch_size], (batch_size, *images.shape[1:]))
            (features,) = session.run([self.embedding], self.feed(batch))
            parts.append(features.reshape(batch_size, -1))
        return np.concatenate(parts)[: len(images)].astype(np.float32)


def find_ports(
    path: Path, model: "ModelProto", session: "InferenceSession", preprocessing: Preprocessing | None
) -> Ports:
    """Find a graph's image input and embedding output, and check that `preprocessing` suits it.

    Missing preprocessing is an error too, but only after the graph has been found to be a face model.
    """
    image_input = _image_input(path, model, session)
    ports = _input_ports(model, session, image_input)

    stated_shape = _USUAL_INPUT_SHAPE if preprocessing is None else preprocessing.input_shape
    stated_output = None if preprocessing is None else preprocessing.output
    image_shape = _image_shape(image_input, ports.channels_last, default=stated_shape)
    ports, outputs = _probe(path, session, ports, image_shape)
    embedding = _choose_embedding(path, outputs, ports.probe_size, stated_output)

    needed = sorted(needed_for(model, [embedding]) & ports.unused_inputs.keys())
    if needed:
        raise InputError(
            f"{path}: its embedding also needs the input '{needed[0]}', but vmffl can supply only an image"
        )
    if preprocessing is None:
        raise InputError(
            f"{path} was not exported by vmffl, so specify its preprocessing. Pass "
            f"{setting('preprocessing', 'arcface')} "
            "for InsightFace models (112×112 RGB in [-1, 1]), or list the keys that differ from that, as in "
            "'{color: bgr, mean: 0, std: 1}'. For a teacher, set teacher.preprocessing"
        )
    if image_shape != stated_shape:
        raise InputError(
            f"{path} takes input of shape {image_input.shape}, but this preprocessing gives "
            f"{['N', *stated_shape]}"
        )
    takes_pixels = _is_integer(ports.dtype) or _normalises_pixels(model, ports.image)
    if takes_pixels and np.min(preprocessing.std) > _PIXEL_SCALE:
        raise InputError(
            f"{path} takes pixel values from 0 to 255 and normalises them itself, so this preprocessing "
            f"would normalise them twice. Pass {setting('preprocessing', '{mean: 0, std: 1}')}"
        )
    return replace(ports, embedding=embedding)


def _image_input(path: Path, model: "ModelProto", session: "InferenceSession") -> "NodeArg":
    """Return the first four-dimensional input that an output depends on."""
    needed = needed_for(model, [output.name for output in session.get_outputs()])
    for port in session.get_inputs():
        if len(port.shape) == 4 and port.name in needed:
            return port
    raise InputError(f"{path} is not a face model: none of its inputs is a batch of images")


def _input_ports(model: "ModelProto", session: "InferenceSession", image_input: "NodeArg") -> Ports:
    """Return the `Ports` without their embedding, which is found by running the graph."""
    unused_inputs = {}
    for port in session.get_inputs():
        if port.name != image_input.name:
            shape = [size if isinstance(size, int) else 1 for size in port.shape]
            unused_inputs[port.name] = np.zeros(shape, _dtype(port))
    sizes = _fixed_sizes(image_input)
    channels_last = sizes[3] in _CHANNEL_COUNTS and sizes[1] not in _CHANNEL_COUNTS
    batch_size = sizes[0]
    if batch_size is None and unused_inputs:
        batch_size = 1  # The other inputs have one row, so the images go one at a time too.
    if batch_size is None and any(_reduces_every_axis(node) for node in model.graph.node):
        batch_size = 1  # Otherwise an embedding would depend on the other images in its batch.
    return Ports(image_input.name, _dtype(image_input), channels_last, batch_size, unused_inputs)


def _reduces_every_axis(node: "NodeProto") -> bool:
    has_axes = any(node.input[1:]) or any(attribute.name == "axes" for attribute in node.attribute)
    return node.op_type in _REDUCTIONS and not has_axes


def _fixed_sizes(port: "NodeArg") -> list[int | None]:
    """Return the port's shape, with None for each size that is free."""
    return [size if isinstance(size, int) and size > 0 else None for size in port.shape]


def _image_shape(
    image_input: "NodeArg", channels_last: bool, default: tuple[int, int, int]
) -> tuple[int, ...]:
    """Return the (C, H, W) that the input takes. A free size is taken from `default`."""
    if channels_last:
        _, height, width, channels = _fixed_sizes(image_input)
    else:
        _, channels, height, width = _fixed_sizes(image_input)
    sizes = zip((channels, height, width), default, strict=True)
    return tuple(default_size if size is None else size for size, default_size in sizes)


def _dtype(port: "NodeArg") -> str:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    return _NUMPY_TYPE_NAMES.get(name, name)


def _is_integer(dtype: str) -> bool:
    return np.issubdtype(dtype, np.integer)


def _probe(
    path: Path, session: "InferenceSession", ports: Ports, image_shape: tuple[int, ...]
) -> tuple[Ports, dict[str, np.ndarray]]:
    """Return the ports with a batch size that the graph really takes, and its outputs for such a batch."""
    for batch_size in _possible_batch_sizes(session, ports):
        tried = replace(ports, batch_size=batch_size)
        with suppress(InputError):
            outputs = _run_on_zeros(path, session, tried, image_shape)
            if all(len(output) == tried.probe_size for output in outputs.values() if output.ndim > 1):
                return tried, outputs
    # No size suits every output, so any error should be the one for the declared size.
    return ports, _run_on_zeros(path, session, ports, image_shape)


def _possible_batch_sizes(session: "InferenceSession", ports: Ports) -> list[int | None]:
    """A traced graph may declare a free batch size, and still take only the size that it was traced with."""
    if ports.batch_size is not None:
        return [ports.batch_size]
    of_outputs = [_fixed_sizes(port)[0] for port in session.get_outputs() if len(port.shape) > 1]
    return list(dict.fromkeys([None, 1, *of_outputs]))


def _run_on_zeros(
    path: Path, session: "InferenceSession", ports: Ports, image_shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
    """Run the graph once, and return all its outputs by name."""
    feed = ports.feed(np.zeros((ports.probe_size, *image_shape)))
    names = [port.name for port in session.get_outputs()]
    try:
        outputs = session.run(None, feed)
        return {name: np.asarray(output) for name, output in zip(names, outputs, strict=True)}
    except Exception as error:
        raise InputError(
            f"{path} cannot run on a face crop ({error}). Check that it is a face recognition model, not a "
            "detector"
        ) from None


def _is_one_vector_per_image(output: np.ndarray, batch_size: int) -> bool:
    """Return whether this is (N, dim) floats, apart from dimensions of size 1 such as in (N, dim, 1, 1)."""
    if output.dtype.kind != "f" or output.ndim < 2 or len(output) != batch_size:
        return False
    size = output[0].size
    return size > 1 and size == max(output.shape[1:])


def _choose_embedding(path: Path, outputs: dict[str, np.ndarray], batch_size: int, stated: str | None) -> str:
    """Return the name of the output that is the embedding: the given one, or else the only likely one."""
    sizes = {
        name: output[0].size
        for name, output in outputs.items()
        if _is_one_vector_per_image(output, batch_size)
    }
    if stated is not None:
        if stated not in sizes:
            raise InputError(
                f"{path} has no embedding output named '{stated}'. Choose from: {', '.join(sizes)}"
            )
        return stated
    if not sizes:
        shapes = [f"{name} {output.shape}" for name, output in outputs.items()]
        raise InputError(
            f"{path} gives no embedding (one vector per image). Check that it is a face recognition model, "
            f"not a detector. Its outputs include: {', '.join(shapes[:4])}"
        )
    candidates = _most_likely_names(list(sizes))
    if len(candidates) == 1:
        return candidates[0]
    sidecar = read_sidecar(path)
    if sidecar is not None and sidecar.model.output is None:
        # An earlier release chose the output by its size, and fitted the sidecar's values for that one.
        of_usual_size = [name for name in candidates if sizes[name] in _USUAL_EMBEDDING_SIZES]
        return of_usual_size[0] if of_usual_size else max(candidates, key=lambda name: sizes[name])
    choices = ", ".join(f"'{name}' ({sizes[name]:,} numbers)" for name in candidates)
    example = setting("preprocessing", f'{{output: "{candidates[0]}"}}')
    raise InputError(
        f"{path}: several outputs could be the embedding: {choices}. Name one with the preprocessing key "
        f"`output`, as in {example}"
    )


def _most_likely_names(names: list[str]) -> list[str]:
    """Prefer names that suggest an embedding, and then names that do not suggest something else."""
    possible = [name for name in names if not _OTHER_NAME.search(name)]
    likely = [name for name in possible if _EMBEDDING_NAME.search(name)]
    if likely:
        return likely
    if possible:
        return possible
    return names


def _normalises_pixels(model: "ModelProto", image_input: str) -> bool:
    """Return whether the first nodes shift or scale the image as only pixels from 0 to 255 would need."""
    from onnx.numpy_helper import to_array

    constants = constants_of(model.graph)
    image = image_input  # The name of the image's value, as it passes from node to node.
    for node in model.graph.node:
        if image not in node.input:
            continue
        magnitudes = [np.abs(to_array(constants[name])).mean() for name in node.input if name in constants]
        if node.op_type not in _REARRANGING_OPERATORS + _ARITHMETIC_OPERATORS:
            return False
        if node.op_type == "Mul" and magnitudes:
            if magnitudes[0] < 1 / _PIXEL_SCALE:
                return True
            if magnitudes[0] > _PIXEL_SCALE:
                return False  # The graph scales its input up to pixels.
        elif node.op_type in _ARITHMETIC_OPERATORS and magnitudes and magnitudes[0] > _PIXEL_SCALE:
            return True
        image = node.output[0]
    return False
