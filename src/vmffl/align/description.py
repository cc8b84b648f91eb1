"""What is to be cropped, how, and what came of it."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from vmffl.align.warp import GEOMETRIES, TemplateName
from vmffl.images.reading import ImageSource, content_identity
from vmffl.settings import Settings

FaceChoice = Literal["central", "largest", "confident"]
Faces = FaceChoice | Literal["all"]
DetectorName = Literal["mtcnn", "yunet"]
Box = tuple[float, float, float, float]

Side = Annotated[int, Field(ge=8, le=2048)]


class CropSettings(Settings):
    template: TemplateName | Literal["resize"] = "112x96"
    size: tuple[Side, Side] | None = None  # height and width, for `resize`
    color: Literal["grey", "rgb"] = "grey"
    face: FaceChoice = "central"
    detector: DetectorName = "mtcnn"

    @model_validator(mode="after")
    def _size_is_free(self) -> Self:
        if self.size not in (None, self.shape[:2]):
            raise ValueError(
                f"the template {self.template} has a size of its own: size is for template: resize"
            )
        return self

    @property
    def has_faces(self) -> bool:
        return self.template != "resize"

    @property
    def shape(self) -> tuple[int, int, int]:
        """Height, width and channels of a crop."""
        channels = 1 if self.color == "grey" else 3
        if self.template == "resize":
            return *(self.size or (112, 112)), channels
        return GEOMETRIES[self.template].height, GEOMETRIES[self.template].width, channels


class Status(StrEnum):
    """How a crop was made. The crop cache stores positions in this list: add only at its end."""

    DETECTED = "ok"
    ALIGNED = "already_aligned"
    LANDMARKS = "given_landmarks"
    BOX = "given_box"
    NO_FACE = "no_face"
    UNREADABLE = "unreadable"
    RESIZED = "resized"


@dataclass(frozen=True, slots=True)
class Face:
    """A face to crop. With a box it is searched for there; with landmarks alone they are trusted."""

    name: str
    source: ImageSource | None = None
    box: Box | None = None  # left, top, right, bottom
    landmarks: np.ndarray | None = None  # (5, 2), NaN where unknown
    aligned_as: Status | None = None  # set if the picture is a crop already: the status to report
    person: str = ""  # where the folders say

    def stamp(self) -> str:
        """Changes whenever the picture, or what is given about it, does."""
        stamp = f"{content_identity(self.source)}:{bool(self.aligned_as)}"
        if self.box is None and self.landmarks is None:
            return stamp
        return f"{stamp}:{self.box}:{None if self.landmarks is None else self.landmarks.tolist()}"

    @property
    def place(self) -> str:
        """What to call it in a message."""
        return str(self.source) if isinstance(self.source, Path) else self.name


@dataclass(frozen=True, slots=True)
class Crop:
    face: Face
    status: Status
    pixels: np.ndarray | None = None  # uint8, of CropSettings.shape; None if unreadable
    landmarks: np.ndarray | None = None
    problem: str = ""
    faces_seen: int = 0  # by the search, which may stop before it has seen them all
    confidence: float | None = None  # the detector's
    needed_second_look: bool = False
    box: np.ndarray | None = None  # of the detected face
