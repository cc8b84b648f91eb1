import csv
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import pattern, photograph, save, write_dated_images
from PIL import Image

from vmffl.align import Aligner, CropSettings, Face
from vmffl.images.folders import Locator


@pytest.fixture
def photos(orl):
    for number, name in enumerate(["=Zoë 李/a.jpg", "b/1.png", "b/1.JPG", "b/2.png"], 1):
        save(f"in/{name}", photograph(orl, number=number))
    save("in/b/wall.png", pattern(0, size=(200, 200)))
    for name in "empty.jpg", ".DS_Store", "._1.png", "Thumbs.db":
        Path("in/b", name).touch()
    return Path("in")


def manifest():
    with Path("out/manifest.csv").open(encoding="utf-8") as file:
        return {row["path"]: row for row in csv.DictReader(file)}


def test_every_photograph_has_a_row_that_reproduces_its_crop(cli, photos):
    assert "4 ok" in cli("align", photos, "out").out
    rows = manifest()
    statuses = {"'=Zoë 李/a.jpg": "ok", "b/1.png": "ok", "b/1.JPG": "ok", "b/2.png": "ok"}
    assert {path: row["status"] for path, row in rows.items()} == statuses | {
        "b/wall.png": "no_face",
        "b/empty.jpg": "unreadable",
    }
    for name in "b/1.png", "b/1.JPG", "b/2.png":
        points = np.array([[float(rows[name][f"{axis}{n}"]) for axis in "xy"] for n in range(1, 6)])
        (crop,) = Aligner(CropSettings()).crops([Face(name, photos / name, landmarks=points)])
        np.testing.assert_array_equal(Image.open(Locator(Path("out")).find(name)), crop.pixels[..., 0])
    assert not Path("out/b/wall.png").exists()


def test_it_picks_up_where_it_stopped_and_redoes_changed_files(cli, photos):
    cli("align", photos, "out")
    whole = Path("out/manifest.csv").read_bytes()
    kept = Path("out/=Zoë 李/a.png").stat().st_mtime_ns
    Path("out/manifest.csv").write_bytes(whole[: whole.index(b"b/2.png") + 30])  # as a killed job leaves it
    cli("align", photos, "out")
    assert Path("out/manifest.csv").read_bytes() == whole
    assert Path("out/=Zoë 李/a.png").stat().st_mtime_ns == kept
    save("in/b/2.png", pattern(1, size=(200, 200)))
    cli("align", photos, "out")
    assert manifest()["b/2.png"]["status"] == "no_face"
    assert not Path("out/b/2.png").exists()


def test_images_with_the_same_size_and_date_are_told_apart(cli):
    write_dated_images("in")
    cli("align", "in", "out", "--aligned")
    Path("in/p0/0.bmp").rename("spare")
    Path("in/p1/0.bmp").rename("in/p0/0.bmp")
    Path("spare").rename("in/p1/0.bmp")
    cli("align", "in", "out", "--aligned")
    np.testing.assert_array_equal(Image.open("out/p0/0.png"), pattern(1)[..., 0])


def test_a_copy_of_the_images_keeps_its_crops_and_a_renamed_folder_is_recognised(cli):
    write_dated_images("in")
    cli("align", "in", "out", "--aligned")
    dates = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*.png")}
    shutil.copytree("in", "copy")
    cli("align", "copy", "out", "--aligned")
    assert {path: path.stat().st_mtime_ns for path in Path("out").rglob("*.png")} == dates
    for path in list(Path("copy").rglob("*.bmp")):
        path.rename(path.with_stem(f"new{path.stem}"))
    assert "Removed the crops of 4 images" in cli("align", "copy", "out", "--aligned").err


def test_refusals(cli, photos, crops):
    assert "lies inside" in cli("align", photos, photos / "out", code=2).err
    assert "did not write" in cli("align", photos, crops, code=2).err
    assert "size of aligned crops" in cli("align", crops, "out", code=2).err
    assert "no such folder" in cli("align", "nowhere", "out", code=2).err
    cli("align", photos, "out")
    assert "use another folder" in cli("align", photos, "out", "--face", "largest", code=2).err


def test_crops_follow_their_photographs_and_nothing_else_is_removed(cli, photos):
    cli("align", photos, "out")
    save("out/b/mine.png", pattern(0))
    Path("in/b/2.png").rename(f"in/=Zoë 李/{'顔' * 83}é.png")
    Path("in/b/wall.png").unlink()
    Path("in/b/1.JPG").unlink()
    assert "Removed the crops of 3 images" in cli("align", photos, "out").err
    found = sorted(path.relative_to("out").as_posix()[:9] for path in Path("out").rglob("*.png"))
    assert found == ["=Zoë 李/a.", "=Zoë 李/顔顔", "b/1.png", "b/mine.pn"]
    save("others/c/1.png", pattern(1, size=(200, 200)))
    assert "crops of other images" in cli("align", "others", "out", code=2).err


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_earlier_releases_folder_is_searched_again_and_only_wrong_crops_are_rewritten(
    cli, photos, version
):
    cli("align", photos, "out")
    Path("out/.alignment.json").write_text(json.dumps({"version": version, "crop": {"template": "112x96"}}))
    wrong = Path("out/b/2.png")
    right_bytes = wrong.read_bytes()
    save(wrong, pattern(0))
    right = Path("out/b/1.png.png")
    os.utime(right, (0, 0))
    # The earlier search missed this photograph's face.
    missed = Path("out/b/1.JPG.png").rename("out/.no-face/b/1.JPG.png")
    text = Path("out/manifest.csv").read_text(encoding="utf-8").replace("b/1.JPG,ok", "b/1.JPG,no_face")
    Path("out/manifest.csv").write_text(text.replace("b/1.JPG.png", ".no-face/b/1.JPG.png"), encoding="utf-8")
    cli("align", photos, "out")
    assert wrong.read_bytes() == right_bytes
    assert right.stat().st_mtime == 0
    assert manifest()["b/1.JPG"]["crop"] == "b/1.JPG.png"
    assert not missed.exists()


def test_the_size_and_date_that_an_earlier_release_recorded_are_not_trusted(cli):
    write_dated_images("in")
    cli("align", "in", "out", "--aligned")
    text = Path("out/manifest.csv").read_text()
    Path("out/manifest.csv").write_text(re.sub(r"\d+:(\d+):(\d+):\d+", r"\1 bytes at \2", text))
    shutil.copy2("in/p1/0.bmp", "in/p0/0.bmp")
    cli("align", "in", "out", "--aligned")
    np.testing.assert_array_equal(Image.open("out/p0/0.png"), pattern(1)[..., 0])
