"""Face embeddings, galleries, and the results of verification, identification and audits.

This package works on embeddings alone, so they may come from any model.
"""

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
