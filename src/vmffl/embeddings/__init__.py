"""Embeddings and what is made of them: templates, scores and decisions. Nothing here sees a network."""

from vmffl.embeddings.audit import Finding
from vmffl.embeddings.cropping import Cropping
from vmffl.embeddings.decisions import Identification, Match, Verification
from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.gallery import Gallery
from vmffl.embeddings.scoring import Threshold

__all__ = [
    "Cropping",
    "Embeddings",
    "Finding",
    "Gallery",
    "Identification",
    "Match",
    "Threshold",
    "Verification",
]
