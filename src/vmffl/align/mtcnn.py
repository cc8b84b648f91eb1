"""The MTCNN cascade (Zhang et al., 2016) on facenet-pytorch's weights, batched over pictures of any sizes."""

from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from vmffl.align.cascade import Stage
from vmffl.align.detector import Confidences, Detection, distinct
from vmffl.devices import exact_inference

_THRESHOLDS = (0.6, 0.7, 0.7)
_WINDOW, _STRIDE = 12, 2
_PYRAMID_STEP = 0.709
_PIXELS_PER_PASS = 1 << 19  # keeps a network's activations small


_SMALLEST_FACE = 20


def pyramid(shorter_side: int, smallest_face: float) -> list[float]:
    """The face sizes to look for, in pixels, smallest first."""
    sizes = []
    while smallest_face <= shorter_side:
        sizes.append(smallest_face)
        smallest_face /= _PYRAMID_STEP
    return sizes


class MTCNN:
    confidences = Confidences(unlikely=0.9, sure=0.98, upright=0.99, far_more=10)

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._propose, self._refine, self._output = (Stage(name, device) for name in ("pnet", "rnet", "onet"))

    def detect(self, images: Sequence[np.ndarray], smallest: float) -> list[list[Detection]]:
        shorter = [min(image.shape[:2]) for image in images]
        face_sizes = [
            [size for size in pyramid(side, _SMALLEST_FACE) if size >= smallest * side] for side in shorter
        ]
        found: list[list[Detection]] = [[] for _ in images]
        boxes, owners = self._proposals(images, face_sizes)

        boxes, owners, patches = _patches(images, _squared(boxes), owners, 24)
        if not patches:
            return found
        shifts, scores = self._run(self._refine, patches)
        kept = _best(boxes, scores[:, 1], owners, _THRESHOLDS[1])

        boxes, owners, patches = _patches(images, _squared(_shifted(boxes, shifts)[kept]), owners[kept], 48)
        if not patches:
            return found
        shifts, points, scores = self._run(self._output, patches)
        # As in the original MATLAB, boxes count from 1 and a patch starts one pixel before its box.
        corners, sides = boxes[:, None, :2] - 2, boxes[:, None, 2:] - boxes[:, None, :2] + 1
        landmarks = (points.view(-1, 2, 5).transpose(1, 2) * sides + corners).numpy()
        final, confidences = _shifted(boxes, shifts).numpy(), scores[:, 1].numpy()
        for index in np.flatnonzero(confidences > _THRESHOLDS[2]):
            found[owners[index]].append(Detection(final[index], landmarks[index], float(confidences[index])))
        return [distinct(faces) for faces in found]

    def _run(self, network: Stage, pictures: Sequence[np.ndarray]) -> list[Tensor]:
        count = max(1, _PIXELS_PER_PASS // (pictures[0].size // 3))
        outputs = []
        for start in range(0, len(pictures), count):
            pixels = torch.from_numpy(np.stack(pictures[start : start + count])).to(self._device)
            with exact_inference(self._device.type):
                outputs.append(network(pixels.permute(0, 3, 1, 2).float().sub_(127.5).div_(128)))
        return [torch.cat(parts).cpu() for parts in zip(*outputs, strict=True)]

    def _proposals(
        self, images: Sequence[np.ndarray], face_sizes: Sequence[list[float]]
    ) -> tuple[Tensor, Tensor]:
        levels = defaultdict(list)
        for owner, (image, sizes) in enumerate(zip(images, face_sizes, strict=True)):
            height, width = image.shape[:2]
            for size in sizes:
                shape = int(width * _WINDOW / size + 1), int(height * _WINDOW / size + 1)
                level = cv2.resize(image, shape, interpolation=cv2.INTER_AREA)
                levels[shape, size].append((owner, level))
                if size == sizes[0] and min(shape) > 200:
                    image = level  # large enough to shrink further, at a fraction of the cost

        nothing = torch.empty(0, dtype=torch.float32)
        all_boxes, all_shifts = [nothing.view(0, 4)], [nothing.view(0, 4)]
        all_scores, all_owners = [nothing], [nothing.long()]
        for (_, size), members in levels.items():
            shifts, scores = self._run(self._propose, [level for _, level in members])
            member, row, column = torch.nonzero(scores[:, 1] >= _THRESHOLDS[0], as_tuple=True)
            corner = torch.stack([column, row], dim=1) * _STRIDE
            boxes = (torch.cat([corner + 1, corner + _WINDOW], dim=1).float() * (size / _WINDOW)).floor()
            kept = _suppressed(boxes, scores[member, 1, row, column], member, 0.5)
            member, row, column = member[kept], row[kept], column[kept]
            all_boxes.append(boxes[kept])
            all_shifts.append(shifts[member, :, row, column])
            all_scores.append(scores[member, 1, row, column])
            all_owners.append(torch.tensor([owner for owner, _ in members])[member])
        boxes, owners = torch.cat(all_boxes), torch.cat(all_owners)
        kept = _best(boxes, torch.cat(all_scores), owners, 0)
        return _shifted(boxes, torch.cat(all_shifts), margin=0)[kept], owners[kept]


def _best(boxes: Tensor, scores: Tensor, owners: Tensor, threshold: float) -> Tensor:
    passed = torch.nonzero(scores > threshold).flatten()
    return passed[_suppressed(boxes[passed], scores[passed], owners[passed], 0.7)]


def _suppressed(boxes: Tensor, scores: Tensor, owners: Tensor, overlap: float) -> Tensor:
    """Non-maximum suppression within each picture: the rows kept, the best first."""
    rectangles = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], dim=1).double().numpy()
    values, pictures = scores.numpy(), owners.numpy()
    kept = np.zeros(len(values), bool)
    for rows in (np.flatnonzero(pictures == picture) for picture in np.unique(pictures)):
        best = cv2.dnn.NMSBoxes(rectangles[rows].tolist(), values[rows].tolist(), 0, overlap)
        kept[rows[list(best)]] = True
    order = np.argsort(-values, kind="stable")
    return torch.from_numpy(order[kept[order]])


def _shifted(boxes: Tensor, shifts: Tensor, margin: int = 1) -> Tensor:
    return boxes + shifts * (boxes[:, 2:] - boxes[:, :2] + margin).repeat(1, 2)


def _squared(boxes: Tensor) -> Tensor:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    half = (boxes[:, 2:] - boxes[:, :2]).amax(dim=1, keepdim=True) / 2
    return torch.cat([centres - half, centres + half], dim=1)


def _patches(
    images: Sequence[np.ndarray], boxes: Tensor, owners: Tensor, side: int
) -> tuple[Tensor, Tensor, list[np.ndarray]]:
    """Cut out each box that touches its picture, black beyond the edge so that landmarks stay in place."""
    boxes = boxes.round()
    kept, patches = [], []
    for index, (box, owner) in enumerate(zip(boxes.int().tolist(), owners.tolist(), strict=True)):
        left, top, right, bottom = box[0] - 1, box[1] - 1, box[2], box[3]
        patch = images[owner][max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
        if patch.size == 0:
            continue
        above, before = max(-top, 0), max(-left, 0)
        below, after = bottom - top - above - patch.shape[0], right - left - before - patch.shape[1]
        if above or below or before or after:
            patch = cv2.copyMakeBorder(patch, above, below, before, after, cv2.BORDER_CONSTANT)
        kept.append(index)
        patches.append(cv2.resize(patch, (side, side), interpolation=cv2.INTER_AREA))
    return boxes[kept], owners[kept], patches
