"""Parts by name: backbones, losses, margins and benchmarks.

A part is a function in a `Registry`, and its options are that function's typed arguments. A config
section that names a part and sets its options is a `PartSettings`.
"""

from vmffl.registry.options import Option
from vmffl.registry.parts import Function, Registry
from vmffl.registry.sections import PartSettings

__all__ = ["Function", "Option", "PartSettings", "Registry"]
