"""Reading any picture as 8-bit RGB."""

import hashlib
import io
import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps

from vmffl.errors import InputError
from vmffl.files import identity

MAX_PIXELS = 80_000_000
ImageSource = Path | bytes | np.ndarray | Image.Image

_TOO_LARGE = f"more than the limit of {MAX_PIXELS // 1_000_000} megapixels"


class UnusableImage(InputError):
    """A file that is no whole picture. A job over many files records it and goes on."""


def as_source(picture: Any, name: str) -> ImageSource:
    """Whatever a program may hold a picture in. `name` is for the message if it is none."""
    if isinstance(picture, str | os.PathLike):
        return Path(picture)
    if hasattr(picture, "numpy"):  # a tensor
        return picture.numpy(force=True)
    if not isinstance(picture, np.ndarray | bytes | Image.Image):
        raise InputError(f"{name} is a {type(picture).__name__}, not a path, PIL image or array")
    return picture


def image_size(source: ImageSource) -> tuple[int, int]:
    """Height and width as stored, from the header alone."""
    if isinstance(source, np.ndarray):
        return _from_array(source).shape[:2]
    if isinstance(source, Image.Image):
        return source.height, source.width
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return image.height, image.width
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnusableImage(_TOO_LARGE) from None
    except (OSError, ValueError) as error:
        raise UnusableImage(getattr(error, "strerror", None) or "empty, or not a picture") from None


def read_image(source: ImageSource) -> np.ndarray:
    """An upright (height, width, 3) RGB array of uint8."""
    height, width = image_size(source)
    if height * width > MAX_PIXELS:
        raise UnusableImage(f"{width}×{height} is {_TOO_LARGE}")
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        return _from_pillow(source)
    encoded = np.frombuffer(source, np.uint8) if isinstance(source, bytes) else np.fromfile(source, np.uint8)
    try:
        image = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
    except cv2.error:
        image = None
    if image is None:
        raise UnusableImage("truncated or damaged")
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)


def encode_png(pixels: np.ndarray) -> bytes:
    """A (height, width, 1 or 3) grey or RGB array as a PNG file's bytes."""
    return cv2.imencode(".png", np.ascontiguousarray(pixels[..., ::-1]))[1].tobytes()


def _from_pillow(image: Image.Image) -> np.ndarray:
    try:
        image = ImageOps.exif_transpose(image)
    except OSError:
        raise UnusableImage("truncated or damaged") from None
    # Pillow's own conversion clips 16-bit and float pictures to white or black.
    deep = image.mode.startswith(("I", "F"))
    return _from_array(np.asarray(image if deep else image.convert("RGB")))


def _from_array(array: np.ndarray) -> np.ndarray:
    shape, channel_counts = array.shape, (1, 3, 4)
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and shape[2] not in channel_counts and shape[0] in channel_counts:
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in channel_counts or array.size == 0:
        raise InputError(f"an array of shape {shape} is no picture: expected (height, width, 3), RGB")
    array = _to_eight_bits(array[..., :3])
    return np.ascontiguousarray(np.broadcast_to(array, (*array.shape[:2], 3)))


def _to_eight_bits(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "uif":
        raise InputError(f"an array of {array.dtype} is no picture: expected uint8, uint16 or floats")
    low, high = array.min(), array.max()
    if array.dtype.kind == "u" and array.itemsize == 2:
        if high >= 4096:
            return (array >> 8).astype(np.uint8)
    elif low >= 0 and high <= 1 and array.dtype.kind == "f":
        return np.rint(array * 255).astype(np.uint8)
    elif low >= 0 and 16 <= high <= 255:
        return np.rint(array).astype(np.uint8)
    raise InputError(
        f"cannot tell white in an array of {array.dtype} that runs from {low:.4g} to {high:.4g}: "
        "pass uint8, uint16 over its whole range, or floats from 0 to 1"
    )


def content_identity(source: ImageSource | None) -> str:
    """Changes whenever the picture does. A file is not read for it."""
    if source is None or isinstance(source, Path):
        return "" if source is None else identity(source)
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    pixels = read_image(source)
    return f"{pixels.shape}:{hashlib.sha256(pixels.data).hexdigest()}"
