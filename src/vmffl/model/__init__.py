"""A trained network with all that its use needs: preprocessing, confidence head and threshold."""

from vmffl.model.decisions import Identification, Match, Verification
from vmffl.model.embeddings import Embeddings
from vmffl.model.face_model import FaceModel
from vmffl.model.spec import ModelSettings, Threshold

__all__ = ["Embeddings", "FaceModel", "Identification", "Match", "ModelSettings", "Threshold", "Verification"]
