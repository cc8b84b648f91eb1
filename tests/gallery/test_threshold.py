"""The threshold that a gallery sets for an FPIR."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import unit
from scipy import stats

from vmffl import Gallery, InputError
from vmffl.embeddings import Embeddings
from vmffl.embeddings.calibration import Calibration, NonMatedScores
from vmffl.embeddings.decisions import Rule
from vmffl.gallery import threshold

DIM = 64
POOR_DIRECTION = np.eye(DIM)[1]


def faces_of(identities, each=1, seed=0, common=4.0, poor=False, calibration=None):
    """Faces that share a direction, as those of real models do. Poor ones share another, and have a low κ."""
    centres = np.stack([np.random.default_rng(identity).standard_normal(DIM) for identity in identities])
    vectors = np.repeat(centres, each, axis=0) + common * np.eye(DIM)[0] + 14 * poor * POOR_DIRECTION
    vectors += 0.5 * np.random.default_rng([seed, 1]).standard_normal(vectors.shape)
    names = [f"p{identity}/{seed}-{number}.jpg" for identity in identities for number in range(each)]
    kappa = np.full(len(names), 5.0 if poor else 50.0)
    return Embeddings(names, unit(vectors).astype(np.float32), kappa, calibration=calibration)


def fitted_calibration():
    vectors = faces_of(range(50_000, 52_000)).embeddings
    cosines = (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]
    return Calibration(has_head=True, unsure_below=10, non_mated=NonMatedScores.of(cosines, len(vectors)))


CALIBRATION = fitted_calibration()
STRANGERS = faces_of(range(100_000, 104_000))


def threshold_of(gallery, fpir=None, **options):
    return gallery.search(np.ones(DIM), fpir=fpir, **options)[0].threshold


def mean_fpir(galleries, fpir=None, strangers=STRANGERS):
    """Compare each threshold with the strangers' best scores, which are computed here from the faces."""
    rates = []
    for faces in galleries:
        people = np.array(faces.whose())
        templates = unit(np.stack([faces.embeddings[people == name].mean(0) for name in np.unique(people)]))
        best = (strangers.embeddings @ templates.T).max(1)
        rates.append(np.mean(best >= threshold_of(Gallery(faces, "cpu"), fpir)))
    return np.mean(rates)


def galleries_of(size, **options):
    count = 20 if size <= 100 else 2
    return [faces_of(range(start, start + size), **options) for start in range(0, count * size, size)]


def identified(gallery, identities):
    found = gallery.search(faces_of(identities, seed=7), top=1)
    return np.mean([result.person == f"p{number}" for result, number in zip(found, identities, strict=True)])


@pytest.mark.parametrize(("share", "among"), [(0.5, 1), (0.01, 1), (0.01, 300), (0.001, 10**6)])
def test_the_models_scores_give_the_quantiles_of_a_normal_distribution(share, among):
    scores = NonMatedScores.of(np.random.default_rng(0).normal(0.1, 0.05, 2_000_000), identity_count=1000)
    wanted = stats.norm(0.1, 0.05).ppf((1 - share) ** (1 / among))
    assert scores.reached_by(share, among) == pytest.approx(wanted, abs=0.006)


def test_a_few_people_with_two_names_do_not_move_the_models_quantiles():
    cosines = np.random.default_rng(0).normal(0.1, 0.05, 1_124_250)
    clean = NonMatedScores.of(cosines, 1500)
    cosines[:15] = 0.9
    assert NonMatedScores.of(cosines, 1500).reached_by(0.01, 5000) == pytest.approx(
        clean.reached_by(0.01, 5000), abs=0.01
    )


@pytest.mark.parametrize(("size", "each"), [(1, 1), (5, 1), (5, 4), (19, 4), (30, 1), (100, 4), (1000, 1)])
def test_a_calibrated_model_accepts_about_one_percent_at_every_size(size, each):
    assert 0.003 < mean_fpir(galleries_of(size, each=each, calibration=CALIBRATION)) < 0.013


@pytest.mark.parametrize("fpir", [0.001, 0.1])
def test_another_rate_can_be_asked_for(fpir):
    assert 0.4 < mean_fpir(galleries_of(60, calibration=CALIBRATION), fpir) / fpir < 1.3


@pytest.mark.parametrize("size", [20, 100, 1000])
def test_without_the_models_scores_the_gallerys_own_are_safe(size):
    assert 0.0005 < mean_fpir(galleries_of(size)) < 0.013


def test_people_who_look_alike_raise_the_models_threshold():
    strangers = faces_of(range(100_000, 104_000), common=7)
    galleries = galleries_of(60, common=7, calibration=CALIBRATION)
    assert mean_fpir(galleries, strangers=strangers) < 0.013


def test_a_model_whose_scores_have_too_short_a_tail_is_overruled():
    median = CALIBRATION.non_mated.reached_by(0.5, 1000)
    narrow = NonMatedScores(mean=0.1, quantiles=(median, median + 0.001))
    assert mean_fpir(galleries_of(1000, calibration=Calibration(non_mated=narrow))) < 0.02


@pytest.mark.parametrize("calibration", [CALIBRATION, None])
def test_a_sample_of_the_identities_serves_a_large_gallery(monkeypatch, calibration):
    monkeypatch.setattr(threshold, "_SAMPLE_SIZE", 300)
    assert 0.0001 < mean_fpir(galleries_of(3000, calibration=calibration)) < 0.013


