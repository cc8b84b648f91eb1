"""Reading any image as 8-bit RGB."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin
from pillow_heif import register_heif_opener

from vmffl.errors import InputError
from vmffl.files.reading import file_stamp

MAX_PIXELS = 80_000_000
"""The maximum number of pixels in an image. A larger file is rejected before it is decoded."""
ImageSource = Path | bytes | np.ndarray | Image.Image
"""An image file, its encoded bytes, an array of pixels, or a PIL image."""

register_heif_opener()
# These are not all the formats that Pillow knows: for EPS it would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "PPM", "GIF", "JPEG2000", "AVIF", "HEIF")
IMAGE_SUFFIXES = tuple(
    suffix
    for wanted in (*_FORMATS, "MPO")  # The reader of JPEG files opens these too.
    for suffix, kind in Image.registered_extensions().items()
    if kind == wanted
)
"""The file extensions of the formats that `read_image` reads."""
# An editor's history can exceed Pillow's limit for one chunk of metadata. Its limit for their sum remains.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
_TOO_LARGE = f"more than the limit of {MAX_PIXELS // 1_000_000} megapixels"
# For each EXIF orientation, what makes the image upright.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_CHANNEL_COUNTS = (1, 3, 4)  # Grey, RGB and RGBA.
# An array whose values stay below a sixteenth of the assumed range may have another range, and is rejected.
_LOWEST_8_BIT_PEAK = 2**8 // 16
_LOWEST_16_BIT_PEAK = 2**16 // 16


class UnusableImage(InputError):
    """An image cannot be used: its file is missing, unreadable, damaged or not an image, or it is too large.

    The message gives the reason, but not the file's name. `read_image` raises this error. `Aligner.crops`
    catches it, reports it in `Crop.problem`, and continues with the next image.
    """


def read_image(source: ImageSource) -> np.ndarray:
    """Read an image as 8-bit RGB, turned upright according to its EXIF orientation.

    The supported formats are JPEG, PNG, WebP, HEIC, AVIF, TIFF, BMP, GIF, JPEG 2000, and PGM and PPM. Grey,
    palette, CMYK and 16-bit images are converted. An image with transparency is laid over black, so that
    nothing is found in it that cannot be seen.

    An array is grey, RGB or RGBA. Its shape is (height, width), or it has 1, 3 or 4 channels on its last or
    first axis. A uint8 array is used as it is. For other types, the range is inferred from the values:

    - Floats from 0 to 1 are multiplied by 255.
    - uint16 values are taken to run from 0 to 65,535. The largest must be at least 4,096.
    - Other floats and integers are taken to run from 0 to 255. The largest must be at least 16.

    Args:
        source: The `Path` of an image file, the bytes of such a file, a NumPy array, or a PIL image.

    Returns:
        A uint8 array of shape (height, width, 3). It may be read-only, or share its memory with `source`.

    Raises:
        UnusableImage: If the file is missing, unreadable, damaged or not an image, or if the image has more
            than `MAX_PIXELS` pixels.
        InputError: If an array has an unsupported shape, type or range of values.

    Example:
        >>> import numpy as np
        >>> from vmffl.align import read_image
        >>> pixels = read_image(np.ones((4, 6), np.float32))
        >>> pixels.shape, pixels.dtype.name, int(pixels.max())
        ((4, 6, 3), 'uint8', 255)
    """
    if isinstance(source, np.ndarray):
        pixels = _from_array(source)
        _check_size(*pixels.shape[:2])
        return pixels
    with _opened(source) as image:
        _check_size(image.height, image.width)
        image.load()
        image = _upright(image)
        if not image.mode.startswith(("I", "F")):
            if image.has_transparency_data:
                return _from_array(np.asarray(image.convert("RGBA")))
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
        # Pillow's own conversion would clip floats, and integers of more than 8 bits, to white or black.
        values = np.asarray(image)
        if image.mode == "I" and values.min() >= 0 and 2**8 <= values.max() < 2**16:
            values = values.astype(np.uint16)  # Pillow gives some 16-bit files its mode for 32-bit integers.
        return _from_array(values)


def as_source(image: Any, name: str) -> ImageSource:
    """Convert a path, binary file, buffer, tensor, array or PIL image. `name` is for the error message."""
    if isinstance(image, str | os.PathLike):
        return Path(image)
    if hasattr(image, "numpy"):  # A tensor. This module does not import torch.
        tensor = image.float() if image.is_floating_point() else image  # NumPy has no bfloat16.
        return tensor.detach().cpu().numpy()
    if hasattr(image, "read") and not isinstance(image, io.TextIOBase):
        if hasattr(image, "seekable") and image.seekable():
            image.seek(0)
        image = image.read()
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, np.ndarray | bytes | Image.Image):
        raise InputError(
            f"{name} has the type {type(image).__name__}. Pass a path, binary file, PIL image or array."
        )
    return image


def image_size(source: ImageSource) -> tuple[int, int]:
    """Return the height and width as stored, before any EXIF rotation. Only a file's header is read."""
    if isinstance(source, np.ndarray):
        return _from_array(source).shape[:2]
    with _opened(source) as image:
        return image.height, image.width


