"""What a model card derives from its stored values."""

import numpy as np
import pytest

from vmffl.embeddings import Threshold
from vmffl.embeddings.calibration import LengthKappa
from vmffl.model import ModelSettings
from vmffl.model.card import ModelCard


def test_kappa_rises_with_the_features_length_towards_its_ceiling():
    from_length = LengthKappa(ceiling=200, length=10, power=2)
    kappa = from_length(np.array([0, 5, 10, 20, 1e6]))
    np.testing.assert_allclose(kappa, [1e-3, 40, 100, 160, 200], rtol=1e-6)


@pytest.mark.parametrize(
    ("score", "stored_for_clusters", "wanted"),
    [("cosine", None, 0.49), ("cosine", 0.7, 0.7), ("mls", None, None), ("mls", 0.7, 0.7)],
)
def test_the_threshold_for_clusters_is_stricter_than_one_pairs(score, stored_for_clusters, wanted):
    threshold = Threshold(value=0.4, score=score, pool="mean", origin="a test")
    card = ModelCard(model=ModelSettings(), threshold=threshold, cluster_threshold=stored_for_clusters)
    assert card.group_threshold() == pytest.approx(wanted)
