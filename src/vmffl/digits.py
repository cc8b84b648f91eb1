"""Where the first release offered `vmffl.experiments.mnist`."""

from vmffl.experiments.mnist import make_pictures

__all__ = ["make_pictures"]
