"""What the text in a cell of a table means, and how to write text so that it stays text."""

import re
import unicodedata

_SAME = ("1", "+1", "true", "t", "yes", "y", "same", "match", "genuine")
_DIFFERENT = ("0", "-1", "false", "f", "no", "n", "different", "diff", "mismatch", "impostor")
_FLAGS = dict.fromkeys(_SAME, True) | dict.fromkeys(_DIFFERENT, False)

# 7,0 and 7.000000 are seven, but 7,000 and 7.000 may be seven thousand.
_WHOLE_NUMBER = re.compile(r"(?![1-9]\d{0,2}[.,]000$)0*(?P<digits>\d+)([.,]0*)?")
_ROUND_NUMBER = re.compile(r"\de\+\d\d")  # R writes 100000 as 1e+05.
_FORMATTED_NUMBER = re.compile(r"\d[\d.,' ]*")
_MISSING_VALUE = re.compile(r"|NA|<NA>|#?[Nn]/[Aa]|#[A-Z/0]+[!?]|NULL|NaN|nan")
# An apostrophe keeps a spreadsheet from running a cell as a formula, and the reader from stripping it.
_STARTS_UNSAFELY = re.compile(r"[=+\-@'\s]")
_ENDS_UNSAFELY = re.compile(r"\s'*\Z")
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")  # Of a file name that is not in UTF-8.


def plain_number(text: str) -> str:
    """Return 7 for 007 and for 7.0, as a spreadsheet may save either. Any other text stays as it is."""
    if _ROUND_NUMBER.fullmatch(text):
        return text[0] + "0" * int(text[-2:])
    match = _WHOLE_NUMBER.fullmatch(unicodedata.normalize("NFKC", text))  # This converts full-width digits.
    return match["digits"] if match else text


def label_key(text: str) -> str:
    """Return the form that a label has however its accents, its spaces or its digits were encoded."""
    return plain_number(" ".join(unicodedata.normalize("NFC", text).split()))


def is_number(label: str) -> bool:
    """Return whether a label is a number, which a spreadsheet may have formatted as 7.0 or 1,024."""
    return _FORMATTED_NUMBER.fullmatch(label) is not None


def is_missing_value(cell: str) -> bool:
    """Return whether a cell is empty, or is what a program writes for no value, such as #N/A or NA."""
    return _MISSING_VALUE.fullmatch(cell) is not None


def flag(text: str) -> bool | None:
    """Parse a cell that says whether two faces have the same identity. Return None for any other cell."""
    return _FLAGS.get(re.sub(r"[.,]0+$", "", text.lower()))


def as_cell(text: str) -> str:
    """Escape text so that a spreadsheet will not run it as a formula, and `read_table` returns it whole."""
    if _ENDS_UNSAFELY.search(text):
        text += "'"
    return f"'{text}" if _STARTS_UNSAFELY.match(text) else text


def from_cell(cell: str) -> str:
    """Undo `as_cell`, and the escape of any byte that is not UTF-8."""
    if cell.startswith("'") and _STARTS_UNSAFELY.match(cell, 1):
        cell = cell[1:]
    if cell.endswith("'") and _ENDS_UNSAFELY.search(cell):
        cell = cell[:-1]
    return _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), cell)
