"""Calibrating a trained confidence head on people whom its backbone never saw.

A backbone has memorised its own people, so a head trained on them is far too sure of everyone. That does
not hurt ranking faces by quality, but the mutual likelihood score then follows κ more than the cosine.
"""

import logging
import math

import numpy as np
import torch
from torch import Tensor

from vmffl.data.degrade import KINDS, degrade
from vmffl.devices import exact_inference
from vmffl.model import FaceModel
from vmffl.model.encoder import to_input
from vmffl.training.dataset import Split, TrainingData
from vmffl.vmf import mutual_likelihood_from_cosine

logger = logging.getLogger(__name__)
