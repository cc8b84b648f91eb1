"""A model as a `.safetensors` file."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from vmffl.errors import InputError
from vmffl.model.encoder import Encoder, is_described
from vmffl.model.spec import ModelCard
from vmffl.model.tensor_file import read_tensors, write_tensors

logger = logging.getLogger(__name__)

# The names of the training identities are a tensor of JSON text, because the header's size is limited.
_IDENTITIES = "trained_on"


def model_file(path: Path) -> Path:
    """Return the path, or for a run's folder, the model in it."""
    return path / "model.safetensors" if path.is_dir() else path


def warn_if_not_the_best(run: Path) -> None:
    """Warn if a run's folder, which stands for its last model, holds a best model with other weights."""
    last = model_file(run)
    best = run / "best.safetensors"
    with suppress(InputError):  # A missing or unreadable best model is no alternative.
        if not _have_equal_weights(best, last):
            logger.warning(
                f"{run}: using the run's last model, {last.name}. To use the model with the best validation "
                f"result, give {best}"
            )


def _have_equal_weights(first: Path, second: Path) -> bool:
    ours, _ = read_tensors(first, "model")
    theirs, _ = read_tensors(second, "model")
    names = ours.keys() - {_IDENTITIES}
    return all(name in theirs and torch.equal(ours[name], theirs[name]) for name in names)


def is_onnx(path: Path) -> bool:
    """Return whether the path has the name of an ONNX file."""
    return path.suffix.lower() == ".onnx"


def read_model(path: Path) -> tuple[ModelCard, Encoder, list[str]]:
    """Return the model card, the encoder on the CPU, and the identities that it was trained on."""
    tensors, contents = read_tensors(path, "model")
    card = ModelCard.parse(contents, path)
    is_built_in = is_described(card.model)
    # A built-in network is built without weights, so that a forged header cannot make it allocate memory.
    # Any other network is initialised at random, which must not advance the caller's generator.
    with torch.device("meta") if is_built_in else torch.random.fork_rng([]):
        encoder = Encoder(card.model, card.has_head, pretrained=False)
    try:
        trained_on = json.loads(tensors.pop(_IDENTITIES).numpy().tobytes())
        weights = {name: tensor.clone() for name, tensor in tensors.items()}
        encoder.load_state_dict(weights, assign=is_built_in)
    except (KeyError, ValueError, RuntimeError):
        cause = "damaged"
        if not is_built_in:
            cause += f", or the backbone '{card.model.backbone.name}' has changed"
        raise InputError(
            f"{path}: the file is {cause}. Its weights do not fit the network that it describes"
        ) from None
    return card, encoder.float().eval(), trained_on


def write_model(path: Path, card: ModelCard, encoder: Encoder, trained_on: Sequence[str]) -> None:
    """Write a model, with the names of the identities that it was trained on."""
    text = bytearray(json.dumps(list(trained_on)).encode())
    tensors = {**encoder.state_dict(), _IDENTITIES: torch.frombuffer(text, dtype=torch.uint8)}
    write_tensors(path, "model", tensors, card.model_dump(mode="json"))
