"""The curves and worst pairs that a report shows."""

from collections.abc import Sequence

import numpy as np

from vmffl.benchmarks import AllPairs, Benchmark, Pairs
from vmffl.evaluation.comparisons import Scorer
from vmffl.evaluation.result import Details, Mistake, Result
from vmffl.metrics import Scores

_MISTAKES_SHOWN = 10


def add_roc(details: Details, scores: Scores) -> None:
    """The ROC, and for the first trial the histogram too."""
    fars = np.unique(np.geomspace(1, scores.impostors, 200).round()) / scores.impostors
    details.rocs.append((fars, np.array([scores.tar_at_far(far) for far in fars])))
    if details.histogram is None:
        low, high = min(scores.genuine[0], scores.sample[0]), max(scores.genuine[-1], scores.top[-1])
        edges = np.linspace(float(low) - 1e-6, float(high) + 1e-6, 61)
        genuine, impostor = -np.diff(scores.true_accepts(edges)), -np.diff(scores.false_accepts(edges))
        details.histogram = edges, genuine / len(scores.genuine), impostor / scores.impostors


def add_mistakes(details: Details, scorer: Scorer, pairs: Pairs, thresholds: np.ndarray | float) -> None:
    """The wrong decisions of each kind that lie furthest from their threshold."""
    benchmark, kappa, scores = scorer.benchmark, scorer.templates.kappa, scorer.pairs(pairs)
    details.threshold, margins = float(np.mean(thresholds)), scores - thresholds

    first_faces = benchmark.first_faces() if benchmark.faces else np.arange(len(scorer.templates))
    for same in (False, True):
        wrong = np.flatnonzero((pairs.same == same) & ((margins >= 0) != same))
        for index in wrong[np.argsort(-np.abs(margins[wrong]), kind="stable")[:_MISTAKES_SHOWN]]:
            left, right = pairs.left[index], pairs.right[index]
            both = None if kappa is None else (float(kappa[left]), float(kappa[right]))
            details.mistakes.append(
                Mistake(same, float(scores[index]), (int(first_faces[left]), int(first_faces[right])), both)
            )


def _first_trial(benchmark: Benchmark) -> Pairs | AllPairs:
    return Pairs.join(benchmark.folds) if benchmark.folds else benchmark.trials[0]


def disagreements(
    results: Sequence[Result], pictured: Benchmark
) -> tuple[str, list[tuple[list[int], list[str]]]]:
    """A summary of the pairs that the models decide differently; and the clearest, with captions."""
    scorers = [result.scorer for result in results if result.scorer]
    trial, among = _first_trial(pictured), "pairs"
    if isinstance(trial, Pairs):
        pairs, listed = trial, [scorer.hardest(_first_trial(scorer.benchmark)) for scorer in scorers]
    else:
        hardest, among = Pairs.join([scorer.hardest(trial) for scorer in scorers]), "hardest pairs"
        pairs = hardest.where(
            np.unique(np.stack([hardest.left, hardest.right]), axis=1, return_index=True)[1]
        )
        listed = [pairs] * len(scorers)
    scores = np.stack([scorer.pairs(own) for scorer, own in zip(scorers, listed, strict=True)])
    margins = (scores - [[result.figures["threshold"]] for result in results]) / scores.std(
        axis=1, keepdims=True
    ).clip(min=1e-12)
    accepted, first_faces = margins >= 0, pictured.first_faces()
    split = np.flatnonzero(accepted.any(axis=0) & ~accepted.all(axis=0))
    right = ", ".join(
        f"{result.label} on {(own[split] == pairs.same[split]).sum():,}"
        for result, own in zip(results, accepted, strict=True)
    )
    shown = []
    for index in split[
        np.argsort(-np.minimum(margins.max(axis=0), -margins.min(axis=0))[split])[: 2 * _MISTAKES_SHOWN]
    ]:
        verdicts = [
            f"{result.label}: {'accepts' if accepted[n, index] else 'rejects'}, {scores[n, index]:.3f}"
            for n, result in enumerate(results)
        ]
        faces = [int(first_faces[side[index]]) for side in (pairs.left, pairs.right)]
        shown.append((faces, ["same person" if pairs.same[index] else "different people", *verdicts]))
    return (
        f"{len(split):,} of {len(pairs):,} {among}, each model at its own threshold. Right: {right}.",
        shown,
    )
