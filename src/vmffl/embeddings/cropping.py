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
    """The face detector and the crop settings that some embeddings were made with.

    Faces that were cropped differently match less accurately, so galleries and audits warn if their inputs
    differ in any of these fields except `face`.

    Attributes:
        template: The landmark template that the faces were aligned to, or "resize" if whole images were
            resized.
        size: The height and the width of a crop, in pixels.
        color: The colour mode of the crops: "grey" or "rgb".
        face: Which face was used in an image with several: "central", "largest", "confident" or "all".
        detector: The face detector: "mtcnn" or "yunet". It is None if no detector was needed, or if the
            crops were aligned by another program.
    """

    template: str
    size: tuple[int, int]
    color: str
    face: str
    detector: DetectorName | None

    @classmethod
    def from_json(cls, text: str, path: Path) -> "Cropping":
        """Parse the `cropping` entry of an embeddings file.

        Args:
            text: The entry's JSON text.
            path: The embeddings file. It is used only in error messages.

        Returns:
            The settings in the text.

        Raises:
            InputError: The text is not JSON, or does not hold valid settings.
        """
        try:
            values = json.loads(text)
        except ValueError:
            raise InputError(f"{path}: 'cropping' is not valid JSON") from None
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
