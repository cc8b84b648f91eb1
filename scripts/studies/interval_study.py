"""Measure how often the 95% confidence interval of a difference contains zero, on synthetic embeddings.

The identities come from a real list. They differ in difficulty, which is correlated between the two models.
Two equally good models should differ significantly in 5% of the trials. If one model makes twice as many
errors, the difference should be significant in most trials.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from vmffl.benchmarks import READERS, Benchmark, Location
from vmffl.embeddings import Embeddings
from vmffl.evaluation import Result, evaluate
from vmffl.evaluation.intervals import Bootstrap
from vmffl.evaluation.outputs import differences

DIM = 32


def two_models(bootstrap: Bootstrap, noises: tuple[float, float], seed: int) -> list[Result]:
    random = np.random.default_rng(seed)
    people = bootstrap.identities
    results = []

    def half_shared(*shape: int) -> np.ndarray:
        return (random.normal(size=shape) + random.normal(size=(2, *shape))) / 2**0.5

    count = people.max() + 1
    centres = half_shared(count, DIM)
    hardness = half_shared(count)
    scatter = half_shared(len(people), DIM)
    for model, noise in enumerate(noises):
        vectors = (
            centres[model, people] + noise * np.exp(0.2 * hardness[model, people, None]) * scatter[model]
        )
        results.append(
            evaluate(bootstrap.benchmark, Embeddings([""] * len(people), vectors), bootstrap=bootstrap)
        )
        results[-1].label = str(model)
    return results


def study(benchmark: Benchmark, noises: tuple[float, float], trials: int) -> None:
    bootstrap = Bootstrap(benchmark)
    holds = {}
    errors = []
    for seed in range(trials):
        results = two_models(bootstrap, noises, seed)
        errors.append([1 - result.figures["accuracy"] for result in results])
        for found in differences(results):
            holds.setdefault(found["figure"], []).append(found["low"] <= 0 <= found["high"])
    shares = ", ".join(f"{key} {np.mean(values):.1%}" for key, values in holds.items())
    first, second = np.mean(errors, axis=0)
    print(
        f"{benchmark.title}, errors {first:.2%} and {second:.2%}, {trials} trials; "
        f"the confidence interval contains zero: {shares}",
        flush=True,
    )


def added_seconds(benchmark: Benchmark) -> None:
    people = Bootstrap(benchmark).identities
    random = np.random.default_rng(0)
    times = []
    vectors = random.normal(size=(people.max() + 1, 128))[people] + random.normal(size=(len(people), 128))
    for bootstrap in None, Bootstrap(benchmark):
        start = time.perf_counter()
        evaluate(benchmark, Embeddings([""] * len(people), vectors), bootstrap=bootstrap)
        times.append(time.perf_counter() - start)
    print(
        f"{benchmark.title}, {len(people):,} faces: {times[0]:.1f} s, and {times[1] - times[0]:.1f} s "
        "more with confidence intervals"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path, help="the folder of LFW's images, next to its list files")
    parser.add_argument("--trials", type=int, default=500, help="with 0, only the time is measured")
    arguments = parser.parse_args()
    lfw, everyone = (READERS[name](Location(arguments.lfw)) for name in ("lfw", "folder"))
    if not arguments.trials:
        added_seconds(lfw)
        added_seconds(everyone)
        return
    study(lfw, (0.7, 0.7), arguments.trials)
    study(lfw, (0.525, 0.6), arguments.trials // 4)
    names = [f"{person}/{number}" for person in range(100) for number in range(2 + person % 5)]
    study(READERS["folder"](Location(names=names)), (0.7, 0.7), arguments.trials)


if __name__ == "__main__":
    main()
