"""The identities that a model was trained on. Model files are shared, so they hold only hashes."""

import hashlib
import re
from collections.abc import Iterable, Sequence

from vmffl.errors import setting
from vmffl.images.identities import person_key

_HASHED = re.compile("#([0-9a-f]{8})[0-9a-f]{16}")  # A salt, and the hash of a name with that salt.


class TrainedOn(list[str]):
    """One entry for each identity: its name, or a salted hash of that. `in` finds a name in either form."""

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self.among([name]))

    def among(self, names: Iterable[str]) -> list[str]:
        """Return those of the names that the model was trained on, sorted."""
        entries = {person_key(entry) for entry in self}
        salts = {match[1] for match in map(_HASHED.fullmatch, self) if match}
        return sorted(
            name
            for name in names
            if person_key(name) in entries or any(_hashed(name, salt) in entries for salt in salts)
        )

    def with_more(self, entries: Iterable[str]) -> "TrainedOn":
        """Return a copy that also has these entries."""
        entries = list(dict.fromkeys(entries))
        known = set(self.among(entries))
        return TrainedOn([*self, *(entry for entry in entries if entry not in known)])

    def hashed(self) -> list[str]:
        """Return the entries without any name, in an order that says nothing about the names."""
        names = sorted(entry for entry in self if not _HASHED.fullmatch(entry))
        # The salt differs between sets, but not between runs, which therefore write the same file.
        salt = _digest("\n".join(names))[:8]
        return sorted(entry if _HASHED.fullmatch(entry) else _hashed(entry, salt) for entry in self)


def left_out_as_seen(names: Sequence[str]) -> str:
    """Return the message for identities on which nothing is fitted, because the model was trained on them."""
    return (
        f"{len(names):,} identities are left out, such as {names[0]}, because the model was trained on them "
        "and would seem too accurate. Use other identities or, if only their names are the same, pass "
        f"{setting('assume_unseen', True)}"
    )


def _hashed(name: str, salt: str) -> str:
    return f"#{salt}{_digest(salt + person_key(name))[:16]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
