"""Reading the PyTorch files of arcface_torch, AdaFace and related projects into vmffl's own networks.

Several projects share the same tensor names but not the same input. Only the modules that each one wraps
around the network tell them apart.
"""

import re
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from vmffl.backbones import IRESNET_BLOCKS
from vmffl.errors import InputError, setting
from vmffl.files.reading import existing_file
from vmffl.model.card import ModelCard, ModelSettings
from vmffl.model.encoder import Encoder
from vmffl.model.preprocessing import HALF_WHITE, Preprocessing, stated

Weights = dict[str, Tensor]

_ARCFACE_IRESNET = "arcface_torch IResNet"
_ADAFACE_IRESNET = "AdaFace IResNet"
_ARCFACE_MOBILEFACENET = "arcface_torch MobileFaceNet"
_TORCH_EPSILON = 1e-5  # The default of torch's batch norms, which vmffl's networks use.

_TORCH_WRAPPERS = ("module", "_orig_mod")  # DDP and torch.compile add these to any project's names.
_ARCFACE_TORCH_DICTIONARIES = ("", "state_dict_backbone")  # Of its models, and of its checkpoints.
_CVLFACE_WRAPPER = "net"
_CVLFACE_CONFIGS = ("config.json", "model.yaml", "pretrained_model/model.yaml")
_MOBILEFACENET_STAGES = 4
_DEEPEST_PREFIX = 4  # A nested dictionary whose prefix has more parts is not searched for tensors.
_LIGHTNING_MODULES = ("argparse.", "pytorch_lightning.", "lightning.")


class _Publisher(NamedTuple):
    """The facts about a project's network that its checkpoints do not record."""

    origin: str  # Where the preprocessing comes from, for the user to read.
    preprocessing: dict[str, object]  # The keys that differ from ArcFace's.
    epsilon: float = _TORCH_EPSILON  # The epsilon of its batch norms.


_ARCFACE_TORCH = _Publisher("as its publisher's", {})
# By the layout, and the modules around the network.
_PUBLISHERS = {
    (_ARCFACE_IRESNET, ""): _ARCFACE_TORCH,
    (_ARCFACE_MOBILEFACENET, ""): _ARCFACE_TORCH,
    (_ARCFACE_IRESNET, "features"): _Publisher("as MagFace's", {"color": "bgr", "mean": 0, "std": 255}, 2e-5),
    (_ADAFACE_IRESNET, "model"): _Publisher("as its publisher's", {"color": "bgr"}),
}


class ImportedWeights(NamedTuple):
    """Another project's weights in one of vmffl's networks."""

    card: ModelCard
    encoder: Encoder
    description: str  # What was recognised, for the user to read.


class _Layout(NamedTuple):
    """How one project names the tensors of one kind of network."""

    name: str
    marker: str  # A tensor that only this layout has.
    modules: list[str]  # The top-level modules, in the order in which they run.
    block_modules: list[str]  # The modules inside a block, in the order in which they run.
    infer_backbone: Callable[[Weights], dict[str, object]]  # It gives a config's `backbone` section.
    last_norm_is_affine: bool = True


def import_weights(path: Path, given: str | None) -> ImportedWeights:
    """Load a file of weights into the matching network.

    The preprocessing is the publisher's, apart from the keys in `given`. An unknown publisher needs `given`.
    """
    tensors = read_weights(path)
    found = _find_layout(tensors)
    if found is None:
        examples = ", ".join(list(tensors)[:3]) or "none"
        raise InputError(
            f"{path}: the checkpoint has an unknown layout, with tensors such as {examples}. "
            f"{_known_networks()}"
        )
    layout, prefix = found
    weights = {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix) and not name.startswith((f"{prefix}head.", f"{prefix}head/"))
    }
    publisher = _find_publisher(path, layout.name, prefix)
    defaults = None
    if publisher is not None:
        defaults = publisher.preprocessing
        for name, tensor in weights.items():
            if name.endswith(".running_var"):  # With torch's epsilon, it then gives the publisher's result.
                weights[name] = tensor.float() + (publisher.epsilon - _TORCH_EPSILON)
    preprocessing = stated({} if given is None else given, defaults)

    try:
        backbone = layout.infer_backbone(weights)
        card = ModelCard(model=ModelSettings(**dict(preprocessing), backbone=backbone))
        encoder = Encoder(card.model).eval()
        _load_in_running_order(encoder.backbone, weights, layout)
    except (ValueError, LookupError, RuntimeError) as error:
        raise InputError(
            f"{path}: its tensors have the names of the {layout.name} layout, but they do not fit that "
            f"network with this crop ({error!s:.200}). {_known_networks()}"
        ) from None

    if given is not None:
        origin = "as you specified"
    elif publisher is not None:
        origin = publisher.origin
    else:
        raise InputError(
            f"{path}: its tensor names do not show which input the network expects, so specify its "
            f"preprocessing. Pass {setting('preprocessing', 'arcface')} for RGB in [-1, 1] (arcface_torch, "
            "TFace), '{color: bgr}' for AdaFace, or '{color: bgr, mean: 0, std: 255}' for MagFace. For "
            "CVLface, put the model's config.json or model.yaml in the same folder as the weights"
        )
    network = f"{backbone['name']}, blocks {backbone['blocks']}, {backbone['dim']} dimensions"
    description = f"{layout.name} layout: {network}; {describe_input(preprocessing)} ({origin})"
    return ImportedWeights(card, encoder, description)


