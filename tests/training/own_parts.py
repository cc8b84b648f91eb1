"""Very short runs with a user's own network, loss and dataset."""

import random
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from helpers import pattern, save, weights
from torch import nn

from vmffl import FaceModel, register_backbone, register_loss
from vmffl.embeddings import Threshold
from vmffl.embeddings.calibration import LengthKappa
from vmffl.training import TrainConfig, train

IMAGES = [(pattern(row % 4, row, (8, 8)), row % 4) for row in range(24)]


HELD_OUT = {"data": {"held_out": 0.3}, "validation": {"best": "held_out/loss", "untrained": True}}


def draw():
    return random.random() + np.random.rand() + torch.rand(()).item()


@register_backbone("three_norms")
class ThreeNorms(nn.Sequential):
    def __init__(self, input_shape, pretrained: bool = False, noise: float = 0.0, mask: str = "0"):
        stem = nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.BatchNorm2d(2), nn.BatchNorm2d(2, affine=False))
        super().__init__(stem, nn.Flatten(), nn.Linear(8, 6), nn.BatchNorm1d(6))
        self.noise = noise
        self.gain = 1 + noise * draw()
        self.register_buffer("mask", torch.full((3, 3), float(mask)).triu(1))
        if pretrained:
            self[2].weight.data = torch.arange(48.0).view(6, 8).sin()

    def forward(self, images):
        return self.gain * super().forward(images) + self.noise * draw()


@register_loss("random_scale")
class RandomScale(nn.Linear):
    def __init__(self, in_features, num_classes):
        super().__init__(in_features, num_classes)
        self.scale = draw()

    def forward(self, features, labels):
        return F.cross_entropy((self.scale + draw()) * super().forward(features), labels)


class Flickering(list):
    def __getitem__(self, row):
        image, label = super().__getitem__(row)
        return image // 2 + np.uint8(40 * draw()), label


def run(output, backbone=(), optim=(), dataset=IMAGES, resume=False, overwrite=False, **sections):
    config = {
        "output": output,
        "model": {
            "backbone": {"name": "three_norms", **dict(backbone)},
            "crop": {"template": "resize", "size": [8, 8], "color": "rgb"},
        },
        "optim": {"batch_size": 8, "epochs": 2, "lr": 0.01, **dict(optim)},
        "run": {"device": "cpu", "precision": "fp32"},
    }
    with mock.patch("vmffl.training.run.write_report"):  # Drawing takes longer than these runs do.
        train(TrainConfig.parse(config | sections, "the test"), resume, overwrite, dataset=dataset)


def assert_same(first, second, name="checkpoint"):
    torch.testing.assert_close(weights(first, name), weights(second, name), atol=0, rtol=0)


def write_benchmark(root, identity_of):
    """Write 24 images in four folders, and return a benchmark's settings."""
    for row in range(24):
        save(f"{root}/{row % 4}/{row}.png", pattern(identity_of(row), row, (8, 8)))
    return {"benchmark": "folder", "root": root}


def disturb_generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def calibrated_start():
    """Write a model with a threshold and a κ to the folder `start`, and return it."""
    run("start")
    model = FaceModel.load("start")
    threshold = Threshold(value=0.4, score="cosine", pool="mean", origin="a test")
    kappa = LengthKappa(ceiling=50, length=2, power=3)
    model.card = model.card.model_copy(update={"threshold": threshold, "length_kappa": kappa})
    model.trained_on = ["someone else"]
    model.save("start/model.safetensors")
    return model
