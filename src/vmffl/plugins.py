"""Loading plugins. Only the user chooses which code is loaded: a config or a model file never does."""

import os
import sys
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from vmffl.errors import InputError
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
