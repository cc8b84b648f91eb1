"""Face embeddings, and the results of verification, identification and audits.

This package works on embeddings alone, so they may come from any model.
"""

from vmffl.embeddings.decisions import Finding, Identification, Match, Threshold, Verification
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
