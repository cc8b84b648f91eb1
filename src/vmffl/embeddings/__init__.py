"""Embeddings and what is made of them: templates, scores and decisions. Nothing here sees a network."""

from vmffl.embeddings.decisions import Identification, Match, Verification
from vmffl.embeddings.file import Embeddings
from vmffl.embeddings.gallery import Gallery
from vmffl.embeddings.scoring import Threshold

__all__ = ["Embeddings", "Gallery", "Identification", "Match", "Threshold", "Verification"]
