"""`vmffl cluster`, which calls `vmffl.cluster` and writes its result."""

from pathlib import Path
from typing import Annotated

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
from vmffl.cli.shared import Aligned, BatchSize, Detector, Device, Faces, Preprocessing, load_model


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
    """
    import numpy as np

    from vmffl import curation
    from vmffl.reports.clusters import write_clusters, write_clusters_report

    input_path = check_paths(source, model, embeddings, root, output, report)
    face_model = None if model is None else load_model(model, device, preprocessing, detector, batch_size)
    threshold = curation.choose_threshold(threshold, face_model)  # It fails before any image is embedded.
    faces = read_faces(input_path, face_model, aligned, face)
    labels = curation.cluster(faces, threshold, model=face_model, device=device)

    sizes = np.bincount(labels)
    summary = (
        f"{len(faces):,} faces at the threshold {threshold:.4g}: {np.count_nonzero(sizes > 1):,} clusters, "
        f"and {np.count_nonzero(sizes == 1):,} faces that are alone"
    )
    unsure_count = np.count_nonzero(curation.unsure_faces(faces, face_model))
    if unsure_count:
        summary += f", {unsure_count:,} of them because the model is unsure"
    write_clusters(output, faces, labels)
    if report is not None:
        write_clusters_report(report, faces, labels, source or root, summary)
    print(f"{summary}: see {report or output}")
