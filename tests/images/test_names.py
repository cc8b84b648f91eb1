"""The one rule that matches a name to an image."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmffl import InputError
from vmffl.images.folders import Locator
from vmffl.images.names import NameIndex

WORDS = st.text("abcé17 _", min_size=1, max_size=3)
STEMS = st.lists(st.lists(WORDS, min_size=1, max_size=3).map("/".join), min_size=1, max_size=8, unique=True)
RESPELLINGS = {
    "extension": lambda name: name.removesuffix(".jpg") + ".png",
    "no extension": lambda name: name.removesuffix(".jpg"),
    "letter case": str.upper,
    "accents": lambda name: unicodedata.normalize("NFD", name),
    "slashes": lambda name: name.replace("/", "\\"),
    "current folder": lambda name: f"./{name}",
}


@pytest.mark.parametrize("respell", RESPELLINGS.values(), ids=RESPELLINGS)
@given(stems=STEMS)
def test_every_image_is_found_under_another_spelling(respell, stems):
    names = [f"{stem}.jpg" for stem in stems]
    index = NameIndex(names)
    assert [index.find(respell(name), "list") for name in names] == names


@given(stems=STEMS, wanted=st.lists(WORDS, min_size=1, max_size=3))
def test_with_any_start_one_path_must_be_the_end_of_the_other(stems, wanted):
    paths = [stem.split("/") for stem in stems]
    shorter = [path for path in paths if wanted[-len(path) :] == path]
    longer = [path for path in paths if path[-len(wanted) :] == wanted]
    expected = [max(shorter, key=len)] if shorter else longer
    found = NameIndex(f"{stem}.jpg" for stem in stems).matches("/".join(wanted) + ".png", any_start=True)
    assert found == ["/".join(path) + ".jpg" for path in expected]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["ada/1.png", "ada/1.jpg"], "ada/1.jpg"),
        (["Ada/1.png", "Ada/1.jpg"], "Ada/1.jpg"),
        (["ada/1.png.png", "ada/1.jpg.png", "ada/1.bmp"], "ada/1.jpg.png"),
        (["ada/10.jpg", "ada/1.txt", "grace/1.jpg", "1.jpg", "old/ada/1.jpg"], None),
    ],
)
def test_the_closest_name_wins(names, expected):
    assert NameIndex(names).find("ada/1.jpg", "list") == expected


def test_a_tie_is_an_error_that_gives_the_choices():
    with pytest.raises(InputError, match=r"list: '1\.jpg' could be 1\.png or 1\.bmp"):
        NameIndex(["1.png", "1.bmp"]).find("1.jpg", "list")


def test_the_folder_before_a_name_is_the_shallowest():
    index = NameIndex(["backup/lfw/Ada/1.png", "lfw/Ada/1.png", "Grace/1.png", "a/Kim/1.png", "b/Kim/1.png"])
    assert index.folder_before("ada/1.jpg", "list") == "lfw/"
    assert index.folder_before("grace/1.jpg", "list") == ""
    assert index.folder_before("da/1.jpg", "list") is None
    with pytest.raises(InputError, match=r"could be a/Kim/1\.png or b/Kim/1\.png"):
        index.folder_before("Kim/1.jpg", "list")


def test_files_on_disk_follow_the_same_rule(tmp_path):
    (tmp_path / "Ada").mkdir()
    for name in "1.png", "2.png", "2.bmp":
        (tmp_path / "Ada" / name).touch()
    locator = Locator(tmp_path)
    assert locator.find("ADA/1.jpg").samefile(tmp_path / "Ada/1.png")
    assert locator.find("Ada/3.jpg") is None
    with pytest.raises(InputError, match=r"could be 2\.bmp or 2\.png"):
        locator.find("Ada/2.jpg")
