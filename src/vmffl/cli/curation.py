"""`vmffl cluster` and `vmffl audit`. Both take a folder and a model, or an embeddings file."""

import logging
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vmffl.cli.options import Aligned, BatchSize, Detector, Device, Faces, Preprocessing, load_model
from vmffl.errors import InputError

if TYPE_CHECKING:
    from vmffl.embeddings import Embeddings
    from vmffl.model import FaceModel

logger = logging.getLogger(__name__)

_LOOSEST_PRINTED = 5

Model = Annotated[
    Path | None,
    typer.Option(
        "--model",
        metavar="MODEL",
        help="The model embeds the images and gives the default threshold. It is `sface`, a `.safetensors` "
        "or `.onnx` file, or a training run's folder. It is optional if all inputs are embeddings "
        "files, but must then be the model that made them.",
    ),
]
Stored = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Read the faces from this `.npz` embeddings file instead of a folder of images."
    ),
]
Threshold = Annotated[
    float | None,
    typer.Option(
        metavar="COSINE",
        min=-1,
        max=1,
        help="Faces count as one identity if their mean cosine similarity is at least this value. The "
        "default is the model's clustering threshold, which is stricter than its verification "
        "threshold.",
    ),
]
Root = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="With `--embeddings`, look for the images in this folder, so that the report can show the "
        "faces.",
    ),
]
Report = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write an HTML report that shows the faces to this file.")
]


def cluster(
    output: Annotated[
        Path,
        typer.Option(metavar="FILE", help="Write the `name` and the `group` of each face to this CSV file."),
    ],
    source: Annotated[
        Path | None,
        typer.Argument(metavar="DIR", help="This folder holds the images. Give either it or `--embeddings`."),
    ] = None,
    model: Model = None,
    embeddings: Stored = None,
    gallery: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Give each face that this `.npz` gallery identifies that identity as its `group`, and "
            "cluster only the others.",
        ),
    ] = None,
    threshold: Threshold = None,
    face: Faces = None,
    root: Root = None,
    report: Report = None,
    aligned: Aligned = None,
    preprocessing: Preprocessing = None,
    detector: Detector = None,
    device: Device = "auto",
    batch_size: BatchSize = None,
) -> None:
    """Cluster unlabelled faces by identity.

    The method is agglomerative clustering with average linkage on cosine similarities. The clusters are
    numbered from 1, with the largest first. With `--model`, a face whose confidence κ is below the model's
    limit stays alone, in a cluster of its own.

    To keep the results, type names over the numbers in the output, and enrol them with `vmffl gallery add
    --list`.
    """
    import numpy as np

    from vmffl.curation.arguments import choose_threshold
    from vmffl.curation.clustering import unsure_faces
    from vmffl.curation.names import cluster_with_names
    from vmffl.curation.reports import write_clusters, write_clusters_report
    from vmffl.gallery.gallery import Gallery

    input_path = _check_paths(source, model, embeddings, root, output, report, gallery)
    face_model = None if model is None else load_model(model, device, preprocessing, detector, batch_size)
    threshold = choose_threshold(threshold, face_model)  # It fails before any image is embedded.
    enrolled = Gallery(device=device) if gallery is None else Gallery.load(gallery, device)
    if face_model is not None and source is not None:
        face_model.card = face_model.card.with_detector(face_model.detector_for(enrolled, aligned))
    faces = _read_faces(input_path, face_model, aligned, face)

    labels, groups = cluster_with_names(faces, enrolled, threshold, face_model, device)

    is_named = np.array([isinstance(group, str) for group in groups])
    sizes = np.bincount(labels)
    summary = f"{len(faces):,} faces at the threshold {threshold:.4g}: "
    if gallery is not None:
        summary += f"{sizes[is_named].sum():,} faces of {is_named.sum():,} enrolled identities, "
    summary += (
        f"{np.count_nonzero(sizes[~is_named] > 1):,} clusters, and "
        f"{np.count_nonzero(sizes[~is_named] == 1):,} faces that are alone"
    )
    unsure_count = np.count_nonzero(unsure_faces(faces, face_model) & ~is_named[labels])
    if unsure_count:
        summary += f", {unsure_count:,} of them because the model is unsure"
    write_clusters(output, faces, labels, groups)
    if report is not None:
        write_clusters_report(report, faces, labels, groups, source or root, summary)
    print(f"{summary}: see {report or output}")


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
    from vmffl.curation.arguments import choose_threshold
    from vmffl.curation.auditing import People, find_problems, kinds_sought
    from vmffl.curation.reports import write_audit_report, write_findings
    from vmffl.devices.hardware import choose_device

    input_path = _check_paths(source, model, embeddings, root, output, report, against)
    face_model = None if model is None else load_model(model, device, preprocessing, detector, batch_size)
    threshold = choose_threshold(threshold, face_model)  # It fails before any image is embedded.
    # The second set comes first, so that a fault in it shows before a large training set is embedded.
    other_people = None if against is None else People(_read_faces(against, face_model, aligned), against)
    people = People(_read_faces(input_path, face_model, aligned), input_path)
    findings = find_problems(people, threshold, other_people, choose_device(device))

    write_findings(output, findings)
    if report is not None:
        other_root = against if against is not None and against.is_dir() else None
        write_audit_report(report, findings, people, source or root, other_people, other_root)

    count_of_kind = Counter(finding.kind for finding in findings)
    counts = ", ".join(f"{count_of_kind[kind]:,} {kind}" for kind in kinds_sought(against is not None))
    size = f"{len(people.faces):,} faces of {len(people.names):,} identities"
    print(f"{size} at the threshold {threshold:.4g}: {counts}")
    loosest = people.loosest(_LOOSEST_PRINTED)
    if loosest:
        listed = ", ".join(f"{name} ({kappa:.0f})" for name, kappa in loosest.items())
        print(f"identities with the lowest κ, each of which may mix two people: {listed}")
    print(f"Review {output} and delete the findings that are wrong. Then train with data.exclude={output}")


