"""Reading and writing files safely."""

from vmffl.files.cache import cache_folder
from vmffl.files.outputs import check_outputs
from vmffl.files.reading import existing_file, existing_folder, file_stamp, kept_open
from vmffl.files.versions import VERSIONS, check_version
from vmffl.files.writing import replacing, write_text

__all__ = [
    "VERSIONS",
    "cache_folder",
    "check_outputs",
    "check_version",
    "existing_file",
    "existing_folder",
    "file_stamp",
    "kept_open",
    "replacing",
    "write_text",
]
