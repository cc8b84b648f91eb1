"""A trained network with all that its use needs: preprocessing, confidence head and threshold."""

from vmffl.model.card import ModelSettings
from vmffl.model.face_model import FaceModel
from vmffl.model.preprocessing import Preprocessing

__all__ = [
    "FaceModel",
    "ModelSettings",
    "Preprocessing",
]
