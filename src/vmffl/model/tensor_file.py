"""Versioned safetensors files, for models and checkpoints. Reading one runs no code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vmffl.errors import InputError
from vmffl.files import VERSIONS, check_version, existing_file, replacing


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], contents: object) -> None:
    """Write tensors, with `contents` as JSON in the header."""
    header = json.dumps({"kind": kind, "version": VERSIONS[kind], "contents": contents})
    unshared = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        # safetensors refuses tied weights.
        unshared[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    with replacing(path) as partial:
        try:
            save_file(unshared, partial, {"vmffl": header})
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None


def read_tensors(path: Path, kind: str, header_only: bool = False) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors and the header's parsed `contents`, from a file that must be of this kind."""
    try:
        with safe_open(existing_file(path), "pt") as file:
            header = json.loads((file.metadata() or {})["vmffl"])
            found_kind = header["kind"]
            version = header["version"]
            contents = header["contents"]
            names = [] if header_only else file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError:
        raise InputError(
            f"{path}: truncated, or not a vmffl {kind} (a .safetensors file). To use another project's "
            "weights, convert them with `vmffl import`"
        ) from None
    except (KeyError, TypeError, json.JSONDecodeError):
        raise InputError(
            f"{path}: this safetensors file was not written by vmffl. To use another project's weights, "
            "convert them with `vmffl import`"
        ) from None
    if found_kind != kind:
        raise InputError(f"{path}: this file is a vmffl {found_kind}, but a {kind} is needed")
    check_version(path, kind, version)
    return tensors, contents
