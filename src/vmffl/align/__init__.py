"""Face detection and alignment: from a photograph to an aligned crop."""

from vmffl.align.aligner import Aligner, refuse_aligned_crops
from vmffl.align.faces import Crop, CropSettings, Face, FaceChoice, Status
from vmffl.images.reading import MAX_PIXELS, ImageSource, UnusableImage, read_image

__all__ = [
    "MAX_PIXELS",
    "Aligner",
    "Crop",
    "CropSettings",
    "Face",
    "FaceChoice",
    "ImageSource",
    "Status",
    "UnusableImage",
    "read_image",
    "refuse_aligned_crops",
]
