"""Embeddings, galleries and thresholds record the detector and the crop settings."""

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from blob_detector import blobs
from helpers import made_up_faces, save

from vmffl import FaceModel, Gallery, InputError
from vmffl.embeddings import Cropping, Embeddings

MTCNN = Cropping(template="112x96", size=(112, 96), color="grey", face="central", detector="mtcnn")
YUNET = MTCNN.model_copy(update={"detector": "yunet"})
FACES = made_up_faces([2, 2, 2], 8)
WARNING = "cropped differently"


def cropped(cropping):
    return replace(FACES, cropping=cropping)


@pytest.fixture
def photographs(blob_yunet):
    """Images in which only the stand-in for YuNet finds a face."""
    for number in range(6):
        save(f"photos/p{number // 2}/{number}.png", blobs((240, 300), (150, 120, 56, 1), seed=number))
    return Path("photos")


@pytest.mark.parametrize(
    ("probes", "difference"),
    [
        (MTCNN.model_copy(update={"template": "resize", "detector": None}), "the template is 112x96"),
        (MTCNN.model_copy(update={"face": "all"}), None),
        (MTCNN.model_copy(update={"detector": None}), None),
        (MTCNN, None),
        (None, None),
    ],
)
def test_a_search_warns_only_of_a_known_difference(caplog, probes, difference):
    Gallery(cropped(MTCNN), "cpu").save("gallery.npz")
    Gallery.load("gallery.npz", "cpu").search(cropped(probes))
    assert difference in caplog.text if difference else not caplog.text


def test_a_gallery_refuses_faces_from_another_detector_until_it_is_empty():
    Gallery(cropped(MTCNN), "cpu").save("gallery.npz")
    gallery = Gallery.load("gallery.npz", "cpu")
    for use in gallery.add, gallery.search:
        with pytest.raises(InputError, match=r"mtcnn for the gallery and yunet for the.*detector='mtcnn'"):
            use(cropped(YUNET))

    for person in gallery.people:
        gallery.remove(person)
    gallery.add(cropped(YUNET))
    assert gallery.cropping == YUNET


def test_a_gallery_from_an_earlier_release_gets_no_guessed_record():
    gallery = Gallery(FACES, "cpu")
    gallery.add(cropped(YUNET))
    assert gallery.cropping is None
    FACES.save("faces.npz")
    assert Gallery.load("faces.npz", "cpu").cropping is None


def test_taking_and_joining_keep_the_record(caplog):
    assert Embeddings.join([cropped(YUNET).take([0, 1]), cropped(YUNET)]).cropping == YUNET
    assert not caplog.text
    Embeddings.join([cropped(YUNET), cropped(MTCNN), cropped(MTCNN)])
    assert caplog.text.count(WARNING) == 1


@pytest.mark.parametrize("record", ["yunet", json.dumps({"detector": "yunet"}), [1, 2]])
def test_a_damaged_record_is_refused_by_name(record):
    np.savez("faces.npz", names=["a"], embeddings=[[1.0]], cropping=record)
    with pytest.raises(InputError, match=r"faces\.npz: 'cropping'"):
        Embeddings.load("faces.npz")


def test_identify_uses_the_gallerys_detector_and_refuses_another(cli, trained, photographs, orl):
    cli("embed", "--model", trained, photographs, "--detector", "yunet", "--output", "gallery.npz")
    assert Embeddings.load("gallery.npz").cropping == YUNET
    identify = "identify", "--model", trained, "--gallery", "gallery.npz"
    result = cli(*identify, photographs / "p1/2.png", "--json")
    assert json.loads(result.out)[0]["matches"][0]["person"] == "p1"
    assert not result.err
    result = cli(*identify, orl / "test/s31/1.pgm", "--detector", "mtcnn", code=2)
    assert "--detector yunet" in result.err


@pytest.mark.parametrize(
    ("cropping", "chosen", "finds_blob"),
    [(YUNET, None, True), (MTCNN, None, False), (None, None, False), (None, "yunet", True)],
)
def test_sface_uses_yunet_except_for_a_gallery_that_mtcnn_made(
    stand_in, photographs, cropping, chosen, finds_blob
):
    model = FaceModel.load("sface", "cpu", detector=chosen)
    faces = model.embed(photographs)
    assert faces.cropping.detector == "yunet"
    replace(faces, cropping=cropping).save("gallery.npz")
    for gallery in "gallery.npz", Gallery.load("gallery.npz", "cpu"):
        with nullcontext() if finds_blob else pytest.raises(InputError, match="no face found"):
            model.identify(photographs / "p1/2.png", gallery)
    assert model.embed(photographs).cropping.detector == "yunet"


def test_a_run_resumes_with_the_detector_that_sface_had_then(cli, stand_in, crops):
    data = f"data.root={crops}", "data.aligned=true", "data.held_out_people=0.4"
    cli("train", "--config", "finetune", *data, "optim.max_steps=1", "model.crop.detector=mtcnn")
    cli("train", "--config", "finetune", *data, "optim.max_steps=2", "--resume")
    assert FaceModel.load("runs/finetune/model.safetensors").card.model.crop.detector == "mtcnn"
    other = cli("train", "--config", "finetune", *data, "model.crop.detector=yunet", "--resume", code=2)
    assert "detector was mtcnn" in other.err


def test_an_audit_warns_of_two_sets_that_were_cropped_differently(cli):
    cropped(MTCNN).save("first.npz")
    cropped(YUNET).save("second.npz")
    options = "--embeddings", "first.npz", "--against", "second.npz", "--threshold", 0.9
    assert WARNING in cli("audit", *options, "--output", "findings.csv").err


def test_an_audit_records_the_cropping_of_a_folder(cli, trained, photographs):
    stored = FaceModel.load(trained, "cpu", detector="yunet").embed(photographs)
    replace(stored, cropping=MTCNN).save("stored.npz")
    options = "--model", trained, "--detector", "yunet", "--threshold", 0.9, "--output", "findings.csv"
    assert (
        "the detector is yunet for one set"
        in cli("audit", photographs, "--against", "stored.npz", *options).err
    )


def test_embedding_records_its_settings(trained, photographs):
    model = FaceModel.load(trained, "cpu", detector="yunet")
    assert model.embed(photographs).cropping == YUNET
    assert model.embed(photographs, face="all").cropping.face == "all"


def test_crops_have_a_detector_only_if_vmffl_align_detected_them(cli, trained, photographs, crops):
    cli("align", photographs, "detected", "--detector", "yunet")
    cli("align", crops, "copied", "--aligned")
    model = FaceModel.load(trained, "cpu")
    for folder, detector in ("detected", "yunet"), ("copied", None), (crops, None):
        assert model.embed(folder, aligned=True).cropping.detector == detector


def test_a_stored_threshold_records_its_detector_if_that_is_known(cli, trained, photographs, crops):
    FaceModel.load(trained, "cpu").save("mine.safetensors")
    store = "eval", "folder", "--model", "mine.safetensors", "--store-threshold", "accuracy", "--root"
    for options, detector in ([photographs, "--detector", "yunet"], "yunet"), ([crops, "--aligned"], None):
        cli(*store, *options)
        assert FaceModel.load("mine.safetensors", "cpu").card.threshold.detector == detector
