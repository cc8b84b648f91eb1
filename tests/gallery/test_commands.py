"""`vmffl gallery`, and names that survive clustering."""

import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from blob_detector import blobs
from helpers import pattern, save, write, write_people

from vmffl import FaceModel, Gallery, register_backbone
from vmffl.backbones import BACKBONES
from vmffl.cli import gallery as commands
from vmffl.embeddings import Embeddings, Threshold

MODEL = "--model", "model.safetensors", "--aligned"


class Pixels(torch.nn.Module):
    """Averages of the pixels, which tell the made-up people apart without any training."""

    def __init__(self, input_shape):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, images):
        cells = torch.nn.functional.adaptive_avg_pool2d(images[:, :1], (7, 6)).flatten(1)
        return self.scale * (cells - cells.mean(1, keepdim=True))


@pytest.fixture(autouse=True)
def _model(many_crops):
    register_backbone("pixels")(Pixels)
    preprocessing = {"template": "112x96", "color": "grey", "mirror": "none"}
    model = FaceModel.from_module(Pixels(None), preprocessing, backbone="pixels")
    threshold = Threshold(value=0.75, score="cosine", pool="mean", origin="made up")
    model.card = model.card.model_copy(update={"threshold": threshold, "cluster_threshold": 0.8})
    model.save("model.safetensors")
    write_people("staff", people=3, each=2)
    yield
    del BACKBONES["pixels"]


@pytest.fixture
def add(cli):
    return lambda *arguments, code=0: cli("gallery", "add", "g.npz", *arguments, *MODEL, code=code)


@pytest.fixture
def listed(cli):
    def faces_by_identity():
        records = json.loads(cli("gallery", "list", "g.npz", "--json").out)
        return {record["identity"]: record["faces"] for record in records}

    return faces_by_identity


def test_the_life_cycle_of_a_gallery(cli, add, listed):
    assert "new identities: p0, p1, p2" in add("staff").out
    assert "enrolled already: 6" in add("staff").out
    add(save("inbox/1.png", pattern(7)), "--identity", "Zoe\u0308")
    add(save("inbox/2.png", pattern(7, 1)), "--identity", "Zo\u00eb")
    add(save("inbox/Kim.png", pattern(8)))
    assert listed() == {"p0": 2, "p1": 2, "p2": 2, "Zo\u00eb": 2, "Kim": 1}

    cli("gallery", "rename", "g.npz", "p0", "Ada")
    assert "--force" in cli("gallery", "rename", "g.npz", "p1", "Ada", code=2).err
    cli("gallery", "rename", "g.npz", "p1", "Ada", "--force")
    assert "inbox/2.png" in cli("gallery", "list", "g.npz", "--images").out
    cli("gallery", "remove", "g.npz", "--image", "inbox/2.png")
    cli("gallery", "remove", "g.npz", "p2", "--image", "p2/0.png")
    assert "no identity 'Kym'" in cli("gallery", "remove", "g.npz", "Ada", "Kym", code=2).err
    assert listed() == {"Ada": 4, "p2": 1, "Zo\u00eb": 1, "Kim": 1}

    assert "--overwrite" in cli("embed", "staff", *MODEL, "--output", "g.npz", code=2).err
    cli("gallery", "remove", "g.npz", *listed())
    assert listed() == {}
    add("staff")
    assert len(listed()) == 3


@pytest.mark.parametrize(
    ("people", "identity", "conflict"),
    [
        ([1], "Bo", "would be 'Bo', but it matches 'p1'"),
        ([1, 1], "Bo", "would be 'Bo', but it matches 'p1'"),
        ([1], "p2", "would be 'p2', but it matches 'p1'"),
        ([9], "p2", "does not match the other faces of 'p2'"),
        ([9, 9, 9], "p2", "does not match the other faces of 'p2'"),
        ([8, 9], "Bo", "does not match the other faces of 'Bo'"),
    ],
)
def test_a_conflict_is_named_and_changes_nothing_unless_it_is_forced(add, listed, people, identity, conflict):
    add("staff")
    before = Path("g.npz").read_bytes()
    images = [save(f"new/{place}.png", pattern(person, 5 + place)) for place, person in enumerate(people)]
    assert f"new/0.png {conflict}" in add(*images, "--identity", identity, code=2).err
    assert Path("g.npz").read_bytes() == before
    add(*images, "--identity", identity, "--force")
    assert sum(listed().values()) == 6 + len(people)


def test_a_calibrated_model_finds_conflicts_without_a_threshold(cli, add, many_crops):
    model = FaceModel.load("model.safetensors")
    model.card = model.card.model_copy(update={"threshold": None})
    model.save("model.safetensors")
    assert "cannot be fully checked" in add("staff").err
    cli("calibrate", many_crops, *MODEL)
    assert "matches 'p1'" in add(save("again.png", pattern(1, 5)), code=2).err
    assert "does not match" in add(save("other.png", pattern(9)), "--identity", "p1", code=2).err


def test_one_persons_folder_is_not_split_into_an_identity_for_each_file(add):
    assert "would be '0', but it matches '1'" in add("staff/p0", code=2).err
    assert not Path("g.npz").exists()


def test_commands_that_edit_one_file_take_turns(listed):
    Gallery(Embeddings([f"{number}/1.jpg" for number in range(8)], np.eye(8)), "cpu").save("g.npz")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: commands.rename(Path("g.npz"), number, f"no. {number}"), "01234567"))
    assert set(listed()) == {f"no. {number}" for number in range(8)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either the images"),
        (["--list", "clusters.csv"], "--root"),
        (["staff", "--identity", " "], "must not be empty"),
    ],
)
def test_mistakes_in_adding(add, arguments, message):
    assert message in add(*arguments, code=2).err


