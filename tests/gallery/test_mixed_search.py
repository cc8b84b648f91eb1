"""The FPIR of a search whose probes come from a student, or the teacher, of the gallery's model."""

import numpy as np
import pytest
from sklearn.preprocessing import normalize

from vmffl import Gallery
from vmffl.embeddings import Embeddings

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


def test_a_probes_threshold_follows_the_naive_formula_and_survives_saving():
    enrolled = embedded("teacher", range(100), seed=0)
    probes = embedded("student", [5, 700], seed=1)
    among_enrolled = np.sort(enrolled.embeddings @ enrolled.embeddings.T)
    rest = among_enrolled[:, :-2]
    fifth_highest = np.sort((among_enrolled[:, -2] - rest.mean(1)) / rest.std(1))[-5]
    others = np.sort(probes.embeddings @ enrolled.embeddings.T)[:, :-1]
    wanted = others.mean(1) + fifth_highest * others.std(1)

    gallery = Gallery(enrolled)
    gallery.search(embedded("teacher", [5], seed=1), fpir=0.05)  # Its sample must not be taken for the other.
    assert [result.threshold for result in gallery.search(probes, fpir=0.05)] == pytest.approx(
        wanted, abs=1e-5
    )
    gallery.save("gallery.npz")
    loaded = Gallery.load("gallery.npz").search(probes, fpir=0.05)
    assert [result.threshold for result in loaded] == pytest.approx(wanted, abs=1e-5)


def test_a_tiny_gallery_warns_that_it_cannot_correct_its_threshold(caplog):
    Gallery(embedded("teacher", range(5), seed=0)).search(embedded("student", [1], seed=1), fpir=0.3)
    assert "the FPIR may be far from 30%" in caplog.text
