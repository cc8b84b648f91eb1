"""Models and checkpoints as versioned `.safetensors` files. Reading one runs no code."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from vmffl.errors import InputError
from vmffl.files.reading import VERSIONS, check_version, existing_file
from vmffl.files.writing import replacing
from vmffl.model.card import ModelCard
from vmffl.model.encoder import Encoder, is_described
from vmffl.model.trained_on import TrainedOn

logger = logging.getLogger(__name__)

RUN_FILE = "run.json"  # It gives the version of a run's folder.
# The training identities are a tensor of JSON text, because the header's size is limited.
_IDENTITIES = "trained_on"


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


def model_file(path: Path) -> Path:
    """Return the path or, for a run's folder, its best model if it has one, and otherwise its last model.

    A folder from an earlier release has no `RUN_FILE`, and always stands for its last model.
    """
    if not path.is_dir():
        return path
    best = path / "best.safetensors"
    return best if best.exists() and (path / RUN_FILE).exists() else path / "model.safetensors"


def warn_if_not_the_best(run: Path) -> None:
    """Warn if a run's folder stands for its last model, but holds a best model with other weights."""
    last = model_file(run)
    best = run / "best.safetensors"
    if last == best:
        return
    with suppress(InputError):  # A missing or unreadable best model is no alternative.
        best_weights, _ = read_tensors(best, "model")
        last_weights, _ = read_tensors(last, "model")
        names = best_weights.keys() - {_IDENTITIES}
        if not all(name in last_weights and best_weights[name].equal(last_weights[name]) for name in names):
            logger.warning(
                f"{run}: using the run's last model, {last.name}. To use the model with the best validation "
                f"result, give {best}"
            )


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
    """Write a model, with salted hashes of the identities that it was trained on."""
    text = bytearray(json.dumps(TrainedOn(trained_on).hashed()).encode())
    tensors = {**encoder.state_dict(), _IDENTITIES: torch.frombuffer(text, dtype=torch.uint8)}
    write_tensors(path, "model", tensors, card.model_dump(mode="json"))
