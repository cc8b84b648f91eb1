"""Which identity a face is enrolled under. Faces share one only if the user has said that they do."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence

from vmffl.embeddings.embeddings import Embeddings, as_text
from vmffl.errors import InputError, setting
from vmffl.images.names import path_parts

_LONGEST_NAME = 4096  # In a file, every name takes as much space as the longest one.


def as_identity(name: object) -> str:
    """Return a name that the user gave, in the form in which a gallery holds it."""
    identity = as_text(name)
    if not identity.strip():
        raise InputError("the name of an identity must not be empty")
    _check_storable([identity])
    return identity


def identities_for(faces: Embeddings, person: object, enrolled: Container[str]) -> list[str]:
    """Return the identity of each face that joins the `enrolled` ones, or refuse if it is in doubt."""
    if person is None:
        identities = faces.owners()
        _check_unnamed(faces, identities, enrolled)
        _check_storable(identities)
    else:
        identities = [as_identity(person)] * len(faces)
    _check_storable(faces.names)
    _check_group_images(faces, identities)
    return identities


def _check_storable(names: Sequence[str]) -> None:
    longest = max(names, key=len)
    if len(longest) > _LONGEST_NAME:
        raise InputError(f"the name {longest!r:.60}... has more than {_LONGEST_NAME:,} characters")
    if "\0" in "".join(names):  # NumPy drops it from the end of a name, which would then be another one.
        name = next(name for name in names if "\0" in name)
        raise InputError(f"the name {name!r} contains a null character")


def _check_unnamed(faces: Embeddings, identities: Sequence[str], enrolled: Container[str]) -> None:
    """A face without an identity is named after its file, which is no reason to join other faces.

    Images in memory are numbered from 0 in every call, and cameras reuse their file names too.
    """
    stated = faces.whose()
    if all(stated):
        return
    face_counts = Counter(identities)
    for name, own_identity, identity in zip(faces.names, stated, identities, strict=True):
        if own_identity:
            continue
        *_, folder, _ = "", "", *path_parts(name)
        if not identity:
            problem = "a face has neither a name nor an identity"
        elif identity in enrolled or face_counts[identity] > 1:
            problem = (
                f"{name} has no identity, and would join other faces as '{identity}' only by its file name"
            )
        elif folder in enrolled:
            problem = f"{name} has no identity, but its folder has the name of the identity '{folder}'"
        else:
            continue
        raise InputError(
            f"{problem}. Give the name of its identity, or enrol a folder with a subfolder for each one"
        )


def _check_group_images(faces: Embeddings, identities: Iterable[str]) -> None:
    if faces.boxes is None:
        return
    first_boxes: dict[tuple[str, str], list[float]] = {}
    for name, identity, box in zip(faces.names, identities, faces.boxes.tolist(), strict=True):
        if first_boxes.setdefault((name, identity), box) != box:
            raise InputError(
                f"several faces of {name} would be enrolled as one identity, '{identity}'. Embed that image "
                f"without {setting('face', 'all')}, or give each of its faces its own identity"
            )