def _check_paths(
    source: Path | None,
    model: Path | None,
    embeddings: Path | None,
    root: Path | None,
    output: Path,
    report: Path | None,
    against: Path | None = None,
) -> Path:
    """Check a command's paths before any work is done, and return the one that its faces come from."""
    from vmffl.files.reading import existing_folder
    from vmffl.files.writing import check_outputs

    inputs = [path for path in (source, embeddings) if path is not None]
    if len(inputs) != 1:
        raise InputError("give exactly one input: a folder of images (with --model), or --embeddings")
    for path in source, against:
        if path is not None and model is None and not _is_embeddings_file(path):
            raise InputError(f"{path}: a model is needed to embed images. Give one with --model")
    if root is not None:
        existing_folder(root)
    if report is not None and source is None and root is None:
        logger.warning(
            "the report will list names but show no faces. Give the folder of the images with --root"
        )
    check_outputs({".csv": output, ".html": report}, [model, embeddings, against])
    return inputs[0]


def _read_faces(
    path: Path, model: "FaceModel | None", aligned: bool | None, face: Faces = None
) -> "Embeddings":
    """Embed a folder of images, or read an embeddings file."""
    from vmffl.curation.arguments import check_model
    from vmffl.embeddings import Embeddings
    from vmffl.model.folders import embed_collection

    if model is not None and not _is_embeddings_file(path):
        return embed_collection(model, path, aligned, face)
    if face is not None:
        raise InputError(
            "--face applies only to images, not to an embeddings file. Give it to `vmffl embed` when you "
            "make the embeddings"
        )
    faces = Embeddings.load(path)
    check_model(faces, model, path)
    return faces


def _is_embeddings_file(path: Path) -> bool:
    return path.suffix.lower() == ".npz"