def read_weights(path: Path) -> Weights:
    """Return a file's tensors, by names such as `state_dict/conv1.weight`. No code in the file is run."""
    existing_file(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return _flattened(load_file(path))
        stand_ins = []
        if zipfile.is_zipfile(path):  # torch can list the classes only in its newer, zipped format.
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            stand_ins = [(_Inert, name) for name in names if name.startswith(_LIGHTNING_MODULES)]
        with torch.serialization.safe_globals(stand_ins):  # type: ignore[arg-type]
            return _flattened(torch.load(path, "cpu", weights_only=True))
    except Exception:  # A damaged pickle can raise nearly anything.
        raise InputError(
            f"{path}: the file is truncated, or contains more than weights. vmffl never runs code from a "
            "file. Save only the network's state_dict(), or export the network to ONNX"
        ) from None


def known_layout(tensors: Weights) -> str | None:
    """Return the name of the known layout that these tensors have, if any."""
    found = _find_layout(tensors)
    return None if found is None else found[0].name


def describe_input(preprocessing: Preprocessing) -> str:
    """Return a network's channel order and normalisation in words."""
    description = f"{preprocessing.channel_order.upper()} input"
    if preprocessing.mean == preprocessing.std == HALF_WHITE:
        return description
    return f"{description} with mean {preprocessing.mean} and std {preprocessing.std}"


def _known_networks() -> str:
    return (
        "vmffl recognises the IResNets of arcface_torch, MagFace, AdaFace, TFace and CVLface, and the "
        f"MobileFaceNet of arcface_torch. For any other network, name it with {setting('backbone')}, or "
        "export it to ONNX and import the ONNX file"
    )


def _find_publisher(path: Path, layout_name: str, prefix: str) -> _Publisher | None:
    """Return the publisher of a network whose tensor names start with `prefix`, if it is known."""
    dictionary, _, modules = prefix.rpartition("/")
    wrappers = [module for module in modules.split(".") if module and module not in _TORCH_WRAPPERS]
    if not wrappers and dictionary not in _ARCFACE_TORCH_DICTIONARIES:
        return None  # Another project saved it, or somebody removed the prefix that would say which.
    if _CVLFACE_WRAPPER not in wrappers:
        return _PUBLISHERS.get((layout_name, ".".join(wrappers)))
    # CVLface's models differ in their channel order, which a config beside the weights gives.
    for name in _CVLFACE_CONFIGS:
        config = path.parent / name
        text = config.read_text(errors="replace") if config.is_file() else ""
        if found := re.search(r"color_space\W+(rgb|bgr)", text, re.IGNORECASE):
            return _Publisher(f"from {name}", {"color": found[1]})
    return None


class _Inert(dict):
    """Stands in for the settings and callbacks that Lightning stores beside the weights."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: object) -> None:
        super().__init__()


def _flattened(contents: object, prefix: str = "") -> Weights:
    """Return the tensors in nested dictionaries, by names such as `state_dict/conv1.weight`."""
    if isinstance(contents, Tensor):
        return {prefix.removesuffix("/"): contents}
    tensors: Weights = {}
    if isinstance(contents, Mapping) and prefix.count("/") <= _DEEPEST_PREFIX:
        for key, value in contents.items():
            tensors.update(_flattened(value, f"{prefix}{key}/"))
    return tensors


def _find_layout(tensors: Weights) -> tuple[_Layout, str] | None:
    """Return a known layout that a file's tensors have, and the prefix of that network's names."""
    for layout in _LAYOUTS:
        for name in tensors:
            if name == layout.marker or name.endswith((f".{layout.marker}", f"/{layout.marker}")):
                return layout, name.removesuffix(layout.marker)
    return None


def _count_by_number(weights: Weights, pattern: str) -> list[int]:
    """Count the names that match `pattern` for each number that it captures, in the numbers' order."""
    counts = Counter(int(found[1]) for name in weights if (found := re.fullmatch(pattern, name)))
    return [counts[number] for number in sorted(counts)]


def _iresnet(blocks: list[int], width: int, dim: int) -> dict[str, object]:
    names = (name for name, usual_blocks in IRESNET_BLOCKS.items() if list(usual_blocks) == blocks)
    name = next(names, "iresnet50")  # Any name would do, since `blocks` overrides the depth.
    return {"name": name, "blocks": blocks, "width": width, "dim": dim}


def _arcface_iresnet(weights: Weights) -> dict[str, object]:
    blocks = _count_by_number(weights, r"layer(\d)\.\d+\.prelu\.weight")
    return _iresnet(blocks, width=len(weights["conv1.weight"]), dim=len(weights["fc.weight"]))


def _adaface_iresnet(weights: Weights) -> dict[str, object]:
    # All blocks are in one list, so a stage is a run of blocks of equal width.
    block_count = len(_count_by_number(weights, r"body\.(\d+)\..*"))
    widths = [len(weights[f"body.{block}.res_layer.1.weight"]) for block in range(block_count)]
    blocks = [len(list(stage)) for _, stage in groupby(widths)]
    iresnet = _iresnet(blocks, width=widths[0], dim=len(weights["output_layer.3.weight"]))
    return iresnet | {"first_shortcut": "subsample"}


def _arcface_mobilefacenet(weights: Weights) -> dict[str, object]:
    blocks = _count_by_number(weights, r"layers\.(\d)\.layers\.\d+\.layers\.0\.layers\.0\.weight")
    if len(blocks) < _MOBILEFACENET_STAGES:
        blocks.insert(0, 1)  # A first stage of one block is a plain convolution, which the pattern misses.
    return {
        "name": "mobilefacenet",
        "blocks": blocks[-_MOBILEFACENET_STAGES:],
        "width": len(weights["layers.0.layers.0.weight"]),
        "dim": len(weights["features.layers.2.weight"]),
    }


_LAYOUTS = (
    _Layout(
        name=_ARCFACE_IRESNET,
        marker="layer1.0.prelu.weight",
        modules=["conv1", "bn1", "prelu", "layer1", "layer2", "layer3", "layer4", "bn2", "fc", "features"],
        block_modules=["bn1", "conv1", "bn2", "prelu", "conv2", "bn3", "downsample"],
        infer_backbone=_arcface_iresnet,
    ),
    _Layout(
        name=_ADAFACE_IRESNET,
        marker="body.0.res_layer.1.weight",
        modules=["input_layer", "body", "output_layer"],
        block_modules=["res_layer", "shortcut_layer"],
        infer_backbone=_adaface_iresnet,
        last_norm_is_affine=False,
    ),
    _Layout(
        name=_ARCFACE_MOBILEFACENET,
        marker="conv_sep.layers.0.weight",
        modules=["layers", "conv_sep", "features"],
        block_modules=["layers"],
        infer_backbone=_arcface_mobilefacenet,
    ),
)


def _load_in_running_order(network: torch.nn.Module, weights: Weights, layout: _Layout) -> None:
    """Load the weights. Their modules match ours one to one, once both are in the order in which they run."""
    state = network.state_dict()
    theirs = sorted(_module_names(weights), key=lambda module: _running_position(module, layout))
    ours = _module_names(state)
    if len(ours) != len(theirs):
        raise ValueError(f"it has {len(theirs)} layers, not {len(ours)}")
    our_name = dict(zip(theirs, ours, strict=True))

    # Their file may lack these tensors, which then keep our initial values.
    loaded = {name: tensor for name, tensor in state.items() if name.endswith("num_batches_tracked")}
    if not layout.last_norm_is_affine:  # Ours starts with a scale of 1 and a shift of 0, which is the same.
        for name in f"{ours[-1]}.weight", f"{ours[-1]}.bias":
            loaded[name] = state[name]

    for name, tensor in weights.items():
        module, _, tensor_name = name.rpartition(".")
        loaded[f"{our_name[module]}.{tensor_name}"] = tensor
    network.load_state_dict(loaded)


def _module_names(weights: Weights) -> list[str]:
    """Return the modules that hold these tensors, each once and in their order."""
    return list(dict.fromkeys(name.rpartition(".")[0] for name in weights))


def _running_position(module: str, layout: _Layout) -> list[int]:
    """Return a key that sorts dotted module names into the order in which they run."""
    top_level, *inner = module.split(".")
    position = [layout.modules.index(top_level)]
    for part in inner:
        position.append(int(part) if part.isdigit() else layout.block_modules.index(part))
    return position
