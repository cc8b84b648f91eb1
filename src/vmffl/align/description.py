"""The inputs, settings and results of cropping."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from vmffl.align.warp import GEOMETRIES, TemplateName
from vmffl.images.reading import ImageSource, content_stamp
from vmffl.settings import Settings

FaceChoice = Literal["central", "largest", "confident"]
Faces = FaceChoice | Literal["all"]
DetectorName = Literal["mtcnn", "yunet"]
Box = tuple[float, float, float, float]  # Left, top, right and bottom.

Side = Annotated[int, Field(ge=8, le=2048)]
_DEFAULT_RESIZE = (112, 112)


class CropSettings(Settings):
    """How a face is detected, aligned and cropped to become the network's input.

    The defaults depend on the backbone. For MobileFaceNet and timm's networks, `template` is `arcface` and
    `color` is `rgb` by default. An IResNet has those two defaults only if the config has no `model.crop`
    section at all.

    Attributes:
        template: The size of the crop and the positions of the five facial landmarks in it. `112x96` is 112
            pixels high and 96 wide, and `arcface` is ArcFace's 112×112 template. `resize` runs no detector,
            and scales the whole image to `model.crop.size`.
        size: The `[height, width]` of the crop for the template `resize`, each from 8 to 2,048 pixels. If
            `null`, it is `[112, 112]`. The other templates have a fixed size, and a different one is an
            error.
        color: `grey` gives crops with one channel, and `rgb` gives crops with three.
        face: Which face to use if an image has several. `central` is the face nearest to the centre of the
            image, `largest` is the one with the largest box, and `confident` is the one with the highest
            detection confidence.
        detector: The face detector. `mtcnn` is the detector that the paper uses, and runs on a CPU or a GPU.
            `yunet` is OpenCV's YuNet, which runs only on the CPU, is faster there, and is downloaded on first
            use.
    """

    template: TemplateName | Literal["resize"] = "112x96"
    size: tuple[Side, Side] | None = None
    color: Literal["grey", "rgb"] = "grey"
    face: FaceChoice = "central"
    detector: DetectorName = "mtcnn"

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.size is not None and self.size != self.shape[:2]:
            raise ValueError(
                f"the template {self.template} has a size of its own: size is for template: resize"
            )
        return self

    @property
    def has_faces(self) -> bool:
        """Whether the crops are aligned faces, rather than whole images resized."""
        return self.template != "resize"

    @property
    def shape(self) -> tuple[int, int, int]:
        """The height, width and number of channels of a crop."""
        channels = 1 if self.color == "grey" else 3
        if self.template == "resize":
            height, width = self.size or _DEFAULT_RESIZE
            return height, width, channels
        geometry = GEOMETRIES[self.template]
        return geometry.height, geometry.width, channels


class Status(StrEnum):
    """How a crop was made. The crop cache stores positions in this list, so add only at its end."""

    DETECTED = "ok"
    ALIGNED = "already_aligned"
    LANDMARKS = "given_landmarks"
    BOX = "given_box"
    NO_FACE = "no_face"
    UNREADABLE = "unreadable"
    RESIZED = "resized"


@dataclass(frozen=True, slots=True)
class Face:
    """A face to crop: an image, and what is already known about it.

    Attributes:
        name: Identifies the face in results and messages.
        source: The image, or None if it is missing.
        box: Left, top, right and bottom, in pixels. The detector searches there.
        landmarks: (5, 2) x and y of the eyes, nose and mouth corners, with NaN where unknown. Without a box
            they are trusted, and no detector runs. With a box they are used if it finds nothing.
        aligned_as: Set if the image is already a crop. It is the status to report. With `RESIZED`, the
            image may have any size, and is scaled to that of the crop.
        person: The identity, if the folders give one.
    """

    name: str
    source: ImageSource | None = None
    box: Box | None = None
    landmarks: np.ndarray | None = None
    aligned_as: Status | None = None
    person: str = ""

    def stamp(self) -> str:
        """Return text that changes whenever the image, or what is known about it, does."""
        stamp = f"{content_stamp(self.source)}:{bool(self.aligned_as)}"
        if self.aligned_as == Status.RESIZED:
            stamp += ":resized"
        if self.box is None and self.landmarks is None:
            return stamp
        landmarks = None if self.landmarks is None else self.landmarks.tolist()
        return f"{stamp}:{self.box}:{landmarks}"

    @property
    def needs_detector(self) -> bool:
        """Whether the face has to be detected: the image is not a crop, and has no trusted landmarks."""
        return not self.aligned_as and (self.box is not None or self.landmarks is None)

    @property
    def place(self) -> str:
        """What to call the face in a message: its file if it has one, or else its name."""
        return str(self.source) if isinstance(self.source, Path) else self.name


@dataclass(frozen=True, slots=True)
class Crop:
    """The result of cropping one face.

    Attributes:
        face: What was cropped.
        status: How the crop was made.
        pixels: A uint8 array of shape `CropSettings.shape`, or None if the image is unreadable.
        landmarks: The (5, 2) points in the image that the crop was aligned by, if there were any.
        problem: Why there is no face, or no crop.
        faces_seen: The number of faces that the search saw. It may stop before it has seen them all.
        confidence: The detector's confidence, for a detected face.
        needed_second_look: Whether a face was found only after the image was padded or rotated.
        box: Left, top, right and bottom of a detected face.
    """

    face: Face
    status: Status
    pixels: np.ndarray | None = None
    landmarks: np.ndarray | None = None
    problem: str = ""
    faces_seen: int = 0
    confidence: float | None = None
    needed_second_look: bool = False
    box: np.ndarray | None = None
