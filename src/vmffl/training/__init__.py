"""Training a model from a config, as in `train(load_config("quickstart"))`."""

from vmffl.training.config import TrainConfig
from vmffl.training.recipes import load_config
from vmffl.training.run import train

__all__ = ["TrainConfig", "load_config", "train"]
