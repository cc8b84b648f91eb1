from torch import Tensor, nn


class Backbone(nn.Module):
    """`body` takes (N, channels, height, width) in [-1, 1] to a map; `neck` takes the map to (N, dim)."""

    def __init__(self, body: nn.Module, neck: nn.Module, map_shape: tuple[int, int, int], dim: int) -> None:
        super().__init__()
        self.body, self.neck = body, neck
        self.map_shape, self.dim = map_shape, dim

    def forward_features(self, images: Tensor) -> Tensor:
        return self.body(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.neck(self.body(images))
