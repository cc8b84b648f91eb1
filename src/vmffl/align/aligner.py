"""Making a crop from a `Face`: reading the image, detecting the face and warping it."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Self

import cv2
import numpy as np
import torch

from vmffl.align.detection import Detector, Found, find_faces
from vmffl.align.faces import Box, Crop, CropSettings, Face, Faces, Status
from vmffl.align.mtcnn import MTCNN
from vmffl.align.opencv import OPENCV_THREAD_LIMIT
from vmffl.align.warp import GEOMETRIES, GEOMETRY_OF_SIZE, Geometry, resized
from vmffl.align.yunet import YuNet
from vmffl.devices.hardware import choose_device
from vmffl.devices.threads import in_threads
from vmffl.errors import InputError, setting
from vmffl.files.published import checksum, published_file
from vmffl.images.reading import UnusableImage, image_size, read_image
from vmffl.settings import Settings

logger = logging.getLogger(__name__)

NO_FACE_FOUND = "no face found"
_SAMPLE_SIZE = 16  # A check of images that may be crops already reads at most this many.

# A batch ends when it reaches either limit, which bounds the memory in use.
_BATCH_IMAGES = 64
_BATCH_PIXELS = 50_000_000
_MOST_READ_AT_ONCE = 8  # Small, so that a batch of large images does not go far past its limit.
_BOX_MARGIN = 0.3  # How far around a given box to search, as a fraction of its longer side.

_Loaded = tuple[Face, np.ndarray | UnusableImage]
"""A face with its RGB image, or with the reason why that could not be read."""


class CropKey(Settings):
    """Everything that a crop depends on, besides its own `Face.stamp`. Every store of crops uses it."""

    # Increase the version whenever the results of reading, detection or warping change.
    version: int = 4
    crop: CropSettings
    detector_checksum: str | None = None  # Of YuNet's file, which has two variants.

    @classmethod
    def of(cls, settings: CropSettings, detects: bool) -> Self:
        """Return the key of these settings. A detector's file is downloaded only if `detects` is true."""
        if detects and settings.has_faces and settings.detector == "yunet":
            return cls(crop=settings, detector_checksum=checksum(published_file("yunet")))
        return cls(crop=settings)

    def __str__(self) -> str:
        return f"{self.version}:{self.crop}:{self.detector_checksum}"


@dataclass
class _Occurrences:
    """How often something happened, and where it happened first."""

    count: int = 0
    example: str = ""

    def add(self, place: str) -> None:
        """Count one more."""
        if self.count == 0:
            self.example = place
        self.count += 1


@dataclass(frozen=True)
class _Region:
    """The part of an image that is searched."""

    pixels: np.ndarray
    corner: np.ndarray  # The x and y of its top left pixel in the image.

    def to_image(self, points: np.ndarray) -> np.ndarray:
        """Map points into the whole image, rounded as in the manifest so that it reproduces the crop."""
        return (points + self.corner).round(2)


