"""Measure the likelihood ratio of `sface` on LFW's peopleDevTest, whose identities it was not fitted on.

The baseline is a ratio of the cosine alone, fitted on the same clean and degraded faces of peopleDevTrain.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from calibrate_sface import TRAINING_LIST, crops_and_labels, training_pairs

from vmffl import FaceModel
from vmffl.benchmarks.description import MOST_LISTED, sample_all_pairs
from vmffl.calibration.ratio import fit_ratio
from vmffl.calibration.samples import embed_degraded, few_of_each
from vmffl.data.crops import CachedCrops
from vmffl.devices import reuse_freed_memory
from vmffl.embeddings import Embeddings
from vmffl.embeddings.scores import LikelihoodRatio, log10_lr_of_pairs, pool, score_pairs, supports
from vmffl.metrics import cllr, min_cllr

BATCH_SIZE = 64
Damage = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def heavy_jpeg(crop: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Compress a crop with a JPEG quality from 2 to 10."""
    _, encoded = cv2.imencode(".jpg", crop, [cv2.IMWRITE_JPEG_QUALITY, int(random.integers(2, 11))])
    return cv2.imdecode(encoded, cv2.IMREAD_COLOR)


def noise(crop: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Add Gaussian noise with a standard deviation from 10 to 50 grey levels."""
    return (crop + random.normal(0, random.uniform(10, 50), crop.shape)).clip(0, 255).astype(np.uint8)


def embed_damaged(model: FaceModel, crops: CachedCrops, indices: np.ndarray, damage: Damage) -> Embeddings:
    """Embed the crops after damaging every one."""
    random = np.random.default_rng(0)
    batches = []
    for start in range(0, len(indices), BATCH_SIZE):
        pixels = crops.take(indices[start : start + BATCH_SIZE])
        batches.append(model.snapshot().embed(np.stack([damage(crop, random) for crop in pixels])))
    return Embeddings.join(batches)


def half_damaged(clean: Embeddings, damaged: Embeddings) -> Embeddings:
    """Return each face either clean or damaged, at random."""
    is_damaged = np.random.default_rng(1).random(len(clean)) < 0.5
    return Embeddings.join([clean, damaged]).take(np.arange(len(clean)) + len(clean) * is_damaged)


def print_pairs(
    title: str, faces: Embeddings, labels: np.ndarray, model: FaceModel, baseline: LikelihoodRatio
) -> None:
    """Print a row of the first table, for all pairs of these faces."""
    rule = model.rule()
    rows = np.arange(len(faces))
    templates = pool(faces, rows)
    sample = sample_all_pairs(rows, labels, MOST_LISTED, MOST_LISTED)
    pairs = sample.pairs
    ours = log10_lr_of_pairs(rule.ratio, templates, pairs.left, pairs.right)
    theirs = log10_lr_of_pairs(baseline, templates, pairs.left, pairs.right)

    is_accepted = score_pairs(templates, pairs.left, pairs.right, "cosine") >= rule.threshold
    has_low_kappa = rule.is_unsure(faces.kappa, len(faces))
    is_vetoed = has_low_kappa[pairs.left] | has_low_kappa[pairs.right]
    is_unsure = is_vetoed & ~supports(ours, is_accepted)
    print(
        f"| {title} | {cllr(ours, pairs.same):.3f} | {min_cllr(ours, pairs.same):.3f} "
        f"| {cllr(theirs, pairs.same):.3f} | {np.mean(ours[~pairs.same] > 2):.3%} "
        f"| {is_unsure[pairs.same].mean():.1%} of {is_vetoed[pairs.same].mean():.1%} |"
    )


def print_templates(title: str, faces: Embeddings, labels: np.ndarray, ratio: LikelihoodRatio) -> None:
    """Print Cllr for templates of a few sizes, by their faces' mean cosine and by the pooled cosine."""
    order = few_of_each(labels, most=len(labels), in_all=None)
    place = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    face_counts = np.bincount(labels)[labels[order]]
    for first_size, second_size in (1, 3), (3, 3), (5, 5):
        # Each identity with enough faces gives one template of each size.
        is_used = (face_counts >= first_size + second_size) & (place < first_size + second_size)
        _, identities = np.unique(labels[order[is_used]], return_inverse=True)
        count = identities.max() + 1
        templates = pool(faces, identities + count * (place[is_used] >= first_size), order[is_used])
        left, right = np.divmod(np.arange(count**2), count)
        as_one_face = replace(templates, lengths=None)
        costs = [
            cllr(log10_lr_of_pairs(ratio, version, left, count + right), left == right)
            for version in (templates, as_one_face)
        ]
        print(f"| {title} | {first_size} against {second_size} | {count} | {costs[0]:.3f} | {costs[1]:.3f} |")


def main() -> None:
    """Print two Markdown tables: pairs and templates."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="the folder of LFW's images, next to its list files")
    lfw = parser.parse_args().lfw
    reuse_freed_memory()
    model = FaceModel.load("sface")
    baseline = fit_ratio(replace(training_pairs(model, lfw), kappa=None), TRAINING_LIST)

    crops, labels = crops_and_labels(model, lfw, "peopleDevTest")
    indices = np.flatnonzero(crops.usable)
    labels = labels[indices]
    clean = model.snapshot().cached(crops).take(indices)
    damaged = {
        "degraded": embed_degraded(model, crops, indices, seed=0, share=1).faces,
        "with heavy JPEG": embed_damaged(model, crops, indices, heavy_jpeg),
        "with noise": embed_damaged(model, crops, indices, noise),
    }
    versions = {"Clean": clean}
    for name, faces in damaged.items():
        versions[f"Half {name}"] = half_damaged(clean, faces)
        versions[f"All {name}"] = faces
    print(f"{len(clean):,} faces of {len(np.unique(labels)):,} identities")

    print(
        "\n| Faces | Cllr | Minimum Cllr | Cllr of the cosine alone | Impostor pairs with LR > 100 "
        "| Genuine pairs: % unsure of % with low κ |"
    )
    for title, faces in versions.items():
        print_pairs(title, faces, labels, model, baseline)
    print("\n| Faces | Template sizes | Identities | Cllr | Cllr by the pooled cosine |")
    for title in "Clean", "Half degraded":
        print_templates(title, versions[title], labels, model.card.likelihood_ratio)


if __name__ == "__main__":
    main()
