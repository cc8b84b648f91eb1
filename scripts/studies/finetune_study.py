"""Fine-tune a model on low-resolution faces from LFW's peopleDevTrain.

The model is then tested on pairsDevTest, with clean and with low-resolution faces.
"""

import argparse
import random
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from vmffl import FaceModel
from vmffl.benchmarks import Benchmark, Pairs
from vmffl.calibration.samples import few_of_each
from vmffl.data.crops import CachedCrops
from vmffl.devices import reuse_freed_memory
from vmffl.embeddings import Embeddings
from vmffl.evaluation import BenchmarkSettings, evaluate, open_benchmark
from vmffl.training import load_config, train

MOST_FACES_PER_IDENTITY = 6
SHRUNK_SHARE = 0.65
TEST_SIDE = 12


def shrunk(crop: np.ndarray, side: int) -> np.ndarray:
    small = cv2.resize(crop, (side, side), interpolation=cv2.INTER_AREA)
    return cv2.resize(small, crop.shape[1::-1]).reshape(crop.shape)


class Shrinking:
    """A few crops of each identity that has at least two. Each reading may shrink a crop at random."""

    def __init__(self, people: Benchmark, crops: CachedCrops) -> None:
        rows = few_of_each(people.subjects, MOST_FACES_PER_IDENTITY, None)
        rows = rows[np.bincount(people.subjects)[people.subjects[rows]] > 1]
        self.crops = crops.take(rows)
        self.targets = people.subjects[rows]
        self.classes = people.people

    def __len__(self) -> int:
        return len(self.crops)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        crop = self.crops[index]
        if random.random() < SHRUNK_SHARE:
            crop = shrunk(crop, random.randint(10, 16))
        return crop, self.targets[index]


def accuracies(model: FaceModel, pairs: Benchmark, crops: CachedCrops) -> list[float]:
    """Return the accuracy on clean pairs, on downscaled pairs, and on those at their best threshold.

    Only the second face of a pair is downscaled. The first two results use a threshold that is fitted on
    pairsDevTrain, whose faces are treated in the same way.
    """
    clean = model.snapshot().cached(crops)
    seconds = np.unique(Pairs.join([*pairs.folds, pairs.fit]).right)
    batches = np.array_split(seconds, len(seconds) // 16)
    small = [
        model.snapshot().embed(np.stack([shrunk(crop, TEST_SIDE) for crop in crops.take(rows)]))
        for rows in batches
    ]

    def with_small_seconds(part: Pairs) -> Pairs:
        return replace(part, right=len(clean) + np.searchsorted(seconds, part.right))

    mixed = replace(pairs, folds=[*map(with_small_seconds, pairs.folds)], fit=with_small_seconds(pairs.fit))
    both = Embeddings.join([clean, *small])
    results = evaluate(pairs, clean), evaluate(mixed, both), evaluate(replace(mixed, fit=None), both)
    return [result.figures["accuracy"] for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="the folder of LFW's images, next to its list files")
    parser.add_argument("--model", default="sface")
    parser.add_argument("--output", default="runs/finetune-study")
    arguments = parser.parse_args()
    reuse_freed_memory()
    start = FaceModel.load(arguments.model)
    people = open_benchmark(
        BenchmarkSettings(benchmark="folder", root=arguments.lfw, protocol="peopleDevTrain.txt")
    )
    dataset = Shrinking(people, CachedCrops(people.faces, start.card.model.crop))
    config = load_config(
        "finetune", [f"init={arguments.model}", "data.aligned=true", f"output={arguments.output}"]
    )
    began = time.monotonic()
    folder = train(config, resume=True, dataset=dataset)
    print(f"{len(dataset):,} crops; trained and validated in {(time.monotonic() - began) / 60:.1f} min")

    pairs = open_benchmark(BenchmarkSettings(benchmark="lfw", root=arguments.lfw, subset="view1"))
    crops = CachedCrops(pairs.faces, start.card.model.crop)
    print(f"| pairsDevTest, accuracy, % | Clean | One side {TEST_SIDE} pixels | At its best threshold |")
    print("|---|---|---|---|")
    for name, model in (arguments.model, start), ("fine-tuned", FaceModel.load(folder.best)):
        cells = " | ".join(f"{100 * value:.1f}" for value in accuracies(model, pairs, crops))
        print(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()
