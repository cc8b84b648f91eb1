"""The CSV files and HTML reports of `vmffl cluster` and `vmffl audit`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from vmffl.align import Face
from vmffl.align.thumbnails import Thumbnails
from vmffl.curation.auditing import People, kinds_sought
from vmffl.curation.names import BOX_COLUMNS
from vmffl.embeddings import Embeddings
from vmffl.embeddings.decisions import Finding, Kind
from vmffl.files.html import Page
from vmffl.files.tables import write_csv
from vmffl.images.folders import Locator, people_root

_MOST_FACES_SHOWN = 10  # Of one cluster or identity.
_MOST_CLUSTERS_SHOWN = 100
_MOST_FINDINGS_SHOWN = 30  # Of each kind.
_FACES_PER_IDENTITY = 2  # In a finding about two identities.
_LOOSEST_SHOWN = 10
_SCORE_DECIMALS = 6
_TITLES: dict[Kind, str] = {
    "wrong_label": "Wrong labels: the face, another with the same label, and one of the closer identity",
    "duplicate": "Duplicate images",
    "same_person": "The same person under two identities",
    "leak": "Identities that are also in the second dataset",
}


def write_clusters(path: Path, faces: Embeddings, labels: np.ndarray, groups: Sequence[str | int]) -> None:
    """Write each face's name, its group and any box, group by group. `groups` has each label's name."""
    boxes = None if faces.boxes is None else faces.boxes.round().astype(int).tolist()

    def lines() -> Iterator[list[str | int]]:
        for row in np.argsort(labels, kind="stable").tolist():
            yield [faces.names[row], groups[labels[row]], *([] if boxes is None else boxes[row])]

    write_csv(path, ["name", "group", *([] if boxes is None else BOX_COLUMNS)], lines())


def write_clusters_report(
    path: Path,
    faces: Embeddings,
    labels: np.ndarray,
    groups: Sequence[str | int],
    root: Path | None,
    summary: str,
) -> None:
    """Write a page with some faces of the largest clusters, and some of the faces that are alone."""
    page = Page("Faces clustered by identity")
    images = _FaceImages(faces, root)

    def add_section(title: str, is_member: np.ndarray) -> None:
        rows = np.flatnonzero(is_member)
        page.add("h3", f"{title}: {len(rows):,} faces")
        for row in _evenly_spaced(rows):
            page.images(images.thumbnails([row]), [faces.names[row]])

    shown = f"up to {_MOST_FACES_SHOWN} faces of each of the {_MOST_CLUSTERS_SHOWN} largest clusters"
    page.add("p", f"{summary}. This page shows {shown}.")
    sizes = np.bincount(labels)
    is_shown = (sizes > 1) | [isinstance(group, str) for group in groups]
    for label in np.flatnonzero(is_shown)[:_MOST_CLUSTERS_SHOWN]:
        group = groups[label]
        add_section(group if isinstance(group, str) else f"Cluster {group}", labels == label)
    add_section("Not clustered with any other face", ~is_shown[labels])
    page.save(path)


def write_findings(path: Path, findings: Sequence[Finding]) -> None:
    """Write the findings as a CSV file that `data.exclude` can read."""
    lines = (
        [finding.kind, finding.name, finding.other, round(finding.score, _SCORE_DECIMALS)]
        for finding in findings
    )
    write_csv(path, ["kind", "name", "other", "score"], lines)


def write_audit_report(
    path: Path,
    findings: Sequence[Finding],
    people: People,
    root: Path | None,
    against: People | None,
    against_root: Path | None,
) -> None:
    """Write a page with the faces of the first findings of each kind, and of the identities of lowest κ.

    `root` and `against_root` are the folders of the two sets' images, where they are known.
    """
    page = Page("Audit")
    audited = _LabelledImages(people, root)
    second_set = None if against is None else _LabelledImages(against, against_root)

    for kind in kinds_sought(has_second_set=against is not None):
        found = [finding for finding in findings if finding.kind == kind]
        count = f"{len(found):,} found"
        if len(found) > _MOST_FINDINGS_SHOWN:
            count += f"; the first {_MOST_FINDINGS_SHOWN} are shown"
        page.add("h2", _TITLES[kind])
        page.add("p", count)
        for finding in found[:_MOST_FINDINGS_SHOWN]:
            captions = [finding.name, finding.other, f"score {finding.score:.3f}"]
            page.images(_side_by_side(finding, audited, second_set), captions)

    page.add("h2", "Identities with the lowest κ, each of which may mix two people")
    for identity, kappa in people.loosest(_LOOSEST_SHOWN).items():
        rows = audited.rows_of(identity)
        captions = [identity, f"κ {kappa:.0f}, {len(rows):,} faces"]
        page.images(audited.thumbnails(_evenly_spaced(rows)), captions)
    page.save(path)


def _side_by_side(
    finding: Finding, audited: "_LabelledImages", second_set: "_LabelledImages | None"
) -> list[bytes]:
    """Return the thumbnails by which a reader can judge a finding."""
    if finding.kind == "duplicate":
        return audited.thumbnails([audited.row_of(finding.name), audited.row_of(finding.other)])
    if finding.kind == "wrong_label":
        row = audited.row_of(finding.name)
        return audited.thumbnails([row, audited.mates_of(row)[0], audited.rows_of(finding.other)[0]])
    if finding.kind == "leak" and second_set is not None:
        return audited.examples_of(finding.name) + second_set.examples_of(finding.other)
    return audited.examples_of(finding.name) + audited.examples_of(finding.other)


def _evenly_spaced(rows: np.ndarray) -> np.ndarray:
    """Return up to `_MOST_FACES_SHOWN` of these rows, at equal steps from the first."""
    step = max(math.ceil(len(rows) / _MOST_FACES_SHOWN), 1)
    return rows[::step]


class _FaceImages:
    """Thumbnails of embedded faces whose images are under `root`. Without a root, there are none."""

    def __init__(self, faces: Embeddings, root: Path | None) -> None:
        self._faces = faces
        self._thumbnails = Thumbnails()
        if root is None:
            self._locators = []
        elif root.is_file():
            self._locators = [Locator(root.parent)]
        else:  # Names may start at the root, or below outer folders that contain all the identities.
            self._locators = [Locator(root), Locator(people_root(root))]

    def thumbnails(self, rows: Iterable[int]) -> list[bytes]:
        """Return a PNG file for each of these faces whose image is found."""
        return self._thumbnails(self._face(row) for row in rows)

    def _face(self, row: int) -> Face:
        name = self._faces.names[row]
        path = next(filter(None, (locator.find(name) for locator in self._locators)), None)
        boxes = self._faces.boxes
        return Face(name, path, None if boxes is None or not boxes[row].any() else tuple(boxes[row].tolist()))


class _LabelledImages(_FaceImages):
    """The thumbnails of a labelled set, with its faces' rows by image and by identity."""

    def __init__(self, people: People, root: Path | None) -> None:
        super().__init__(people.faces, root)
        self._people = people

    def row_of(self, image: str) -> int:
        """Return the row of the first face with this name."""
        return self._people.faces.names.index(image)

    def rows_of(self, identity: str) -> np.ndarray:
        """Return the rows of an identity's faces."""
        return np.flatnonzero(self._people.labels == self._people.names.index(identity))

    def mates_of(self, row: int) -> np.ndarray:
        """Return the rows of the other faces that have this face's identity."""
        rows = np.flatnonzero(self._people.labels == self._people.labels[row])
        return rows[rows != row]

    def examples_of(self, identity: str) -> list[bytes]:
        """Return thumbnails of an identity's first faces."""
        return self.thumbnails(self.rows_of(identity)[:_FACES_PER_IDENTITY])
