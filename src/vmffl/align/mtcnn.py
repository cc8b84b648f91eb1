"""The MTCNN detector (Zhang et al., 2016) on facenet-pytorch's weights, batched over images of any size.

The package itself is not imported, because that takes a second.

P-Net proposes boxes at every level of an image pyramid, R-Net rejects and refines them, and O-Net gives the
final boxes and their landmarks. As in the original MATLAB code, box coordinates count from 1.
"""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vmffl.align.detection import Confidences, Detection, without_duplicates
from vmffl.align.warp import cut_out
from vmffl.devices.cuda import NO_AUTOTUNING
from vmffl.devices.hardware import release_freed_memory
from vmffl.devices.inference import exact_inference

# The face probability that a box needs to pass each stage.
_PNET_THRESHOLD = 0.6
_RNET_THRESHOLD = 0.7
_ONET_THRESHOLD = 0.7
# The side of each network's input, in pixels. P-Net slides over the image in steps of its stride.
_PNET_SIDE = 12
_PNET_STRIDE = 2
_RNET_SIDE = 24
_ONET_SIDE = 48
# The intersection over union above which non-maximum suppression drops a box.
_OVERLAP_WITHIN_LEVEL = 0.5
_OVERLAP_BETWEEN_STAGES = 0.7

_SMALLEST_FACE = 20  # In pixels.
_PYRAMID_STEP = 0.709  # Each level has about half the area of the one before.
_REUSABLE_LEVEL_SIDE = 200  # A first level larger than this is the source of the others, which is cheaper.
_PIXELS_PER_PASS = 2**19  # This keeps a network's activations small.
# About 1,200 of LFW's images. Releasing memory more often would cost time in page faults.
_PIXELS_BETWEEN_RELEASES = 2**25
_CACHED_NUMBERS = 1 << 20  # 4 MB of float32.


class _Architecture(NamedTuple):
    pools: tuple[int | None, ...]  # The size of the max pool after each convolution, if it has one.
    has_dense_layer: bool
    regressions: tuple[str, ...]  # The output layers for box offsets and, in O-Net, landmarks.
    classifier: str  # The output layer for "no face" and "face".


_ARCHITECTURES = {
    "pnet": _Architecture((2, None, None), False, ("conv4_2",), "conv4_1"),
    "rnet": _Architecture((3, 3, None), True, ("dense5_2",), "dense5_1"),
    "onet": _Architecture((3, 3, 2, None), True, ("dense6_2", "dense6_3"), "dense6_1"),
}


class _Candidates(NamedTuple):
    """Boxes that may hold a face, from all the images of a batch."""

    boxes: Tensor  # (N, 4): left, top, right and bottom.
    image_indices: Tensor  # (N,)

    def select(self, rows: Tensor | list[int]) -> "_Candidates":
        """Return only these rows."""
        return _Candidates(self.boxes[rows], self.image_indices[rows])


