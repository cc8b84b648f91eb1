"""The paper's Fig. 1 and appendix A: the same loss on MNIST's digits, in three dimensions."""

from vmffl.experiments.mnist.experiment import make_pictures

__all__ = ["make_pictures"]
