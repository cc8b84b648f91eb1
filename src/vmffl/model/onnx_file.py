"""Loading an ONNX file, with the weights that it keeps in external data files."""

from pathlib import Path
from typing import TYPE_CHECKING

from vmffl.errors import InputError, require_extra
from vmffl.files import existing_file

if TYPE_CHECKING:
    from onnx import ModelProto

DETECTOR_KEY = "vmffl_detector"
"""The metadata entry that only a file from `vmffl export --with-detector` has."""


def load_onnx(path: Path) -> "ModelProto":
    """Return the model in an ONNX file, with all its weights."""
    model = _without_external_data(path)
    files = _existing_data_files(path, model)
    from onnx.external_data_helper import load_external_data_for_model

    try:
        load_external_data_for_model(model, str(path.absolute().parent))
    except Exception as error:  # The errors of onnx share no narrower base class.
        names = ", ".join(file.name for file in files)
        raise InputError(f"{path}: its external data file {names} cannot be read ({error})") from None
    return model


def data_files(path: Path) -> list[Path]:
    """Return the external data files of an ONNX file. Most ONNX files have none."""
    return _existing_data_files(path, _without_external_data(path))


def _without_external_data(path: Path) -> "ModelProto":
    require_extra("onnx", "onnx")
    import onnx

    existing_file(path)
    try:
        return onnx.load(path, load_external_data=False)
    except Exception as error:  # The errors of protobuf and onnx share no narrower base class.
        raise InputError(f"{path}: truncated, or not an ONNX model ({error})") from None


def _existing_data_files(path: Path, model: "ModelProto") -> list[Path]:
    external = [tensor for tensor in model.graph.initializer if tensor.data_location == tensor.EXTERNAL]
    names = {entry.value for tensor in external for entry in tensor.external_data if entry.key == "location"}
    files = [path.parent / name for name in sorted(names)]
    for file in files:
        if not file.is_file():
            raise InputError(
                f"{path}: its weights are in the external data file {file}, which is missing. "
                "Copy that file too, and keep its name"
            )
    return files
