"""What a distilled model records of its teacher."""

import numpy as np

from vmffl.embeddings.file import same_signature
from vmffl.embeddings.scoring import Threshold
from vmffl.settings import Settings


class TeacherLink(Settings):
    """The model whose embeddings a student has learned, and with which it may therefore be compared."""

    name: str  # The name of the teacher's file, or of a published model.
    signature: tuple[float, ...]  # The teacher's embedding of a fixed image.
    threshold: Threshold | None = None  # The teacher's threshold, if it is for the cosine score.

    def is_to(self, signature: np.ndarray) -> bool:
        """Return whether the teacher is the model with this signature."""
        return same_signature(np.array(self.signature), signature)
