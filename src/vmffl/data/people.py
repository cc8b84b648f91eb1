"""Lists of people to train on or to leave out."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from vmffl.errors import InputError
from vmffl.lists import read_lines

_NAME_AND_COUNT = re.compile(r'(.*?[^\s,;"])"?\s*[\s,;]\s*"?\d+')


def person_key(name: str) -> str:
    """A name less its letter case and spelling of spaces, so that `ada lovelace` is `Ada_Lovelace`."""
    return unicodedata.normalize("NFC", name).casefold().strip(' \t,;"/\\').replace(" ", "_")


def read_people(path: Path, known: Iterable[str]) -> set[str]:
    """The keys of those `known` whom the file names: one a line, with or without LFW's image counts."""
    keys = {person_key(name) for name in known}
    lines = [line.strip(' \t,;"') for _, line in read_lines(path)]
    if not lines:
        raise InputError(f"{path}: names nobody")
    whole = {person_key(line) for line in lines}
    counted = [_NAME_AND_COUNT.fullmatch(line) for line in lines if person_key(line) not in keys]
    names = {person_key(match[1]) for match in counted if match} & keys
    if names:  # as in LFW's files, where a lone number is the size of a fold and nobody's name
        whole = {key for key in whole if not key.isdigit()}
    return names | (whole & keys)


def shared_people(first: Iterable[str], second: Iterable[str]) -> list[str]:
    keys = {person_key(name) for name in first}
    return sorted(name for name in second if person_key(name) in keys)


def draw_for(name: str) -> float:
    """A number in [0, 1) fixed by the name alone, so that every seed and recipe holds out the same people."""
    digest = hashlib.sha256(person_key(name).encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:6]) / 2**48
