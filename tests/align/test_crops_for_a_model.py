from pathlib import Path

import numpy as np
import pytest
from helpers import pattern, photograph, save
from PIL import Image

from vmffl import FaceModel
from vmffl.align import CropSettings, Face, Status
from vmffl.align.yunet import YuNet
from vmffl.data.crops import CachedCrops, DecodedCrops
from vmffl.data.sources import open_source

ARCFACE = CropSettings(template="arcface", color="rgb")
WARNING = "made for another model"


def coloured(width):
    return pattern(0, size=(112, width)) // np.array([1, 2, 3], np.uint8)


def grey(width):
    return pattern(0, size=(112, width))


def test_align_makes_the_crops_that_a_model_makes_of_photographs(cli, stand_in, orl):
    path = save("in/a/1.png", photograph(orl) // np.array([1, 1, 2], np.uint8))
    cli("align", "in", "out", "--model", "sface", "--detector", "mtcnn")
    model = FaceModel.load("sface", detector="mtcnn")
    assert np.asarray(Image.open("out/a/1.png")).shape == (112, 112, 3)
    np.testing.assert_array_equal(model.embed("out/a/1.png", aligned=True), model.embed(path))


@pytest.mark.parametrize("flags", [["--model", "sface", "--color", "grey"], ["--preprocessing", "arcface"]])
def test_align_refuses_flags_that_could_have_no_effect(cli, flags):
    assert "--model" in cli("align", "in", "out", *flags, code=2).err


@pytest.mark.parametrize(
    ("images", "settings", "count"),
    [
        ([grey(96)], ARCFACE, 1),
        ([grey(112)], ARCFACE, 1),
        ([coloured(112), coloured(96)], ARCFACE, 1),
        ([grey(112), coloured(112)], ARCFACE, 0),
        ([grey(96)], CropSettings(), 0),
        ([coloured(112)], CropSettings(), 0),
    ],
)
@pytest.mark.parametrize("kind", [CachedCrops, DecodedCrops])
def test_crops_that_lack_width_or_colour_get_a_warning(caplog, kind, images, settings, count):
    for number, image in enumerate(images):
        save(f"in/a/{number}.png", image)
    for _ in range(2):  # The second time, the crops are in the cache.
        caplog.clear()
        kind(open_source(Path("in"), aligned=True), settings)
        assert caplog.text.count(WARNING) == count


def test_verify_warns_once_about_another_models_crops(cli, stand_in):
    path = save("a.png", grey(96))
    assert cli("verify", "--model", "sface", "--aligned", path, path).err.count(WARNING) == 1


@pytest.fixture
def searches(monkeypatch):
    """YuNet's file is yunet.onnx, and it finds nothing. The list gains an item at each search."""
    calls = []

    def detect(self, images, smallest):
        calls.append(smallest)
        return [[] for _ in images]

    for module in "yunet", "aligner":
        monkeypatch.setattr(f"vmffl.align.{module}.published_file", lambda name: Path(f"{name}.onnx"))
    monkeypatch.setattr(YuNet, "detect", detect)
    return calls


@pytest.mark.parametrize(("second_file", "is_searched_again"), [("float", False), ("quantized", True)])
@pytest.mark.parametrize("store", ["cache", "folder"])
def test_crops_are_kept_only_for_the_same_yunet_file(cli, searches, store, second_file, is_searched_again):
    path = save("in/a.png", pattern(0, size=(150, 150)))
    for contents in "float", second_file:
        Path("yunet.onnx").write_text(contents)
        searches.clear()
        if store == "cache":
            CachedCrops([Face("a", path)], CropSettings(detector="yunet"))
        else:
            cli("align", "in", "out", "--detector", "yunet")
    assert bool(searches) == is_searched_again


def test_aligned_crops_need_no_yunet_file(searches):
    faces = [Face("a", grey(96), aligned_as=Status.ALIGNED)]
    assert CachedCrops(faces, CropSettings(detector="yunet")).usable.all()
