"""The objective that the calibration of κ maximises."""

import numpy as np
import torch

from vmffl.embeddings import Embeddings
from vmffl.metrics import Scores
from vmffl.vmf import mutual_likelihood_from_cosine

_FARS = (0.1, 0.01, 0.001)
_MOST_IMPOSTOR_PAIRS = 200_000  # Every pair is scored again for each candidate κ.


class Merit:
    """How well a score separates these identities: its AUC plus its TAR at three FARs. Higher is better.

    It uses every genuine pair, and a fixed random sample of the impostor pairs.
    """

    def __init__(self, faces: Embeddings, labels: np.ndarray) -> None:
        left, right = np.triu_indices(len(labels), 1)
        is_genuine = labels[left] == labels[right]
        sampled_share = _MOST_IMPOSTOR_PAIRS / len(is_genuine)
        is_sampled = np.random.default_rng(0).random(len(is_genuine)) < sampled_share
        kept = is_genuine | is_sampled
        self._left = left[kept]
        self._right = right[kept]
        self._is_genuine = is_genuine[kept]
        all_cosines = faces.embeddings @ faces.embeddings.T
        self._cosines = all_cosines[self._left, self._right]
        self._dim = faces.embeddings.shape[1]

    def of_cosine(self) -> float:
        """Return the merit of the cosine, which uses no κ."""
        return self._of_scores(self._cosines)

    def of_kappa(self, kappa: np.ndarray) -> float:
        """Return the merit of the mutual likelihood score, given one κ for each face."""
        scores = mutual_likelihood_from_cosine(
            torch.from_numpy(self._cosines),
            torch.from_numpy(kappa[self._left]),
            torch.from_numpy(kappa[self._right]),
            self._dim,
        )
        return self._of_scores(scores.numpy())

    def _of_scores(self, pair_scores: np.ndarray) -> float:
        scores = Scores.of(pair_scores[self._is_genuine], pair_scores[~self._is_genuine])
        tars = [scores.tar_at_far(far) for far in _FARS]  # None where there are too few impostor pairs.
        return scores.auc() + sum(tar for tar in tars if tar is not None)
