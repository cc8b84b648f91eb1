"""Registries that find a part by its name. A part is a backbone, a loss, a margin or a benchmark.

Each part is built by a function in a `Registry`, and its options are that function's typed arguments. A
`PartSettings` is a config section that names a part and sets its options.
"""

from vmffl.registry.options import Option
from vmffl.registry.parts import Function, Registry
from vmffl.registry.sections import PartSettings

__all__ = ["Function", "Option", "PartSettings", "Registry"]
