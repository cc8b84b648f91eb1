"""Every kind of table, as spreadsheets, pandas and R save it."""

import csv
import io
import os
from pathlib import Path

import pytest
from helpers import write
from hypothesis import given
from hypothesis import strategies as st

from vmffl import InputError
from vmffl.benchmarks import READERS, Location
from vmffl.data.exclusions import is_findings, without_findings
from vmffl.data.sources import open_source
from vmffl.evaluation.groups import read_groups
from vmffl.evaluation.quality import read_qualities
from vmffl.files.lists import read_table
from vmffl.files.tables import write_csv
from vmffl.images.identities import read_people

PEOPLE = ["Ann", "Lee, Kim", "Zoë B", "0045"]
NAMES = [f"{person}/{number}.jpg" for person in PEOPLE for number in (1, 2)]
FOLDER = READERS["folder"](Location(names=NAMES))


def labels_of(path):
    faces = open_source(Path(), path)
    return dict(zip(faces.names(), faces.labels.tolist(), strict=True))


def pairs_of(path):
    benchmark = READERS["pairs"](Location(protocol=path, names=NAMES))
    names = [face.name for face in benchmark.faces]
    return [
        [names[left], names[right], same, number]
        for number, fold in enumerate(benchmark.folds, 1)
        for left, right, same in zip(fold.left, fold.right, fold.same, strict=True)
    ]


def groups_of(path):
    return read_groups(path, FOLDER).of_templates.tolist()[::2]


def qualities_of(path):
    return {
        method: str(values.tolist()) for method, values in read_qualities(path, FOLDER).of_templates.items()
    }


def kept_by(path, names=NAMES):
    for name in names:
        write(f"set/{name}", [])
    assert is_findings(path)
    return sorted(without_findings(open_source(Path("set")), path).names())