class Aligner:
    """Detects the face in each image, and warps it to an aligned crop.

    The detector is loaded when it is first needed.

    Args:
        settings: The template, the colour mode, the detector, and which face to use if there are several.
        device: Where MTCNN runs: "cpu", an accelerator such as "cuda:1" or "mps", or "auto" for a CUDA GPU
            if there is one. YuNet always runs on the CPU.

    Raises:
        InputError: If the device is unknown or not available.

    Example:
        >>> from pathlib import Path
        >>> from vmffl.align import Aligner, CropSettings, Face
        >>> aligner = Aligner(CropSettings(template="arcface", color="rgb"), device="cpu")
        >>> faces = [Face(name, Path(name)) for name in ("a.jpg", "missing.jpg")]
        >>> found, missing = aligner.crops(faces)
        >>> found.status.value, found.pixels.shape, found.landmarks.shape
        ('ok', (112, 112, 3), (5, 2))
        >>> missing.status.value, missing.pixels
        ('unreadable', None)
    """

    def __init__(self, settings: CropSettings, device: str | torch.device = "auto") -> None:
        self._settings = settings
        self._device = choose_device(device)
        self._has_warned_of_mismatch = False

    @cached_property
    def _detector(self) -> Detector:
        return YuNet() if self._settings.detector == "yunet" else MTCNN(self._device)

    def crops(self, faces: Iterable[Face], choice: Faces | None = None) -> Iterator[Crop]:
        """Crop each face. The images are processed in batches, so memory use does not grow with their number.

        An image that is unreadable or has no face raises no error. Its crop has the status
        `Status.UNREADABLE` or `Status.NO_FACE`, and `Crop.problem` gives the reason.

        Args:
            faces: The images to crop. The iterable is read as the crops are requested.
            choice: Which face to use: "central", "largest", "confident" or "all". None means the choice in
                the settings. With "all", an image gives one crop for each face in it, from left to right.

        Yields:
            The crops, in the order of `faces`. There is one for each item, unless `choice` is "all".

        Raises:
            InputError: If an image that is marked as aligned is neither 112×96 nor 112×112, if an image in
                memory has an unsupported shape or range of values, or if YuNet's file cannot be obtained.
        """
        choice = choice or self._settings.face
        faces = iter(faces)
        batch: list[_Loaded] = []
        pixel_count = 0
        while loaded := _read_a_few(faces):
            batch += loaded
            pixel_count += sum(_pixel_count(image) for _, image in loaded)
            if len(batch) >= _BATCH_IMAGES or pixel_count >= _BATCH_PIXELS:
                yield from self._crop_batch(batch, choice)
                batch = []
                pixel_count = 0
        yield from self._crop_batch(batch, choice)

    def undetected_crop(self, face: Face) -> Crop:
        """Crop one image without running the detector.

        This is meant for an image that is already aligned, or that is only resized. Any other image is
        cropped by its given landmarks, or else by its given box, or else at its centre.

        Args:
            face: The image to crop.

        Returns:
            The crop. If the image cannot be read, its status is `Status.UNREADABLE`.

        Raises:
            InputError: If an image that is marked as aligned is neither 112×96 nor 112×112, or if an image in
                memory has an unsupported shape or range of values.
        """
        return self._crop(face, _read(face), None)

    def check_aligned_crops(self, faces: Sequence[Face]) -> None:
        """Log a warning if the aligned crops among `faces` seem to have been made for another model.

        That is the case if they are narrower than the template, or if they are grey and the settings ask for
        RGB. An aligner gives this warning at most once.

        Args:
            faces: The faces to check. At most 16 are read, and only those with `aligned_as` are considered.
        """
        if self._has_warned_of_mismatch:
            return
        if warning := _mismatch_warning(faces, self._settings):
            self._has_warned_of_mismatch = True
            logger.warning(warning)

    def noted(self, crops: Iterable[Crop], choice: Faces | None = None) -> Iterator[Crop]:
        """Pass crops through, and log warnings about them after the last one.

        There is at most one warning of each kind: for images with several faces, for detections with a low
        confidence, and for aligned crops that seem to have been made for another model.

        Args:
            crops: The results of the method `crops`.
            choice: The `choice` that the crops were made with, which the first warning names. None means the
                choice in the settings.

        Yields:
            The same crops, unchanged and in the same order.
        """
        several = _Occurrences()
        doubtful = _Occurrences()
        first_aligned: list[Face] = []
        for crop in crops:
            if crop.face.aligned_as and len(first_aligned) < _SAMPLE_SIZE:
                first_aligned.append(crop.face)
            if crop.faces_seen > 1:
                several.add(f"{crop.face.place} ({crop.faces_seen} faces)")
            if crop.confidence is not None and crop.confidence < self._detector.confidences.unlikely:
                doubtful.add(crop.face.place)
            yield crop
        self.check_aligned_crops(first_aligned)
        if several.count:
            report_several_faces(several.count, several.example, choice or self._settings.face)
        if doubtful.count:
            _warn_of_images(
                doubtful.count, doubtful.example, "the detection confidence is low, so this may not be a face"
            )

    def _crop_batch(self, batch: list[_Loaded], choice: Faces) -> Iterator[Crop]:
        detected: dict[int, Found] = {}
        if self._settings.has_faces:
            detected = self._detect(batch, choice)
        for index, (face, image) in enumerate(batch):
            found = detected.get(index)
            if found is not None and choice == "all":
                for single in self._each_likely_face(found):
                    yield self._crop(face, image, single)
            else:
                yield self._crop(face, image, found)

    def _each_likely_face(self, found: Found) -> list[Found]:
        """Split into one result for the chosen face and one for each likely other, from left to right."""
        unlikely = self._detector.confidences.unlikely
        likely = [other for other in found.others if other.confidence >= unlikely]
        left_to_right = sorted([found.face, *likely], key=lambda face: face.box[0])
        return [replace(found, face=face, others=()) for face in left_to_right]

    @OPENCV_THREAD_LIMIT
    def _detect(self, batch: list[_Loaded], choice: Faces) -> dict[int, Found]:
        """Return the faces that were found, by their image's position in the batch."""
        whole_images = {}
        around_boxes = {}
        boxes = {}
        for index, (face, image) in enumerate(batch):
            if isinstance(image, UnusableImage) or not face.needs_detector:
                continue
            if face.box:
                around_boxes[index] = _region_around(image, face.box)
                boxes[index] = face.box
            else:
                whole_images[index] = _Region(image, corner=np.zeros(2))

        detected = self._search(whole_images, choice, second_look=True)
        # In a given box the face is the central one. If none is found, the box or landmarks are used instead.
        for index, found in self._search(around_boxes, "central", second_look=False).items():
            if _is_inside(found.face.landmarks.mean(axis=0), boxes[index]):
                detected[index] = replace(found, others=())
        return detected

    def _search(self, regions: dict[int, _Region], choice: Faces, second_look: bool) -> dict[int, Found]:
        if not regions:
            return {}  # Without loading the detector.
        images = [region.pixels for region in regions.values()]
        results = find_faces(self._detector, images, choice, second_look)
        return {
            index: found.moved(regions[index].to_image)
            for index, found in zip(regions, results, strict=True)
            if found is not None
        }

    @OPENCV_THREAD_LIMIT
    def _crop(self, face: Face, image: np.ndarray | UnusableImage, found: Found | None) -> Crop:
        if isinstance(image, UnusableImage):
            return Crop(face, Status.UNREADABLE, problem=str(image))
        if self._settings.template == "resize" or face.aligned_as == Status.RESIZED:
            height, width, _ = self._settings.shape
            return Crop(face, Status.RESIZED, self._in_color(resized(image, height, width)))
        geometry = GEOMETRIES[self._settings.template]
        if face.aligned_as:
            source = _geometry_of_crop(face, image)
            return Crop(face, face.aligned_as, geometry.from_crop(self._in_color(image), source))
        return self._warped_crop(face, image, found, geometry)

    def _warped_crop(self, face: Face, image: np.ndarray, found: Found | None, geometry: Geometry) -> Crop:
        """Align by the detected landmarks, or else by given landmarks, a given box or the centre."""

        def warped(matrix: np.ndarray) -> np.ndarray:
            return self._in_color(geometry.warp(image, matrix))

        if found is not None and (matrix := geometry.from_landmarks(found.face.landmarks)) is not None:
            sure = self._detector.confidences.sure
            sure_others = [other for other in found.others if other.confidence >= sure]
            return Crop(
                face,
                Status.DETECTED,
                warped(matrix),
                found.face.landmarks,
                faces_seen=1 + len(sure_others),
                confidence=found.face.confidence,
                needed_second_look=found.needed_second_look,
                box=found.face.box,
            )
        if face.landmarks is not None and (matrix := geometry.from_landmarks(face.landmarks)) is not None:
            return Crop(face, Status.LANDMARKS, warped(matrix), face.landmarks)
        if face.box and _has_area(face.box):
            return Crop(face, Status.BOX, warped(geometry.from_box(face.box)))
        height, width = image.shape[:2]
        pixels = warped(geometry.from_centre(height, width))
        return Crop(face, Status.NO_FACE, pixels, problem=NO_FACE_FOUND)

    def _in_color(self, rgb: np.ndarray) -> np.ndarray:
        if self._settings.color == "grey":
            return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[..., None]
        return rgb


