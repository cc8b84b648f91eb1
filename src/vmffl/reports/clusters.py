"""The CSV file and the HTML report of `vmffl cluster`. Both number the clusters from 1."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vmffl.embeddings import Embeddings
from vmffl.page import Page
from vmffl.reports.face_images import MOST_FACES_SHOWN, FaceImages, evenly_spaced
from vmffl.tables import write_csv

_MOST_CLUSTERS_SHOWN = 100


def write_clusters(path: Path, faces: Embeddings, labels: np.ndarray) -> None:
    """Write each face's name, its cluster and any box, cluster by cluster."""
    header = ["name", "group"]
    boxes = None
    if faces.boxes is not None:
        header += ["left", "top", "right", "bottom"]
        boxes = faces.boxes.round().astype(int).tolist()

    def lines() -> Iterator[list[str | int]]:
        for row in np.argsort(labels, kind="stable").tolist():
            line: list[str | int] = [faces.names[row], int(labels[row]) + 1]
            if boxes is not None:
                line += boxes[row]
            yield line

    write_csv(path, header, lines())


def write_clusters_report(
    path: Path, faces: Embeddings, labels: np.ndarray, root: Path | None, summary: str
) -> None:
    """Write a page with some faces of the largest clusters, and some of the faces that are alone."""
    page = Page("Faces clustered by identity")
    images = FaceImages(faces, root)

    def add_section(title: str, is_member: np.ndarray) -> None:
        rows = np.flatnonzero(is_member)
        page.add("h3", f"{title}: {len(rows):,} faces")
        for row in evenly_spaced(rows):
            page.images(images.thumbnails([row]), [faces.names[row]])

    shown = f"up to {MOST_FACES_SHOWN} faces of each of the {_MOST_CLUSTERS_SHOWN} largest clusters"
    page.add("p", f"{summary}. This page shows {shown}.")
    sizes = np.bincount(labels)
    for label in np.flatnonzero(sizes > 1)[:_MOST_CLUSTERS_SHOWN]:
        add_section(f"Cluster {label + 1}", labels == label)
    add_section("Not clustered with any other face", sizes[labels] == 1)
    page.save(path)
