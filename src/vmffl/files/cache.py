"""The location of the cache."""

import logging
import os
import shutil
import weakref
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp

logger = logging.getLogger(__name__)


def cache_folder(kind: str) -> Path:
    """Return the cache's folder for one kind of entry, and create it if necessary, or raise an `OSError`."""
    folder = _root() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def writable_cache(user: object, kinds: Sequence[str]) -> Path:
    """Return a folder with a writable subfolder for each of these kinds.

    That is the cache or, if the cache cannot be written, a temporary folder that lasts as long as `user`.
    """
    try:
        for kind in kinds:
            TemporaryFile(dir=cache_folder(kind)).close()
    except OSError as error:
        root = _temporary_cache(user, kinds)
        logger.warning(
            f"the cache is not writable ({error}), so the temporary folder {root} is used instead and "
            "removed afterwards. To keep the results, set VMFFL_CACHE to a writable folder."
        )
        return root
    return _root()


def _temporary_cache(user: object, kinds: Sequence[str]) -> Path:
    root = Path(mkdtemp(prefix="vmffl-"))
    weakref.finalize(user, _remove_temporary_cache, root, os.getpid())
    for kind in kinds:
        (root / kind).mkdir()
    return root


def _remove_temporary_cache(root: Path, process: int) -> None:
    if process == os.getpid():  # A forked child must not remove its parent's folder.
        shutil.rmtree(root, ignore_errors=True)


def _root() -> Path:
    return Path(os.environ.get("VMFFL_CACHE") or _user_cache() / "vmffl").absolute()


def _user_cache() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:
        raise FileNotFoundError("this user has no home folder for the cache: set VMFFL_CACHE") from None