PAIRS = [[NAMES[row], NAMES[row + 1], row % 2 == 0, 1 + row // 2] for row in range(4)]
SCORES = [None, 0.5, 1250, -2, 1e-05, 3.25, 7, 8]
# Each has a reader, a header, rows, and the right result.
TABLES = {
    "training list": (
        labels_of,
        ["path", "label", "comment"],
        [
            [name, [1, 1000, 100000, 7][row // 2], "dark; blurred" if row == 3 else None]
            for row, name in enumerate(NAMES)
        ],
        {name: row // 2 for row, name in enumerate(NAMES)},
    ),
    "pairs": (pairs_of, ["first", "second", "same", "fold"], PAIRS, PAIRS),
    "groups": (
        groups_of,
        ["name", "camera"],
        list(zip(PEOPLE, ["door, left", None, "Côte 2", "door, left"], strict=True)),
        ["door, left", "", "Côte 2", "door, left"],
    ),
    "numbered groups": (
        groups_of,
        ["who", "band"],
        list(zip(PEOPLE, [1, None, 2, 1], strict=True)),
        ["1", "", "2", "1"],
    ),
    "quality": (
        qualities_of,
        ["name", "sharp"],
        list(zip(NAMES, SCORES, strict=True)),
        {"sharp": "[nan, 0.5, 1250.0, -2.0, 1e-05, 3.25, 7.0, 8.0]"},
    ),
    "findings": (
        kept_by,
        ["kind", "name", "other", "score"],
        [
            ["wrong_label", NAMES[2], "Ann", 0.5],
            ["same_person", "0045", "Ann", 0.75],
            ["leak", "Zoë B", "x", 1],
        ],
        [*NAMES[:2], NAMES[3]],
    ),
    "identities": (
        lambda path: read_people(path, [*PEOPLE, "1", "2"]),
        ["name", "images"],
        [["Lee, Kim", 1], ["Zoë B", 2], ["0045", 2]],
        {"lee,_kim", "zoë_b", "0045"},
    ),
}


def as_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def by_pandas(header, rows):
    return [["", *header], *([2 * number, *row] for number, row in enumerate(rows))]


def by_r(header, rows, separator, decimal=".", corner=('""',)):
    def cell(value):
        if isinstance(value, str):
            return f'"{value}"'
        return "NA" if value is None else str(value).upper().replace("100000", "1e+05").replace(".", decimal)

    lines = [[*corner, *map(cell, header)], *(map(cell, [str(n), *row]) for n, row in enumerate(rows, 1))]
    return "".join(separator.join(line) + "\n" for line in lines)


def by_spreadsheet(header, rows):
    with_commas = [
        [str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in row] for row in rows
    ]
    padded = [[*row, "", ""] for row in [["Exported, 2024", *[""] * len(header[1:])], header, *with_commas]]
    return "\ufeff" + as_csv([*padded, [""] * len(padded[0])], delimiter=";")


FORMS = {
    "plain": lambda header, rows: as_csv([header, *rows]),
    "tabs and capitals": lambda header, rows: as_csv(
        [[header[0].upper(), *header[1:]], *rows], delimiter="\t"
    ),
    "all quoted": lambda header, rows: as_csv([header, *rows], quoting=csv.QUOTE_ALL, lineterminator="\r"),
    "spreadsheet": by_spreadsheet,
    "to_csv": lambda header, rows: as_csv(by_pandas(header, rows)),
    "to_csv twice": lambda header, rows: as_csv(
        by_pandas(["Unnamed: 0", *header], by_pandas(header, rows)[1:])
    ),
    "write.csv": lambda header, rows: by_r(header, rows, ","),
    "write.csv2": lambda header, rows: by_r(header, rows, ";", decimal=","),
    "write.table": lambda header, rows: by_r(header, rows, " ", corner=()),
    "write.table with tabs": lambda header, rows: by_r(header, rows, "\t", corner=()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("table", TABLES)
def test_every_table_in_every_form(table, form):
    read, header, rows, expected = TABLES[table]
    Path("table.csv").write_bytes(FORMS[form](header, rows).encode())
    assert read(Path("table.csv")) == expected


@pytest.mark.parametrize(
    ("read", "lines", "message"),
    [
        (labels_of, ["path,label,comment", "a.jpg,1,", "b.jpg,,blurred"], "line 3: expected 'path label'"),
        (labels_of, ["a.jpg\t1", "b.jpg\t2", "c.jpg\t\tblurred"], "line 3: there are more cells"),
        (labels_of, ["path label comment", "a.jpg 1 dark", "b.jpg  blurred"], "line 3: expected 3 cells"),
        (labels_of, ["a.jpg,Ann,", "b.jpg,,blurred"], "the label could be in column 2 or column 3"),
        (labels_of, [",path", "0,a.jpg", "1,b.jpg"], "line 2: expected 'path label'"),
        (labels_of, ["path,label", "a/1.jpg,Ann", "b/1.jpg,NA"], "line 3: expected 'path label'"),
        (labels_of, ["path,label,note", 'a.jpg,1,"dark', "b.jpg,2,"], "line 2: this is not a row"),
        (
            groups_of,
            ["name,camera,note", "Ann,,left", "0045,door,"],
            r"column 2 \(camera\) or column 3 \(note\)",
        ),
        (kept_by, ["kind,other,score", "same_person,Ann,0.7"], "need the columns `kind` and `name`"),
        (kept_by, ["name,other,score", "0045,Ann,0.7"], "need the columns `kind` and `name`"),
        (kept_by, ["same_person,Ann,0.7"], "need the columns `kind` and `name`"),
        (kept_by, ["kind,name,other", "same_person,,Ann"], "line 2: expected a kind"),
    ],
)
def test_a_cell_never_comes_from_another_column(read, lines, message):
    with pytest.raises(InputError, match=message):
        read(write("table.csv", lines))


def test_a_named_group_column_may_have_others_beside_it():
    assert groups_of(write("g.csv", ["note,group,name", "left,,Ann", ",door,0045"])) == ["", "", "", "door"]


def test_numbered_names_are_not_taken_for_row_numbers_or_headings():
    benchmark = READERS["folder"](Location(names=["0/a.jpg", "0/b.jpg", "7/c.jpg"]))
    path = write("g.csv", ["name,group", "0,door,", "7,roof,"])
    assert read_groups(path, benchmark).of_templates.tolist() == ["door", "door", "roof"]
    assert read_people(write("p.csv", [",who", "0,7"]), ["0", "7"]) == {"7"}
    assert read_people(write("p.csv", ["45,", "46,left", "47,"]), ["45", "46", "47"]) == {"45", "46", "47"}
    table = read_table(write("q.csv", ["name,sharp", "0,1"]), lambda cells: False, ["name"])
    assert table.headings == ["name", "sharp"]


def test_a_comment_is_not_a_fold():
    rows = [[first, second, same, "dark" if fold == 1 else "good"] for first, second, same, fold in PAIRS]
    assert {fold for *_, fold in pairs_of(write("pairs.csv", [as_csv(rows)]))} == {1}


def test_an_empty_cell_in_a_benchmarks_list_is_not_skipped():
    path = write("pairs.txt", ["1\t1", "Ann\t1\t\t2", "Ann\t1\tBo\t1"])
    with pytest.raises(InputError, match="line 2: expected"):
        READERS["lfw"](Location(protocol=path, names=NAMES))


@pytest.mark.parametrize("other", ["Co\u0302te Nord", "C\u00f4te\u00a0Nord", "C\u00f4te  Nord"])
def test_one_label_however_it_is_encoded(other):
    assert labels_of(write("l.csv", ["a.jpg,C\u00f4te Nord", f"b.jpg,{other}"])) == {"a.jpg": 0, "b.jpg": 0}
    assert set(groups_of(write("g.csv", ["Ann,C\u00f4te Nord", f"0045,{other}"]))) == {"C\u00f4te Nord", ""}


def test_na_can_be_a_name():
    assert groups_of(write("g.csv", ["Ann,NA", "0045,EU"])) == ["NA", "", "", "EU"]
    assert open_source(Path(), write("l.csv", ["NA/1.jpg,NA", "Li/1.jpg,Li"])).people == ["NA", "Li"]


AWKWARD = st.text(st.sampled_from([*"a1é,;\t \n\r\"'=-@\u00a0", os.fsdecode(b"\xe9")]), max_size=6)


@given(st.lists(st.tuples(AWKWARD, AWKWARD), min_size=1, max_size=4))
def test_whatever_is_written_is_read_back(tmp_path_factory, pairs):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    rows = [["leak", *pair] for pair in pairs]
    write_csv(path, ["kind", "name", "other"], rows)
    table = read_table(path, lambda cells: "leak" in cells, ["kind"])
    assert [row.cells for row in table.rows] == rows


def test_findings_tell_a_folder_from_its_twin_with_a_space():
    write_csv(Path("f.csv"), ["kind", "name", "other"], [["same_person", "Ann ", "Ann"]])
    assert kept_by(Path("f.csv"), ["Ann/1.jpg", "Ann /1.jpg"]) == ["Ann/1.jpg"]
