"""The inputs, settings and results of cropping."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from vmffl.align.warp import GEOMETRIES, TemplateName
from vmffl.images.reading import ImageSource, content_stamp
from vmffl.settings import Settings

FaceChoice = Literal["central", "largest", "confident"]
"""Which of an image's faces to use: the one nearest to the centre, the largest, or the most confident."""
Faces = FaceChoice | Literal["all"]
Color = Annotated[Literal["grey", "rgb"], BeforeValidator(lambda name: "grey" if name == "gray" else name)]
DetectorName = Literal["mtcnn", "yunet"]
Box = tuple[float, float, float, float]  # Left, top, right and bottom.

Side = Annotated[int, Field(ge=8, le=2048)]
_DEFAULT_RESIZE = (112, 112)


class CropSettings(Settings):
    """How a face is detected, aligned and cropped to become the network's input.

    The defaults depend on the backbone. For MobileFaceNet, the IResNets and timm's networks, `template` is
    `arcface` and `color` is `rgb` by default.

    Attributes:
        template: The size of the crop and the positions of the five facial landmarks in it. `112x96` is 112
            pixels high and 96 wide, and `arcface` is ArcFace's 112×112 template. `resize` runs no detector,
            and scales the whole image to `model.crop.size`.
        size: The `[height, width]` of the crop for the template `resize`, each from 8 to 2,048 pixels. If
            `null`, it is `[112, 112]`. The other templates have a fixed size, and a different one is an
            error.
        color: `grey` (or `gray`) gives crops with one channel, and `rgb` gives crops with three.
        face: Which face to use if an image has several. `central` is the face nearest to the centre of the
            image, `largest` is the one with the largest box, and `confident` is the one with the highest
            detection confidence.
        detector: The face detector. `mtcnn` is the detector that the paper uses, and runs on a CPU or a GPU.
            `yunet` is OpenCV's YuNet, which runs only on the CPU, is faster there, and is downloaded on first
            use.
    """

    template: TemplateName | Literal["resize"] = "112x96"
    size: tuple[Side, Side] | None = None
    color: Color = "grey"
    face: FaceChoice = "central"
    detector: DetectorName = "mtcnn"

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.size is not None and self.size != self.shape[:2]:
            raise ValueError(
                f"the template {self.template} has a fixed size. Remove `size`, or set `template: resize`."
            )
        return self

    @property
    def has_faces(self) -> bool:
        """Whether the crops are aligned faces. It is false for the template `resize`."""
        return self.template != "resize"

    @property
    def class_nouns(self) -> tuple[str, str]:
        """The singular and the plural that messages use for a label: "identity" for faces, or "class"."""
        return ("identity", "identities") if self.has_faces else ("class", "classes")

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
    """How a crop was made, or why there is none. The values are the strings that CSV files contain.

    Attributes:
        DETECTED: `"ok"`. A face was detected, and aligned by the detector's landmarks.
        ALIGNED: `"already_aligned"`. The image was already an aligned crop.
        LANDMARKS: `"given_landmarks"`. The face was aligned by the landmarks in `Face.landmarks`.
        BOX: `"given_box"`. No face was detected in `Face.box`, so the crop was taken from the box itself.
        NO_FACE: `"no_face"`. No face was found. The crop shows the centre of the image.
        UNREADABLE: `"unreadable"`. The image could not be read. The crop has no pixels.
        RESIZED: `"resized"`. The whole image was scaled to the size of the crop, without face detection.
    """

    # The crop cache stores positions in this list, so add new members only at its end.
    DETECTED = "ok"
    ALIGNED = "already_aligned"
    LANDMARKS = "given_landmarks"
    BOX = "given_box"
    NO_FACE = "no_face"
    UNREADABLE = "unreadable"
    RESIZED = "resized"


@dataclass(frozen=True, slots=True)
class Face:
    """The input of `Aligner.crops`: an image, and what is already known about the face in it.

    Attributes:
        name: The name of the face in results and messages.
        source: The image, or None if it is missing. A file must be given as a `Path`, not as a string.
        box: The left, top, right and bottom of the face, in pixels. If it is given, the detector searches
            only in and around this box.
        landmarks: A (5, 2) array with the x and y of the two eyes, the nose and the two mouth corners, in
            pixels counted from 0. Each pair is ordered from left to right in the image, and an unknown point
            is NaN. Without a `box`, the landmarks are used as they are and no detector runs. With a `box`,
            they are used only if the detector finds no face there.
        aligned_as: None for an image that has to be aligned. For an image that is already a crop, the status
            to report, which is usually `Status.ALIGNED`. Such a crop must be 112×96 or 112×112, except that
            with `Status.RESIZED` the image may have any size and is scaled.
        person: The identity, or an empty string if it is unknown.
    """

    name: str
    source: ImageSource | None = None
    box: Box | None = None
    landmarks: np.ndarray | None = None
    aligned_as: Status | None = None
    person: str = ""

    def stamp(self) -> str:
        """Describe the image and what is known about it, for use as a cache key.

        A file is described by its path, inode, size, modification time and change time, without reading its
        contents. An image in memory is hashed. `name` and `person` are not included.

        Returns:
            Text that changes when the image, the box or the landmarks change, or when the image is marked as
            a crop.

        Raises:
            OSError: If the source is a file that does not exist or cannot be accessed.
            InputError: If the source is an array or a PIL image that `read_image` rejects.
        """
        stamp = f"{content_stamp(self.source)}:{bool(self.aligned_as)}"
        if self.aligned_as == Status.RESIZED:
            stamp += ":resized"
        if self.box is None and self.landmarks is None:
            return stamp
        landmarks = None if self.landmarks is None else self.landmarks.tolist()
        return f"{stamp}:{self.box}:{landmarks}"

    @property
    def needs_detector(self) -> bool:
        """Whether the face has to be detected. It is false for a crop, and for landmarks without a box."""
        return not self.aligned_as and (self.box is not None or self.landmarks is None)

    @property
    def place(self) -> str:
        """The path of the image's file, or `name` if the source is not a file. Messages use it."""
        return str(self.source) if isinstance(self.source, Path) else self.name


@dataclass(frozen=True, slots=True)
class Crop:
    """The result of cropping one face.

    Attributes:
        face: The input that this crop was made from.
        status: How the crop was made.
        pixels: A uint8 array of shape (height, width, channels), as given by `CropSettings.shape`. It is None
            if the image is unreadable.
        landmarks: The (5, 2) landmarks that the crop was aligned by, as x and y in the source image. It is
            None if no landmarks were used.
        problem: Why the image could not be read, or that no face was found. Otherwise it is empty.
        faces_seen: The number of faces that the detector found: the chosen face, and the others that have a
            high confidence. The search may stop before it has found them all. It is 0 unless this face was
            detected.
        confidence: The detector's confidence from 0 to 1, or None unless this face was detected.
        needed_second_look: Whether a face was found only after the image was padded or rotated.
        box: The left, top, right and bottom of the face in the source image, in pixels. It is None unless
            this face was detected.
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
