"""`vmffl import`: another project's model as one of vmffl's own, which can be trained."""

from pathlib import Path

from vmffl.model.encoder import Encoder
from vmffl.model.file import is_onnx
from vmffl.model.onnx_import import import_onnx
from vmffl.model.opening import find_model
from vmffl.model.preprocessing import stated
from vmffl.model.sface import read_sface
from vmffl.model.sidecar import is_valid_for, read_sidecar
from vmffl.model.spec import ModelCard
from vmffl.model.torch_import import import_weights
from vmffl.published import recognise


def import_model(name: Path, preprocessing: str | None) -> tuple[ModelCard, Encoder, str]:
    """Return the model card, the encoder, and a description of what was recognised."""
    path = find_model(name)
    wanted = None if preprocessing is None else stated(preprocessing)
    if not is_onnx(path):
        return import_weights(path, wanted)
    if wanted is None and recognise(path) == "sface":
        sface = read_sface(path)
        return sface.card, sface.encoder, f"{sface.card.licence}; RGB input"

    sidecar = read_sidecar(path)
    if wanted is None and sidecar is not None:
        wanted = sidecar.model.preprocessing
    card, encoder, difference = import_onnx(path, wanted)
    if sidecar is not None and is_valid_for(sidecar, card):
        card = sidecar.model_copy(update={"model": card.model})
    description = (
        f"ONNX graph: {encoder.traits.dim} dimensions; {card.model.channel_order.upper()} input; "
        f"within {difference:.1e} of onnxruntime"
    )
    return card, encoder, description
