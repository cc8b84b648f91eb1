"""Which embedding, and which group, each of a benchmark's faces gets."""

import numpy as np
import pytest
from helpers import write

from vmffl import InputError
from vmffl.benchmarks import Benchmark, Face, Location, folder
from vmffl.embeddings import Embeddings
from vmffl.evaluation.faces import in_order_of, rows_for
from vmffl.evaluation.groups import read_groups

LISTED = Benchmark("listed", [Face("Ada/1.jpg"), Face("Ada/2.jpg"), Face("Kim/1.jpg")])


def stored_rows(names):
    """The rows that the listed faces get in a file with these names."""
    stored = Embeddings(names, np.eye(len(names)))
    return rows_for(LISTED, stored, "faces.npz").embeddings.argmax(axis=1).tolist()


def folder_of(names):
    return folder.read(Location(names=names))


def test_stored_names_may_share_leading_folders():
    assert stored_rows(["data/lfw/kim/1.png", "data/lfw/Ada/2.png", "data/lfw/Ada/1.png"]) == [2, 1, 0]


def test_an_exact_name_wins():
    assert stored_rows(["old/Ada/1.jpg", "Ada/1.png", "Ada/1.jpg", "Ada/2.png", "Kim/1.jpg"]) == [2, 3, 4]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/Ada/1.jpg", "a/Ada/2.jpg", "b/Kim/1.jpg"], r"no embedding for Kim/1\.jpg \(1 of 3"),
        (["Ada/1.jpg", "Ada/2.png", "Ada/2.bmp", "Kim/1.jpg"], r"'Ada/2\.jpg' could be Ada/2\.png or"),
        (["a/Ada/1.jpg", "b/Ada/1.jpg"], r"faces\.npz: 'Ada/1\.jpg' could be a/Ada/1\.jpg or"),
    ],
)
def test_no_embedding_is_guessed(names, message):
    with pytest.raises(InputError, match=message):
        stored_rows(names)


def test_two_models_faces_are_paired_by_name():
    first = folder_of(["Ada/1.jpg", "Ada/1.png", "Kim/1.jpg", "Kim/1.jpg"])
    other = folder_of(["x/Kim/1.bmp", "x/Ada/1.png", "x/Kim/1.bmp", "x/Ada/1.jpg"])
    _, rows = in_order_of(first, other, "a and b")
    assert rows.tolist() == [3, 1, 0, 2]


def test_a_face_that_only_the_second_model_has_is_named():
    names = ["Ada/1.jpg", "Ada/2.jpg", "Kim/1.jpg"]
    with pytest.raises(InputError, match=r"\(3 and 4\)\. Only one of them has Kim/2\.jpg"):
        in_order_of(folder_of(names), folder_of([*names, "Kim/2.jpg"]), "a and b")


def groups_of(names, lines):
    return read_groups(write("groups.csv", lines), folder_of(names)).of_templates.tolist()


def test_an_identitys_number_is_not_taken_for_an_images():
    assert groups_of(["1/1.jpg", "1/2.jpg", "2/1.jpg"], ["1,door", "2,lobby"]) == ["door", "door", "lobby"]


def test_an_images_group_overrides_its_identitys_wherever_its_name_starts():
    names = ["all/Ada/1.jpg", "all/Ada/2.jpg", "all/Ada/3.jpg", "all/Kim/1.jpg"]
    lines = ["ada,door", "photos/Ada/1.png,lobby", "2.jpg,roof", "Nobody/3.jpg,cellar"]
    assert groups_of(names, lines) == ["lobby", "roof", "door", ""]


NUMBERED = [f"{identity}/{image}.jpg" for identity in (1, 2, 3) for image in (1, 2)]


@pytest.mark.parametrize("line", ["{identity},{group}", "{group};{identity}", ",00{identity},{group}"])
def test_numbered_groups_are_not_taken_for_identities(line):
    lines = [line.format(identity=identity, group=1 + identity % 2) for identity in range(1, 9)]
    assert groups_of(NUMBERED, lines) == ["2", "2", "1", "1", "2", "2"]


def test_an_empty_group_is_no_group():
    assert groups_of(NUMBERED, ["1,door", "2,", "3,#N/A"]) == ["door", "door", "", "", "", ""]


@pytest.mark.parametrize("headings", [[], ["name,group"], ["Our cameras", "Cameras,", "name,group"]])
def test_misspelt_names_are_reported_even_at_the_top(headings):
    path = write("groups.csv", [*headings, "Adda,door", "Kimm,roof", "Ada,door", "Kim,door"])
    notes = read_groups(path, folder_of(["Ada/1.jpg", "Ada/2.jpg", "Kim/1.jpg"])).notes
    assert notes == [
        "2 lines of groups.csv match no identity or image of this benchmark, such as 'Adda,door'."
    ]


def test_commas_in_names_do_not_hide_a_files_semicolons():
    names = ["Example, Ada, Dr/1.jpg", "Example, Ada, Dr/2.jpg", "Sample, Kim/1.jpg"]
    assert groups_of(names, ["Example, Ada, Dr;door", "Sample, Kim;roof"]) == ["door", "door", "roof"]


def test_an_image_name_that_fits_two_images_is_refused():
    with pytest.raises(InputError, match=r"line 2: '1\.jpg' could be Ada/1\.jpg or Kim/1\.jpg"):
        groups_of(["Ada/1.jpg", "Ada/2.jpg", "Kim/1.jpg"], ["Ada,door", "1.jpg,lobby"])
