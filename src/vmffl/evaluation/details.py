"""The curves and worst pairs that a report shows."""

import numpy as np

from vmffl.benchmarks import Pairs
from vmffl.evaluation.comparisons import Scorer
from vmffl.evaluation.result import Details, Mistake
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

    def first_face(template: int) -> int:
        row = template if benchmark.owners is None else int((benchmark.owners == template).argmax())
        return int(row if benchmark.members is None else benchmark.members[row])

    for same in (False, True):
        wrong = np.flatnonzero((pairs.same == same) & ((margins >= 0) != same))
        for index in wrong[np.argsort(-np.abs(margins[wrong]), kind="stable")[:_MISTAKES_SHOWN]]:
            left, right = pairs.left[index], pairs.right[index]
            both = None if kappa is None else (float(kappa[left]), float(kappa[right]))
            details.mistakes.append(
                Mistake(same, float(scores[index]), (first_face(left), first_face(right)), both)
            )
