"""Calibration must choose the best κ, as judged by SciPy's Bessel function and scikit-learn's ROC."""

from itertools import product

import numpy as np
import pytest
from helpers import naive_tar, unit
from scipy.special import ive
from sklearn.metrics import roc_auc_score

from vmffl import FaceModel
from vmffl.calibration.kappa import Merit, _best_candidate
from vmffl.calibration.samples import embed_degraded
from vmffl.embeddings import Embeddings
from vmffl.embeddings.calibration import LengthKappa
from vmffl.training import load_config
from vmffl.training.dataset import load_data


def naive_log_normalizer(kappa, dim):
    """Return the logarithm of the vMF's normalising constant, up to a term that does not depend on κ."""
    order = dim / 2 - 1
    return order * np.log(kappa) - np.log(ive(order, kappa)) - kappa


def naive_merit(vectors, labels, kappa=None):
    """Return AUC plus the TARs of the mutual likelihood score, or of the cosine if there is no κ."""
    left, right = np.triu_indices(len(labels), 1)
    vectors = unit(vectors.astype(np.float64))
    if kappa is None:
        scores = (vectors[left] * vectors[right]).sum(1)
    else:
        dim = vectors.shape[1]
        kappa = kappa.astype(np.float64)
        weighted = kappa[:, None] * vectors
        joint_kappa = np.linalg.norm(weighted[left] + weighted[right], axis=1)
        single = naive_log_normalizer(kappa, dim)
        scores = single[left] + single[right] - naive_log_normalizer(joint_kappa, dim)
    is_genuine = labels[left] == labels[right]
    genuine = scores[is_genuine]
    impostor = scores[~is_genuine]
    measurable_fars = [far for far in (0.1, 0.01, 0.001) if far * len(impostor) >= 1]
    tars = [naive_tar(genuine, impostor, far) for far in measurable_fars]
    return roc_auc_score(is_genuine, scores) + sum(tars)


def test_no_other_scale_of_a_calibrated_head_does_better(confident):
    config = load_config(confident.parent / "config.yaml")
    data = load_data(config.data, config.model.crop, "cpu")
    model = FaceModel.load(confident, "cpu")
    labels = data.unseen.labels
    clean = model.embed(data.crops.take(data.unseen.indices), aligned=True)
    degraded = embed_degraded(model, data.crops, data.unseen.indices, seed=0).faces

    def merit_at(scale):
        return sum(naive_merit(faces.embeddings, labels, scale * faces.kappa) for faces in (clean, degraded))

    dim = clean.embeddings.shape[1]
    typical_kappas = dim * 2.0 ** np.arange(-5, 6)
    others = [merit_at(kappa / np.median(clean.kappa)) for kappa in typical_kappas]
    assert max(others) - min(others) > 0.2, "the scale must matter for this test to say anything"
    assert merit_at(1) > max(others) - 0.02  # Rounding may move a few pairs across a threshold.


def test_the_chosen_length_kappa_is_the_best_on_degraded_faces_that_costs_clean_ones_nothing():
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(10), 5)
    centres = random.normal(size=(10, 16))[labels]

    def made_up_faces(norms):
        """Return faces that scatter more around their identity the shorter their feature is."""
        noise = random.normal(size=centres.shape) * 7 / norms[:, None]
        return Embeddings([""] * len(labels), unit(centres + noise), norms=norms)

    clean = made_up_faces(random.uniform(8, 12, len(labels)))
    degraded = made_up_faces(random.uniform(2, 12, len(labels)))
    candidates = [
        LengthKappa(ceiling=ceiling, length=length, power=power)
        for ceiling, length, power in product((8, 32, 128), (2, 6, 10), (2, 8))
    ]

    def merit_on(faces, candidate):
        return naive_merit(faces.embeddings, labels, candidate(faces.norms))

    cosine_merit = naive_merit(clean.embeddings, labels)
    costless = [candidate for candidate in candidates if merit_on(clean, candidate) >= cosine_merit]
    best_costless = max(merit_on(degraded, candidate) for candidate in costless)
    worst_costless = min(merit_on(degraded, candidate) for candidate in costless)
    best_of_all = max(merit_on(degraded, candidate) for candidate in candidates)
    assert worst_costless < best_costless < best_of_all, "both conditions must matter in this example"

    chosen = _best_candidate(
        candidates, Merit(clean, labels), clean.norms, Merit(degraded, labels), degraded.norms
    )
    assert chosen in costless
    assert merit_on(degraded, chosen) == pytest.approx(best_costless)
