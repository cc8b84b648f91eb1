"""Measure VMFClassifier's fitting time and memory, and time its predictions against a matrix product."""

import argparse
import time

import numpy as np
import torch
from timing import compare, in_new_process, options, peak_gigabytes, print_machine, report

from vmffl.vmf import VMFClassifier

CPU = torch.device("cpu")  # The classifier runs nowhere else.
BLOCK_ROWS = 1000
NOISE = 2.5  # At this level the classes overlap, so that few probabilities are negligible.


def made_up_embeddings(rows: int, dim: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 embeddings and their labels. They are made in blocks, to keep the peak memory low."""
    random = np.random.default_rng(0)
    centers = random.standard_normal((classes, dim), np.float32)
    labels = random.permutation(rows) % classes
    embeddings = np.empty((rows, dim), np.float32)
    for start in range(0, rows, BLOCK_ROWS):
        block = embeddings[start : start + BLOCK_ROWS]
        random.standard_normal(dtype=np.float32, out=block)
        block *= NOISE
        block += centers[labels[start : start + BLOCK_ROWS]]
    return embeddings, labels


def measure_fit(rows: int, dim: int, classes: int) -> tuple[float, float]:
    """Return the seconds that fitting takes, and its peak memory in gigabytes beyond the input."""
    embeddings, labels = made_up_embeddings(rows, dim, classes)
    before = peak_gigabytes()
    start = time.perf_counter()
    VMFClassifier().fit(embeddings, labels)
    return time.perf_counter() - start, peak_gigabytes() - before


def time_predictions(rows: int, dim: int, classes: int) -> None:
    embeddings, labels = made_up_embeddings(rows + 10 * classes, dim, classes)
    classifier = VMFClassifier().fit(embeddings[rows:], labels[rows:])
    inputs = embeddings[:rows]
    means = classifier.means_.astype(np.float32)
    works = {
        "torch": lambda: torch.from_numpy(inputs) @ torch.from_numpy(means).T,
        "NumPy": lambda: inputs @ means.T,
        "predict": lambda: classifier.predict(inputs),
        "predict_proba": lambda: classifier.predict_proba(inputs),
        "is_unknown": lambda: classifier.is_unknown(inputs),
    }
    times = compare(works, CPU, rounds=7)
    product = min(times.pop("torch"), times.pop("NumPy"))
    for name, taken in times.items():
        text = f"{1000 * taken:.0f} ms, {taken / product:.2f} × the faster library's matrix product"
        report(f"{rows:,} × {dim} in {classes:,} classes, {name}", text, ratio=taken / product)


def main(arguments: argparse.Namespace) -> None:
    scale = 50 if arguments.tiny else 1
    print_machine(CPU)
    cases = [
        (250_000, 512, 10_000),
        (500_000, 512, 10_000),
        (1_000_000, 512, 10_000),
        (2_000_000, 16, 1_000_000),
    ]
    for full_rows, dim, full_classes in cases[:1] if arguments.tiny else cases:
        rows = full_rows // scale
        classes = full_classes // scale
        taken, gigabytes = in_new_process(measure_fit, rows, dim, classes)
        text = f"{taken:.1f} s, {gigabytes:.2f} GB beyond the input"
        report(f"{rows:,} × {dim} in {classes:,} classes, fit", text, seconds=taken, gigabytes=gigabytes)
    for rows, dim, classes in (10_000, 512, 10_000), (50_000, 128, 1000), (100_000, 384, 150):
        time_predictions(rows // scale, dim, classes // scale)


if __name__ == "__main__":
    main(options(__doc__).parse_args())
