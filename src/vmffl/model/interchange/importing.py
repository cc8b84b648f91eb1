"""`vmffl import`: another project's model as one of vmffl's own, which can be trained."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from vmffl.errors import InputError, setting
from vmffl.files.published import recognise
from vmffl.model.card import ModelCard, ModelSettings
from vmffl.model.encoder import Encoder
from vmffl.model.files import is_onnx
from vmffl.model.interchange.onnx_card import read_sidecar, with_sidecar
from vmffl.model.interchange.onnx_import import import_onnx
from vmffl.model.interchange.torch_import import (
    ImportedWeights,
    Weights,
    describe_input,
    import_weights,
    known_layout,
    read_weights,
)
from vmffl.model.loading import find_model, wanted_preprocessing
from vmffl.model.preprocessing import Preprocessing, stated
from vmffl.model.sface import read_sface
from vmffl.settings import parse_yaml, read_yaml

_LISTED = 3  # A message names this many tensors of each kind of mismatch.
_BATCH_COUNTER = "num_batches_tracked"  # Older files lack it, and it does not affect a batch norm's result.


def import_model(
    name: Path, preprocessing: str | None, backbone: str | None = None, prefix: str | None = None
) -> tuple[ModelCard, Encoder, str]:
    """Return the model card, the encoder, and a description of what was recognised.

    `backbone` and `prefix` are for a checkpoint in a layout that vmffl does not know.
    """
    path = find_model(name)
    if backbone is not None:
        if is_onnx(path):
            raise InputError(
                f"{name} is an ONNX file, which describes its own network. Remove {setting('backbone')}"
            )
        return _import_state_dict(path, backbone, preprocessing, prefix)
    if prefix is not None:
        raise InputError(
            f"{setting('prefix')} needs {setting('backbone')} too, which names the checkpoint's network"
        )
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
        card, encoder, _ = read_sface(path)
        return card, encoder, f"{card.licence}; RGB input"
    card, encoder, difference = import_onnx(path, preprocessing)
    description = (
        f"ONNX graph: {encoder.traits.dim} dimensions; {card.model.channel_order.upper()} input; "
        f"relative difference from onnxruntime {difference:.1e}"
    )
    return card, encoder, description


def _import_state_dict(
    path: Path, backbone: str, preprocessing: str | None, prefix: str | None
) -> ImportedWeights:
    """Build the backbone, and load every one of its tensors from the file.

    Args:
        path: A PyTorch or safetensors file. The network's tensors may be nested, and share a prefix.
        backbone: A name, or a config's `model.backbone` section as YAML text or a YAML file.
        preprocessing: As `stated` takes it. It is required, because a state dict does not record it.
        prefix: What precedes the network's tensor names. By default, it is the one that matches most.
    """
    if preprocessing is None:
        raise InputError(
            f"{setting('backbone')} needs {setting('preprocessing')} too. Pass "
            f"{setting('preprocessing', 'arcface')} for 112×112 RGB in [-1, 1], "
            "or list the keys that differ from that, as in '{color: bgr, mean: 0, std: 255}'"
        )
    tensors = read_weights(path)
    settings = ModelSettings.parse(
        {**dict(stated(preprocessing)), "backbone": _section(backbone)}, setting("backbone")
    )
    encoder = Encoder(settings, pretrained=False).eval()
    wanted = encoder.backbone.state_dict()
    if prefix is None:
        prefix = _best_prefix(path, tensors, wanted)
    weights = _under(prefix, tensors)

    if mismatches := _mismatches(weights, wanted):
        raise InputError(
            f"{path} does not fit the backbone '{settings.backbone.name}'. {' '.join(mismatches)} "
            f"{_advice(tensors, weights, wanted)}"
        )
    encoder.backbone.load_state_dict(wanted | weights)
    where = f" under '{prefix}'" if prefix else ""
    others = f", and {len(tensors) - len(weights):,} others left out" if len(tensors) > len(weights) else ""
    description = (
        f"{settings.backbone.name}: {len(weights):,} tensors{where}{others}; "
        f"{encoder.traits.dim} dimensions; {describe_input(settings)} (as you specified)"
    )
    return ImportedWeights(ModelCard(model=settings), encoder, description)


def _section(backbone: str) -> object:
    if backbone.lower().endswith((".yaml", ".yml")):
        return read_yaml(Path(backbone))
    section = parse_yaml(backbone, setting("backbone"))
    return section if isinstance(section, Mapping) else {"name": backbone}


def _under(prefix: str, tensors: Weights) -> Weights:
    """Return the tensors of one state dict whose names start with the prefix, by the rest of their names."""
    rests = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return {rest: tensor for rest, tensor in rests.items() if "/" not in rest}


def _best_prefix(path: Path, tensors: Weights, wanted: Mapping[str, Tensor]) -> str:
    """Return the prefix, such as `state_dict/module.`, after which most of the wanted names follow."""
    matches: Counter[str] = Counter()
    for name in tensors:
        starts = [0, *(index + 1 for index, character in enumerate(name) if character in "./")]
        matches.update(name[:start] for start in starts if name[start:] in wanted)
    if not matches:
        dictionary, slash, _ = next(iter(tensors), "").rpartition("/")
        return dictionary + slash
    most = max(matches.values())
    best = [prefix for prefix, count in matches.items() if count == most]
    fitting = [prefix for prefix in best if not _mismatches(_under(prefix, tensors), wanted)]
    if len(fitting) > 1:
        choices = " or ".join(setting("prefix", prefix) for prefix in fitting[:_LISTED])
        raise InputError(f"{path} holds {len(fitting)} copies of this network. Choose one with {choices}")
    return (fitting or best)[0]


def _mismatches(weights: Weights, wanted: Mapping[str, Tensor]) -> list[str]:
    """Return a sentence for each kind of difference between the file's tensors and the network's."""
    by_kind = {
        "Missing": [name for name in wanted if name not in weights and not name.endswith(_BATCH_COUNTER)],
        "Unexpected": [name for name in weights if name not in wanted],
        "Wrong shape or type": [
            f"{name} is {_form(tensor)} instead of {_form(wanted[name])}"
            for name, tensor in weights.items()
            if name in wanted and not name.endswith(_BATCH_COUNTER) and _form(tensor) != _form(wanted[name])
        ],
    }
    sentences = []
    for kind, names in by_kind.items():
        if names:
            more = f", and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
            sentences.append(f"{kind}: {', '.join(names[:_LISTED])}{more}.")
    return sentences


def _form(tensor: Tensor) -> str:
    """Describe a tensor's shape and type. All floating-point types count as one."""
    shape = str(list(tensor.shape))
    return shape if tensor.is_floating_point() else f"{shape} of {tensor.dtype}"


def _advice(tensors: Weights, weights: Weights, wanted: Mapping[str, Tensor]) -> str:
    layout = known_layout(tensors)
    if layout is not None and not weights.keys() & wanted.keys():
        return f"The file has the {layout} layout, which vmffl imports without {setting('backbone')}."
    return (
        f"Check the backbone's options, as in {setting('backbone', '{name: NAME, dim: 512}')}, and the "
        "size of the crop."
    )
