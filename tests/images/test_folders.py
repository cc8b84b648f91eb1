"""Which files of a folder are images, and which folders are identities."""

from pathlib import Path

import numpy as np
import pytest
from helpers import pattern, save, tiny_run, write, write_people
from PIL import Image, PngImagePlugin

from vmffl import FaceModel, InputError
from vmffl.align import read_image
from vmffl.data.sources import open_source
from vmffl.embeddings import Embeddings
from vmffl.images.folders import list_images


@pytest.mark.parametrize(
    "folder", ["#recycle", "#snapshot", "@Recycle", "@eaDir", "$RECYCLE.BIN", "__MACOSX"]
)
def test_a_servers_own_folders_are_skipped(folder):
    for name in f"{folder}/Ada/1.jpg", f"Kim/{folder}/1.jpg", "Kim/1.jpg", "#1 fan/1.jpg":
        write(f"set/{name}", [])
    assert list_images(Path("set")) == ["#1 fan/1.jpg", "Kim/1.jpg"]


@pytest.mark.parametrize(
    ("suffix", "kind"), [("HIF", "HEIF"), ("jpf", "JPEG2000"), ("j2k", "JPEG2000"), ("mpo", "MPO")]
)
def test_every_readable_kind_of_image_is_listed(suffix, kind):
    image = Image.fromarray(pattern(0))
    image.save(f"a.{suffix}", kind, **({"save_all": True, "append_images": [image]} if kind == "MPO" else {}))
    (name,) = list_images(Path())
    assert np.abs(read_image(Path(name)) - pattern(0).astype(int)).mean() < 10


def test_a_png_file_with_much_metadata_is_not_damaged():
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("XML:com.adobe.xmp", "history " * 300_000, zip=True)
    Image.fromarray(pattern(0)).save("a.png", pnginfo=metadata)
    np.testing.assert_array_equal(read_image(Path("a.png")), pattern(0))


def test_subfolders_without_images_change_no_identity():
    write("set/Ada/1.jpg", [])
    write("set/Ada/notes/a.txt", [])
    Path("set/Ada/new").mkdir()
    assert open_source(Path("set")).people == ["Ada"]


@pytest.mark.parametrize("splits", [("train", "test"), ("Training_Set", "val"), ("gallery", "probe")])
def test_splits_are_not_identities(cli, trained, splits):
    for number, split in enumerate(splits):
        write_people(f"data/set/{split}", people=2, each=2, first=2 * number)
    options = "--model", trained, "--aligned"
    for command in (
        ["embed", "data", "--output", "g.npz", *options],
        ["gallery", "add", "g.npz", "data", *options],
        ["identify", save("a.png", pattern(0)), "--gallery", "data", *options],
        ["audit", "data", "--output", "f.csv", "--threshold", 0.5, *options],
        ["eval", "folder", "--root", "data", *options],
        tiny_run("data"),
    ):
        assert f"{' and '.join(sorted(splits))} seem to be splits" in cli(*command, code=2).err
    with pytest.raises(InputError, match="seem to be splits"):
        FaceModel.load(trained, "cpu").embed("data", aligned=True)
    # These need no identities.
    cli("cluster", "data", "--output", "c.csv", "--threshold", 0.5, *options)
    assert len(open_source(Path("data"), needs_labels=False)) == 8


@pytest.mark.parametrize(
    "names",
    [
        ["Ada/2019/1.jpg", "Kim/2020/1.jpg"],
        ["Dev/2019/1.jpg", "Val/2020/1.jpg"],
        ["test/1.jpg", "train/1.jpg"],
    ],
)
def test_what_only_resembles_splits_is_read(names):
    for name in names:
        write(f"set/{name}", [])
    assert open_source(Path("set")).people == [name.partition("/")[0] for name in names]


def test_an_unusable_image_is_skipped_in_a_folder_but_not_in_a_list(cli, trained, caplog):
    root = write_people("set", people=2, each=1)
    write("set/p0/damaged.jpg", ["not an image"])
    model = FaceModel.load(trained, "cpu")
    names = model.embed(root, aligned=True).names
    assert "p0/damaged.jpg" in caplog.text
    cli("embed", root, "--model", trained, "--aligned", "--output", "g.npz")
    assert names == Embeddings.load("g.npz").names == ["p0/0.png", "p1/0.png"]
    with pytest.raises(InputError, match=r"damaged\.jpg"):
        model.embed(sorted(root.glob("*/*")), aligned=True)
