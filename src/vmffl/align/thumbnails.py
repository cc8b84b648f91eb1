"""Small images of faces, for reports."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from vmffl.align.aligner import Aligner
from vmffl.align.faces import CropSettings, Face, Status
from vmffl.align.warp import GEOMETRY_OF_SIZE
from vmffl.errors import InputError
from vmffl.images.reading import encode_png, image_size


class Thumbnails:
    """Makes a small image of a face: its aligned crop, or the whole image if no face is detected."""

    def __init__(self) -> None:
        self._aligner = Aligner(CropSettings(color="rgb"), "cpu")
        self._resizer = Aligner(CropSettings(template="resize", size=(112, 96), color="rgb"), "cpu")

    def __call__(self, faces: Iterable[Face]) -> list[bytes]:
        """Return a PNG file for each face whose image can be read.

        The others are left out, because with an embeddings file the images are optional.
        """
        thumbnails = []
        for face in faces:
            with suppress(InputError):
                if face.source is not None and image_size(face.source) in GEOMETRY_OF_SIZE:
                    face = replace(face, aligned_as=Status.ALIGNED)  # An image of a crop's size is a crop.
                (crop,) = self._aligner.crops([face])
                if crop.status == Status.NO_FACE:
                    crop = self._resizer.undetected_crop(face)
                if crop.pixels is not None:
                    thumbnails.append(encode_png(crop.pixels))
        return thumbnails
