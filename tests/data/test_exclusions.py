"""Which images stay when a training set excludes an audit's findings."""

from pathlib import Path

import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st

from vmffl import InputError
from vmffl.data.exclusions import without_findings
from vmffl.data.sources import open_source
from vmffl.images.identities import read_people


def make_set(names):
    for name in names:
        write(f"set/{name}", [])  # No image is opened.
    return open_source(Path("set"), aligned=True)


def kept(names, rows, header="kind,name,other,score"):
    return sorted(without_findings(make_set(names), write("findings.csv", [header, *rows])).names())


def test_of_two_spellings_only_the_rows_name_goes():
    names = ["Kim_Lee/1.png", "kim lee/2.png"]
    assert kept(names, ["same_person,kim lee,Kim_Lee,0.8"]) == ["Kim_Lee/1.png"]
    assert len(kept(names, ["same_person,KIM LEE,KIM_LEE,0.8"])) == 1


def test_a_row_in_composed_unicode_finds_only_its_own_decomposed_folder_and_image():
    names = ["Zoe\u0301/e\u0301.jpg", "Zoe\u0301/e\u0301.png", "zoe\u0301/e\u0301.png"]
    assert kept(names, ["same_person,zo\u00e9,Zo\u00e9,0.8"]) == names[:2]
    assert kept(names, ["wrong_label,Zo\u00e9/\u00e9.png,b,0.3"]) == [names[0], names[2]]
    assert kept(names, ["same_person,Zo\u00e9,zo\u00e9,0.8"]) == names[2:]


def test_every_spelling_of_a_leaked_identity_goes():
    assert kept(["Kim_Lee/1.png", "kim lee/2.png", "b/1.png"], ["leak,Kim_Lee,x,0.8"]) == ["b/1.png"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["duplicate,b/1.png,a/1.png,1"], ["a/1.png", "b/2.png"]),
        (["duplicate,b/1.png,a/1.png,1", "same_person,a,b,0.9"], ["b/1.png", "b/2.png"]),
        (["duplicate,b/1.png,a/1.png,1", "wrong_label,a/1.png,b,0.3"], ["b/1.png", "b/2.png"]),
        (["wrong_label,b/1.png,a,0.3", "same_person,a,b,0.9"], ["b/1.png", "b/2.png"]),
        (["duplicate,b/1.png,a/1.png,1", "leak,a,x,0.9"], ["b/2.png"]),
    ],
)
def test_one_copy_stays_unless_it_would_leak(rows, expected):
    assert kept(["a/1.png", "b/1.png", "b/2.png"], rows) == expected


def test_any_duplicate_rows_leave_a_copy_of_every_image():
    names = [f"a/{number}.png" for number in range(6)]
    faces = make_set(names)

    @given(st.lists(st.lists(st.sampled_from(names), min_size=2, max_size=2, unique=True), max_size=8))
    def check(links):
        path = write("findings.csv", ["kind,name,other", *(f"duplicate,{a},{b}" for a, b in links)])
        staying = set(without_findings(faces, path).names())
        assert staying >= set(names) - {name for name, _ in links}
        covered = set(staying)
        for _ in names:
            covered |= {name for link in links if covered & set(link) for name in link}
        assert covered == set(names)

    check()


def test_a_spreadsheets_semicolons_and_decimal_commas():
    names = ["Lee, Kim/Lee, Kim 1.png", "Lee, Kim/Lee, Kim 2.png"]
    rows = [f"wrong_label;{names[1]};Doe, Jo;0,25"]
    assert kept(names, rows, header="kind;name;other;score") == names[:1]


@pytest.mark.parametrize("saved", ["45", "45.0", "0000045"])
def test_a_number_matches_without_its_leading_zeros(saved):
    assert kept(["0000045/1.png", "0000450/1.png"], [f"leak,{saved},x,0.7"]) == ["0000450/1.png"]
    assert read_people(write("list.txt", [saved]), ["0000045", "0000450"]) == {"0000045"}


def test_a_number_that_fits_two_identities_is_refused():
    with pytest.raises(InputError, match=r"list\.txt: '45' could be 0045 or 045"):
        read_people(write("list.txt", ["45"]), ["045", "0045"])


@pytest.mark.parametrize("label", ["#N/A", "#DIV/0!", "n/a", "NULL", "1.23457E+11"])
def test_a_missing_or_rounded_value_in_a_training_list_is_no_identity(label):
    make_set(["a/1.png", "a/2.png"])
    with pytest.raises(InputError, match="line 2"):
        open_source(Path("set"), write("list.txt", ["a/1.png,0", f"a/2.png,{label}"]), aligned=True)


def test_a_word_among_numbered_labels_is_reported(caplog):
    make_set([f"a/{number}.png" for number in range(4)])
    lines = ["a/0.png,0", "a/1.png,1", "a/2.png,\N{FULLWIDTH DIGIT ONE}", "a/3.png,about 1"]
    assert open_source(Path("set"), write("list.txt", lines), aligned=True).labels.tolist() == [0, 1, 1, 2]
    assert "most labels are numbers, but 1 are not, such as 'about 1'" in caplog.text
