"""`vmffl cluster` and `vmffl audit`, which take a folder and a model, or an embeddings file."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vmffl.cli.shared import Aligned, Detector, Device, Faces, Preprocessing, load_model
from vmffl.errors import InputError

if TYPE_CHECKING:
    from vmffl.embeddings import Embeddings
    from vmffl.model import FaceModel

Model = Annotated[Path | None, typer.Option(help="With --embeddings, it gives only the threshold.")]
Stored = Annotated[Path | None, typer.Option(help="An .npz of names and embeddings, instead of a folder.")]
Threshold = Annotated[float | None, typer.Option(min=-1, max=1, help="A cosine, instead of the model's.")]
Root = Annotated[Path | None, typer.Option(help="With --embeddings, their pictures, for the report.")]
Report = Annotated[Path | None, typer.Option(help="Write an HTML report with the faces here.")]


def cluster(
    output: Annotated[Path, typer.Option(help="The CSV file of names and groups to write.")],
    source: Annotated[Path | None, typer.Argument(metavar="SRC", help="A folder of photographs.")] = None,
    model: Model = None,
    embeddings: Stored = None,
    threshold: Threshold = None,
    face: Faces = None,
    root: Root = None,
    report: Report = None,
    aligned: Aligned = None,
    preprocessing: Preprocessing = None,
    detector: Detector = None,
    device: Device = "auto",
) -> None:
    """Group unlabelled faces by person."""
    import numpy as np

    from vmffl.devices import choose_device
    from vmffl.embeddings import clusters
    from vmffl.reports.collections import write_groups, write_groups_report

    _check(source, model, embeddings, root, output, report)
    loaded = load_model(model, device, preprocessing, detector) if model else None
    threshold = _threshold(threshold, loaded)
    faces = _faces(source or embeddings, loaded, aligned, face)
    unsure = loaded.card.rule().is_unsure(faces.kappa, len(faces)) if loaded else np.zeros(len(faces), bool)
    groups = clusters.cluster(faces.embeddings, threshold, unsure, choose_device(device))
    sizes = np.bincount(groups)
    several, alone = (sizes > 1).sum(), (sizes == 1).sum()
    summary = (
        f"{len(faces):,} faces at the threshold {threshold:.4g}: {several:,} groups, and {alone:,} alone"
    )
    summary += f", {unsure.sum():,} of them because the model is unsure" * bool(unsure.any())
    write_groups(output, faces, groups)
    if report:
        write_groups_report(report, faces, groups, source or root, summary)
    print(f"{summary}: see {report or output}")


def audit(
    output: Annotated[Path, typer.Option(help="The CSV file of findings to write.")],
    source: Annotated[
        Path | None, typer.Argument(metavar="ROOT", help="A folder with a folder a person.")
    ] = None,
    model: Model = None,
    embeddings: Stored = None,
    against: Annotated[
        Path | None, typer.Option(help="A test set's folder or .npz, to find its people.")
    ] = None,
    threshold: Threshold = None,
    root: Root = None,
    report: Report = None,
    aligned: Aligned = None,
    preprocessing: Preprocessing = None,
    detector: Detector = None,
    device: Device = "auto",
) -> None:
    """Find wrong labels, duplicates, split people and test people in a labelled set.

    No photograph is touched.
    """
    from vmffl.devices import choose_device
    from vmffl.embeddings import audit as auditing
    from vmffl.reports.collections import write_audit_report, write_findings

    _check(source, model, embeddings, root, output, report, against)
    loaded = load_model(model, device, preprocessing, detector) if model else None
    threshold = _threshold(threshold, loaded)
    theirs = auditing.People(_faces(against, loaded, aligned)) if against else None
    people = auditing.People(_faces(source or embeddings, loaded, aligned))
    findings = auditing.audit(people, threshold, theirs, choose_device(device))
    write_findings(output, findings)
    if report:
        other = (theirs, against if against and against.is_dir() else None) if theirs else None
        write_audit_report(report, findings, people, source or root, other)
    kinds = ["wrong_label", "duplicate", "same_person", *["leak"] * bool(against)]
    counts = ", ".join(f"{sum(finding.kind == kind for finding in findings):,} {kind}" for kind in kinds)
    print(
        f"{len(people.faces):,} faces of {len(people.names):,} people at the threshold {threshold:.4g}: "
        f"{counts}"
    )
    if loosest := people.loosest(5):
        print(
            "lowest κ, which may be two people: "
            + ", ".join(f"{name} ({kappa:.0f})" for name, kappa in loosest.items())
        )
    print(f"Delete the rows of {output} that are wrong, and train with data.exclude={output}")


def _check(
    source: Path | None,
    model: Path | None,
    embeddings: Path | None,
    root: Path | None,
    output: Path,
    report: Path | None,
    against: Path | None = None,
) -> None:
    from vmffl.files import check_outputs, existing_folder

    if (source is None) == (embeddings is None):
        raise InputError("give a folder with --model, or --embeddings")
    for folder in source, against:
        if folder is not None and model is None and folder.suffix.lower() != ".npz":
            raise InputError(f"{folder}: photographs need a --model")
    if root is not None:
        existing_folder(root)
    if report is not None and source is None and root is None:
        logging.getLogger(__name__).warning("without --root, the report has names but no faces")
    check_outputs({".csv": output, ".html": report}, [model, embeddings, against])


def _threshold(given: float | None, model: "FaceModel | None") -> float:
    threshold = model.card.group_threshold() if given is None and model else given
    if threshold is None:
        raise InputError(
            "there is no threshold: give --threshold, a cosine somewhat stricter than for one pair, or a "
            "--model that has one from `vmffl eval ... --store-threshold`"
        )
    return threshold


def _faces(
    path: Path | None, model: "FaceModel | None", aligned: bool | None, face: Faces = None
) -> "Embeddings":
    from vmffl.embeddings import Embeddings
    from vmffl.embeddings.arrays import row_lengths
    from vmffl.embeddings.file import warn_of_zeros
    from vmffl.model.bulk import embed_collection

    assert path is not None
    if model is not None and path.suffix.lower() != ".npz":
        return embed_collection(model, path, aligned, face)
    if face is not None:
        raise InputError("--face is for photographs: give it to `vmffl embed` when you make the embeddings")
    faces = Embeddings.load(path)
    if model is not None and not faces.is_comparable_with(
        Embeddings([""], model.signature()[None], signature=model.signature())
    ):
        raise InputError(f"{path}: these embeddings are not this model's")
    warn_of_zeros(faces.names, row_lengths(faces.embeddings))
    return faces
