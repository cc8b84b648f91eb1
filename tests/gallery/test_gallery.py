"""Enrolling and removing identities, and the gallery's file."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
from helpers import made_up_faces

from vmffl import Gallery, InputError
from vmffl.embeddings import Embeddings

AXES = np.eye(8, dtype=np.float32)
BOXES = np.arange(12, dtype=np.float32).reshape(3, 4)


def test_a_gallery_never_writes_to_the_embeddings_that_it_was_given():
    faces = made_up_faces([1, 1, 2, 1, 1], 8)
    before = faces.embeddings.copy()
    gallery = Gallery(faces, "cpu")
    gallery.remove("p0")
    gallery.add(made_up_faces([1], 8, seed=1), "p1")
    np.testing.assert_array_equal(faces.embeddings, before)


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


@pytest.mark.parametrize(("stored", "given"), [("0", 0), ("Zo\u00e9", "Zoe\u0301")])
def test_another_spelling_of_an_identity_is_the_same_identity(stored, given):
    gallery = Gallery(Embeddings(["a.jpg", "b.jpg"], AXES[:2], people=[stored, "Bo"]), "cpu")
    gallery.add(Embeddings(["c.jpg"], AXES[2:3]), given)
    assert gallery.people == [stored, "Bo"]
    gallery.remove(given)
    assert gallery.people == ["Bo"]


def test_kappa_can_be_used_again_once_the_face_without_it_is_removed():
    faces = made_up_faces([1, 1], 8)
    gallery = Gallery(faces, "cpu")
    gallery.add(Embeddings(["plain.jpg"], AXES[:1]))
    gallery.remove("plain")
    assert gallery.search(faces, score="mls")[1].matches[0].person == "p1"


def test_saving_without_kappa_names_a_face_that_lacks_it(caplog):
    gallery = Gallery(made_up_faces([1, 1], 8), "cpu")
    gallery.add(Embeddings(["plain.jpg"], AXES[:1]))
    gallery.save("g.npz")
    assert "without its 'kappa' array, because some faces have none, such as plain.jpg" in caplog.text


def test_a_removed_person_leaves_nothing_in_the_file():
    faces = made_up_faces([2] * 5, 8)
    theirs = replace(made_up_faces([2], 8, seed=1), names=["secret/1", "secret/2"], kappa=None)
    gallery = Gallery(faces)
    gallery.add(theirs, "secret")
    gallery.search(faces, fpir=0.5)
    gallery.remove("secret")
    gallery.save("g.npz")
    data = Path("g.npz").read_bytes()
    assert not any(
        part in data for part in ("secret".encode("utf-32-le"), b"secret", theirs.embeddings[0].tobytes())
    )
    assert Gallery.load("g.npz").people == [f"p{number}" for number in range(5)]
    np.testing.assert_array_equal(Embeddings.load("g.npz").kappa, faces.kappa)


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
