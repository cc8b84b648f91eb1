"""A network as another project would write it, and what it should embed."""

import numpy as np
import torch
from torch import nn

PIXELS = np.random.default_rng(0).integers(256, size=(3, 112, 112, 3), dtype=np.uint8)
IMAGES = torch.from_numpy(PIXELS).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def conv(inputs, outputs, size=3, stride=1, groups=1):
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    ]


def as_if_trained(network):
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1)
    for _ in range(3):
        network(IMAGES + torch.randn_like(IMAGES))
    return network.half().float().eval().requires_grad_(False)


def embeddings(network):
    units = [nn.functional.normalize(network(view)) for view in (IMAGES, IMAGES.flip(-1))]
    return nn.functional.normalize(sum(units))


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            *conv(3, 4, 3, 4),
            nn.PReLU(4),
            nn.MaxPool2d(3, 2, 1),
            nn.ZeroPad2d((0, 1, 0, 1)),
            nn.Conv2d(4, 4, 2),
            nn.ReLU6(),
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1), nn.Hardsigmoid())
        self.rest = nn.Sequential(nn.BatchNorm2d(8), nn.LeakyReLU(0.2), nn.AvgPool2d(2), nn.Hardswish())
        self.neck = nn.Sequential(
            nn.Linear(8 * 49, 8),
            nn.BatchNorm1d(8),
            nn.PReLU(8),
            nn.LayerNorm(8),
            nn.GELU(),
            nn.Linear(8, 8, bias=False),
        )

    def forward(self, images):
        maps = self.stem(images)
        maps = self.rest(
            torch.cat([maps * self.gate(maps), maps.tanh() - maps.mean((2, 3), keepdim=True)], 1)
        )
        return self.neck(maps.view(maps.size(0), -1))
