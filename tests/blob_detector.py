"""A stand-in for YuNet, with its inputs and outputs, which takes any isolated bright blob for a face."""

import warnings
from functools import cache, reduce
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from vmffl.files import published

STRIDES = (8, 16, 32)
BGR_WEIGHTS = torch.tensor([0.1, 0.2, 0.7]).view(1, 3, 1, 1) / 255
# In cells, from the corner of the cell at a blob's centre.
BOX = [0.5, 0.6, np.log(3.6), np.log(4.2)]
LANDMARKS = [-0.3, -0.2, 1.2, 0, 0.5, 0.6, -0.2, 1.3, 1, 1.5]
# The mean of the central 3×3 cells, and then of three cells on each side of them.
MEANS = torch.zeros(5, 1, 7, 7)
MEANS[0, 0, 2:5, 2:5] = 1 / 9
MEANS[1, 0, 0, 2:5] = MEANS[2, 0, 6, 2:5] = MEANS[3, 0, 2:5, 0] = MEANS[4, 0, 2:5, 6] = 1 / 3


class BlobDetector(torch.nn.Module):
    def forward(self, bgr):
        brightness = F.conv2d(bgr, BGR_WEIGHTS)
        by_stride = [self.grid(F.avg_pool2d(brightness, stride)) for stride in STRIDES]
        return [outputs[kind] for kind in range(4) for outputs in by_stride]

    def grid(self, cells):
        centre, *sides = (F.conv2d(cells, kernel[None], padding=3) for kernel in MEANS)
        contrast = centre - reduce(torch.maximum, sides)
        # Every output depends on the image, so that a row that is mistaken for another shows.
        maps = [
            torch.sigmoid(8 * contrast - 1.5),
            torch.sigmoid(3 + centre),
            *(
                F.conv2d(centre, torch.full((len(at), 1, 1, 1), 0.1), torch.tensor(at).float())
                for at in (BOX, LANDMARKS)
            ),
        ]
        return [
            each.permute(0, 2, 3, 1).reshape(1, -1, size)
            for each, size in zip(maps, (1, 1, 4, 10), strict=True)
        ]


@cache
def _onnx_file():
    names = [f"{kind}_{stride}" for kind in ("cls", "obj", "bbox", "kps") for stride in STRIDES]
    file = BytesIO()
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(1, 3, 640, 640),)
        torch.onnx.export(BlobDetector(), example, file, output_names=names, opset_version=13, dynamo=False)
    return file.getvalue()


def play_yunet(monkeypatch, folder):
    """Make the stand-in the published YuNet, in a folder of models."""
    path = Path(folder, "blobs.onnx")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(_onnx_file())
    files = {path.name: (path.stat().st_size, published.checksum(path))}
    monkeypatch.setitem(published.PUBLISHED, "yunet", published.Published("some/one", "blob terms", files))
    monkeypatch.setenv("VMFFL_MODELS", str(folder))


def blobs(size, *squares, seed=0):
    """A black RGB image of this height and width, with a textured square at each (x, y, side, brightness)."""
    image = np.zeros((*size, 3), np.uint8)
    random = np.random.default_rng(seed)
    for x, y, side, brightness in squares:
        texture = cv2.resize(random.uniform(0.6, 1, (9, 9, 3)), (side, side))
        image[y - side // 2 :, x - side // 2 :][:side, :side] = 255 * brightness * texture
    return image
