"""Measure the benefit of κ on unseen identities: LFW's peopleDevTest, clean and with half of it degraded.

Each degraded image is blurred, downscaled or occluded, with a severity from 0.2 to 1. The results on degraded
images are means over several random degradations.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from vmffl import FaceModel
from vmffl.benchmarks import Benchmark, all_pairs_of
from vmffl.calibration.samples import DegradedFaces, embed_degraded
from vmffl.data.augment import KINDS
from vmffl.data.crops import CachedCrops
from vmffl.data.sources import open_source
from vmffl.devices import reuse_freed_memory
from vmffl.embeddings import Embeddings
from vmffl.evaluation import BenchmarkSettings, evaluate, open_benchmark
from vmffl.evaluation.faces import rows_for
from vmffl.files.reading import find_list
from vmffl.images.identities import person_key, read_people

TEMPLATE_SIZE = 3
PEOPLE_LIST = "peopleDevTest.txt"


def templates_of(labels: np.ndarray) -> Benchmark:
    """Return a benchmark of all pairs of templates, each made of three images of one identity."""
    rows_by_identity = []
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        left_over = len(rows) % TEMPLATE_SIZE
        rows_by_identity.append(rows[: len(rows) - left_over])
    members = np.concatenate(rows_by_identity)
    template_labels = labels[members[::TEMPLATE_SIZE]]
    owners = np.arange(len(members)) // TEMPLATE_SIZE
    return replace(all_pairs_of("templates", template_labels), owners=owners, members=members)


def measure(faces: Embeddings, labels: np.ndarray, pairs: Benchmark) -> dict[str, float]:
    """Return every metric of the first table, by the title of its row."""
    metrics = {}
    listed = rows_for(pairs, faces, Path("LFW"))
    for score in "cosine", "mls":
        tar_at_far = evaluate(all_pairs_of("all pairs", labels), faces, score).figures["tar_at_far"]
        metrics[f"All pairs, TAR at FAR 1%: {score}"] = tar_at_far["0.01"]
        metrics[f"All pairs, TAR at FAR 0.1%: {score}"] = tar_at_far["0.001"]
        metrics[f"pairsDevTest, accuracy: {score}"] = evaluate(pairs, listed, score).figures["accuracy"]

    for scale in 0.25, 2:  # These rows show what a wrongly calibrated κ costs.
        rescaled = replace(faces, kappa=scale * faces.kappa)
        tar_at_far = evaluate(all_pairs_of("all pairs", labels), rescaled, "mls").figures["tar_at_far"]
        metrics[f"All pairs, TAR at FAR 1%: mls with κ × {scale}"] = tar_at_far["0.01"]

    curves = evaluate(pairs, listed).figures["rejection"]
    at_a_fifth = curves["rejected"].index(0.2)
    for quality in "chance", "norm", "kappa":
        metrics[f"pairsDevTest, error with 20% rejected: by {quality}"] = curves[quality][at_a_fifth]

    for pooling in "mean", "kappa":
        tar_at_far = evaluate(templates_of(labels), faces, pooling=pooling).figures["tar_at_far"]
        metrics[f"Templates of three, TAR at FAR 1%: {pooling} pooling"] = tar_at_far["0.01"]
    return metrics


def correlate(degraded: DegradedFaces) -> dict[str, tuple[float, float]]:
    """Return Spearman's ρ of the severity with κ and with the feature norm, in each subset of the images."""
    faces, kinds, severities = degraded
    is_degraded = severities > 0
    subsets = {"all images": np.ones(len(faces), bool), "degraded images": is_degraded}
    for index, kind in enumerate(KINDS):
        subsets[f"{kind} alone"] = is_degraded & (kinds == index)

    correlations = {}
    for name, kept in subsets.items():
        with_kappa = spearmanr(faces.kappa[kept], severities[kept]).statistic
        with_norm = spearmanr(faces.norms[kept], severities[kept]).statistic
        correlations[name] = with_kappa, with_norm
    return correlations


def print_metrics(clean: dict[str, float], degraded_draws: list[dict[str, float]]) -> None:
    """Print a Markdown table of each metric on clean faces, and its mean over the random degradations."""
    print("\n| % | Clean | Half degraded |\n|---|---|---|")
    for key in sorted(clean):
        degraded = np.mean([metrics[key] for metrics in degraded_draws])
        print(f"| {key} | {100 * clean[key]:.1f} | {100 * degraded:.1f} |")


def print_correlations(correlations: dict[str, list[tuple[float, float]]]) -> None:
    """Print a Markdown table of each subset's mean correlations over the random degradations."""
    print("\n| Spearman ρ with severity | κ | Feature norm |\n|---|---|---|")
    for name, draws in correlations.items():
        with_kappa, with_norm = np.mean(draws, axis=0)
        print(f"| {name} | {with_kappa:.2f} | {with_norm:.2f} |")


def main() -> None:
    """Run the study and print its two tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model that estimates κ")
    parser.add_argument("lfw", type=Path, help="the folder of LFW's images, next to its list files")
    parser.add_argument("--draws", type=int, default=5, help="the number of random degradations")
    arguments = parser.parse_args()
    reuse_freed_memory()
    model = FaceModel.load(arguments.model)
    source = open_source(arguments.lfw)
    pairs = open_benchmark(
        BenchmarkSettings(benchmark="lfw", root=arguments.lfw, protocol=Path("pairsDevTest.txt"))
    )

    people_file = find_list([PEOPLE_LIST], [arguments.lfw, arguments.lfw.parent]) or Path(PEOPLE_LIST)
    test_people = read_people(people_file, source.people)
    if shared := model.trained_on.among(test_people):
        parser.error(f"the model was trained on {len(shared)} of the test identities")
    source = source.of_people(np.array([person_key(name) in test_people for name in source.people]))
    crops = CachedCrops(source, model.card.model.crop)
    names = [face.name for face in source]

    clean_metrics = measure(replace(model.snapshot().cached(crops), names=names), source.labels, pairs)
    degraded_metrics = []
    correlations = defaultdict(list)
    for seed in range(arguments.draws):
        degraded = embed_degraded(model, crops, np.arange(len(source)), seed)
        degraded_metrics.append(measure(replace(degraded.faces, names=names), source.labels, pairs))
        for name, values in correlate(degraded).items():
            correlations[name].append(values)

    print(f"{len(source):,} images of {len(test_people):,} identities")
    print_metrics(clean_metrics, degraded_metrics)
    print_correlations(correlations)


if __name__ == "__main__":
    main()
