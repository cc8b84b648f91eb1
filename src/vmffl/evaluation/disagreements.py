"""The pairs that several models decide differently, for a report."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vmffl.benchmarks import AllPairs, Benchmark, Pairs
from vmffl.evaluation.result import Result
from vmffl.evaluation.scorer import Scorer

_SHOWN = 20
_SMALLEST_SPREAD = 1e-12  # Used as the standard deviation if all scores are equal.


@dataclass(frozen=True)
class Disagreement:
    """A pair that some models accept and others reject."""

    faces: list[int]  # The first face of each template.
    caption: list[str]


def disagreements(results: Sequence[Result], benchmark: Benchmark) -> tuple[str, list[Disagreement]]:
    """Return a sentence that counts the disagreements, and the clearest of them as faces of `benchmark`."""
    scorers = [result.scorer for result in results if result.scorer]
    trial = _first_trial(benchmark)
    if isinstance(trial, Pairs):
        pairs = trial
        among = "pairs"
        # Each model's copy of the benchmark may number the same templates differently.
        scores = np.stack(
            [scorer.pairs(scorer.hardest(_first_trial(scorer.benchmark))) for scorer in scorers]
        )
    else:
        pairs = _hardest_for_any(scorers, trial)
        among = "hardest pairs"
        scores = np.stack([scorer.pairs(pairs) for scorer in scorers])

    # The arrays are (models, pairs). Margins are in standard deviations, since models' scales differ.
    thresholds = np.array([[result.figures["threshold"]] for result in results])
    margins = (scores - thresholds) / scores.std(axis=1, keepdims=True).clip(min=_SMALLEST_SPREAD)
    accepts = margins >= 0
    disputed = np.flatnonzero(accepts.any(axis=0) & ~accepts.all(axis=0))
    clarity = np.minimum(margins.max(axis=0), -margins.min(axis=0))
    clearest = disputed[np.argsort(-clarity[disputed])[:_SHOWN]]

    first_faces = benchmark.first_faces()
    shown = []
    for index in clearest:
        caption = ["same person" if pairs.same[index] else "different people"]
        for result, accepted, score in zip(results, accepts[:, index], scores[:, index], strict=True):
            caption.append(f"{result.label}: {'accepts' if accepted else 'rejects'}, {score:.3f}")
        faces = [int(first_faces[pairs.left[index]]), int(first_faces[pairs.right[index]])]
        shown.append(Disagreement(faces, caption))

    times_right = (accepts[:, disputed] == pairs.same[disputed]).sum(axis=1)
    right = ", ".join(
        f"{count:,} by {result.label}" for result, count in zip(results, times_right, strict=True)
    )
    summary = (
        f"The models disagree on {len(disputed):,} of {len(pairs):,} {among}. Each model uses its own "
        f"threshold. Correct decisions on these pairs: {right}."
    )
    return summary, shown


def _first_trial(benchmark: Benchmark) -> Pairs | AllPairs:
    return Pairs.join(benchmark.folds) if benchmark.folds else benchmark.trials[0]


def _hardest_for_any(scorers: Sequence[Scorer], trial: AllPairs) -> Pairs:
    hardest = Pairs.join([scorer.hardest(trial) for scorer in scorers])
    _, distinct = np.unique(np.stack([hardest.left, hardest.right]), axis=1, return_index=True)
    return hardest.where(distinct)
