"""Enrolling and removing identities, and the gallery's file."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
from helpers import made_up_faces, pattern, save, write, write_people

from vmffl import FaceModel, Gallery, InputError
from vmffl.embeddings import Embeddings

AXES = np.eye(8, dtype=np.float32)
BOXES = np.arange(12, dtype=np.float32).reshape(3, 4)


def test_a_gallery_never_writes_to_the_embeddings_that_it_was_given():
    faces = made_up_faces([1, 1, 2, 1, 1], 8)
    before = faces.embeddings.copy()
    gallery = Gallery(faces, "cpu", copy=False)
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


@pytest.mark.parametrize("person", [None, "ann"])
def test_several_faces_of_one_image_are_never_one_identity(person):
    faces = Embeddings(["ann/team.jpg", "ann/team.jpg", "bo/1.jpg"], AXES[:3], boxes=BOXES)
    with pytest.raises(InputError, match=r"several faces of ann/team\.jpg"):
        Gallery(device="cpu").add(faces, person)
    faces.save("new.npz")
    with pytest.raises(InputError, match=r"new\.npz: several faces"):
        Gallery.load("new.npz")
    np.savez("earlier.npz", names=faces.names, embeddings=faces.embeddings, boxes=BOXES)
    Gallery.load("earlier.npz").save("earlier.npz")
    assert Gallery.load("earlier.npz").faces().people == ["ann", "ann", "bo"]


@pytest.mark.parametrize(
    "names",
    [
        ["picture 0"],
        ["ann.png"],
        ["inbox/ann.jpg"],
        ["ann/2.jpg"],
        ["kim.jpg", "kim.png"],
        ["x/1.jpg", "y/1.jpg"],
        [""],
    ],
)
def test_a_face_without_an_identity_joins_no_other(names):
    gallery = Gallery(Embeddings(["picture 0", "ann/1.jpg"], AXES[:2], people=["", "ann"]), "cpu")
    faces = Embeddings(names, AXES[2 : 2 + len(names)], people=[""] * len(names))
    with pytest.raises(InputError, match="Give the name of its identity"):
        gallery.add(faces)
    assert len(gallery.faces()) == 2
    gallery.add(faces, "ann")
    assert gallery.people == ["picture 0", "ann"]


def test_a_folder_that_files_share_is_no_identity(trained):
    model = FaceModel.load(trained, "cpu")
    files = [save(f"staff/{name}.png", pattern(number)) for number, name in enumerate(["Ada", "Kim"])]
    one_by_one = Gallery(device="cpu")
    for file in files:
        one_by_one.add(model.embed(file, aligned=True))
    for gallery in (
        one_by_one,
        *(Gallery(model.embed(given, aligned=True)) for given in (files, "staff", ["staff"])),
    ):
        assert gallery.people == ["Ada", "Kim"]
    write_people("photos", people=2, each=2)
    assert Gallery(model.embed(["photos/p0", "photos/p1"], aligned=True)).people == ["p0", "p1"]


def test_renaming_keeps_the_order_and_merging_pools_the_faces():
    gallery = Gallery(Embeddings(["a/1", "b/1", "c/1"], AXES[:3]), "cpu")
    gallery.rename("a", "z")
    assert gallery.people == ["z", "b", "c"]
    gallery.rename("c", "z", force=True)
    [result] = gallery.search(AXES[2])
    assert [(match.person, match.score) for match in result.matches] == [
        ("z", pytest.approx(0.5**0.5)),
        ("b", 0),
    ]


def test_removing_single_faces():
    gallery = Gallery(Embeddings(["1", "2", "1", "3", "4", "5"], AXES[:6], people=list("aabbcd")), "cpu")
    for names, message in (["2", "1"], "'a' and 'b' each have"), (["2", "9"], "no enrolled face is from '9'"):
        with pytest.raises(InputError, match=message):
            gallery.remove_faces(names)
    gallery.remove_faces(["1"], people=["a"])
    gallery.remove_faces("4")
    assert gallery.people == ["a", "b", "d"]
    assert gallery.search(AXES[1])[0].matches[0].score == pytest.approx(1)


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


@pytest.mark.parametrize("is_plain_first", [False, True])
def test_saving_keeps_kappa_norms_and_boxes_although_a_face_lacks_them(monkeypatch, is_plain_first):
    monkeypatch.setattr("vmffl.gallery.enrolled._SAVED_AT_A_TIME", 1)
    full = Embeddings(["a/1", "b/1", "c/1"], AXES[:3], np.arange(1.0, 4), np.arange(4.0, 7), boxes=BOXES)
    gallery = Gallery(device="cpu")
    for faces in [full, Embeddings(["plain.jpg"], AXES[3:4])][:: -1 if is_plain_first else 1]:
        gallery.add(faces)
    gallery.save("g.npz")
    loaded = Gallery.load("g.npz", "cpu")
    for key, values in full.arrays().items():
        np.testing.assert_array_equal(loaded.faces(["a", "b", "c"]).arrays()[key], values)
    with pytest.raises(InputError, match="needs each face's κ"):
        loaded.search(full, score="mls")


@pytest.mark.parametrize("fault", ["too large", "changed later", "null", "long name"])
def test_no_input_makes_the_file_unreadable_or_merges_identities(fault):
    gallery = Gallery(made_up_faces([1, 1], 8), "cpu")
    gallery.save("g.npz")
    with pytest.raises(InputError):
        faces = Embeddings(["x"], np.full((1, 8), 1e39 if fault == "too large" else 1.0))
        if fault == "changed later":
            faces.embeddings[0, 0] = np.nan
        gallery.add(faces, {"null": "p0\0", "long name": "x" * 5000}.get(fault, "new"))
    gallery.save("g.npz")
    assert Gallery.load("g.npz").people == ["p0", "p1"]


def test_borrowed_arrays_that_were_spoilt_are_not_written():
    faces = made_up_faces([1, 1], 8)
    gallery = Gallery(faces, "cpu", copy=False)
    gallery.save("g.npz")
    faces.embeddings[0] = np.inf
    with pytest.raises(InputError, match="infinite"):
        gallery.save("g.npz")
    assert len(Gallery.load("g.npz")) == 2


@pytest.mark.parametrize("others", [0, 2, 30, 5000])
@pytest.mark.parametrize("each", [1, 3])
def test_a_removed_face_leaves_the_memory(others, each):
    faces = made_up_faces([1] * others + [each], 8)
    faces = replace(faces, names=[name.replace(f"p{others}/", "secret/") for name in faces.names])
    faces.save("g.npz")
    gallery = Gallery.load("g.npz", "cpu")
    gallery.search(faces.take([0]))
    secrets = [b"secret", faces.embeddings[-1].tobytes(), faces.embeddings[-each:].sum(0).tobytes()]
    assert all(secret in pickle.dumps(gallery) for secret in secrets[:2])
    gallery.remove("secret")
    assert not any(secret in pickle.dumps(gallery) for secret in secrets)
    gallery.save("g.npz")
    assert len(Gallery.load("g.npz")) == others


def test_visitors_who_come_and_go_do_not_fill_the_memory():
    gallery = Gallery(made_up_faces([1] * 500, 128), "cpu")
    before = len(pickle.dumps(gallery))
    visit = made_up_faces([20], 128, seed=1)
    sizes = []
    for number in range(200):
        gallery.add(visit, f"visitor {number}")
        gallery.remove(f"visitor {number}")
        sizes.append(len(pickle.dumps(gallery)))
    assert max(sizes) < 1.3 * before


def test_saving_removes_the_copies_that_a_crash_left():
    write(".vmffl-partial-abc/file.npz", ["A killed writer left this."])
    write(".vmffl-partial-abc/.lock", [])
    write(".0123456789ab.partial.npz", ["An earlier release left this."])
    write(f"g.npz.unfinished/{'0' * 64}.npz", ["An interrupted `vmffl embed` left this."])
    Gallery(made_up_faces([1, 1], 8), "cpu").save("g.npz")
    assert {path.name for path in Path().iterdir()} <= {"g.npz", ".g.npz.lock"}


def test_saving_never_drops_identities_that_the_gallery_never_had():
    Gallery(made_up_faces([1, 1, 1], 8), "cpu").save("g.npz")
    shutil.copy("g.npz", "backup.npz")
    loaded = Gallery.load("g.npz", "cpu")
    loaded.remove("p0")
    loaded.rename("p1", "Ada")
    loaded.save("backup.npz")

    fewer = made_up_faces([1, 1], 8)
    for writer in Gallery(fewer, "cpu"), Gallery(device="cpu"), fewer:
        with pytest.raises(InputError, match=r"would be lost, such as 'p.'.*overwrite=True"):
            writer.save("g.npz")
    Gallery(fewer, "cpu").save("g.npz", overwrite=True)
    assert Gallery.load("g.npz").people == ["p0", "p1"]
    with pytest.raises(InputError, match="has changed"):
        loaded.save("g.npz")
    loaded.save("g.npz", overwrite=True)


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
