import os
import struct
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
from helpers import pattern, save, write, write_people
from hypothesis import given
from hypothesis import strategies as st
from layouts import MAGIC, write_recordio

from vmffl.align import CropSettings
from vmffl.data.crops import CachedCrops, DecodedCrops
from vmffl.data.datasets import open_dataset
from vmffl.data.recordio import RecordFile
from vmffl.data.sources import open_source
from vmffl.errors import InputError
from vmffl.images.identities import read_people
from vmffl.images.reading import encode_png, read_image


def described(faces):
    return [(face.name, faces.people[label]) for face, label in zip(faces, faces.labels, strict=True)]


def cached(faces):
    return CachedCrops(faces, CropSettings())


@pytest.mark.parametrize(
    "text",
    [
        "a b/1.png 7\nc/1.png 3\n",
        "\ufeffa b\\1.png\t7\r\n\r\nc\\1.png\t3",
        "My list 2024\npath;label\na b/1.png;7;\n;;\nc/1.png;3;\n",
        '"a b/1.png", 007\n"c/1.png", 3\n',
        "a b/1.png   7  \nc/1.png,c\n",
        "0\t7.000000\ta b/1.png\n1\t3.000000\tc/1.png\n",
        "a b/1.png 7.0\nc/1.png 3.0\n",
    ],
)
def test_lists_as_people_save_them(text):
    for name in "a b/1.png", "c/1.png":
        save(name, pattern(0))
    Path("list.txt").write_bytes(text.encode())
    assert described(open_source(Path(), Path("list.txt"))) == [("a b/1.png", "a b"), ("c/1.png", "c")]


@pytest.mark.parametrize(
    ("lines", "number"), [(["a/1.png 0", "", "a/2.png"], 3), (["a/1.png", "a/2.png 0"], 1)]
)
def test_a_broken_line_is_named(lines, number):
    with pytest.raises(InputError, match=f"list.txt, line {number}: expected 'path label'"):
        open_source(Path(), write("list.txt", lines))


def test_a_missing_file_is_named():
    with pytest.raises(InputError, match=r"gone\.png: no such file"):
        list(open_source(Path(), write("list.txt", ["gone.png 0"])).stamps())


def test_a_wrapping_folder_and_a_link_loop():
    write_people("download/inner", people=2, each=1)
    Path("download/inner/p0/loop").symlink_to("..")
    assert described(open_source(Path("download"))) == [("p0/0.png", "p0"), ("p1/0.png", "p1")]


def test_people_files():
    known = ["Ann_Lee", "Bo", "2", "0045"]
    assert read_people(write("lfw.txt", ["2", "Ann_Lee\t4", "Bo\t1"]), known) == {"ann_lee", "bo"}
    assert read_people(write("typed.txt", ["Who to drop", "ann lee", "0045", "2"]), known) == {
        "ann_lee",
        "0045",
        "2",
    }


@pytest.mark.parametrize("form", ["header_last", "header_first", "no_header"])
@pytest.mark.parametrize("array_labels", [False, True])
def test_recordio_forms(form, array_labels):
    images = [encode_png(pattern(number, size=(112, 112))) for number in range(4)]
    faces = open_source(write_recordio("set", images, [5, 5, 9, 2], form, array_labels))
    np.testing.assert_array_equal([face.source for face in faces], [read_image(image) for image in images])
    assert [person for _, person in described(faces)] == ["5", "5", "9", "2"]
    expected = np.stack([pattern(number, size=(112, 112))[1:, 9:105, :1] for number in range(4)])
    for crops in cached(faces), DecodedCrops(faces, CropSettings()):
        np.testing.assert_array_equal(crops.take(np.array([3, 0]))[:, :-1], expected[[3, 0]])


