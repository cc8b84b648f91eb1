"""Which embedding each of a benchmark's faces gets."""

import numpy as np
import pytest

from vmffl import InputError
from vmffl.benchmarks import Benchmark, Face, Location, folder
from vmffl.embeddings import Embeddings
from vmffl.evaluation.faces import in_order_of, rows_for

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