class MTCNN:
    """A `Detector` that runs on any torch device."""

    confidences = Confidences(
        unlikely=0.9, sure=0.98, upright=0.99, certain=0.999, rotated=0.99, doubt_ratio=10
    )

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pixels_since_release = 0
        self._pnet = Stage("pnet", device)
        self._rnet = Stage("rnet", device)
        self._onet = Stage("onet", device)

    def detect(self, images: Sequence[np.ndarray], smallest: float) -> list[list[Detection]]:
        """Return the faces in each RGB image, down to a size of `smallest` times its shorter side."""
        candidates = self._propose(images, smallest)
        candidates = self._refine(images, candidates)
        return self._finish(images, candidates)

    def straightened(self, image: np.ndarray, face: Detection) -> Detection:
        """Return the face as it is, because MTCNN's landmarks follow a tilted head."""
        return face

    def confidences_if_rotated(self, images: Sequence[np.ndarray], faces: Sequence[Detection]) -> list[float]:
        """Return O-Net's highest confidence in the other three rotations of each image's face."""
        boxes = torch.from_numpy(np.array([face.box for face in faces], np.float32).reshape(-1, 4))
        in_image, patches = _square_patches(images, _Candidates(boxes, torch.arange(len(faces))), _ONET_SIDE)
        confidences = np.zeros(len(faces))
        if patches:
            rotations = [np.rot90(patch, turns) for patch in patches for turns in (1, 2, 3)]
            _, _, probabilities = self._run(self._onet, rotations)
            confidences[in_image.image_indices.numpy()] = probabilities[:, 1].view(-1, 3).amax(1).numpy()
        return confidences.tolist()

    def _propose(self, images: Sequence[np.ndarray], smallest: float) -> _Candidates:
        # P-Net takes the levels of one shape and face size together.
        batches: dict[tuple[tuple[int, ...], float], dict[int, np.ndarray]] = {}
        for image_index, image in enumerate(images):
            for face_size, level in _pyramid(image, smallest):
                batches.setdefault((level.shape, face_size), {})[image_index] = level
        if not batches:
            return _Candidates(torch.empty(0, 4, dtype=torch.float32), torch.empty(0, dtype=torch.long))
        parts = [self._scan(levels, face_size) for (_, face_size), levels in batches.items()]
        boxes, image_indices, offsets, scores = map(torch.cat, zip(*parts, strict=True))
        kept = _non_maximum_suppression(boxes, scores, image_indices, _OVERLAP_BETWEEN_STAGES)
        return _Candidates(_regressed(boxes, offsets, extra_pixels=0), image_indices).select(kept)

    def _scan(self, level_of_image: dict[int, np.ndarray], face_size: float) -> tuple[Tensor, ...]:
        """Return the boxes, image indices, offsets and scores of the windows that P-Net passes."""
        # The outputs are maps with one cell for each position of the window.
        offsets, probabilities = self._run(self._pnet, list(level_of_image.values()))
        level, row, column = torch.nonzero(probabilities[:, 1] >= _PNET_THRESHOLD, as_tuple=True)
        corners = torch.stack([column, row], dim=1) * _PNET_STRIDE
        windows = torch.cat([corners + 1, corners + _PNET_SIDE], dim=1).float()
        boxes = (windows * (face_size / _PNET_SIDE)).floor()
        image_indices = torch.tensor(list(level_of_image))[level]
        scores = probabilities[level, 1, row, column]
        kept = _non_maximum_suppression(boxes, scores, level, _OVERLAP_WITHIN_LEVEL)
        return boxes[kept], image_indices[kept], offsets[level, :, row, column][kept], scores[kept]

    def _refine(self, images: Sequence[np.ndarray], candidates: _Candidates) -> _Candidates:
        candidates, patches = _square_patches(images, candidates, _RNET_SIDE)
        if not patches:
            return candidates
        offsets, probabilities = self._run(self._rnet, patches)
        scores = probabilities[:, 1]
        passed = torch.nonzero(scores > _RNET_THRESHOLD).flatten()
        boxes, image_indices = candidates.select(passed)
        best = _non_maximum_suppression(boxes, scores[passed], image_indices, _OVERLAP_BETWEEN_STAGES)
        return _Candidates(_regressed(boxes, offsets[passed]), image_indices).select(best)

    def _finish(self, images: Sequence[np.ndarray], candidates: _Candidates) -> list[list[Detection]]:
        found: list[list[Detection]] = [[] for _ in images]
        candidates, patches = _square_patches(images, candidates, _ONET_SIDE)
        if not patches:
            return found
        offsets, points, probabilities = self._run(self._onet, patches)
        boxes = _regressed(candidates.boxes, offsets).numpy()
        landmarks = _landmarks_in_image(points, candidates.boxes).numpy()
        scores = probabilities[:, 1].numpy()
        for row in np.flatnonzero(scores > _ONET_THRESHOLD):
            face = Detection(boxes[row], landmarks[row], float(scores[row]))
            found[candidates.image_indices[row]].append(face)
        return [without_duplicates(faces) for faces in found]

    def _run(self, network: "Stage", inputs: Sequence[np.ndarray]) -> list[Tensor]:
        """Return the network's outputs, on the CPU, for RGB images of one shape."""
        height, width = inputs[0].shape[:2]
        batch_size = max(1, _PIXELS_PER_PASS // (height * width))
        outputs = []
        for start in range(0, len(inputs), batch_size):
            pixels = torch.from_numpy(np.stack(inputs[start : start + batch_size])).to(self._device)
            with exact_inference(self._device), NO_AUTOTUNING:
                outputs.append(network(pixels.permute(0, 3, 1, 2).float().sub_(127.5).div_(128)))
        self._pixels_since_release += len(inputs) * height * width
        if self._pixels_since_release > _PIXELS_BETWEEN_RELEASES:
            self._pixels_since_release = 0
            release_freed_memory()
        return [torch.cat(parts).cpu() for parts in zip(*outputs, strict=True)]


class Stage:
    """One network of the cascade: "pnet", "rnet" or "onet"."""

    def __init__(self, name: str, device: torch.device) -> None:
        package = find_spec("facenet_pytorch")
        assert package is not None and package.origin is not None
        stored = torch.load(Path(package.origin).parent / f"data/{name}.pt", device, weights_only=True)
        # The files hold transposed matrices, whose products would round differently.
        self._weights = {
            key: tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor.contiguous()
            for key, tensor in stored.items()
        }
        self._architecture = _ARCHITECTURES[name]

    def __call__(self, values: Tensor) -> list[Tensor]:
        """Return the box offsets, any landmarks, and the probabilities of "no face" and "face"."""
        architecture = self._architecture
        for number, pool in enumerate(architecture.pools, 1):
            values = self._layer(f"conv{number}", values)
            if pool is None:
                values = self._activation(number, values)
            else:
                values = self._activate_and_pool(number, values, pool)
        if architecture.has_dense_layer:
            number = len(architecture.pools) + 1
            values = values.permute(0, 3, 2, 1).flatten(1)
            values = self._activation(number, self._layer(f"dense{number}", values))
        regressions = [self._layer(name, values) for name in architecture.regressions]
        probabilities = self._layer(architecture.classifier, values).softmax(1)
        return [*regressions, probabilities]

    def _layer(self, name: str, inputs: Tensor) -> Tensor:
        weight = self._weights[f"{name}.weight"]
        bias = self._weights[f"{name}.bias"]
        if weight.dim() == 4:
            return F.conv2d(inputs, weight, bias)
        return F.linear(inputs, weight, bias)

    def _activate_and_pool(self, number: int, maps: Tensor, pool: int) -> Tensor:
        """On a CPU, take a few images at a time, so that the activations stay in its cache."""
        images_at_a_time = max(_CACHED_NUMBERS // maps[0].numel(), 1) if maps.is_cpu else len(maps)
        pooled = [
            F.max_pool2d(self._activation(number, part), pool, stride=2, ceil_mode=True)
            for part in maps.split(images_at_a_time)
        ]
        return torch.cat(pooled)

    def _activation(self, number: int, inputs: Tensor) -> Tensor:
        return F.prelu(inputs, self._weights[f"prelu{number}.weight"])


def _pyramid(image: np.ndarray, smallest: float) -> Iterator[tuple[float, np.ndarray]]:
    """Yield each face size, from the smallest, with the image scaled so that it fills P-Net's window."""
    height, width = image.shape[:2]
    source = image
    is_first = True
    face_size: float = _SMALLEST_FACE
    while face_size <= min(height, width):
        if face_size >= smallest * min(height, width):
            shape = int(width * _PNET_SIDE / face_size + 1), int(height * _PNET_SIDE / face_size + 1)
            level = cv2.resize(source, shape, interpolation=cv2.INTER_AREA)
            yield face_size, level
            if is_first and min(shape) > _REUSABLE_LEVEL_SIDE:
                source = level
            is_first = False
        face_size /= _PYRAMID_STEP


def _non_maximum_suppression(boxes: Tensor, scores: Tensor, image_indices: Tensor, overlap: float) -> Tensor:
    """Return the rows that no better box of the same image overlaps, the best first."""
    # OpenCV takes a box as its left, top, width and height.
    rectangles = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], dim=1).double().numpy()
    values = scores.numpy()
    image_of_row = image_indices.numpy()
    is_kept = np.zeros(len(values), bool)
    for image_index in np.unique(image_of_row):
        rows = np.flatnonzero(image_of_row == image_index)
        best = cv2.dnn.NMSBoxes(rectangles[rows].tolist(), values[rows].tolist(), 0, overlap)
        is_kept[rows[list(best)]] = True
    order = np.argsort(-values, kind="stable")
    return torch.from_numpy(order[is_kept[order]])


