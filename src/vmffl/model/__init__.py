"""A trained network with all that its use needs: preprocessing, confidence head and threshold."""

from vmffl.embeddings import Embeddings, Identification, Match, Threshold, Verification
from vmffl.model.face_model import FaceModel
from vmffl.model.preprocessing import Preprocessing
from vmffl.model.spec import ModelSettings

__all__ = [
    "Embeddings",
    "FaceModel",
    "Identification",
    "Match",
    "ModelSettings",
    "Preprocessing",
    "Threshold",
    "Verification",
]