def report_several_faces(count: int, example: str, choice: str) -> None:
    """Warn that `count` images, one of which is `example`, had more than one face."""
    _warn_of_images(count, example, f"the image has several faces, and the {choice} one was used")


def _warn_of_images(count: int, example: str, problem: str) -> None:
    others = f" (the same applies to {count - 1:,} more)" if count > 1 else ""
    logger.warning(f"{example}: {problem}{others}")


def _read_a_few(faces: Iterator[Face]) -> list[_Loaded]:
    count = min(2 * torch.get_num_threads(), _MOST_READ_AT_ONCE)
    few = list(islice(faces, count))
    return list(zip(few, in_threads(_read, few), strict=True))


def _read(face: Face) -> np.ndarray | UnusableImage:
    if face.source is None:
        return UnusableImage("no such file")
    try:
        return read_image(face.source)
    except UnusableImage as error:
        return error


def _pixel_count(image: np.ndarray | UnusableImage) -> int:
    if isinstance(image, UnusableImage):
        return 0
    return image.shape[0] * image.shape[1]


def _geometry_of_crop(face: Face, crop: np.ndarray) -> Geometry:
    height, width = crop.shape[:2]
    if (height, width) not in GEOMETRY_OF_SIZE:
        raise InputError(
            f"{face.name} is {height}×{width}, but an aligned crop is 112×96 or 112×112. "
            f"If the images are not aligned yet, leave out {setting('aligned', True)}."
        )
    return GEOMETRY_OF_SIZE[height, width]


