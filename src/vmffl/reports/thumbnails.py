"""Small pictures of faces, for reports."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from vmffl.align import Aligner, CropSettings, Face, Status
from vmffl.align.warp import GEOMETRY_OF_SIZE
from vmffl.errors import InputError
from vmffl.images.reading import encode_png, image_size


class Thumbnails:
    def __init__(self) -> None:
        self._faces = Aligner(CropSettings(color="rgb"), "cpu")
        self._whole = Aligner(CropSettings(template="resize", size=(112, 96), color="rgb"), "cpu")

    def __call__(self, faces: Iterable[Face]) -> list[bytes]:
        """PNG files.

        With an embeddings file the pictures are optional, and those that are absent are left out.
        """
        pictures = []
        for face in faces:
            with suppress(InputError):
                if face.source is not None and image_size(face.source) in GEOMETRY_OF_SIZE:
                    face = replace(face, aligned_as=Status.ALIGNED)
                (crop,) = self._faces.crops([face])
                crop = self._whole.undetected_crop(face) if crop.status == Status.NO_FACE else crop
                pictures += [] if crop.pixels is None else [encode_png(crop.pixels)]
        return pictures
