"""Where the cache is."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """Return the cache's folder for one kind of entry, and create it if necessary."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vmffl"
    folder = Path(os.environ.get("VMFFL_CACHE") or default).absolute() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder
