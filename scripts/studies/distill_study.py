"""Measure a student on LFW's peopleDevTest: alone, and with its teacher on one side of each comparison."""

import argparse
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vmffl import FaceModel, Gallery
from vmffl.benchmarks import Pairs
from vmffl.calibration.samples import few_of_each
from vmffl.devices import reuse_freed_memory
from vmffl.embeddings import Embeddings
from vmffl.evaluation import BenchmarkSettings, open_benchmark
from vmffl.evaluation.faces import crops_of
from vmffl.images.identities import person_key, read_people
from vmffl.metrics import FoldResult, best_threshold
from vmffl.model.folders import embed_collection

# The models on the two sides of a pair. In a search, they embed the gallery and the probes.
SIDES = [("teacher", "teacher"), ("student", "student"), ("teacher", "student"), ("student", "teacher")]
GALLERY_SIZE = 1000
GALLERY_DRAWS = 10
FPIR = 0.01


class SearchRates(NamedTuple):
    false_positives: float  # The fraction of non-mated probes whose best score reaches the threshold.
    true_positives: float  # The fraction of mated probes whose best match is correct and reaches it.


def pair_accuracy(first: Embeddings, second: Embeddings, fit: Pairs, test: Pairs) -> float:
    """Return the accuracy on `test`, at the threshold that is best on `fit`."""

    def cosines(pairs: Pairs) -> np.ndarray:
        return np.vecdot(first.embeddings[pairs.left], second.embeddings[pairs.right])

    return FoldResult.at(best_threshold(cosines(fit), fit.same), cosines(test), test.same).accuracy


def print_pairs(models: Mapping[str, FaceModel], lfw: Path) -> None:
    benchmark = open_benchmark(BenchmarkSettings(benchmark="lfw", root=lfw, subset="view1"))
    faces = {name: model.snapshot().cached(crops_of(benchmark, model)) for name, model in models.items()}
    test = Pairs.join(benchmark.folds)
    print("Accuracy on pairsDevTest: at its own best threshold, and at the threshold fitted on pairsDevTrain")
    for first, second in SIDES:
        at_own_threshold = pair_accuracy(faces[first], faces[second], test, test)
        at_training_threshold = pair_accuracy(faces[first], faces[second], benchmark.fit, test)
        print(f"  {first} and {second}: {at_own_threshold:.1%}, {at_training_threshold:.1%}")


def print_all_pairs(faces: Mapping[str, Embeddings], labels: np.ndarray, threshold: float) -> None:
    is_same = labels[:, None] == labels
    is_genuine = is_same & ~np.eye(len(labels), dtype=bool)
    print(f"All pairs: TAR at FAR 1% and 0.1%; FMR and FNMR at the teacher's threshold of {threshold:.3f}")
    for first, second in SIDES[:3]:  # The fourth has the same pairs as the third.
        cosines = faces[first].embeddings @ faces[second].embeddings.T
        genuine = cosines[is_genuine]
        impostor = cosines[~is_same]
        tars = [np.mean(genuine > np.quantile(impostor, 1 - far)) for far in (0.01, 0.001)]
        errors = f"{np.mean(impostor >= threshold):.2%}, {np.mean(genuine < threshold):.1%}"
        print(f"  {first} and {second}: {tars[0]:.1%}, {tars[1]:.1%}; {errors}")


def search_rates(
    enrolled: Embeddings, probes: Embeddings, labels: np.ndarray, size: int, seed: int
) -> SearchRates:
    """Enrol up to three images each of `size` identities, and search for all other images."""
    identities = np.random.default_rng(seed).permutation(labels.max() + 1)[:size]
    is_mated = np.isin(labels, identities)
    is_enrolled = np.zeros(len(labels), bool)
    is_enrolled[few_of_each(labels, 3, None)] = True
    is_enrolled &= is_mated
    gallery = Gallery(enrolled.take(is_enrolled))
    results = gallery.search(probes, 1, fpir=FPIR)
    is_accepted = np.array([result.matches[0].score >= result.threshold for result in results])
    is_right = np.array([result.matches[0].person for result in results]) == probes.people
    return SearchRates(
        is_accepted[~is_mated].mean(), (is_accepted & is_right)[is_mated & ~is_enrolled].mean()
    )


def print_searches(faces: Mapping[str, Embeddings], labels: np.ndarray, size: int) -> None:
    print(f"Galleries of {size:,} identities at --fpir {FPIR}: FPIR (range over the galleries), and TPIR")
    for enrols, probes in SIDES:
        draws = [
            search_rates(faces[enrols], faces[probes], labels, size, seed) for seed in range(GALLERY_DRAWS)
        ]
        fpirs, tpirs = np.transpose(draws)
        spread = f"{fpirs.min():.1%} to {fpirs.max():.1%}"
        print(f"  {enrols} gallery, {probes} probes: {fpirs.mean():.1%} ({spread}), {tpirs.mean():.1%}")


def faces_of(models: Mapping[str, FaceModel], lfw: Path, people_list: Path) -> dict[str, Embeddings]:
    """Return each model's embeddings of the listed identities' images in which both models find a face."""
    faces = {name: embed_collection(model, lfw, None, None) for name, model in models.items()}
    listed = read_people(people_list, faces["teacher"].people)
    shared = set(faces["teacher"].names) & set(faces["student"].names)
    for name, own in faces.items():
        rows = zip(own.names, own.people, strict=True)
        faces[name] = own.take(
            np.array([image in shared and person_key(person) in listed for image, person in rows])
        )
    return faces


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student", type=Path)
    parser.add_argument("lfw", type=Path, help="the folder of LFW's images, next to its list files")
    parser.add_argument("--teacher", default="sface")
    parser.add_argument("--detector", help="the teacher's detector; by default, the student's")
    arguments = parser.parse_args()
    reuse_freed_memory()
    logging.getLogger("vmffl").setLevel(logging.ERROR)  # Many images have several faces.
    student = FaceModel.load(arguments.student)
    teacher = FaceModel.load(
        arguments.teacher, detector=arguments.detector or student.card.model.crop.detector
    )
    models = {"teacher": teacher, "student": student}

    print_pairs(models, arguments.lfw)
    faces = faces_of(models, arguments.lfw, arguments.lfw.parent / "peopleDevTest.txt")
    _, labels = np.unique(faces["teacher"].people, return_inverse=True)
    agreement = np.vecdot(faces["teacher"].embeddings, faces["student"].embeddings).mean()
    print(f"Mean cosine between the two models' embeddings of an image: {agreement:.3f}")
    if teacher.card.threshold is not None:
        print_all_pairs(faces, labels, teacher.card.threshold.value)
    print_searches(faces, labels, GALLERY_SIZE)


if __name__ == "__main__":
    main()
