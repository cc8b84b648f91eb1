"""A gallery's FPIR on uneven data, and what it does with the faces and files that it is given."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
from helpers import made_up_faces, unit
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score

from vmffl import Gallery, InputError
from vmffl.curation import clustering as clusters
from vmffl.embeddings import Embeddings

AXES = np.eye(8, dtype=np.float32)
BOXES = np.arange(12, dtype=np.float32).reshape(3, 4)


def renamed(faces, prefix):
    return replace(faces, people=[f"{prefix} {identity}" for identity in faces.whose()])


def accepted_share(gallery, fpir, **options):
    non_mated = made_up_faces([1] * 2000, 32, seed=9)
    return np.mean([found.decision == "known" for found in gallery.search(non_mated, 1, fpir, **options)])


def threshold_of(gallery, fpir=0.1):
    return gallery.search(np.ones(32), fpir=fpir)[0].threshold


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


@pytest.mark.parametrize("field", ["names", "embeddings", "kappa", "norms", "signature", "boxes"])
def test_a_gallery_is_unchanged_when_the_caller_reuses_its_arrays(field):
    faces = Embeddings(
        ["a/1", "b/1", "c/1"], AXES[:3].copy(), np.arange(3.0), np.arange(3.0), np.arange(3.0), None, +BOXES
    )
    given = getattr(faces, field)
    wanted = np.array(given)
    gallery = Gallery(faces, "cpu")
    given[0] = given[1]
    gallery.save("g.npz")
    np.testing.assert_array_equal(getattr(Embeddings.load("g.npz"), field), wanted)


def test_the_faces_of_a_group_image_are_different_identities():
    gallery = Gallery(Embeddings(["team.jpg", "team.jpg", "solo.jpg"], AXES[:3], boxes=BOXES), "cpu")
    assert gallery.people == ["team, face 1", "team, face 2", "solo"]


def test_a_group_image_in_an_identitys_folder_gives_a_warning(caplog):
    Gallery(Embeddings(["ann/team.jpg", "ann/team.jpg", "bo/1.jpg"], AXES[:3], boxes=BOXES), "cpu")
    assert "ann/team.jpg as 'ann'" in caplog.text


@pytest.mark.parametrize(("person", "warns"), [(None, True), ("ann", False)])
def test_one_folders_files_give_a_warning_unless_the_person_is_named(caplog, person, warns):
    gallery = Gallery(made_up_faces([1, 1], 8), "cpu")
    gallery.add(Embeddings(["team/ann.jpg", "team/bo.jpg"], AXES[:2]), person)
    assert ("enrolled as one identity" in caplog.text) == warns


@pytest.mark.parametrize(("name", "warns"), [("picture 0", True), ("picture 1", False), ("ann/2.jpg", False)])
def test_a_face_that_joins_an_identity_only_by_its_images_name_gives_a_warning(caplog, name, warns):
    gallery = Gallery(Embeddings(["picture 0", "ann/1.jpg"], AXES[:2], people=["", "ann"]), "cpu")
    gallery.add(Embeddings([name], AXES[2:3], people=[name.rpartition("/")[0]]))
    assert ("only because their names are the same" in caplog.text) == warns


def test_the_number_zero_is_an_identity():
    Gallery(Embeddings(["a.jpg", "b.jpg", "c.jpg"], AXES[:3], people=[0, 0, 1]), "cpu").save("g.npz")
    assert Gallery.load("g.npz", "cpu").people == ["0", "1"]


def test_saving_without_kappa_names_a_face_that_lacks_it(caplog):
    gallery = Gallery(made_up_faces([1, 1], 8), "cpu")
    gallery.add(Embeddings(["plain.jpg"], AXES[:1]))
    gallery.save("g.npz")
    assert "without its 'kappa' array, because some faces have none, such as plain.jpg" in caplog.text


def test_joining_warns_when_it_drops_kappa(caplog):
    Embeddings.join([made_up_faces([1], 8), Embeddings(["plain.jpg"], AXES[:1])])
    assert "no κ" in caplog.text


def test_joining_needs_at_least_one_part():
    with pytest.raises(InputError, match="no embeddings to join"):
        Embeddings.join(iter([]))


def test_kappa_can_be_used_again_once_the_face_without_it_is_removed():
    faces = made_up_faces([1, 1], 8)
    gallery = Gallery(faces, "cpu")
    gallery.add(Embeddings(["plain.jpg"], AXES[:1]))
    gallery.remove("plain")
    assert gallery.search(faces, score="mls")[1].matches[0].person == "p1"


def test_of_galleries_that_save_one_file_at_once_only_one_succeeds():
    made_up_faces([1, 1], 8).save("g.npz")
    all_loaded = Barrier(4, timeout=60)

    def enrol(person):
        gallery = Gallery.load("g.npz", "cpu")
        gallery.add(Embeddings(["1.jpg"], AXES[:1]), person)
        all_loaded.wait()
        try:
            gallery.save("g.npz")
        except InputError:
            return None
        return person

    with ThreadPoolExecutor(4) as threads:
        saved = [person for person in threads.map(enrol, "abcd") if person]
    assert Gallery.load("g.npz", "cpu").people == ["p0", "p1", *saved]


def test_a_gallery_saves_over_its_own_file_whatever_its_permissions():
    gallery = Gallery(made_up_faces([1, 1], 8), "cpu")
    gallery.save("g.npz")
    Path("g.npz").chmod(0o600)
    gallery.remove("p0")
    gallery.save("g.npz")
    assert Gallery.load("g.npz", "cpu").people == ["p1"]


@pytest.mark.parametrize("noise", [0, 1e-6])
def test_copies_of_one_image_are_clustered_in_few_rounds(monkeypatch, noise):
    rounds = []
    nearest = clusters.nearest

    def counted(*arguments, **options):
        rounds.append(1)
        return nearest(*arguments, **options)

    monkeypatch.setattr(clusters, "nearest", counted)
    monkeypatch.setattr(clusters, "_MAX_FOR_SCIPY", 1)
    random = np.random.default_rng(0)
    vectors = unit(1 + random.normal(size=(400, 16)))
    vectors[100:] = vectors[0] + random.normal(0, noise, (300, 16))
    found = clusters.cluster(vectors, 0.6)
    wanted = AgglomerativeClustering(None, metric="cosine", linkage="average", distance_threshold=0.4)
    assert adjusted_rand_score(found, wanted.fit_predict(vectors)) == 1
    assert len(rounds) < 50
