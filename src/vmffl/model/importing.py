"""`vmffl import`: another project's model as one of vmffl's own, which can be trained."""

from pathlib import Path

from vmffl.errors import InputError
from vmffl.model.encoder import Encoder
from vmffl.model.file import is_onnx
from vmffl.model.onnx_import import import_onnx
from vmffl.model.opening import find_model, wanted_preprocessing
from vmffl.model.preprocessing import Preprocessing, stated
from vmffl.model.sface import read_sface
from vmffl.model.sidecar import read_sidecar, with_sidecar
from vmffl.model.spec import ModelCard
from vmffl.model.state_dict_import import import_state_dict
from vmffl.model.torch_import import import_weights
from vmffl.published import recognise


def import_model(
    name: Path, preprocessing: str | None, backbone: str | None = None, prefix: str | None = None
) -> tuple[ModelCard, Encoder, str]:
    """Return the model card, the encoder, and a description of what was recognised.

    `backbone` and `prefix` are for a checkpoint in a layout that vmffl does not know.
    """
    path = find_model(name)
    if backbone is not None:
        if is_onnx(path):
            raise InputError(f"{name} is an ONNX file, which describes its own network. Remove --backbone")
        return import_state_dict(path, backbone, preprocessing, prefix)
    if prefix is not None:
        raise InputError("--prefix needs --backbone too, which names the checkpoint's network")
    if not is_onnx(path):
        return import_weights(path, preprocessing)
    given = None if preprocessing is None else stated(preprocessing)
    sidecar = read_sidecar(path)
    card, encoder, description = _import_graph(path, wanted_preprocessing(given, sidecar))
    if sidecar is not None:
        card = with_sidecar(card, sidecar, path, given)
    return card, encoder, description


def _import_graph(path: Path, preprocessing: Preprocessing | None) -> tuple[ModelCard, Encoder, str]:
    if preprocessing is None and recognise(path) == "sface":
        sface = read_sface(path)
        return sface.card, sface.encoder, f"{sface.card.licence}; RGB input"
    card, encoder, difference = import_onnx(path, preprocessing)
    description = (
        f"ONNX graph: {encoder.traits.dim} dimensions; {card.model.channel_order.upper()} input; "
        f"relative difference from onnxruntime {difference:.1e}"
    )
    return card, encoder, description
