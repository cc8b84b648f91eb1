"""The record of how the faces behind some embeddings were found and cropped."""

import json
import logging
from pathlib import Path
from typing import Literal

from vmffl.errors import InputError
from vmffl.settings import Settings

logger = logging.getLogger(__name__)

DetectorName = Literal["mtcnn", "yunet"]

# The choice among an image's faces is left out, because it does not change any one face's embedding.
_COMPARED = ("detector", "template", "size", "color")


class Cropping(Settings):
    """A model's crop settings, as they were used for some embeddings.

    Attributes:
        template: Where the landmarks were put, or "resize" for whole images.
        size: The height and width of a crop.
        color: "grey" or "rgb".
        face: Which of an image's faces was taken, or "all".
        detector: The face detector. It is None if none was needed, or if the crops came from elsewhere.
    """

    template: str
    size: tuple[int, int]
    color: str
    face: str
    detector: DetectorName | None

    @classmethod
    def from_json(cls, text: str, path: Path) -> "Cropping":
        """Parse the record in the embeddings file at `path`."""
        try:
            values = json.loads(text)
        except ValueError:
            raise InputError(f"{path}: 'cropping' is not JSON text") from None
        return cls.parse(values, f"{path}: 'cropping'")


def warn_if_cropped_differently(
    first: Cropping | None, second: Cropping | None, names: tuple[str, str]
) -> None:
    """Warn if two sets of faces, which `names` describes, are known to have been cropped differently."""
    if first is None or second is None:
        return
    differences = []
    for key in _COMPARED:
        values = getattr(first, key), getattr(second, key)
        if None not in values and values[0] != values[1]:
            differences.append(f"the {key} is {values[0]} for {names[0]} and {values[1]} for {names[1]}")
    if differences:
        logger.warning(
            f"{'; '.join(differences)}. Faces that are cropped differently match less accurately, so embed "
            "them all with the same settings"
        )