def test_a_small_gallery_without_the_models_scores_gives_no_decision(caplog):
    gallery = Gallery(faces_of(range(19)), "cpu")
    assert gallery.search(faces_of([0]))[0].decision is None
    assert not caplog.text
    [result] = gallery.search(faces_of([0]), rule=Rule("cosine", "mean", threshold=0.5))
    assert (result.decision, result.matches[0].person) == (None, "p0")
    assert "vmffl calibrate" in caplog.text


def test_the_threshold_for_one_pair_is_a_floor_unless_a_looser_rate_is_asked_for():
    strict = CALIBRATION.model_copy(update={"pair_threshold": 0.9})
    gallery = Gallery(faces_of(range(5), calibration=strict), "cpu")
    assert threshold_of(gallery) == threshold_of(gallery, 0.01) == 0.9
    assert threshold_of(gallery, 0.1) < 0.6


@pytest.mark.parametrize("calibration", [CALIBRATION, None])
@pytest.mark.parametrize("twice", [2, 10])
def test_double_enrolments_hardly_move_the_threshold(calibration, twice):
    rises = []
    for start in range(0, 600, 60):
        gallery = Gallery(faces_of(range(start, start + 60), calibration=calibration), "cpu")
        before = threshold_of(gallery)
        again = faces_of(range(start, start + twice), seed=1, calibration=calibration)
        gallery.add(replace(again, people=[f"again {number}" for number in range(twice)]))
        rises.append(threshold_of(gallery) - before)
    assert abs(np.mean(rises)) < 0.03


@pytest.mark.parametrize("copied", [np.arange(200), np.zeros(100, int)], ids=["everyone", "a placeholder"])
def test_copies_of_an_image_under_several_names_are_named_and_ignored(copied, caplog):
    faces = faces_of(range(200))
    gallery = Gallery(faces, "cpu")
    before = threshold_of(gallery)
    assert not caplog.text
    gallery.add(replace(faces.take(copied), people=[f"copy {number}" for number in range(len(copied))]))
    assert threshold_of(gallery) == pytest.approx(before, abs=0.06)
    assert "such as 'p0' and 'copy 0'" in caplog.text


def test_poor_images_neither_lock_the_others_out_nor_let_poor_strangers_in():
    good = faces_of(range(100), calibration=CALIBRATION)
    gallery = Gallery(good, "cpu")
    gallery.add(faces_of(range(100, 200), poor=True, calibration=CALIBRATION))
    assert identified(gallery, range(100)) > 0.95
    poor = faces_of(range(1000, 1200), poor=True)
    for probes in poor, replace(poor, kappa=np.full(200, 50.0)):  # Their own κ may not show it.
        assert {result.decision for result in gallery.search(probes)} == {"unsure"}


@pytest.mark.parametrize("sample_size", [25, 2000])
@pytest.mark.parametrize("score", ["cosine", "mls"])
def test_the_threshold_depends_only_on_who_is_enrolled_now(monkeypatch, sample_size, score):
    monkeypatch.setattr(threshold, "_SAMPLE_SIZE", sample_size)
    random = np.random.default_rng(0)
    gallery = Gallery(faces_of(range(60), each=2), "cpu")

    def threshold_now(gallery):
        return gallery.search(faces_of([0]), score=score)[0].threshold

    seen = set()
    for step in range(32):
        someone = str(random.choice(gallery.people))
        if step % 4 == 0:
            gallery.add(faces_of([int(random.integers(90))], seed=step + 1))
        elif step % 4 == 1:
            gallery.remove(someone)
        elif step % 4 == 2:
            gallery.rename(someone, f"renamed {step}")
        else:
            gallery.remove_faces(gallery.faces(someone).names[:1], someone)
        faces = gallery.faces()
        afresh = Gallery(faces.take(random.permutation(len(faces))), "cpu")
        assert threshold_now(gallery) == pytest.approx(threshold_now(afresh), rel=1e-4)
        seen.add(threshold_now(gallery))
    assert len(seen) > 5


def test_a_change_outside_the_sample_is_not_measured_again(monkeypatch):
    monkeypatch.setattr(threshold, "_SAMPLE_SIZE", 30)
    measured = []
    measure = threshold._measure
    monkeypatch.setattr(threshold, "_measure", lambda *arguments: measured.append(1) or measure(*arguments))
    gallery = Gallery(faces_of(range(3000)), "cpu")
    for identity in range(3000, 3020):
        gallery.add(faces_of([identity]))
        threshold_of(gallery)
    assert len(measured) <= 3


def test_a_file_carries_the_models_scores_and_those_of_an_earlier_release_are_ignored():
    faces = faces_of(range(30), calibration=CALIBRATION)
    Gallery(faces, "cpu").save("new.npz")
    assert threshold_of(Gallery.load("new.npz", "cpu")) == threshold_of(Gallery(faces, "cpu"))
    earlier = json.dumps({"cosine, mean": {"scores": [1.0] * 30, "weights": [1.0] * 30, "changes": 0}})
    np.savez("old.npz", names=faces.names, embeddings=faces.embeddings, calibration=earlier)
    assert threshold_of(Gallery.load("old.npz", "cpu")) == threshold_of(Gallery(faces_of(range(30)), "cpu"))


def test_a_threshold_beside_a_rule_is_obeyed_and_another_score_is_refused():
    gallery = Gallery(faces_of(range(3)), "cpu")
    rule = Rule("cosine", "mean", threshold=0.3, calibration=CALIBRATION)
    assert threshold_of(gallery, threshold=0.99, rule=rule) == 0.99
    with pytest.raises(InputError, match="the rule's is cosine"):
        threshold_of(gallery, score="mls", rule=rule)
