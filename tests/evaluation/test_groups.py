"""Which group each face gets, and the error rates of the groups."""

from itertools import combinations
from pathlib import Path

import pytest
from helpers import read_json, write

from vmffl import InputError
from vmffl.benchmarks import Location, folder
from vmffl.evaluation.groups import read_groups

NUMBERED = [f"{identity}/{image}.jpg" for identity in (1, 2, 3) for image in (1, 2)]


def folder_of(names):
    return folder.read(Location(names=names))


def groups_of(names, lines):
    return read_groups(write("groups.csv", lines), folder_of(names)).of_templates.tolist()


def test_an_identitys_number_is_not_taken_for_an_images():
    assert groups_of(["1/1.jpg", "1/2.jpg", "2/1.jpg"], ["1,door", "2,lobby"]) == ["door", "door", "lobby"]


def test_an_images_group_overrides_its_identitys_wherever_its_name_starts():
    names = ["all/Ada/1.jpg", "all/Ada/2.jpg", "all/Ada/3.jpg", "all/Kim/1.jpg"]
    lines = ["ada,door", "photos/Ada/1.png,lobby", "2.jpg,roof", "Nobody/3.jpg,cellar"]
    assert groups_of(names, lines) == ["lobby", "roof", "door", ""]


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


@pytest.mark.parametrize(
    "benchmark", [["folder"], ["pairs", "--protocol", "pairs.csv"]], ids=lambda words: words[0]
)
def test_groups_are_counted_at_the_shared_threshold(cli, files, benchmark):
    lines = [
        "Cameras",
        "name;camera",
        *(f"P{person};{'old' if person < 40 else 'New'}" for person in range(59)),
        "p59/0.png;new",
        "nobody;new",
    ]
    out = cli(
        "eval",
        *benchmark,
        "--embeddings",
        "good.npz",
        "--groups",
        write("g.csv", lines),
        "--json",
        "out.json",
    ).out
    figures = read_json("out.json")
    rows = {name: row for row, name in enumerate(files.names)}
    old = {name for name in files.names if int(Path(name).parent.name.removeprefix("p")) < 40}
    listed = [line.split(",")[:2] for line in Path("pairs.csv").read_text().split()]
    pairs = listed if benchmark[0] == "pairs" else combinations(files.names, 2)
    inside = [(a, b) for a, b in pairs if a in old and b in old]
    outcomes = [
        (
            Path(a).parent == Path(b).parent,
            files.embeddings[rows[a]] @ files.embeddings[rows[b]] >= figures["threshold"],
        )
        for a, b in inside
    ]
    for key, same in ("false_match", False), ("false_non_match", True):
        rate = figures["groups"]["old"][key]
        assert rate["errors"] == outcomes.count((same, not same))
        assert rate["pairs"] == sum(is_same == same for is_same, _ in outcomes)
        assert rate["low"] < rate["rate"] < rate["high"]
    assert list(figures["groups"]) == ["New", "old"]
    assert figures["groups"]["New"]["too_small"]
    assert not figures["groups"]["old"]["too_small"]
    assert all(
        text in out
        for text in (
            "too small to judge",
            "1 lines of g.csv match no identity or image",
            "4 of 210 faces have no group",
        )
    )