def _regressed(boxes: Tensor, offsets: Tensor, extra_pixels: int = 1) -> Tensor:
    """Move each edge of each box by its offset, which is a fraction of the box's width or height."""
    sides = boxes[:, 2:] - boxes[:, :2] + extra_pixels
    return boxes + offsets * sides.repeat(1, 2)


def _landmarks_in_image(points: Tensor, boxes: Tensor) -> Tensor:
    """Convert O-Net's five x and then five y, as fractions of a patch, to (N, 5, 2) pixels."""
    shares = points.view(-1, 2, 5).transpose(1, 2)
    sides = boxes[:, None, 2:] - boxes[:, None, :2] + 1
    # As in the original MATLAB code, boxes count from 1 and a patch starts one pixel before its box.
    corners = boxes[:, None, :2] - 2
    return shares * sides + corners


def _square_patches(
    images: Sequence[np.ndarray], candidates: _Candidates, side: int
) -> tuple[_Candidates, list[np.ndarray]]:
    """Make the boxes square. Return those that touch their image, and their contents at this size."""
    boxes, image_indices = candidates
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    half_side = (boxes[:, 2:] - boxes[:, :2]).amax(dim=1, keepdim=True) / 2
    squares = torch.cat([centres - half_side, centres + half_side], dim=1).round()
    edges = squares.int().tolist()
    kept = []
    patches = []
    for row, image_index in enumerate(image_indices.tolist()):
        left, top, right, bottom = edges[row]
        # Boxes count from 1. A black border keeps the landmarks in place.
        patch = cut_out(images[image_index], (left - 1, top - 1, right, bottom), cv2.BORDER_CONSTANT)
        if patch is not None:
            kept.append(row)
            patches.append(cv2.resize(patch, (side, side), interpolation=cv2.INTER_AREA))
    return _Candidates(squares, image_indices).select(kept), patches
