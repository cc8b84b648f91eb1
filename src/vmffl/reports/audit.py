"""The CSV file and the HTML report of `vmffl audit`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vmffl.embeddings.audit import Finding, Kind, People, kinds_sought
from vmffl.page import Page
from vmffl.reports.face_images import FaceImages, evenly_spaced
from vmffl.tables import write_csv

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
        page.images(audited.thumbnails(evenly_spaced(rows)), captions)
    page.save(path)


class _LabelledImages(FaceImages):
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


def _side_by_side(
    finding: Finding, audited: _LabelledImages, second_set: _LabelledImages | None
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
