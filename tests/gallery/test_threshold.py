"""The threshold that a gallery sets for an FPIR."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import made_up_faces

from vmffl import Gallery, InputError
from vmffl.embeddings import Embeddings, Threshold
from vmffl.embeddings.decisions import Rule
from vmffl.gallery import search

AXES = np.eye(8, dtype=np.float32)


def renamed(faces, prefix):
    return replace(faces, people=[f"{prefix} {identity}" for identity in faces.whose()])


def accepted_share(gallery, fpir, **options):
    non_mated = made_up_faces([1] * 2000, 32, seed=9)
    return np.mean([found.decision == "known" for found in gallery.search(non_mated, 1, fpir, **options)])


def threshold_of(gallery, fpir=0.1):
    return gallery.search(np.ones(32), fpir=fpir)[0].threshold


def test_a_models_threshold_is_not_taken_for_the_users_because_of_its_origin():
    stored = Threshold(value=0.123, score="cosine", pool="mean", origin="given by you")
    faces = made_up_faces([2] * 20, 8)
    (result,) = Gallery(faces).search(faces.take([0]), fpir=0.1, rule=Rule.of(stored, None, None, None))
    assert result.threshold_origin.startswith("FPIR 10%")


def test_a_large_gallery_accepts_the_share_of_non_mated_probes_asked_for(device):
    gallery = Gallery(made_up_faces([3] * 1000, 32), device)
    non_mated = made_up_faces([1] * 5000, 32, seed=1)

    def accepted(**options):
        return np.mean([result.decision == "known" for result in gallery.search(non_mated, 1, **options)])

    assert accepted() == pytest.approx(0.01, abs=0.006)
    assert accepted(fpir=0.1) == pytest.approx(0.1, abs=0.025)
    assert accepted(threshold=0.41) > 0.95  # about 1% of single pairs pass this


def test_non_mated_scores_are_kept_until_the_gallery_has_changed_much(monkeypatch):
    probe_counts = []
    original = search.TemplateIndex.search

    def counted_search(self, probes, *rest):
        probe_counts.append(len(probes))
        return original(self, probes, *rest)

    monkeypatch.setattr(search.TemplateIndex, "search", counted_search)
    faces = made_up_faces([2] * 600, 16)
    faces.save("plain.npz")
    before = Path("plain.npz").read_bytes()
    probe = faces.take(np.arange(1))
    for path in "plain.npz", "plain.npz", "saved.npz":
        gallery = Gallery.load(path)
        threshold = gallery.search(probe)[0].threshold
        gallery.remove(gallery.people[-1])
        gallery.save("saved.npz")
    assert probe_counts == [1200, 1, 1, 1]
    assert Path("plain.npz").read_bytes() == before

    more = made_up_faces([1] * 1200, 16, seed=1)
    gallery.add(replace(more, people=[f"new {name}" for name in more.names]))
    assert gallery.search(probe)[0].threshold > threshold
    assert probe_counts[-2] == 2396


def test_fpir_holds_when_a_few_identities_have_most_of_the_faces():
    gallery = Gallery(made_up_faces([4000, 3000] + [1] * 600, 32, noise=0.02), "cpu")
    assert accepted_share(gallery, 0.05) == pytest.approx(0.05, abs=0.025)


def test_new_identities_renew_the_threshold_although_they_are_few_of_the_faces():
    gallery = Gallery(made_up_faces([8000] + [1] * 30, 32, noise=0.02), "cpu")
    threshold_of(gallery)
    gallery.add(renamed(made_up_faces([1] * 350, 32, seed=1), "new"))
    assert accepted_share(gallery, 0.1) == pytest.approx(0.1, abs=0.05)


@pytest.mark.parametrize(
    ("each", "copied", "noise"),
    [
        pytest.param(1, np.arange(40), 0, id="exact copies"),
        pytest.param(1, np.arange(40), 0.02, id="compressed again"),
        pytest.param(3, np.arange(0, 120, 3), 0, id="one of three images"),
        pytest.param(1, np.zeros(100, int), 0, id="a placeholder"),
        pytest.param(1, np.arange(500), 0, id="everyone twice"),
    ],
)
def test_fpir_holds_when_images_are_enrolled_under_several_names(each, copied, noise):
    faces = made_up_faces([each] * 500, 32)
    vectors = faces.embeddings[copied] + np.random.default_rng(1).normal(0, noise, (len(copied), 32))
    gallery = Gallery(faces, "cpu")
    gallery.add(Embeddings([f"copy {number}/1.jpg" for number in range(len(copied))], vectors))
    assert accepted_share(gallery, 0.05) == pytest.approx(0.05, abs=0.03)


def test_identities_that_share_an_image_are_named(caplog):
    faces = made_up_faces([1] * 30, 32)
    gallery = Gallery(faces, "cpu")
    gallery.add(faces.take([7]), "twin")
    gallery.search(faces, fpir=0.1, score="mls")
    assert "'p7' and 'twin'" in caplog.text


def test_a_gallery_of_nothing_but_copies_has_no_fpir():
    gallery = Gallery(Embeddings(["a/1.jpg", "b/1.jpg"], AXES[[0, 0]]), "cpu")
    with pytest.raises(InputError, match="'a' and 'b'"):
        gallery.search(AXES, fpir=0.5)


def test_an_fpir_that_cannot_be_measured_is_not_promised(caplog):
    (found,) = Gallery(made_up_faces([1] * 200, 32), "cpu").search(np.ones(32), fpir=0.001)
    assert found.threshold_origin.startswith("FPIR 0.5%")
    assert "cannot measure an FPIR of 0.1%" in caplog.text


def test_an_ordinary_gallery_gives_no_warning(caplog):
    threshold_of(Gallery(made_up_faces([1, 3] * 100, 32), "cpu"), 0.01)
    assert not caplog.text


@pytest.mark.parametrize("place", ["file", "cache"])
def test_scores_that_an_earlier_release_stored_are_measured_again(place, monkeypatch):
    monkeypatch.setenv("VMFFL_CACHE", "own-cache")
    faces = made_up_faces([1] * 50, 32)
    earlier = json.dumps({"cosine, mean": {"scores": [1.0] * 50, "changes": 0}})
    extras = {"calibration": earlier} if place == "file" else {}
    np.savez("g.npz", names=faces.names, embeddings=faces.embeddings, **extras)
    if place == "cache":
        threshold_of(Gallery.load("g.npz", "cpu"))
        (cached,) = Path("own-cache/galleries").iterdir()
        cached.write_text(earlier)
    fifth_highest = np.sort((faces.embeddings @ faces.embeddings.T - np.eye(50)).max(1))[-5]
    assert threshold_of(Gallery.load("g.npz", "cpu")) == pytest.approx(fifth_highest, abs=1e-5)


@pytest.mark.parametrize("fault", ["no folder", "no writing"])
def test_a_gallery_is_searched_without_a_cache(fault, monkeypatch):
    monkeypatch.setenv("VMFFL_CACHE", "own-cache")
    made_up_faces([1] * 50, 32).save("g.npz")
    wanted = threshold_of(Gallery.load("g.npz", "cpu"))
    if fault == "no folder":
        monkeypatch.setenv("VMFFL_CACHE", "g.npz/cache")
    else:  # Permissions do not stop root, but a link that leads into a file does.
        (cached,) = Path("own-cache/galleries").iterdir()
        cached.unlink()
        cached.symlink_to(Path("g.npz/entry").absolute())
    assert threshold_of(Gallery.load("g.npz", "cpu")) == wanted
