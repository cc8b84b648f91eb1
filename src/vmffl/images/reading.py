"""Reading any picture as 8-bit RGB."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from pi_heif import register_heif_opener
from PIL import ExifTags, Image

from vmffl.errors import InputError
from vmffl.files import file_stamp

MAX_PIXELS = 80_000_000
ImageSource = Path | bytes | np.ndarray | Image.Image

register_heif_opener()
# Not all that Pillow knows: for EPS it would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF", "JPEG2000", "AVIF", "HEIF")
_TOO_LARGE = f"more than the limit of {MAX_PIXELS // 1_000_000} megapixels"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnusableImage(InputError):
    """A file that is no whole picture. A job over many files records it and goes on."""


def as_source(picture: Any, name: str) -> ImageSource:
    """Whatever a program may hold a picture in. `name` is for the message if it is none."""
    if isinstance(picture, str | os.PathLike):
        return Path(picture)
    if hasattr(picture, "numpy"):  # a tensor
        return (picture.float() if picture.is_floating_point() else picture).numpy(force=True)
    if hasattr(picture, "read") and not isinstance(picture, io.TextIOBase):
        if getattr(picture, "seekable", bool)():
            picture.seek(0)
        picture = picture.read()
    if isinstance(picture, bytearray | memoryview):
        return bytes(picture)
    if not isinstance(picture, np.ndarray | bytes | Image.Image):
        raise InputError(f"{name} is a {type(picture).__name__}, not a path, binary file, PIL image or array")
    return picture


@contextmanager
def _opened(source: Path | bytes | Image.Image) -> Iterator[Image.Image]:
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with Image.open(
                io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS
            ) as image:
                yield image
    except InputError as error:
        raise (error if isinstance(source, Image.Image) else UnusableImage(error)) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnusableImage(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise UnusableImage("empty, or not a picture") from None
    except Exception as error:  # each decoder has errors of its own
        raise UnusableImage(getattr(error, "strerror", None) or "truncated or damaged") from None


def image_size(source: ImageSource) -> tuple[int, int]:
    """Height and width as stored, from the header alone."""
    if isinstance(source, np.ndarray):
        return _from_array(source).shape[:2]
    with _opened(source) as image:
        return image.height, image.width


def read_image(source: ImageSource) -> np.ndarray:
    """An upright (height, width, 3) RGB array of uint8."""
    if isinstance(source, np.ndarray):
        pixels = _from_array(source)
        _check_size(*pixels.shape[:2])
        return pixels
    with _opened(source) as image:
        _check_size(image.height, image.width)
        image.load()
        image = _upright(image)
        if not image.mode.startswith(("I", "F")):
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
        deep = np.asarray(image)  # Pillow's own conversion would clip it to white or black
        is_16_bits = image.mode == "I" and deep.min() >= 0 and 255 < deep.max() < 1 << 16
        return _from_array(deep.astype(np.uint16) if is_16_bits else deep)


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise UnusableImage(f"{width}×{height} is {_TOO_LARGE}")


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` copies every picture, and fails on damaged EXIF."""
    try:
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return image
    return image if turn is None else image.transpose(turn)


def encode_png(pixels: np.ndarray) -> bytes:
    """A (height, width, 1 or 3) grey or RGB array as a PNG file's bytes."""
    encoded = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()


def content_identity(source: ImageSource | None) -> str:
    """Changes whenever the picture does. A file is not read for it."""
    if source is None:
        return ""
    if isinstance(source, Path):
        return f"{source.absolute()}:{file_stamp(source)}"
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    pixels = read_image(source)
    return f"{pixels.shape}:{hashlib.sha256(pixels.data).hexdigest()}"


def _from_array(array: np.ndarray) -> np.ndarray:
    shape, channel_counts = array.shape, (1, 3, 4)
    if shape[2:] == (3,) and array.dtype == np.uint8 and array.size:
        return np.ascontiguousarray(array)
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
