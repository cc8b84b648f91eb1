"""Loading users' code. Only the user says which: never a config or a model file."""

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
from vmffl.files import existing_file

HOW_TO_SUPPLY = (
    "If it is your own, load the file that registers it: "
    "`vmffl --plugin FILE.py COMMAND`, or VMFFL_PLUGINS=FILE.py, or an import in Python."
)


def load_plugins(named: Iterable[str] = ()) -> None:
    """Import the installed plugins, those in VMFFL_PLUGINS, and these files or modules, each once."""
    for entry in entry_points(group="vmffl.plugins"):
        _load(entry.name, entry.load)
    listed = os.environ.get("VMFFL_PLUGINS", "").replace(",", os.pathsep).split(os.pathsep)
    for name in [*filter(None, map(str.strip, listed)), *named]:
        _load(name, partial(_import, name))


def _load(name: str, load: Callable[[], object]) -> None:
    try:
        load()
    except (Exception, SystemExit) as error:  # a user's code can raise anything
        raise InputError.caused_by(f"the plugin {name} could not be loaded", error) from error


def _import(name: str) -> None:
    path = Path(name).expanduser()
    if path.suffix != ".py" and len(path.parts) == 1:
        import_module(name)
        return
    path = existing_file(path).resolve()
    module_name = f"vmffl_plugin_{path.stem}_{zlib.crc32(bytes(path)):x}"  # never that of a real package
    if module_name in sys.modules:
        return
    spec = spec_from_file_location(module_name, path)
    if spec is None or spec.loader is None:
        raise InputError("expected a .py file, or a module's name")
    sys.path.append(str(path.parent))  # so that it can import the files beside it, as a script can
    sys.modules[module_name] = module = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise
