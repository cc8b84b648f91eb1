"""Fit the calibration that `sface` ships with, on LFW's peopleDevTrain.

This is what `vmffl calibrate` does, except that the formula of κ stays as it is, so that the κ in stored
embeddings remains valid. The results go in `model/sface.py`.
"""

import argparse
from pathlib import Path

import numpy as np

from vmffl import FaceModel
from vmffl.calibration.non_mated import non_mated_of_embeddings
from vmffl.calibration.ratio import LabelledPairs, cross_validate, fit_ratio, pairs_of_crops
from vmffl.data.crops import CachedCrops
from vmffl.devices import reuse_freed_memory
from vmffl.evaluation import BenchmarkSettings, open_benchmark

TRAINING_LIST = "peopleDevTrain"


def crops_and_labels(model: FaceModel, lfw: Path, people_list: str) -> tuple[CachedCrops, np.ndarray]:
    """Return the crops of the identities in one of LFW's lists, and their labels."""
    settings = BenchmarkSettings(benchmark="folder", root=lfw, protocol=Path(f"{people_list}.txt"))
    benchmark = open_benchmark(settings, crop=model.card.model.crop)
    return CachedCrops(benchmark.faces, model.card.model.crop, str(model.device)), benchmark.subjects


def training_pairs(model: FaceModel, lfw: Path) -> LabelledPairs:
    """Return the pairs of clean and degraded faces that the ratio is fitted on."""
    crops, labels = crops_and_labels(model, lfw, TRAINING_LIST)
    return pairs_of_crops(model, crops, np.flatnonzero(crops.usable), labels[crops.usable])


def main() -> None:
    """Print the limit for a low κ, the non-mated scores, and the ratio with its cross-validated Cllr."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="the folder of LFW's images, next to its list files")
    lfw = parser.parse_args().lfw
    reuse_freed_memory()
    model = FaceModel.load("sface")
    crops, labels = crops_and_labels(model, lfw, TRAINING_LIST)
    faces = model.snapshot().cached(crops).take(crops.usable)
    print(f"unsure_below: {np.quantile(faces.kappa, 0.01):.1f}")
    print(repr(non_mated_of_embeddings(model, faces, labels[crops.usable])))
    pairs = training_pairs(model, lfw)
    print(repr(fit_ratio(pairs, TRAINING_LIST)))
    print(cross_validate(pairs))


if __name__ == "__main__":
    main()
