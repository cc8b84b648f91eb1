"""Measure the search of images with several faces, clustering and audits on LFW."""

import argparse
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from vmffl import FaceModel, Gallery, audit, cluster
from vmffl.align import read_image
from vmffl.devices import reuse_freed_memory
from vmffl.embeddings import Embeddings
from vmffl.images.identities import person_key, read_people
from vmffl.model.folders import embed_collection

TILE_CENTRES = [(125, 125), (375, 125), (125, 375), (375, 375)]  # Of four LFW images in a square.
SWAPPED = 100
PLANTED = 200


def montages(model: FaceModel, lfw: Path, faces: Embeddings, count: int) -> tuple[float, float]:
    """Return the fractions of main faces in 2×2 montages that are found, and that keep their top match."""
    gallery = Gallery(faces)
    found = 0
    named_alike = 0
    chosen = np.random.default_rng(0).permutation(len(faces))[: 4 * count]
    for rows in chosen.reshape(-1, 4):
        tiles = [read_image(lfw / faces.names[row]) for row in rows]
        montage = np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])
        detected = model.embed(montage, face="all")
        names = np.array([result.matches[0].person for result in gallery.search(detected, 1)])
        for alone, centre in zip(gallery.search(faces.take(rows), 1), TILE_CENTRES, strict=True):
            covers_centre = ((detected.boxes[:, :2] < centre) & (centre < detected.boxes[:, 2:])).all(axis=1)
            found += covers_centre.any()
            named_alike += alone.matches[0].person in names[covers_centre]
    return found / len(chosen), named_alike / len(chosen)


def bcubed(clusters: np.ndarray, labels: np.ndarray) -> float:
    """Return the BCubed F score of these clusters against the true labels."""
    cells = clusters * (labels.max() + 1) + labels
    _, cell_of_face, cell_sizes = np.unique(cells, return_inverse=True, return_counts=True)
    mates_in_cluster = cell_sizes[cell_of_face]
    precision = (mates_in_cluster / np.bincount(clusters)[clusters]).mean()
    recall = (mates_in_cluster / np.bincount(labels)[labels]).mean()
    return 2 * precision * recall / (precision + recall)


def print_cluster_scores(
    model: FaceModel, faces: Embeddings, labels: np.ndarray, people_list: Path, thresholds: Iterable[float]
) -> None:
    listed = read_people(people_list, faces.people)
    is_listed = np.array([person_key(person) in listed for person in faces.people])
    scores = []
    for threshold in thresholds:
        clusters = cluster(faces.take(is_listed), threshold, model=model)
        scores.append(f"{bcubed(clusters, labels[is_listed]):.4f} at {threshold:.2f}")
    print(f"BCubed F on {people_list.stem}:", ", ".join(scores))


def swapped_labels(faces: Embeddings, labels: np.ndarray, threshold: float) -> int:
    """Mislabel `SWAPPED` faces, and return how many of them are in the audit's first `SWAPPED` findings."""
    random = np.random.default_rng(0)
    people = np.array(faces.people)
    candidates = np.flatnonzero(np.bincount(labels)[labels] >= 5)
    rows = random.choice(candidates, SWAPPED, replace=False)
    identities = np.unique(people[candidates])
    people[rows] = [random.choice(identities[identities != people[row]]) for row in rows]
    findings = audit(replace(faces, people=people.tolist()), threshold)
    return len({finding.name for finding in findings[:SWAPPED]} & {faces.names[row] for row in rows})


def leaks(faces: Embeddings, labels: np.ndarray, threshold: float) -> tuple[int, int]:
    """Split LFW in two with some identities in both halves, and count the true and the other leaks found."""
    candidates = np.flatnonzero(np.bincount(labels) >= 4)
    planted = np.random.default_rng(0).choice(candidates, PLANTED, replace=False)
    half = labels % 2
    half[np.isin(labels, planted)] = -1  # Only their first four faces are used.
    for label in planted:
        half[np.flatnonzero(labels == label)[:4]] = [0, 0, 1, 1]
    findings = audit(faces.take(half == 0), threshold, against=faces.take(half == 1))
    is_true = [finding.name == finding.other for finding in findings if finding.kind == "leak"]
    return is_true.count(True), is_true.count(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="the folder of LFW's images, next to its list files")
    lfw = parser.parse_args().lfw
    reuse_freed_memory()
    model = FaceModel.load("sface")
    faces = embed_collection(model, lfw, None, None)
    threshold = model.card.group_threshold()
    _, labels = np.unique(faces.people, return_inverse=True)
    print_cluster_scores(model, faces, labels, lfw.parent / "peopleDevTrain.txt", np.arange(0.39, 0.52, 0.02))
    print_cluster_scores(model, faces, labels, lfw.parent / "peopleDevTest.txt", [threshold])
    print(f"swapped labels in the first {SWAPPED} findings:", swapped_labels(faces, labels, threshold))
    print(f"leaks found out of {PLANTED} planted, and other leaks reported:", leaks(faces, labels, threshold))
    print(
        "fraction of main faces found in montages, and identified as in the single image:",
        montages(model, lfw, faces, 100),
    )


if __name__ == "__main__":
    main()
