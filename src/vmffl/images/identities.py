"""The identity of an image, from its path, and lists of identities to train on or to leave out."""

import hashlib
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from vmffl.errors import InputError
from vmffl.files.cells import plain_number
from vmffl.files.lists import heading_key, read_table
from vmffl.images.names import path_parts, portable_path

logger = logging.getLogger(__name__)

_SPLIT = re.compile(r"(?i)(train(ing)?|test(ing)?|gallery|probes?|query)([\W_]?(set|data|images))?")
_MAYBE_SPLIT = re.compile(r"(?i)(val(id(ation)?)?|dev|eval)([\W_]?(set|data|images))?")  # Val is a name too.
_HEADINGS = ("name", "identity", "person")
_DRAW_BYTES = 6  # Few enough for a float to hold their value exactly.


def is_wrapper(folder_count: int, image_count: int) -> bool:
    """Return whether a lone folder with these contents holds the identities, instead of being one."""
    return folder_count > image_count or image_count == 0


def refuse_splits(origin: object, identities: Iterable[str], images: Iterable[tuple[str, str]]) -> None:
    """Refuse identities that are a data set's splits. Only their names tell `train/Ada` from `Ada/2019`.

    `images` has each image's name and identity. It is read only if several identities have such names.
    """
    splits = sorted(
        name for name in set(identities) if _SPLIT.fullmatch(name) or _MAYBE_SPLIT.fullmatch(name)
    )
    if len(splits) < 2:
        return
    in_subfolders = (identity for name, identity in images if identity in path_parts(name)[:-2])
    if any(map(_SPLIT.fullmatch, in_subfolders)):
        raise InputError(
            f"{origin}: the folders {' and '.join(splits)} seem to be splits of a data set, but each would "
            "be taken for one label. Use the images of one of them"
        )


def people_of(names: Sequence[str]) -> list[str]:
    """Return each image's identity, or "" if it has none.

    The identity is the first folder of the path, after any folders that only wrap the identities.
    `folders.people_root` finds the same level on disk.
    """
    paths = [portable_path(name) for name in names]
    while len(_first_folders(paths)) == 1:
        inner_paths = [path.partition("/")[2] for path in paths]
        image_count = sum(1 for path in inner_paths if path and "/" not in path)
        if not is_wrapper(len(_first_folders(inner_paths)), image_count):
            break
        paths = inner_paths
    return [person_in(path) for path in paths]


def _first_folders(paths: Iterable[str]) -> set[str]:
    return {path.partition("/")[0] for path in paths if "/" in path}


def person_in(name: str) -> str:
    """Return the identity of a path that starts at the identities' folders, or "" if it is in none."""
    folder, slash, _ = name.partition("/")
    return folder if slash else ""


def file_stem(name: str) -> str:
    """Return a path's file name without its extension."""
    file = path_parts(name)[-1]
    return file.rpartition(".")[0] or file


def person_key(name: str) -> str:
    """Normalise an identity's name, so that `ada lovelace` and `Ada_Lovelace` give the same key."""
    folded = unicodedata.normalize("NFC", name).casefold()
    return folded.strip(' \t,;"/\\').replace(" ", "_")


class IdentityIndex:
    """The identities of a set, in which a listed name can be looked up.

    A name matches by its `person_key`. A number also matches with or without leading zeros, which
    spreadsheets drop.
    """

    def __init__(self, identities: Iterable[str]) -> None:
        self.keys = {person_key(identity) for identity in identities} - {""}
        self._keys_by_number: dict[str, list[str]] = {}
        for key in sorted(key for key in self.keys if key.isdecimal()):
            self._keys_by_number.setdefault(plain_number(key), []).append(key)

    def knows(self, name: str) -> bool:
        """Return whether a name is that of any identity, even if it is ambiguous."""
        return (
            not self.keys.isdisjoint(_keys_of(name)) or plain_number(person_key(name)) in self._keys_by_number
        )

    def key_of(self, name: str, origin: object) -> str | None:
        """Return the key of the named identity, or None. An error about a tie starts with `origin`."""
        for key in _keys_of(name):
            if key in self.keys:
                return key
        matches = self._keys_by_number.get(plain_number(person_key(name)), [])
        if len(matches) > 1:
            raise InputError(
                f"{origin}: '{name}' could be {' or '.join(matches)}. Write it with its leading zeros."
            )
        return matches[0] if matches else None


def _keys_of(name: str) -> tuple[str, str]:
    return person_key(name), person_key(name.replace("\N{NO-BREAK SPACE}", " "))


def read_people(path: Path, known: Iterable[str]) -> set[str]:
    """Return the keys of the `known` identities that a file names.

    The file has one name on each line. It may have other columns, such as LFW's image counts.
    """
    index = IdentityIndex(known)
    table = read_table(path, lambda cells: any(map(index.knows, cells)), _HEADINGS)
    rows = [*table.titles, *table.rows]
    if not rows:
        raise InputError(f"{path}: the file is empty. List one identity on each line.")
    column = table.holding(index.knows, table.others() if table.headings else ())

    keys = {}
    for row in rows:
        line = row.text.strip(' \t\r\n,;"')
        # A name may contain the separator without quotes, so the whole line is tried first.
        has_columns = table.separator != " " or table.first_column or '"' in line
        name, _, count = line.rpartition(" ")
        spellings = line, row.cell(column) if has_columns else "", name if count.isdigit() else ""
        keys[line] = next(filter(None, (index.key_of(spelling, path) for spelling in spellings)), None)
    # In LFW's files, each name has a count, and a number by itself is the size of a fold.
    named = [line for line, key in keys.items() if key is not None and not index.knows(line)]
    if named and not table.headings and all(line[-1].isdigit() for line in named):
        keys = {line: key for line, key in keys.items() if not line.isdigit()}

    unmatched = [line for line, key in keys.items() if key is None and heading_key(line) not in _HEADINGS]
    if unmatched:
        examples = ", ".join(f"{line!r:.60}" for line in unmatched[:3])
        logger.warning(
            f"{path}: {len(unmatched):,} of {len(keys):,} lines match no identity in the data, such as "
            f"{examples}. The identities have names such as {min(index.keys, default='')!r}."
        )
    return {key for key in keys.values() if key is not None}


def draw_for(name: str) -> float:
    """Return a number in [0, 1) that depends only on the name.

    Choosing by this number makes every seed and recipe hold out the same identities.
    """
    digest = hashlib.sha256(person_key(name).encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:_DRAW_BYTES]) / 256**_DRAW_BYTES
