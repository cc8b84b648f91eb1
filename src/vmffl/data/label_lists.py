"""Parsing the lines of a training list, each of which gives an image's path and its label."""

import re

from vmffl.images.names import is_image_name
from vmffl.lists import cells

# MXNet's im2rec format: an index, a label that may end in ".000000", and a path.
_IM2REC = re.compile(
    r'"?\d+"?[\t,; ]+'
    r'"?(?P<label>\d+)(?:[.,]0*)?"?[\t,; ]+'
    r'"?(?P<path>[^\t"]+\.[A-Za-z]\w{2,3})"?'
)
# An unquoted path, which may contain spaces and ends with an extension, and then a label.
_PATH_AND_LABEL = re.compile(r"(?P<path>.*\.\w{3,4})[\s,;]+(?P<label>[^,;\t]+)")
# A whole number that may have leading zeros or a decimal point.
_WHOLE_NUMBER = re.compile(r"0*(?P<digits>\d+)(\.0*)?")


def path_and_label(line: str) -> tuple[str, str]:
    """Return a line's path, with forward slashes, and its label. Raise a ValueError if it lacks either."""
    # A list can have millions of lines, so the usual form is tried first, without regular expressions.
    path, _, label = line.rpartition(" ")
    is_usual = label.isdigit() and is_image_name(path) and "\t" not in path
    if not is_usual:
        path, label = _split_any_form(line)
        if not is_image_name(path):
            raise ValueError(path)
    return path.strip().replace("\\", "/"), _normalized_label(label.strip())


def _split_any_form(line: str) -> tuple[str, str]:
    stripped = line.strip(" \t,;")
    if match := _IM2REC.fullmatch(stripped):
        return match["path"], match["label"]
    if '"' not in line and (match := _PATH_AND_LABEL.fullmatch(stripped)):
        return match["path"], match["label"]
    path, label = (cell for cell in cells(line) if cell)
    return path, label


def _normalized_label(label: str) -> str:
    """Return 7 for 007 and for 7.0. A label that is not a whole number stays as it is."""
    if label.isdigit() and label[0] != "0":
        return label
    match = _WHOLE_NUMBER.fullmatch(label)
    return match["digits"] if match else label
