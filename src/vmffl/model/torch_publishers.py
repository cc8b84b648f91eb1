"""Who published a PyTorch checkpoint, and so which input its network expects.

Several projects share the same tensor names but not the same input. Only the modules that each one wraps
around the network tell them apart.
"""

import re
from pathlib import Path
from typing import NamedTuple

ARCFACE_IRESNET = "arcface_torch IResNet"
ADAFACE_IRESNET = "AdaFace IResNet"
ARCFACE_MOBILEFACENET = "arcface_torch MobileFaceNet"
TORCH_EPSILON = 1e-5  # The default of torch's batch norms, which vmffl's networks use.

_TORCH_WRAPPERS = ("module", "_orig_mod")  # DDP and torch.compile add these to any project's names.
_CVLFACE_WRAPPER = "net"
_CVLFACE_CONFIGS = ("config.json", "model.yaml", "pretrained_model/model.yaml")


class Publisher(NamedTuple):
    """The facts about a project's network that its checkpoints do not record."""

    origin: str  # Where the preprocessing comes from, for the user to read.
    preprocessing: dict[str, object]  # The keys that differ from ArcFace's.
    epsilon: float = TORCH_EPSILON  # The epsilon of its batch norms.


_ARCFACE_TORCH = Publisher("as its publisher's", {})
# By the layout, and the modules around the network.
_PUBLISHERS = {
    (ARCFACE_IRESNET, ""): _ARCFACE_TORCH,
    (ARCFACE_MOBILEFACENET, ""): _ARCFACE_TORCH,
    (ARCFACE_IRESNET, "features"): Publisher("as MagFace's", {"color": "bgr", "mean": 0, "std": 255}, 2e-5),
    (ADAFACE_IRESNET, "model"): Publisher("as its publisher's", {"color": "bgr"}),
}


def find_publisher(path: Path, layout_name: str, prefix: str) -> Publisher | None:
    """Return the publisher of a network whose names in its state dict start with `prefix`, if it is known."""
    wrappers = [module for module in prefix.split(".") if module and module not in _TORCH_WRAPPERS]
    if _CVLFACE_WRAPPER in wrappers:
        return _cvlface(path)
    return _PUBLISHERS.get((layout_name, ".".join(wrappers)))


def _cvlface(path: Path) -> Publisher | None:
    """CVLface's models differ in their channel order, which a config beside the weights gives."""
    for name in _CVLFACE_CONFIGS:
        config = path.parent / name
        if not config.is_file():
            continue
        found = re.search(r"color_space\W+(rgb|bgr)", config.read_text(errors="replace"), re.IGNORECASE)
        if found:
            return Publisher(f"from {name}", {"color": found[1]})
    return None
