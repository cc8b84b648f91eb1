"""Measure the default threshold of a gallery with `sface`, on LFW's peopleDevTest.

Its calibration and the constants of the method come from peopleDevTrain, which has other identities.
"""

import argparse
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from calibrate_sface import crops_and_labels
from sklearn.cluster import KMeans

from vmffl import FaceModel, Gallery
from vmffl.calibration.samples import embed_degraded, few_of_each
from vmffl.devices import reuse_freed_memory
from vmffl.embeddings import Embeddings
from vmffl.embeddings.decisions import Rule

LOOKALIKE_GROUPS = 6


class Study:
    """Enrols random identities many times, and searches for all the other images."""

    def __init__(self, model: FaceModel, lfw: Path, people_list: str, galleries: int) -> None:
        crops, labels = crops_and_labels(model, lfw, people_list)
        indices = np.flatnonzero(crops.usable)
        self.labels = labels[indices]
        people = [str(label) for label in self.labels]
        self.clean = replace(model.snapshot().cached(crops).take(indices), people=people)
        self.degraded = replace(embed_degraded(model, crops, indices, seed=0, share=1).faces, people=people)
        self.rule = model.rule()
        self.galleries = galleries

    def report(
        self,
        title: str,
        size: int,
        each: int = 1,
        twice: int = 0,
        degraded: int = 0,
        fpir: float | None = None,
        rule: Rule | None = None,
        probes: Embeddings | None = None,
        population: Callable[[int], np.ndarray] | None = None,
    ) -> None:
        """Print the FPIR and the TPIR. That omits the identities that are enrolled twice or degraded."""
        labels = self.labels
        counts = np.zeros(4)
        # Small galleries are cheap, and vary the most.
        for seed in range(self.galleries if size > 100 else 5 * self.galleries):
            random = np.random.default_rng(seed)
            rows = random.permutation(len(labels) if population is None else population(seed))
            identities = random.permutation(np.unique(labels[rows]))
            if size <= 300:  # Otherwise a small gallery has hardly any mated probes.
                identities = identities[np.bincount(labels)[identities] > each]
            identities = identities[:size]
            own = rows[np.isin(labels[rows], identities)]
            enrolled = own[few_of_each(labels[own], each, None)]
            is_degraded = np.isin(labels[enrolled], identities[:degraded])
            faces = [self.clean.take(enrolled[~is_degraded]), self.degraded.take(enrolled[is_degraded])]
            gallery = Gallery(Embeddings.join(faces), "cpu")
            others = np.setdiff1d(rows, enrolled)
            for label in identities[:twice]:
                gallery.add(self.clean.take(others[labels[others] == label][:1]), f"{label} again")

            found = gallery.search((probes or self.clean).take(others), 1, fpir, rule=rule or self.rule)
            named = np.array([result.person or "" for result in found])
            is_stranger = ~np.isin(labels[others], identities)
            is_counted = np.isin(labels[others], identities[max(twice, degraded) :])
            is_right = named == labels[others].astype(str)
            counts += [
                (named[is_stranger] != "").sum(),
                is_stranger.sum(),
                is_right[is_counted].sum(),
                is_counted.sum(),
            ]
        print(
            f"| {title} | {size:,} | {counts[0] / counts[1]:.2%} | {counts[2] / counts[3]:.1%} |", flush=True
        )


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="the folder of LFW's images, next to its list files")
    parser.add_argument("--people", default="peopleDevTest", help="the list of identities")
    parser.add_argument("--galleries", type=int, default=20, help="five times as many up to 100 identities")
    arguments = parser.parse_args()
    logging.getLogger("vmffl").setLevel(logging.ERROR)  # Many images have several faces.
    reuse_freed_memory()
    study = Study(FaceModel.load("sface"), arguments.lfw, arguments.people, arguments.galleries)

    print("| Gallery | Identities | FPIR | TPIR |")
    for size in 1, 5, 30, 60, 100, 300, 1000:
        study.report("One image each", size)
    for size in 15, 100:
        study.report("Three images each", size, each=3)
    study.report("Two identities enrolled twice", 60, twice=2)
    study.report("Half enrolled from degraded images", 1000, degraded=500)
    study.report("The same, with degraded probes", 1000, degraded=500, probes=study.degraded)
    study.report("`--fpir 0.001`", 60, fpir=0.001)

    first_faces = few_of_each(study.labels, 1, None)
    groups = KMeans(LOOKALIKE_GROUPS, random_state=0).fit_predict(study.clean.embeddings[first_faces])
    group_of_face = groups[np.unique(study.labels, return_inverse=True)[1]]
    study.report(
        "People who look alike",
        60,
        population=lambda seed: np.flatnonzero(group_of_face == seed % LOOKALIKE_GROUPS),
    )
    uncalibrated = replace(
        study.rule, calibration=study.rule.calibration.model_copy(update={"non_mated": None})
    )
    for size in 20, 100, 1000:
        study.report("Without the model's non-mated scores", size, rule=uncalibrated)


if __name__ == "__main__":
    main()