def encode_png(pixels: np.ndarray) -> bytes:
    """Return the bytes of a PNG file for a (height, width, 1 or 3) grey or RGB array."""
    if pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()


def content_stamp(source: ImageSource | None) -> str:
    """Return a cache key for an image: a file's path and `file_stamp`, or a hash of an image in memory."""
    if source is None:
        return ""
    if isinstance(source, Path):
        return f"{source.absolute()}:{file_stamp(source)}"
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    pixels = read_image(source)
    return f"{pixels.shape}:{hashlib.sha256(pixels.data).hexdigest()}"


@contextmanager
def _opened(source: Path | bytes | Image.Image) -> Iterator[Image.Image]:
    """Yield a PIL image. An error in opening it, or in the block that decodes it, becomes `UnusableImage`."""
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            with Image.open(file, formats=_FORMATS) as image:
                yield image
    except InputError as error:
        if isinstance(source, Image.Image):
            raise error from None  # A wrong image in memory is the caller's mistake, not a file to skip.
        raise UnusableImage(error) from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnusableImage(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise UnusableImage("empty, or not an image") from None
    except Exception as error:  # Each decoder has errors of its own.
        if isinstance(error, OSError) and error.strerror:
            raise UnusableImage(error.strerror) from None
        raise UnusableImage("truncated or damaged") from None


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise UnusableImage(f"{width}×{height} is {_TOO_LARGE}")


def _upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. `ImageOps.exif_transpose` copies every image, and fails on damaged EXIF."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        transposition = _UPRIGHT.get(orientation)
    except Exception:
        return image
    return image if transposition is None else image.transpose(transposition)


def _from_array(array: np.ndarray) -> np.ndarray:
    shape = array.shape
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3 and shape[2] not in _CHANNEL_COUNTS and shape[0] in _CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in _CHANNEL_COUNTS or array.size == 0:
        raise InputError(f"an array of shape {shape} is not an image. Pass RGB of shape (height, width, 3).")
    if array.shape[2] == 3 and array.dtype == np.uint8:
        return np.ascontiguousarray(array)
    pixels = _to_eight_bits(array[..., :3])
    if array.shape[2] == 4:
        pixels = _over_black(pixels, alpha=array[..., 3:])
    return np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))


def _over_black(pixels: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """The largest alpha counts as opaque, so its range need not be that of the colours."""
    opaque = alpha.max()
    if not (alpha.min() >= 0 and np.isfinite(opaque)):
        raise InputError("the alpha channel of this array has values that are negative or not finite")
    if opaque == 0:
        return np.zeros_like(pixels)
    if alpha.min() == opaque:
        return pixels
    return np.rint(pixels * (alpha.astype(np.float32) / np.float32(opaque))).astype(np.uint8)


def _to_eight_bits(array: np.ndarray) -> np.ndarray:
    """Convert to uint8, if the type and the range of the values show which value is white."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in ("u", "i", "f"):
        raise InputError(f"an array of {array.dtype} is not an image. Pass uint8, uint16 or floats.")
    low = array.min()
    high = array.max()
    is_uint16 = array.dtype.kind == "u" and array.itemsize == 2  # In either byte order.
    is_float = array.dtype.kind == "f"
    if is_uint16 and high >= _LOWEST_16_BIT_PEAK:
        return (array >> 8).astype(np.uint8)
    if is_float and low >= 0 and high <= 1:
        return np.rint(array * 255).astype(np.uint8)
    if not is_uint16 and low >= 0 and _LOWEST_8_BIT_PEAK <= high <= 255:
        return np.rint(array).astype(np.uint8)
    raise InputError(
        f"cannot tell which value is white in an array of {array.dtype} with values from {low:.4g} to "
        f"{high:.4g}. Pass uint8, uint16 from 0 to 65,535, or floats from 0 to 1."
    )
