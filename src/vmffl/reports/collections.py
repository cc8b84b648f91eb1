"""The files and reports of `vmffl cluster` and `vmffl audit`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from vmffl.align import Face
from vmffl.embeddings import Embeddings
from vmffl.embeddings.audit import Finding, People
from vmffl.images.folders import Locator, people_root
from vmffl.page import Page
from vmffl.reports.thumbnails import Thumbnails
from vmffl.tables import write_csv

_GROUPS, _FACES_OF_A_GROUP, _FINDINGS, _FACES_OF_A_PERSON = 100, 10, 30, 2
_KINDS = {
    "wrong_label": "Wrong labels: the face, the rest of its folder, and the person it is nearer",
    "duplicate": "Duplicate pictures",
    "same_person": "One person in two folders",
    "leak": "People who are also in the other set",
}


class _Pictures:
    def __init__(self, faces: Embeddings, root: Path | None) -> None:
        self._faces, self._draw = faces, Thumbnails()
        self._locators = (
            []
            if root is None
            else [Locator(root.parent)]
            if root.is_file()
            else [Locator(root), Locator(people_root(root))]
        )

    def __call__(self, rows: Iterable[int]) -> list[bytes]:
        return self._draw(self._face(row) for row in rows)

    def _face(self, row: int) -> Face:
        name, boxes = self._faces.names[row], self._faces.boxes
        path = next(filter(None, (locator.find(name) for locator in self._locators)), None)
        return Face(name, path, None if boxes is None else tuple(boxes[row].tolist()))


def write_groups(path: Path, faces: Embeddings, groups: np.ndarray) -> None:
    boxes = [[]] * len(faces) if faces.boxes is None else faces.boxes.round().astype(int).tolist()
    header = ["name", "group", *(() if faces.boxes is None else ("left", "top", "right", "bottom"))]
    rows = np.argsort(groups, kind="stable").tolist()
    write_csv(path, header, ([faces.names[row], int(groups[row]) + 1, *boxes[row]] for row in rows))


def write_groups_report(
    path: Path, faces: Embeddings, groups: np.ndarray, root: Path | None, summary: str
) -> None:
    page, pictures, sizes = Page("Faces grouped by person"), _Pictures(faces, root), np.bincount(groups)
    page.add(
        "p", f"{summary}. Shown: up to {_FACES_OF_A_GROUP} faces of each of the {_GROUPS} largest groups."
    )
    several = np.flatnonzero(sizes > 1)[:_GROUPS]
    sections = {f"Group {group + 1}: {sizes[group]:,} faces": groups == group for group in several}
    for title, is_in in (sections | {f"Alone: {(sizes == 1).sum():,} faces": sizes[groups] == 1}).items():
        page.add("h3", title)
        rows = np.flatnonzero(is_in)
        for row in rows[:: -(-len(rows) // _FACES_OF_A_GROUP) or 1]:
            page.pictures(pictures([row]), [faces.names[row]])
    page.save(path)


def write_findings(path: Path, findings: Sequence[Finding]) -> None:
    write_csv(
        path,
        ["kind", "name", "other", "score"],
        ([f.kind, f.name, f.other, round(f.score, 6)] for f in findings),
    )


def write_audit_report(
    path: Path,
    findings: Sequence[Finding],
    people: People,
    root: Path | None,
    against: tuple[People, Path | None] | None,
) -> None:
    page, ours = Page("Audit"), _Pictures(people.faces, root)
    other_people, theirs = (
        (against[0], _Pictures(against[0].faces, against[1])) if against else (people, ours)
    )

    def rows_of(owner: People, name: str) -> list[int]:
        return np.flatnonzero(owner.labels == owner.names.index(name)).tolist()

    def side_by_side(finding: Finding) -> list[bytes]:
        if finding.kind == "duplicate":
            return ours(people.faces.names.index(name) for name in (finding.name, finding.other))
        if finding.kind == "wrong_label":
            row = people.faces.names.index(finding.name)
            rest = [other for other in rows_of(people, people.names[people.labels[row]]) if other != row]
            return ours([row, rest[0], rows_of(people, finding.other)[0]])
        owner, pictures = (other_people, theirs) if finding.kind == "leak" else (people, ours)
        return ours(rows_of(people, finding.name)[:_FACES_OF_A_PERSON]) + pictures(
            rows_of(owner, finding.other)[:_FACES_OF_A_PERSON]
        )

    for kind, title in list(_KINDS.items())[: 4 if against else 3]:
        found = [finding for finding in findings if finding.kind == kind]
        page.add("h2", title)
        page.add(
            "p", f"{len(found):,} found" + f"; the first {_FINDINGS} are shown" * (len(found) > _FINDINGS)
        )
        for finding in found[:_FINDINGS]:
            page.pictures(side_by_side(finding), [finding.name, finding.other, f"score {finding.score:.3f}"])
    page.add("h2", "Folders of lowest κ, which may mix two people")
    for name, kappa in people.loosest(10).items():
        rows = rows_of(people, name)
        page.pictures(
            ours(rows[:: -(-len(rows) // _FACES_OF_A_GROUP)]), [name, f"κ {kappa:.0f}, {len(rows):,} faces"]
        )
    page.save(path)