def test_added_faces_are_found_by_the_gallerys_detector(cli, blob_yunet):
    for number in range(2):
        save(f"{number}.png", blobs((240, 300), (150, 120, 56, 1), seed=number))
    adding = "gallery", "add", "g.npz", "--model", "model.safetensors", "--force"
    cli(*adding, "0.png", "--detector", "yunet")
    cli(*adding, "1.png")  # The model's own detector would find no face.
    assert "--detector yunet" in cli(*adding, "1.png", "--detector", "mtcnn", code=2).err


def read_groups(path="clusters.csv"):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return {row["name"]: row["group"] for row in csv.DictReader(file)}


@pytest.mark.parametrize(
    ("separator", "line_end", "start", "number_format"),
    [(",", "\n", "", "{}"), (";", "\r\n", "\ufeffsep=;\r\n", "{},0"), ("\t", "\r", "My friends\r\r", "{}.0")],
)
def test_typed_names_are_enrolled_and_kept_for_new_photographs(
    cli, add, listed, many_crops, separator, line_end, start, number_format
):
    cli("calibrate", many_crops, *MODEL)
    cli("cluster", "staff", *MODEL, "--output", "clusters.csv")
    names = {"p0": "Lovelace, Ada", "p1": "=Zoë; 李"}
    with Path("typed.csv").open("w", encoding="utf-8", newline="") as file:
        file.write(start)
        writer = csv.writer(file, delimiter=separator, lineterminator=line_end, quoting=csv.QUOTE_ALL)
        writer.writerow(["Group", "note", "Name"])
        for image, group in read_groups().items():
            writer.writerow([names.get(image[:2], number_format.format(group)), "a\nnote", image])
        writer.writerow(["", "", ""])
    add("--list", "typed.csv", "--root", "staff")
    add(save("one.png", pattern(50)), "--identity", "1")
    assert listed() == {"Lovelace, Ada": 2, "=Zoë; 李": 2, "1": 1}

    for person in 0, 1, 2, 3:
        for variant in 5, 6:
            save(f"new/{person}-{variant}.png", pattern(person, variant))
    cli("cluster", "new", *MODEL, "--gallery", "g.npz", "--output", "clusters.csv", "--report", "r.html")
    groups = [read_groups()[f"{person}-{variant}.png"] for person in range(4) for variant in (5, 6)]
    assert groups == np.repeat(["Lovelace, Ada", "'=Zoë; 李", "2", "3"], 2).tolist()
    assert "Lovelace, Ada: 2 faces" in Path("r.html").read_text(encoding="utf-8")
    add("--list", "clusters.csv", "--root", "new")
    assert listed() == {"Lovelace, Ada": 4, "=Zoë; 李": 4, "1": 1}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["name,group", "p0/0.png,1"], "no group has a name"),
        (["p0/0.png,Ada"], "expected the columns"),
        (["name,group", "", 'p0/0.png,"Ada', "p0/1.png,Kim"], "line 3: this is not a row"),
        (["name,group", "p0/9.png,Ada"], "line 2: there is no image p0/9.png"),
        (["name,group", "p0/0.png,Lovelace, Ada"], "line 2: there are more cells than headings"),
        (["name,group", "p0/0.png,Ada", "p0/1.png,ada"], "line 3: 'ada' is spelled 'Ada' above"),
        (["name,group", "p0/0.png,Ada", "p0/0.png,Kim"], "line 3: an earlier line gives this face"),
    ],
)
def test_mistakes_in_a_list(add, lines, message):
    assert message in add("--list", write("typed.csv", lines), "--root", "staff", code=2).err


def test_a_listed_box_chooses_its_face_in_a_group_image(cli, blob_yunet):
    save("photos/two.png", blobs((240, 480), (120, 120, 56, 1), (360, 120, 56, 1)))
    model = "--model", "model.safetensors", "--detector", "yunet"
    cli("cluster", "photos", *model, "--face", "all", "--output", "clusters.csv")
    header, *rows = [line.split(",") for line in Path("clusters.csv").read_text().splitlines()]
    right = max(rows, key=lambda row: int(row[2]))
    right[1] = "Ada"
    write("typed.csv", [",".join(row) for row in (header, *rows)])
    cli("gallery", "add", "g.npz", "--list", "typed.csv", "--root", "photos", *model)
    [box] = Embeddings.load("g.npz").boxes
    np.testing.assert_allclose(box, [int(side) for side in right[2:]], atol=0.5)


def test_every_probe_has_a_result_with_its_path_its_status_and_its_number_of_faces(cli, blob_yunet):
    save("a/1.png", blobs((240, 300), (150, 120, 56, 1)))
    save("b/1.png", blobs((240, 480), (120, 120, 56, 1), (360, 120, 56, 1)))
    save("b/2.png", np.zeros((240, 300, 3), np.uint8))
    write("b/3.png", ["This is no image."])
    shutil.copytree("a", "gallery/Ada")
    command = "identify", "--model", "model.safetensors", "--detector", "yunet", "--gallery", "gallery"
    for options, crowd in ([], 1), (["--face", "all"], 2):
        found = json.loads(cli(*command, "a", "b", "--json", *options).out)
        assert [(result["photo"], result["status"], result["faces"]) for result in found] == [
            ("a/1.png", "ok", 1),
            *[("b/1.png", "ok", 2)] * crowd,
            ("b/2.png", "no_face", 0),
            ("b/3.png", "unreadable", 0),
        ]
    assert "b/2.png: no face found" in cli(*command, "b/2.png", code=2).out
