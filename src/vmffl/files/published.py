"""Published model files, identified by their checksums.

A file is taken from the folder in VMFFL_MODELS, or else downloaded once from Hugging Face.
"""

import hashlib
import logging
import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from vmffl.errors import InputError
from vmffl.files.reading import file_stamp

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Published:
    """A model on Hugging Face."""

    repository: str
    licence: str
    # Each variant's size and SHA-256, by file name. Only the first is ever downloaded.
    files: dict[str, tuple[int, str]]


PUBLISHED = {
    "sface": Published(
        "opencv/face_recognition_sface",
        "SFace (Zhong et al., 2021), from OpenCV Zoo, under Apache-2.0",
        {
            "face_recognition_sface_2021dec.onnx": (
                38_696_353,
                "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79",
            ),
            "face_recognition_sface_2021dec_int8bq.onnx": (
                10_667_852,
                "fb143eea07838aa532d1c95df5f69899974ea0140e1fba05e94204be13ed74ee",
            ),
        },
    ),
    "yunet": Published(
        "opencv/face_detection_yunet",
        "YuNet (Wu et al., 2023), from OpenCV Zoo, under MIT",
        {
            "face_detection_yunet_2023mar.onnx": (
                232_589,
                "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
            ),
            "face_detection_yunet_2023mar_int8bq.onnx": (
                122_489,
                "49f000ec501fef24739071fc7e68267d32209045b6822c0c72dce1da25726f10",
            ),
        },
    ),
}


def name_in(path: Path) -> str | None:
    """Return the published model that a `--model` names, unless a file or folder has that name."""
    name = str(path).lower()
    return name if name in PUBLISHED and not path.exists() else None


def _absolute_unless_published(path: Path) -> Path:
    return path if name_in(path) else path.expanduser().absolute()


ModelPath = Annotated[Path, AfterValidator(_absolute_unless_published)]
"""A model in a config: a path, or the name of a published model."""


def checksum(path: Path) -> str:
    """Return a file's SHA-256, which is remembered until the file changes."""
    return _checksum(path, file_stamp(path))


@lru_cache(8)
def _checksum(path: Path, stamp: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def recognise(path: Path) -> str | None:
    """Return which published model this file is, whatever it is called."""
    size = path.stat().st_size
    for name, published in PUBLISHED.items():
        for known_size, known_checksum in published.files.values():
            if size == known_size and checksum(path) == known_checksum:
                return name
    return None


def published_file(name: str) -> Path:
    """Return the verified file of a published model, downloading it if necessary."""
    path = _from_models_folder(name) or _from_the_hub(name)
    if recognise(path) != name:
        raise InputError(
            f"{path}: its checksum does not match the published {name} model. Delete the file and download "
            "it again"
        )
    return path


def _from_models_folder(name: str) -> Path | None:
    folder = os.environ.get("VMFFL_MODELS")
    if not folder:
        return None
    for file in PUBLISHED[name].files:
        path = Path(folder, file).expanduser()
        if path.is_file():
            return path
    return None


def _from_the_hub(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    published = PUBLISHED[name]
    file = next(iter(published.files))
    cached = try_to_load_from_cache(published.repository, file)
    if isinstance(cached, str):
        if recognise(Path(cached)) == name:
            return Path(cached)
        logger.warning(f"{cached} is damaged, so it is downloaded again")
    logger.info(f"Downloading {published.licence}")
    try:
        # Removing a damaged file would not help: it is a link, which the hub's client would only restore.
        return Path(hf_hub_download(published.repository, file, force_download=isinstance(cached, str)))
    except Exception as error:  # The hub's client and the network each have errors of their own.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"could not download {name} from the Hugging Face repository {published.repository} ({cause}). "
            f"Try again. To work offline, put {' or '.join(published.files)} in a folder, and set the "
            "environment variable VMFFL_MODELS to that folder"
        ) from None
