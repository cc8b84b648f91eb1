"""The current version of each file format."""

from pathlib import Path

from vmffl.errors import InputError

VERSIONS = {"model": 4, "checkpoint": 4, "embeddings": 1, "onnx": 4}


def check_version(path: Path, kind: str, version: object) -> None:
    """Refuse a file whose format is newer than this release."""
    if version not in range(1, VERSIONS[kind] + 1):
        raise InputError(
            f"{path}: {kind} format {version} is newer than this vmffl, which reads formats up to "
            f"{VERSIONS[kind]}. Upgrade vmffl."
        )
