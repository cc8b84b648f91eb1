"""`vmffl audit`, which calls `vmffl.audit` and writes its findings."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vmffl.cli.collection import (
    Model,
    Report,
    Root,
    Stored,
    Threshold,
    check_paths,
    read_faces,
)
from vmffl.cli.shared import Aligned, BatchSize, Detector, Device, Preprocessing, load_model

if TYPE_CHECKING:
    from vmffl.embeddings.audit import Finding, Kind, People

_LOOSEST_PRINTED = 5


def audit(
    output: Annotated[Path, typer.Option(metavar="FILE", help="Write the findings to this CSV file.")],
    source: Annotated[
        Path | None,
        typer.Argument(
            metavar="DIR",
            help="This folder holds the images, with one subfolder per identity. Give either it or "
            "`--embeddings`.",
        ),
    ] = None,
    model: Model = None,
    embeddings: Stored = None,
    against: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="Also look for identities that occur in this second dataset, such as a test set. It is a "
            "folder with one subfolder per identity, or an `.npz` embeddings file.",
        ),
    ] = None,
    threshold: Threshold = None,
    root: Root = None,
    report: Report = None,
    aligned: Aligned = None,
    preprocessing: Preprocessing = None,
    detector: Detector = None,
    device: Device = "auto",
    batch_size: BatchSize = None,
) -> None:
    """Find label noise, duplicates and leaks in a dataset.

    The audit finds images with a wrong label (`wrong_label`), duplicate images (`duplicate`), and people who
    appear under two identities (`same_person`). With `--against`, it also finds identities that are in a
    second dataset (`leak`). No image is changed, moved or deleted.

    Review the findings and delete the rows that are wrong. Then train with `data.exclude=FILE` to leave out
    the images and identities in the remaining rows.
    """
    from vmffl import curation
    from vmffl.embeddings.audit import People, kinds_sought
    from vmffl.reports.audit import write_audit_report, write_findings

    input_path = check_paths(source, model, embeddings, root, output, report, against)
    face_model = None if model is None else load_model(model, device, preprocessing, detector, batch_size)
    threshold = curation.choose_threshold(threshold, face_model)  # It fails before any image is embedded.
    # The second set comes first, so that a fault in it shows before a large training set is embedded.
    other_faces = None if against is None else read_faces(against, face_model, aligned)
    other_people = None if other_faces is None else People(other_faces)
    faces = read_faces(input_path, face_model, aligned)
    people = People(faces)
    findings = curation.audit(faces, threshold, other_faces, model=face_model, device=device)

    write_findings(output, findings)
    if report is not None:
        other_root = against if against is not None and against.is_dir() else None
        write_audit_report(report, findings, people, source or root, other_people, other_root)
    _print_summary(people, threshold, findings, kinds_sought(has_second_set=against is not None))
    print(f"Review {output} and delete the findings that are wrong. Then train with data.exclude={output}")


def _print_summary(
    people: "People", threshold: float, findings: list["Finding"], kinds: list["Kind"]
) -> None:
    count_of_kind = Counter(finding.kind for finding in findings)
    counts = ", ".join(f"{count_of_kind[kind]:,} {kind}" for kind in kinds)
    size = f"{len(people.faces):,} faces of {len(people.names):,} identities"
    print(f"{size} at the threshold {threshold:.4g}: {counts}")
    loosest = people.loosest(_LOOSEST_PRINTED)
    if loosest:
        listed = ", ".join(f"{name} ({kappa:.0f})" for name, kappa in loosest.items())
        print(f"identities with the lowest κ, each of which may mix two people: {listed}")
