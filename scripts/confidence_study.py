"""What κ is worth on people whom a model never saw: LFW's peopleDevTest, clean and half degraded.

Each degraded image is blurred, shrunk or occluded with a severity from 0.2 to 1. Degraded figures are
means over the draws.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from vmffl import FaceModel
from vmffl.benchmarks import Benchmark, all_pairs_of
from vmffl.confidence.fitting import embed_degraded
from vmffl.data.crops import CachedCrops
from vmffl.data.degrade import KINDS
from vmffl.data.sources import open_source
from vmffl.devices import reuse_freed_memory
from vmffl.evaluation import BenchmarkSettings, evaluate, open_benchmark
from vmffl.evaluation.matching import rows_for
from vmffl.images.people import person_key, read_people, shared_people
from vmffl.lists import find_list
from vmffl.model import Embeddings

TEMPLATE_SIZE = 3


def templates_of(labels: np.ndarray) -> Benchmark:
    """All pairs of templates, each of three images of one person."""
    people = (np.flatnonzero(labels == label) for label in np.unique(labels))
    members = np.concatenate([faces[: len(faces) - len(faces) % TEMPLATE_SIZE] for faces in people])
    benchmark = all_pairs_of("templates", labels[members[::TEMPLATE_SIZE]])
    return replace(benchmark, owners=np.arange(len(members)) // TEMPLATE_SIZE, members=members)


def measure(faces: Embeddings, labels: np.ndarray, pairs: Benchmark) -> dict[str, float]:
    figures, listed = {}, rows_for(pairs, faces, Path("LFW"))
    for score in "cosine", "mls":
        everything = evaluate(all_pairs_of("all pairs", labels), faces, score).figures
        figures[f"All pairs, TAR at FAR 1%: {score}"] = everything["tar_at_far"]["0.01"]
        figures[f"All pairs, TAR at FAR 0.1%: {score}"] = everything["tar_at_far"]["0.001"]
        figures[f"pairsDevTest, accuracy: {score}"] = evaluate(pairs, listed, score).figures["accuracy"]
    for scale in 0.25, 2:  # what calibration is for
        rescaled = replace(faces, kappa=scale * faces.kappa)
        everything = evaluate(all_pairs_of("all pairs", labels), rescaled, "mls").figures
        figures[f"All pairs, TAR at FAR 1%: mls with κ × {scale}"] = everything["tar_at_far"]["0.01"]
    curves = evaluate(pairs, listed).figures["rejection"]
    for quality in "chance", "norm", "kappa":
        figures[f"pairsDevTest, error with a fifth rejected: by {quality}"] = curves[quality][
            curves["rejected"].index(0.2)
        ]
    for pooling in "mean", "kappa":
        result = evaluate(templates_of(labels), faces, pooling=pooling)
        figures[f"Templates of three, TAR at FAR 1%: {pooling} pooling"] = result.figures["tar_at_far"][
            "0.01"
        ]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model with a κ")
    parser.add_argument("lfw", type=Path, help="LFW's photographs, with its lists beside them")
    parser.add_argument("--draws", type=int, default=5)
    arguments = parser.parse_args()
    reuse_freed_memory()
    model, source = FaceModel.load(arguments.model), open_source(arguments.lfw)
    pairs = open_benchmark(
        BenchmarkSettings(benchmark="lfw", root=arguments.lfw, protocol=Path("pairsDevTest.txt"))
    )
    people_file = find_list(["peopleDevTest.txt"], [arguments.lfw, arguments.lfw.parent]) or Path(
        "peopleDevTest.txt"
    )
    named = read_people(people_file, source.people)
    if shared := shared_people(model.trained_on, named):
        parser.error(f"the model was trained on {len(shared)} of the test people")
    source = source.of_people(np.array([person_key(name) in named for name in source.people]))
    crops, names = (
        CachedCrops(source, model.card.model.crop),
        [face.name for face in source],
    )

    clean = measure(replace(model.embed_cached(crops), names=names), source.labels, pairs)
    degraded, correlations = [], defaultdict(list)
    for seed in range(arguments.draws):
        faces, kinds, severity = embed_degraded(model, crops, np.arange(len(source)), seed)
        degraded.append(measure(replace(faces, names=names), source.labels, pairs))
        groups = {"all images": severity >= 0, "degraded images": severity > 0}
        groups |= {f"{kind} alone": (severity > 0) & (kinds == index) for index, kind in enumerate(KINDS)}
        for name, kept in groups.items():
            correlations[name].append(
                [spearmanr(quality[kept], severity[kept])[0] for quality in (faces.kappa, faces.norms)]
            )

    print(f"{len(source):,} images of {len(named):,} people\n\n| % | Clean | Half degraded |\n|---|---|---|")
    for key in sorted(clean):
        print(f"| {key} | {100 * clean[key]:.1f} | {100 * np.mean([draw[key] for draw in degraded]):.1f} |")
    print("\n| Spearman ρ with severity | κ | Feature norm |\n|---|---|---|")
    for name, values in correlations.items():
        print(f"| {name} | " + " | ".join(f"{value:.2f}" for value in np.mean(values, axis=0)) + " |")


if __name__ == "__main__":
    main()
