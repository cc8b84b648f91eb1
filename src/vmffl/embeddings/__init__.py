"""Face embeddings, galleries, and the results of verification, identification and audits.

This package works on embeddings alone, so they may come from any model.
"""

from vmffl.embeddings.audit import Finding
from vmffl.embeddings.decisions import Identification, Match, Threshold, Verification
from vmffl.embeddings.embeddings import Cropping, Embeddings

__all__ = [
    "Cropping",
    "Embeddings",
    "Finding",
    "Identification",
    "Match",
    "Threshold",
    "Verification",
]
