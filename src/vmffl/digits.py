"""The paper's MNIST experiment, which is implemented in `vmffl.experiments.mnist`."""

from vmffl.experiments.mnist import make_pictures

__all__ = ["make_pictures"]
