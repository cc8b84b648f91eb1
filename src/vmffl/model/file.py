"""A model as a `.safetensors` file."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from vmffl.errors import InputError
from vmffl.model.encoder import Encoder, is_described
from vmffl.model.spec import ModelCard
from vmffl.model.tensor_file import read_tensors, write_tensors

_PEOPLE = "trained_on"


def model_file(path: Path) -> Path:
    """A run's folder stands for its model."""
    return path / "model.safetensors" if path.is_dir() else path


def read_model(path: Path) -> tuple[ModelCard, Encoder, list[str]]:
    """The card, the encoder on the CPU, and the people trained on."""
    tensors, contents = read_tensors(path, "model")
    card = ModelCard.parse(contents, path)
    # Where it can be, nothing is allocated on the header's word alone.
    with torch.device("meta") if is_described(card.model) else nullcontext(), torch.random.fork_rng([]):
        encoder = Encoder(card.model, card.has_head, pretrained=False)
    try:
        people = json.loads(tensors.pop(_PEOPLE).numpy().tobytes())
        weights = {name: tensor.clone() for name, tensor in tensors.items()}
        encoder.load_state_dict(weights, assign=is_described(card.model))
    except (KeyError, ValueError, RuntimeError):
        cause = (
            "damaged" if is_described(card.model) else f"damaged, or '{card.model.backbone.name}' has changed"
        )
        raise InputError(f"{path}: {cause}; its weights do not fit the network that it describes") from None
    return card, encoder.float().eval(), people


def write_model(path: Path, card: ModelCard, encoder: Encoder, people: Sequence[str]) -> None:
    # The names are a tensor because the header is limited in size.
    names = torch.frombuffer(bytearray(json.dumps(list(people)).encode()), dtype=torch.uint8)
    write_tensors(path, "model", {**encoder.state_dict(), _PEOPLE: names}, card.model_dump(mode="json"))
