"""The FPIR of a search whose probes come from a student, or the teacher, of the gallery's model."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.preprocessing import normalize

from vmffl import Gallery
from vmffl.embeddings import Embeddings
from vmffl.embeddings.calibration import Calibration, NonMatedScores

DIM = 64
TEACHER, STUDENT = np.eye(DIM)[:2]  # Their signatures.
SPREAD = np.where(np.arange(DIM) < 16, 1.6, 1)


def embedded(model, identities, seed):
    """One face of each identity. The student has learned only the directions in which faces vary most."""
    centres = np.stack([np.random.default_rng(identity).standard_normal(DIM) for identity in identities])
    faces = SPREAD * (centres + 0.3 * np.random.default_rng([seed, 1]).standard_normal(centres.shape))
    names = [f"{identity}/{seed}.jpg" for identity in identities]
    if model == "teacher":
        return Embeddings(names, normalize(faces), signature=TEACHER)
    return Embeddings(names, normalize(faces * SPREAD**2), signature=STUDENT, teacher_signature=TEACHER)


def share_accepted(results):
    return np.mean([result.decision == "known" for result in results])


@pytest.mark.parametrize(("enrols", "probes"), [("teacher", "student"), ("student", "teacher")])
@pytest.mark.parametrize("size", [600, 2500])
def test_the_fpir_holds_where_the_gallerys_own_threshold_would_not(enrols, probes, size):
    gallery = Gallery(embedded(enrols, range(size), seed=0))
    non_mated = embedded(probes, range(10_000, 13_000), seed=1)
    own_threshold = gallery.search(embedded(enrols, [0], seed=1), fpir=0.05)[0].threshold
    uncorrected = share_accepted(gallery.search(non_mated, threshold=own_threshold))
    assert not 0.01 < uncorrected < 0.1

    assert 0.005 < share_accepted(gallery.search(non_mated, fpir=0.05)) < 0.1
    assert share_accepted(gallery.search(embedded(probes, range(200), seed=1), fpir=0.05)) > 0.95


def test_each_probes_threshold_is_the_same_number_of_its_own_deviations_and_survives_saving():
    enrolled = embedded("teacher", range(100), seed=0)
    probes = embedded("student", [5, 700, 701], seed=1)
    others = np.sort(probes.embeddings @ enrolled.embeddings.T)[:, :-1]
    gallery = Gallery(enrolled)
    gallery.search(embedded("teacher", [5], seed=1), fpir=0.05)  # Its sample must not be taken for the other.
    gallery.save("gallery.npz")
    deviations = [
        ([result.threshold for result in one.search(probes, fpir=0.05)] - others.mean(1)) / others.std(1)
        for one in (gallery, Gallery.load("gallery.npz"))
    ]
    assert np.ptp(deviations) < 1e-4
    assert np.mean(deviations) == pytest.approx(norm.ppf(0.95 ** (1 / 100)), abs=0.6)


def test_a_small_gallery_needs_the_scores_of_both_models_and_takes_the_stricter():
    def calibrated(faces, quantiles):
        return replace(faces, calibration=Calibration(non_mated=NonMatedScores(mean=0, quantiles=quantiles)))

    gallery = Gallery(calibrated(embedded("teacher", [0], seed=0), (0.2, 0.3)))
    probes = embedded("student", [0], seed=1)
    assert gallery.search(probes)[0].decision is None
    assert gallery.search(calibrated(probes, (0.3, 0.5)))[0].threshold == pytest.approx(0.5)
    assert gallery.search(calibrated(probes, (0.1, 0.2)))[0].threshold == pytest.approx(0.3)
