"""The curves and the worst pairs of one result, which only a report needs."""

from dataclasses import dataclass, field

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks import Pairs
from vmffl.evaluation.scorer import Scorer
from vmffl.metrics import Scores

_MISTAKES_SHOWN = 10  # Of each kind.
_ROC_POINTS = 200
_HISTOGRAM_BINS = 60
_HISTOGRAM_PADDING = 1e-6  # It keeps the lowest and the highest score inside the bins.


@dataclass(frozen=True)
class Mistake:
    """A pair that was decided wrongly."""

    same: bool  # Whether the pair is genuine.
    score: float
    faces: tuple[int, int]  # The first face of each template.
    kappa: tuple[float, float] | None


@dataclass
class Details:
    """The data of a result that a report shows in addition to its tables.

    Attributes:
        rocs: The FARs (FMR) and TARs (1 − FNMR) of each trial.
        histogram: The bins' edges, and the fractions of the first trial's genuine and impostor pairs in them.
        threshold: The threshold at which the mistakes were made.
        cmc: The identification rate at each rank, from rank 1.
        mistakes: The worst false accepts and false rejects.
        faces: The faces of the mistakes by index, with their files if they have any.
    """

    rocs: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    histogram: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
    threshold: float | None = None
    cmc: np.ndarray | None = None
    mistakes: list[Mistake] = field(default_factory=list)
    faces: dict[int, Face] = field(default_factory=dict)

    def add_roc(self, scores: Scores) -> None:
        """Add a trial's ROC and, if it is the first, its histogram."""
        false_accepts = np.unique(np.geomspace(1, scores.impostors, _ROC_POINTS).round())
        fars = false_accepts / scores.impostors
        self.rocs.append((fars, np.array([scores.tar_at_far(far) for far in fars])))
        if self.histogram is None:
            self.histogram = _histogram(scores)

    def add_mistakes(self, scorer: Scorer, pairs: Pairs, thresholds: np.ndarray | float) -> None:
        """Add the wrong decisions of each kind that are furthest from their threshold."""
        self.threshold = float(np.mean(thresholds))
        scores = scorer.pairs(pairs)
        margins = scores - thresholds
        is_wrong = (margins >= 0) != pairs.same
        kappa = scorer.templates.kappa
        benchmark = scorer.benchmark
        first_faces = benchmark.first_faces() if benchmark.faces else np.arange(len(scorer.templates))
        for same in (False, True):
            wrong = np.flatnonzero(is_wrong & (pairs.same == same))
            worst_first = wrong[np.argsort(-np.abs(margins[wrong]), kind="stable")]
            for index in worst_first[:_MISTAKES_SHOWN]:
                left = pairs.left[index]
                right = pairs.right[index]
                faces = (int(first_faces[left]), int(first_faces[right]))
                both_kappas = None if kappa is None else (float(kappa[left]), float(kappa[right]))
                self.mistakes.append(Mistake(same, float(scores[index]), faces, both_kappas))


def _histogram(scores: Scores) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    lowest = float(min(scores.genuine[0], scores.sample[0]))
    highest = float(max(scores.genuine[-1], scores.top[-1]))
    edges = np.linspace(lowest - _HISTOGRAM_PADDING, highest + _HISTOGRAM_PADDING, _HISTOGRAM_BINS + 1)
    genuine = -np.diff(scores.true_accepts(edges))
    impostor = -np.diff(scores.false_accepts(edges))
    return edges, genuine / len(scores.genuine), impostor / scores.impostors