@given(st.lists(st.sampled_from([MAGIC, b"a", b"bcde"]), min_size=1, max_size=8).map(b"".join))
def test_a_record_split_at_the_magic_is_rejoined(tmp_path_factory, payload):
    folder = write_recordio(tmp_path_factory.mktemp("rec"), [payload, b"next"], [1, 2], "no_header")
    records = RecordFile(folder / "train.rec")
    assert records.record(0).labels == (1.0,)
    assert records.record(0).image == payload
    assert records.labels.tolist() == [1, 2]


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: struct.pack("<I", 1) + data[4:]])
def test_a_damaged_recordio_file_is_named(damage):
    path = write_recordio("set", [b"x" * 40] * 3, [0, 1, 2], "no_header") / "train.rec"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"train\.rec: no complete record"):
        open_source(path)


def test_without_the_cache_a_damaged_record_is_replaced_by_its_neighbour():
    images = [encode_png(pattern(number)) for number in range(3)]
    path = write_recordio("set", images, [0, 0, 0]) / "train.rec"
    data = path.read_bytes()
    second = data.index(MAGIC, 1)
    path.write_bytes(data[:second] + bytes(len(MAGIC)) + data[second + len(MAGIC) :])
    (crop,) = DecodedCrops(open_source(path), CropSettings()).take(np.array([1]))
    np.testing.assert_array_equal(crop, pattern(2)[..., :1])


@pytest.mark.parametrize("mark", ",.")
def test_a_thousands_separator_does_not_merge_two_labels(mark):
    lines = ["a.png;1", f"b.png;1{mark}0", "c.png;2", f"d.png;1{mark}000"]
    assert open_source(Path(), write("list.txt", lines)).labels.tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("classes", "identities"),
    [(["a", "b"], ["a", "b"]), (2, ["0", "1"]), (None, ["0", "1"]), ({"a", "b"}, ["0", "1"])],
)
def test_a_datasets_classes_name_its_identities_only_if_labels_index_them(classes, identities):
    dataset = UserList([(pattern(0), 0), (pattern(1), 1)])
    dataset.classes = classes
    assert open_dataset(dataset).people == identities


def test_the_cache_resumes_and_is_never_stale(monkeypatch):
    monkeypatch.setenv("VMFFL_CACHE", "cache")
    for number in range(4):
        save(f"photos/p{number}/0.bmp", pattern(number))
    faces = open_source(Path("photos"), aligned=True)
    everything = np.arange(4)
    before = cached(faces).take(everything)
    os.truncate(next(Path("cache").rglob("*.records")), 20_000)
    np.testing.assert_array_equal(cached(faces).take(everything), before)

    status = Path("photos/p1/0.bmp").stat()
    # The same size and date.
    os.utime(save("photos/p1/0.bmp", pattern(9)), ns=(status.st_atime_ns, status.st_mtime_ns))
    np.testing.assert_array_equal(cached(faces).take(everything)[1], pattern(9)[..., :1])


@pytest.mark.parametrize("form", ["header_last", "header_first", "no_header"])
@pytest.mark.parametrize("lost", [1, 4])
@pytest.mark.parametrize("by_key", [False, True])
def test_an_index_that_is_cut_short_is_refused(form, lost, by_key):
    index = write_recordio("set", [b"x" * 40] * 6, [0, 0, 1, 1, 2, 2], form) / "train.idx"
    lines = index.read_text().splitlines()
    if by_key:
        lines.sort(key=lambda line: int(line.split()[0]))
    write(index, lines[:-lost])
    with pytest.raises(InputError, match=r"train\.idx is truncated"):
        open_source(Path("set"))


@pytest.mark.parametrize("count", [6, 7, 8, 9])
def test_keys_past_float32s_whole_numbers_lose_no_image(count):
    labels = [0, 0, 1, 1, 1, 2, 3, 3, 4][:count]
    faces = open_source(write_recordio("set", [b"x"] * count, labels, first_key=2**24 - 3))
    assert faces.labels.tolist() == labels


def test_a_listed_crop_without_a_face_is_found_above_a_wrapper_folder():
    save("crops/set/a/1.png", pattern(0))
    save("crops/.no-face/set/a/2.png", pattern(0))
    faces = open_source(Path("crops/set"), write("list.txt", ["a/1.jpg 0", "a/2.jpg 0"]), aligned=True)
    assert cached(faces).usable.tolist() == [True, False]
