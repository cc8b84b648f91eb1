"""Parsing the lines of a training list, each of which gives an image's path and its label."""

import re

from vmffl.images.names import is_image_name
from vmffl.lists import cells, is_missing_value, plain_number

# MXNet's im2rec format: an index, a label that may end in ".000000", and a path.
_IM2REC = re.compile(
    r'"?\d+"?[\t,; ]+'
    r'"?(?P<label>\d+)(?:[.,]0*)?"?[\t,; ]+'
    r'"?(?P<path>[^\t"]+\.[A-Za-z]\w{2,3})"?'
)
# An unquoted path, which may contain spaces and ends with an extension, and then a label.
_PATH_AND_LABEL = re.compile(r"(?P<path>.*\.\w{3,4})[\s,;]+(?P<label>[^,;\t]+)")
# A spreadsheet rounds a long number to this form, so different labels may have become equal.
_ROUNDED_NUMBER = re.compile(r"\d([.,]\d+)?E\+\d+")


def path_and_label(line: str, separator: str | None = None) -> tuple[str, str]:
    """Return a line's path, with forward slashes, and its label. Raise a ValueError if it lacks either."""
    # A list can have millions of lines, so the usual form is tried first, without regular expressions.
    path, _, label = line.rpartition(" ")
    is_usual = label.isdigit() and is_image_name(path) and "\t" not in path
    if not is_usual:
        path, label = _split_any_form(line, separator)
        label = label.strip()
        if not is_image_name(path) or is_missing_value(label) or _ROUNDED_NUMBER.fullmatch(label):
            raise ValueError(line)
    return path.strip().replace("\\", "/"), _normalized_label(label)


def path_and_optional_label(line: str, separator: str | None = None) -> tuple[str, str]:
    """Return the same as `path_and_label`, but accept a path alone, whose label is then empty."""
    try:
        return path_and_label(line, separator)
    except ValueError:
        path = line.strip(' \t,;"')
        if not is_image_name(path):
            raise
        return path.replace("\\", "/"), ""


def _split_any_form(line: str, separator: str | None) -> tuple[str, str]:
    stripped = line.strip(" \t,;")
    if match := _IM2REC.fullmatch(stripped):
        return match["path"], match["label"]
    if '"' not in line and (match := _PATH_AND_LABEL.fullmatch(stripped)):
        return match["path"], match["label"]
    path, label = (cell for cell in cells(line, separator) if cell)
    return path, label


def _normalized_label(label: str) -> str:
    is_plain_already = label.isascii() and label.isdigit() and label[0] != "0"
    return label if is_plain_already else plain_number(label)
