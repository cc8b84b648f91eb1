"""Names in place of the numbers of clusters: from a gallery, or typed into the file of `vmffl cluster`."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vmffl.align import Face, refuse_aligned_crops
from vmffl.align.faces import Faces
from vmffl.curation.clustering import cluster
from vmffl.data.sources import file_face
from vmffl.embeddings import Embeddings
from vmffl.embeddings.embeddings import as_text
from vmffl.errors import InputError
from vmffl.files.cells import is_missing_value, is_number
from vmffl.files.lists import read_table
from vmffl.files.reading import existing_folder
from vmffl.gallery.gallery import Gallery
from vmffl.gallery.threshold import why_no_threshold
from vmffl.images.folders import Locator, people_root
from vmffl.images.identities import person_key
from vmffl.images.names import has_image_name
from vmffl.model import FaceModel

BOX_COLUMNS = ("left", "top", "right", "bottom")
_LEAST_OVERLAP = 0.5  # The intersection over union of a listed box with the face that it means.


def cluster_with_names(
    faces: Embeddings, gallery: Gallery, threshold: float, model: FaceModel | None, device: str
) -> tuple[np.ndarray, list[str | int]]:
    """Return each face's label, and each label's group: an identity of the gallery, or a cluster's number."""
    identities: list[str | None] = [None] * len(faces)
    if len(gallery):
        results = gallery.search(faces, top=1, rule=None if model is None else model.rule())
        if results[0].decision is None:
            raise InputError(f"no face can be identified, because {why_no_threshold(can_give_one=False)}")
        identities = [result.person for result in results]
    label_of = {
        name: label for label, (name, _) in enumerate(Counter(filter(None, identities)).most_common())
    }
    labels = np.array([-1 if name is None else label_of[name] for name in identities])
    is_unknown = labels < 0
    labels[is_unknown] = len(label_of) + cluster(
        faces.take(is_unknown), threshold, model=model, device=device
    )
    # An identity may be called 7, so no cluster gets that number.
    taken = set(gallery.people)
    numbers = (number for number in count(1) if str(number) not in taken)
    return labels, [*label_of, *islice(numbers, labels.max() + 1 - len(label_of))]


class _NamedRow(NamedTuple):
    origin: str  # The file and the line's number.
    image: str
    identity: str
    box: list[float] | None


def embed_named(
    model: FaceModel, path: Path, root: Path, aligned: bool | None, face: Faces | None
) -> Embeddings:
    """Embed the faces of the rows whose group is a name, with that name as their identity."""
    rows_by_image = defaultdict(list)
    for row in _read_named_rows(path):
        rows_by_image[row.image].append(row)
    locators = [Locator(existing_folder(root)), Locator(people_root(root))]
    images: list[Face] = []
    for name, rows in rows_by_image.items():
        file = next(filter(None, (locator.find(name) for locator in locators)), None)
        if file is None:
            raise InputError(f"{rows[0].origin}: there is no image {name} in {root}")
        images.append(file_face(name, file, aligned))
    if aligned is None:
        refuse_aligned_crops(images, model.card.model.crop)

    now = model.snapshot()
    parts = []
    for image, rows in zip(images, rows_by_image.values(), strict=True):
        has_boxes = any(row.box for row in rows)
        choice = "all" if has_boxes else face
        found, crops = now.collect(now.crops([image], choice), choice)
        if found is None:
            raise InputError(f"{rows[0].origin}: {image.place}: {crops[0].problem}")
        identities: dict[int, str] = {}
        for row in rows:
            if identities.setdefault(_row_of_face(row, found), row.identity) != row.identity:
                raise InputError(f"{row.origin}: an earlier line gives this face of {row.image} another name")
        parts.append(replace(found.take(list(identities)), people=list(identities.values())))
    return Embeddings.join(parts)


def _row_of_face(row: _NamedRow, found: Embeddings) -> int:
    """Return which of an image's faces a row means."""
    if row.box is None:
        if len(found) > 1:
            raise InputError(f"{row.origin}: {row.image} has several faces, so the line needs its box")
        return 0
    assert found.boxes is not None
    box = np.array(row.box)
    sides = np.minimum(found.boxes[:, 2:], box[2:]) - np.maximum(found.boxes[:, :2], box[:2])
    shared = sides.clip(min=0).prod(axis=1)
    areas = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(axis=1) + (box[2:] - box[:2]).prod()
    overlaps = shared / (areas - shared)
    if not overlaps.max() >= _LEAST_OVERLAP:
        raise InputError(f"{row.origin}: {row.image} has no face in this box. Was the image changed?")
    return int(overlaps.argmax())


def _read_named_rows(path: Path) -> list[_NamedRow]:
    table = read_table(path, has_image_name, ["name", "group"])
    name_column = table.headed("name")
    group_column = table.headed("group")
    box_columns = [table.headed(side) for side in BOX_COLUMNS]
    if name_column is None or group_column is None:
        raise InputError(f"{path}: expected the columns `name` and `group`, as `vmffl cluster` writes them")
    rows = []
    for row in table.rows:
        table.check_width(row)
        identity = " ".join(row.cell(group_column).split())
        if is_number(identity) or is_missing_value(identity):
            continue
        sides = [row.cell(column).replace(",", ".") for column in box_columns]
        try:
            box = None if all(map(is_missing_value, sides)) else [float(side) for side in sides]
        except ValueError:
            raise table.error(row, f"a box with the numbers {', '.join(BOX_COLUMNS)}") from None
        rows.append(_NamedRow(table.origin(row), row.cell(name_column), as_text(identity), box))
    if not rows:
        raise InputError(f"{path}: no group has a name. Type a name over each group number that you know")
    _refuse_two_spellings(rows)
    return rows


def _refuse_two_spellings(rows: list[_NamedRow]) -> None:
    """A name that is typed on many rows is soon typed in two ways, which would split the identity."""
    spellings: dict[str, str] = {}
    for row in rows:
        first = spellings.setdefault(person_key(row.identity), row.identity)
        if first != row.identity:
            raise InputError(f"{row.origin}: '{row.identity}' is spelled '{first}' above. Use one spelling")
