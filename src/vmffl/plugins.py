"""Loading plugins, and noticing edits to them.

Only the user chooses which code is loaded: a config or a model file never does.
"""

import hashlib
import inspect
import marshal
import os
import sys
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from vmffl.errors import InputError, is_users_code
from vmffl.files.reading import existing_file


def load_plugins(named: Iterable[str] = ()) -> None:
    """Import the installed plugins, those in VMFFL_PLUGINS, and these files or modules, each once."""
    for entry in entry_points(group="vmffl.plugins"):
        _load(entry.name, entry.load)
    # The entries are separated by commas, or as in PATH.
    in_environment = os.environ.get("VMFFL_PLUGINS", "").replace(",", os.pathsep).split(os.pathsep)
    for name in [*filter(None, map(str.strip, in_environment)), *named]:
        _load(name, partial(_import, name))


def _load(name: str, load: Callable[[], object]) -> None:
    try:
        load()
    except (Exception, SystemExit) as error:  # A user's code can raise anything.
        raise InputError.caused_by(f"the plugin {name} could not be loaded", error) from error


def _import(name: str) -> None:
    path = Path(name).expanduser()
    is_module_name = path.suffix != ".py" and len(path.parts) == 1
    if is_module_name:
        import_module(name)
        return
    path = existing_file(path).resolve()
    # The prefix avoids clashes with real packages, and the checksum with other files of the same name.
    module_name = f"vmffl_plugin_{path.stem}_{zlib.crc32(bytes(path)):x}"
    if module_name in sys.modules:
        return
    spec = spec_from_file_location(module_name, path)
    if spec is None or spec.loader is None:
        raise InputError("expected a .py file or a module name")
    sys.path.append(str(path.parent))  # Like a script, a plugin can import the files beside it.
    module = module_from_spec(spec)
    sys.modules[module_name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise


def fingerprint_of_code(layers: Iterable[object]) -> bytes:
    """Return a hash that changes with any edit that could change what a network's layers compute.

    It covers the user's imported modules, and the packages of the layers that are not vmffl's or PyTorch's.
    It also covers those layers' methods as they were loaded, because a notebook has no source file.
    """
    classes = [type(layer) for layer in layers]
    parts = {" ".join(one.__qualname__ for one in classes).encode()}
    own_classes = {one for one in classes if one.__module__.partition(".")[0] not in ("vmffl", "torch")}
    for one in own_classes:
        methods = filter(inspect.isfunction, vars(one).values())
        parts.update(marshal.dumps(method.__code__, 2) for method in methods)  # Version 2 is reproducible.

    packages = {one.__module__.partition(".")[0] for one in own_classes}
    for name, module in sys.modules.copy().items():
        file = str(getattr(module, "__dict__", {}).get("__file__"))  # A lazy module would import attributes.
        is_users = is_users_code(file) and name not in ("__main__", "__mp_main__")
        if (is_users or name.partition(".")[0] in packages) and Path(file).is_file():
            parts.add(Path(file).read_bytes())
    return hashlib.sha256(b"".join(sorted(parts))).digest()
