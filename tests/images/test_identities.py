"""The identity of each image, however the images are given."""

import os
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from helpers import pattern, read_json, save, tiny_run, write, write_people
from hypothesis import given
from hypothesis import strategies as st

from vmffl import FaceModel
from vmffl.data.sources import open_source
from vmffl.embeddings import Embeddings
from vmffl.images import folders
from vmffl.images.identities import people_of

word = st.text("ab é.", min_size=1, max_size=3)


@given(
    st.lists(word, max_size=3), st.lists(word, min_size=2, max_size=4, unique=True), st.sampled_from("/\\")
)
def test_wrapping_folders_and_subfolders_change_nobody(wrappers, people, slash):
    people = [f"p{person}" for person in people]
    names = [
        slash.join([*wrappers, person, *rest]) for person in people for rest in (["1.jpg"], ["trip", "2.jpg"])
    ]
    assert people_of(names) == [person for person in people for _ in range(2)]


def test_one_person_and_stray_pictures():
    assert people_of(["ann/1.jpg", "ann/2.jpg", "ann/trip/1.jpg"]) == ["ann"] * 3
    assert people_of(["logo.png", "set/cover.jpg", "set/a/1.jpg", "set/b/1.jpg"]) == ["", "", "a", "b"]


@pytest.mark.parametrize("way", ["folder", "command", "paths", "folders", "numpy", "taken"])
def test_a_gallery_knows_its_people(cli, trained, way):
    root = write_people("download/set", people=3, each=2)
    model = FaceModel.load(trained, "cpu")
    save("download/set/cover.png", pattern(9))
    write("download/docs/read-me.txt", ["no pictures here"])
    gallery = "download"
    if way == "command":
        gallery = "g.npz"
        cli("embed", "--model", trained, "download", "--aligned", "--output", gallery)
    elif way == "paths":
        gallery = model.embed(sorted(root.absolute().glob("*/*")), aligned=True)
    elif way == "folders":
        gallery = model.embed(sorted(root.glob("p*")), aligned=True)
    elif way in ("numpy", "taken"):
        gallery = model.embed("download", aligned=True)
    if way == "numpy":
        np.savez("g.npz", names=gallery.names, embeddings=gallery.embeddings)
        gallery = "g.npz"
    if way == "taken":
        gallery = Embeddings.join(gallery.take(np.array([row])) for row in range(1, 7))
        assert gallery.signature is not None
    found = model.identify([pattern(2, 5), pattern(0, 5)], gallery, aligned=True)
    assert [result.matches[0].person for result in found] == ["p2", "p0"]
    assert open_source(Path("download")).people == ["p0", "p1", "p2"]


def test_lines_of_a_people_list_that_match_nobody_are_counted(cli, crops):
    message = cli(*tiny_run(crops, f"data.exclude={write('out.txt', ['3', 'p1 6', 'p 2', 'q3 6'])}")).err
    assert "2 of 3 lines match no identity in the data, such as 'p 2', 'q3 6'" in message


NAMES = [f"p{person}/{number}.jpg" for person in range(4) for number in range(4)]


def evaluate_pairs(cli, header, row, code=0):
    np.savez(
        "e.npz",
        names=NAMES,
        embeddings=np.eye(4).repeat(4, 0) + 0.01 * np.random.default_rng(0).random((16, 4)),
    )
    lines = [header]
    for i, (a, b) in enumerate(combinations(NAMES, 2)):
        same = Path(a).parent == Path(b).parent
        answer = "Y" if same else "No"
        lines.append(row.format(a=a, b=b, i=i, two=i % 2, five=i % 5, same=int(same), word=answer))
    protocol = write("pairs.csv", lines)
    return cli(
        "eval", "pairs", "--protocol", protocol, "--embeddings", "e.npz", "--json", "out.json", code=code
    )


@pytest.mark.parametrize(
    ("header", "row", "folds"),
    [
        ("img1,img2,fold,is_match", "{a},{b},{two},{same}", 2),
        ("Fold ID;A;B;y", "{two};{a};{b};{word}", 2),
        ("", "{a} {b} {five} {same}", 5),
        ("", "{a},{b},{same},{five}", 5),
        (",left,right,truth", "{i},{a},{b},{same}", 1),
        ("a,b,masked,Same person?", "{a},{b},{two},{same}", 1),
        ("a,b,label,match", "{a},{b},{five},{same}", 1),
    ],
)
def test_a_pairs_files_columns_go_by_heading_and_content(cli, header, row, folds):
    evaluate_pairs(cli, header, row)
    figures = read_json("out.json")
    assert figures["accuracy"] == 1
    assert len(figures["folds"]) == folds
    assert figures["genuine_pairs"] == 24


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("", "{a},{b},{two},{same}", "the label column could be column 3 or column 4"),
        ("a,b,label,match", "{a},{b},{two},{same}", "column 3 (label) or column 4 (match)"),
        ("a,b,is_different", "{a},{b},{same}", "use the heading 'same'"),
        ("a,b,fold", "{a},{b},{two}", "found no column"),
        ("a,b,same", "{a},{b},{five}", "line 4: expected 1 or 0 in column 3, found '2'"),
    ],
)
def test_an_unclear_label_column_is_asked_about(cli, header, row, message):
    assert message in evaluate_pairs(cli, header, row, code=2).err


def test_a_zero_embedding_is_named(cli):
    np.savez("e.npz", names=NAMES, embeddings=np.eye(16) * (np.arange(16) != 6))
    assert "all zeros, and so match nothing: p1/2.jpg" in cli("eval", "folder", "--embeddings", "e.npz").err


def test_an_entry_that_is_not_an_image_is_reported_and_skipped(caplog, monkeypatch):
    root = write_people("set", people=2, each=1)
    scandir = os.scandir
    (root / "p0/gone.jpg").symlink_to("nowhere.jpg")
    (root / "p0/loop").symlink_to("loop")
    os.mkfifo(root / "p1/pipe.png")
    shutil.copytree(root / "p1", root / "closed", ignore=lambda *_: ["pipe.png"])

    def refusing(path):  # permissions do not bind root, who may be running this
        if Path(path).name == "closed":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert folders.list_images(root) == ["p0/0.png", "p1/0.png"]
    for name in "gone.jpg", "loop", "pipe.png", "closed: Permission":
        assert name in caplog.text
