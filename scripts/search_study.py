"""Search, several faces, clusters and audits on real LFW."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from vmffl import FaceModel, Gallery
from vmffl.align import read_image
from vmffl.confidence.fitting import few_of_each
from vmffl.devices import reuse_freed_memory
from vmffl.embeddings import Embeddings
from vmffl.embeddings.audit import People, audit
from vmffl.embeddings.clusters import cluster
from vmffl.images.people import person_key, read_people
from vmffl.model.bulk import embed_collection


def strangers(faces: Embeddings, labels: np.ndarray, size: int, seed: int) -> list[float]:
    """The share of the others' faces that a gallery of `size` people accepts: at FPIR 1%, and at 0.363."""
    is_known = np.isin(labels, np.random.default_rng(seed).permutation(labels.max() + 1)[:size])
    first_three = few_of_each(labels, 3, None)
    gallery, probes = Gallery(faces.take(first_three[is_known[first_three]])), faces.take(~is_known)
    searches = gallery.search(probes, 1, fpir=0.01), gallery.search(probes, 1, threshold=0.363)
    return [np.mean([result.decision == "known" for result in results]) for results in searches]


def montages(model: FaceModel, lfw: Path, faces: Embeddings, count: int) -> tuple[float, float]:
    """In pictures of four photographs, the share of main faces found, and named as when alone."""
    gallery, found, alike = Gallery(faces), 0, 0
    for rows in np.random.default_rng(0).permutation(len(faces))[: 4 * count].reshape(-1, 4):
        tiles = [read_image(lfw / faces.names[row]) for row in rows]
        together = model.embed(np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])]), face="all")
        named, alone = (gallery.search(probes, 1) for probes in (together, faces.take(rows)))
        for result, centre in zip(alone, [(125, 125), (375, 125), (125, 375), (375, 375)], strict=True):
            covers = ((together.boxes[:, :2] < centre) & (centre < together.boxes[:, 2:])).all(axis=1)
            found += covers.any()
            alike += any(
                named[row].matches[0].person == result.matches[0].person for row in np.flatnonzero(covers)
            )
    return found / (4 * count), alike / (4 * count)


def bcubed(groups: np.ndarray, labels: np.ndarray) -> float:
    _, cell, sizes = np.unique(groups * len(labels) * 9 + labels, return_inverse=True, return_counts=True)
    precision, recall = ((sizes[cell] / np.bincount(side)[side]).mean() for side in (groups, labels))
    return 2 * precision * recall / (precision + recall)


def swapped_labels(faces: Embeddings, labels: np.ndarray, threshold: float) -> int:
    """How many of 100 swapped labels, among people with five faces, are in the first 100 findings."""
    random, people = np.random.default_rng(0), np.array(faces.people)
    busy = np.flatnonzero(np.bincount(labels)[labels] >= 5)
    rows, names = random.choice(busy, 100, replace=False), np.unique(people[busy])
    people[rows] = [random.choice(names[names != people[row]]) for row in rows]
    findings = audit(People(replace(faces, people=people.tolist())), threshold)
    return len({finding.name for finding in findings[:100]} & {faces.names[row] for row in rows})


def leaks(faces: Embeddings, labels: np.ndarray, threshold: float) -> tuple[int, int]:
    """LFW in two halves, with two photographs of 200 people in each: those found, and the other findings."""
    planted = np.random.default_rng(0).choice(np.flatnonzero(np.bincount(labels) >= 4), 200, replace=False)
    side = np.where(np.isin(labels, planted), -1, labels % 2)
    for person in planted:
        side[np.flatnonzero(labels == person)[:4]] = 0, 0, 1, 1
    found = [
        f
        for f in audit(People(faces.take(side == 0)), threshold, People(faces.take(side == 1)))
        if f.kind == "leak"
    ]
    return sum(f.name == f.other for f in found), sum(f.name != f.other for f in found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="LFW's photographs, with its lists beside them")
    lfw = parser.parse_args().lfw
    reuse_freed_memory()
    model = FaceModel.load("sface")
    faces, threshold = embed_collection(model, lfw, None, None), model.card.group_threshold()
    labels, unsure = np.unique(faces.people, return_inverse=True)[1], faces.kappa < model.card.unsure_below
    for part, thresholds in ("Train", np.arange(0.39, 0.52, 0.02)), ("Test", [threshold]):
        listed = read_people(lfw.parent / f"peopleDev{part}.txt", faces.people)
        kept = np.array([person_key(person) in listed for person in faces.people])
        scores = {
            f"{t:.2f}": bcubed(cluster(faces.embeddings[kept], t, unsure[kept]), labels[kept])
            for t in thresholds
        }
        print(
            f"BCubed F on peopleDev{part}:", ", ".join(f"{score:.4f} at {t}" for t, score in scores.items())
        )
    for size in 100, 1000, 3000:
        shares = np.array([strangers(faces, labels, size, seed) for seed in range(3)])
        print(
            f"strangers accepted by {size} people, %, at FPIR 1% and at 0.363:",
            (100 * shares.T).round(2).tolist(),
        )
    print("swapped labels in the first 100 findings:", swapped_labels(faces, labels, threshold))
    print("leaks found of 200, and others:", leaks(faces, labels, threshold))
    print("main faces found, and named as when alone:", montages(model, lfw, faces, 100))


if __name__ == "__main__":
    main()
