"""Whose a picture is, and lists of people to train on or to leave out."""

import hashlib
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from vmffl.errors import InputError
from vmffl.lists import read_lines

logger = logging.getLogger(__name__)
_NAME_AND_COUNT = re.compile(r'(.*?[^\s,;"])"?\s*[\s,;]\s*"?\d+')


def is_wrapper(folders: int, pictures: int) -> bool:
    """Whether a lone folder, holding so many of each, holds people rather than being one person's."""
    return folders > pictures or not pictures


def people_of(names: Sequence[str]) -> list[str]:
    """Each picture's person: its first folder, past any that only wrap the people. "" if it is in none.

    `folders.people_root` finds the same level on disk.
    """
    rests = [name.replace("\\", "/").removeprefix("./") for name in names]
    while len({rest.partition("/")[0] for rest in rests if "/" in rest}) == 1:
        inside = [rest.partition("/")[2] for rest in rests]
        folders = {rest.partition("/")[0] for rest in inside if "/" in rest}
        if not is_wrapper(len(folders), sum(bool(rest) and "/" not in rest for rest in inside)):
            break
        rests = inside
    return [person_in(rest) for rest in rests]


def person_in(name: str) -> str:
    """The person of a path that starts where the people's folders are."""
    person, slash, _ = name.partition("/")
    return person if slash else ""


def file_stem(name: str) -> str:
    file = name.replace("\\", "/").rpartition("/")[2]
    return file.rpartition(".")[0] or file


def person_key(name: str) -> str:
    """A name less its letter case and spelling of spaces, so that `ada lovelace` is `Ada_Lovelace`."""
    return unicodedata.normalize("NFC", name).casefold().strip(' \t,;"/\\').replace(" ", "_")


def read_people(path: Path, known: Iterable[str]) -> set[str]:
    """The keys of those `known` whom the file names: one a line, with or without LFW's image counts."""
    keys = {person_key(name) for name in known}
    lines = [line.strip(' \t,;"') for _, line in read_lines(path)]
    if not lines:
        raise InputError(f"{path}: names nobody")
    counted = {line: person_key(match[1]) for line in lines if (match := _NAME_AND_COUNT.fullmatch(line))}
    counted = {line: key for line, key in counted.items() if key in keys and person_key(line) not in keys}
    if counted:  # as in LFW's files, where a lone number is the size of a fold and nobody's name
        lines = [line for line in lines if not line.isdigit()]
    named = {line: counted.get(line) or person_key(line) for line in lines}
    if unmatched := [line for line in lines if named[line] not in keys]:
        logger.warning(
            f"{path}: {len(unmatched):,} of {len(lines):,} lines match nobody here, such as "
            f"{', '.join(f'{line!r:.60}' for line in unmatched[:3])}; people are spelled like "
            f"{min(keys, default='')!r}"
        )
    return keys & set(named.values())


def shared_people(first: Iterable[str], second: Iterable[str]) -> list[str]:
    keys = {person_key(name) for name in first}
    return sorted(name for name in second if person_key(name) in keys)


def draw_for(name: str) -> float:
    """A number in [0, 1) fixed by the name alone, so that every seed and recipe holds out the same people."""
    digest = hashlib.sha256(person_key(name).encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:6]) / 2**48