def _region_around(image: np.ndarray, box: Box) -> _Region:
    """Return the box with a margin. It has at least one pixel, even if the box lies outside the image."""
    margin = _BOX_MARGIN * max(box[2] - box[0], box[3] - box[1])
    height, width = image.shape[:2]
    left, top = np.clip(np.array(box[:2]) - margin, 0, (width - 1, height - 1)).astype(int)
    right, bottom = np.maximum(np.array(box[2:]) + margin, (left + 1, top + 1)).astype(int)
    return _Region(image[top:bottom, left:right], corner=np.array([left, top], dtype=float))


def _is_inside(point: np.ndarray, box: Box) -> bool:
    x, y = point
    return box[0] <= x <= box[2] and box[1] <= y <= box[3]


def _has_area(box: Box) -> bool:
    return box[2] > box[0] and box[3] > box[1]


def refuse_aligned_crops(faces: Sequence[Face], settings: CropSettings | None = None) -> None:
    """Raise an error if images that are not marked as aligned appear to be aligned crops.

    Aligning a crop a second time would change it. So if the images have the size of a crop, the user has to
    say whether they are crops.

    Args:
        faces: The faces to check. The sizes of at most 16, evenly spaced, are read. Faces with `aligned_as`
            and unreadable files are ignored.
        settings: The crop settings that will be used. With the template `resize`, nothing is checked. With
            None, the check is always made.

    Raises:
        InputError: If every image in the sample is 112×96 or 112×112.
    """
    if settings is not None and not settings.has_faces:
        return
    sizes = set()
    for face in _sample(faces):
        if face.aligned_as is None and face.source is not None:
            with suppress(UnusableImage):
                sizes.add(image_size(face.source))
    if sizes and sizes.issubset(GEOMETRY_OF_SIZE):
        height, width = sizes.pop()
        raise InputError(
            f"{faces[0].name}: these images are {height}×{width}, the size of aligned crops. Pass "
            f"{setting('aligned', True)} if they are crops, or {setting('aligned', False)} to align them."
        )


def _mismatch_warning(faces: Sequence[Face], settings: CropSettings) -> str | None:
    """Return a warning if aligned crops lack the width or the colour that `settings` ask for.

    Wider crops and colour crops need no warning, because the wanted crop can be made from them.
    """
    if not settings.has_faces:
        return None
    crops = list(_aligned_crops(faces))
    if not crops:
        return None
    face, narrowest = min(crops, key=lambda crop: crop[1].shape[1])
    height, width = narrowest.shape[:2]
    wanted_height, wanted_width, _ = settings.shape
    # A set of colour crops may include a few grey images.
    is_grey = all((pixels == pixels[..., :1]).all() for _, pixels in crops)
    lacks_colour = is_grey and settings.color == "rgb"
    if width >= wanted_width and not lacks_colour:
        return None
    colour = "grey" if is_grey else "colour"
    wanted_colour = "grey" if settings.color == "grey" else "colour"
    return (
        f"{face.place}: the aligned crops are {height}×{width} {colour}, but the model takes "
        f"{wanted_height}×{wanted_width} {wanted_colour} crops. They may have been made for another model, "
        "which lowers accuracy. Use the original images, or align those with `vmffl align --model`."
    )


def _sample(faces: Sequence[Face]) -> Iterator[Face]:
    """Yield evenly spaced faces. A damaged record is skipped here, and reported when it is used."""
    stride = len(faces) // _SAMPLE_SIZE + 1
    for index in range(0, len(faces), stride):
        try:
            face = faces[index]
        except InputError:
            continue
        yield face


def _aligned_crops(faces: Sequence[Face]) -> Iterator[tuple[Face, np.ndarray]]:
    """Yield a sample of the aligned crops with their pixels. Unusable images are reported elsewhere."""
    for face in _sample(faces):
        if face.aligned_as is None or face.source is None:
            continue
        try:
            pixels = read_image(face.source)
        except InputError:
            continue
        if pixels.shape[:2] in GEOMETRY_OF_SIZE:
            yield face, pixels
