"""Reading the PyTorch files of arcface_torch, AdaFace and CVLface into vmffl's own networks."""

import re
import zipfile
from collections import Counter
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from vmffl.backbones import IRESNET_BLOCKS
from vmffl.errors import InputError
from vmffl.files import existing_file
from vmffl.model.encoder import Encoder
from vmffl.model.preprocessing import Preprocessing, stated
from vmffl.model.spec import ModelCard, ModelSettings

Weights = dict[str, Tensor]

# A tensor that only this layout has; then its modules in the order in which they run, and those of a block.
_LAYOUTS = {
    "arcface_torch IResNet": (
        "layer1.0.prelu.weight",
        ["conv1", "bn1", "prelu", "layer1", "layer2", "layer3", "layer4", "bn2", "fc", "features"],
        ["bn1", "conv1", "bn2", "prelu", "conv2", "bn3", "downsample"],
    ),
    "AdaFace IResNet": (
        "body.0.res_layer.1.weight",
        ["input_layer", "body", "output_layer"],
        ["res_layer", "shortcut_layer"],
    ),
    "arcface_torch MobileFaceNet": (
        "conv_sep.layers.0.weight",
        ["layers", "conv_sep", "features"],
        ["layers"],
    ),
}
_UNKNOWN = (
    "vmffl knows the IResNets of arcface_torch, AdaFace and CVLface, and arcface_torch's MobileFaceNet. "
    "Export any other network to ONNX, and import that"
)


def import_weights(path: Path, preprocessing: Preprocessing | None) -> tuple[ModelCard, Encoder, str]:
    """Also returns what was recognised, in words."""
    layout, prefix, weights = _recognise(path, _read(path))
    is_cvlface = "net" in prefix.split(".")
    order, source = _channel_order(path, layout, is_cvlface)
    if preprocessing is None:
        preprocessing = stated({"color": order})
    else:
        order, source = preprocessing.channel_order, "as you stated"
    try:
        backbone = _network(layout, weights)
        card = ModelCard(model=ModelSettings(**dict(preprocessing), backbone=backbone))
        encoder = Encoder(card.model).eval()
        _fill(encoder.backbone, weights, layout)
    except (ValueError, LookupError, RuntimeError) as error:
        raise InputError(
            f"{path}: like {layout}, but not that network on this crop ({error!s:.200}). {_UNKNOWN}"
        ) from None
    layout = f"CVLface's {layout}" if is_cvlface else layout
    found = f"{backbone['name']}, blocks {list(backbone['blocks'])}, {backbone['dim']} dimensions"
    return card, encoder, f"{layout} layout: {found}; {order.upper()} input ({source})"


class _Inert(dict):
    """Stands in for the settings and callbacks that Lightning stores beside the weights."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: Any) -> None:
        super().__init__()


def _read(path: Path) -> Any:
    existing_file(path)
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        inert = [
            (_Inert, name)
            for name in names
            if name.startswith(("argparse.", "pytorch_lightning.", "lightning."))
        ]
        with torch.serialization.safe_globals(inert):  # type: ignore[arg-type]
            return torch.load(path, "cpu", weights_only=True)
    except Exception:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{path}: truncated, or not a file of weights alone. vmffl runs no code from a file: "
            "save the network's state_dict(), or export it to ONNX"
        ) from None


def _flattened(values: Any, prefix: str = "") -> Weights:
    if not isinstance(values, Mapping) or prefix.count(".") > 4:
        return {prefix[:-1]: values} if isinstance(values, Tensor) else {}
    return {
        name: t for key, value in values.items() for name, t in _flattened(value, f"{prefix}{key}.").items()
    }


def _recognise(path: Path, contents: Any) -> tuple[str, str, Weights]:
    weights = _flattened(contents)
    for layout, (mark, _, _) in _LAYOUTS.items():
        for prefix in (name.removesuffix(mark) for name in weights if f".{name}".endswith(f".{mark}")):
            own = {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}
            return layout, prefix, {name: t for name, t in own.items() if not name.startswith("head.")}
    raise InputError(
        f"{path}: an unknown layout, with tensors such as {', '.join(list(weights)[:3]) or 'none'}. "
        f"{_UNKNOWN}"
    )


def _channel_order(path: Path, layout: str, is_cvlface: bool) -> tuple[str, str]:
    if not is_cvlface:
        return "bgr" if layout.startswith("AdaFace") else "rgb", "as its publisher's"
    for name in "config.json", "model.yaml", "pretrained_model/model.yaml":
        text = (path.parent / name).read_text(errors="replace") if (path.parent / name).is_file() else ""
        if found := re.search(r"color_space\W+(rgb|bgr)", text, re.IGNORECASE):
            return found[1].lower(), f"from {name}"
    return "rgb", "assumed, with no config.json or model.yaml beside it"


def _network(layout: str, weights: Weights) -> dict[str, Any]:
    def counts(pattern: str) -> list[int]:
        stages = Counter(int(found[1]) for name in weights if (found := re.fullmatch(pattern, name)))
        return [stages[stage] for stage in sorted(stages)]

    if layout.endswith("MobileFaceNet"):
        blocks = [1, *counts(r"layers\.(\d)\.layers\.\d+\.layers\.0\.layers\.0\.weight")][-4:]
        sizes = {
            "width": len(weights["layers.0.layers.0.weight"]),
            "dim": len(weights["features.layers.2.weight"]),
        }
        return {"name": "mobilefacenet", "blocks": blocks, **sizes}
    options: dict[str, Any]
    if layout.startswith("AdaFace"):
        widths = [
            len(weights[f"body.{block}.res_layer.1.weight"])
            for block in range(len(counts(r"body\.(\d+)\..*")))
        ]
        blocks = [len(list(stage)) for _, stage in groupby(widths)]
        options = {
            "width": widths[0],
            "dim": len(weights["output_layer.3.weight"]),
            "first_shortcut": "subsample",
        }
    else:
        blocks = counts(r"layer(\d)\.\d+\.prelu\.weight")
        options = {"width": len(weights["conv1.weight"]), "dim": len(weights["fc.weight"])}
    name = next((name for name, usual in IRESNET_BLOCKS.items() if list(usual) == blocks), "iresnet50")
    return {"name": name, "blocks": blocks, **options}


def _fill(network: torch.nn.Module, weights: Weights, layout: str) -> None:
    """Their modules and ours hold the same tensors, once both are in the order in which they run."""
    _, outer, inner = _LAYOUTS[layout]

    def place(module: str) -> list[int]:
        first, *rest = module.split(".")
        return [outer.index(first), *(int(part) if part.isdigit() else inner.index(part) for part in rest)]

    theirs = sorted({name.rpartition(".")[0] for name in weights}, key=place)
    state = network.state_dict()
    ours = dict.fromkeys(name.rpartition(".")[0] for name in state)
    if len(ours) != len(theirs):
        raise ValueError(f"it has {len(theirs)} layers, not {len(ours)}")
    renamed = dict(zip(theirs, ours, strict=True))
    found = {
        f"{renamed[name.rpartition('.')[0]]}.{name.rpartition('.')[2]}": t for name, t in weights.items()
    }
    # AdaFace's last batch norm has no scale or shift, as ours starts out.
    optional = [name for name in state if name.endswith("num_batches_tracked")]
    optional += [f"{list(ours)[-1]}.{part}" for part in ("weight", "bias")] * layout.startswith("AdaFace")
    network.load_state_dict({name: state[name] for name in optional} | found)
