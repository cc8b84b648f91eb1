import csv
import itertools
import json
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import pattern, photograph, read_json, save, unit, write
from layouts import write_recordio
from PIL import Image

from vmffl import FaceModel, Gallery, InputError
from vmffl.align import Aligner, CropSettings
from vmffl.benchmarks import Location, pack
from vmffl.data.sources import open_source
from vmffl.devices.threads import one_ahead
from vmffl.embeddings import Embeddings
from vmffl.model.preprocessing import to_input
from vmffl.vmf import mutual_likelihood_score

NAMES = {31: "Zoë 李", 32: "=1+1", 33: "<b>bold", 34: "two words"}


@pytest.fixture
def people(orl):
    return [
        save(f"people/{name}/{n}.png", photograph(orl, person, n))
        for person, name in NAMES.items()
        for n in (1, 2, 3)
    ]


def test_every_kind_of_input_gives_one_embedding(trained, people, device):
    model = FaceModel.load(trained, device)
    pixels = np.array(Image.open(people[0]))
    inputs = [
        people[0],
        str(people[0]),
        people[0].read_bytes(),
        Image.open(people[0]),
        pixels,
        pixels[..., 0],
    ]
    inputs += [pixels / 255, pixels.transpose(2, 0, 1), pixels.astype(np.uint16) * 257]
    found = np.asarray(model.embed(inputs))
    np.testing.assert_allclose(
        found, FaceModel.load(trained, "cpu").embed(pixels).embeddings.repeat(9, 0), atol=2e-3
    )
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-6)
    for bad, message in (
        (pattern(0, size=(99, 99)), "picture 1: no face"),
        ("gone.jpg", "no such file"),
        ("data:image;base64," + "A" * 1000, "no such file"),
        (3, "has the type int"),
    ):
        with pytest.raises(InputError, match=message):
            model.embed([pixels, bad])


@pytest.mark.parametrize("score", ["Cosine", "l2"])
def test_an_unknown_score_is_refused(with_ratio, many_crops, score):
    model = FaceModel.load(with_ratio, "cpu")
    image = next(many_crops.glob("*/*"))
    with pytest.raises(InputError, match=f"no score '{score}'"):
        model.verify(image, image, aligned=True, score=score)
    faces = model.embed(image, aligned=True)
    with pytest.raises(InputError, match=f"no score '{score}'"):
        Gallery(faces).search(faces, score=score)


def test_verify_leaves_out_an_image_without_a_face_only_if_there_are_others(trained, people, caplog):
    model = FaceModel.load(trained, "cpu")
    faceless = save("faceless.png", pattern(0, size=(99, 99)))
    with pytest.raises(InputError, match=r"^faceless\.png: no face found"):
        model.verify(faceless, people[0])
    assert model.verify([faceless, people[1]], people[0]) == model.verify(people[1], people[0])
    assert "left out faceless.png" in caplog.text


@pytest.mark.parametrize("mirror", ["max", "mean", "none"])
def test_mirroring_follows_the_paper(trained, mirror):
    import torch

    model = FaceModel.load(trained, "cpu")
    pixels = pattern(0)[None, ..., :1].copy()
    model.encoder.mirror = mirror
    images = to_input(torch.from_numpy(pixels))
    plain, flipped = (
        unit(model.encoder.backbone(view).detach().numpy()) for view in (images, images.flip(-1))
    )
    wanted = {"max": np.maximum(plain, flipped), "mean": plain + flipped, "none": plain}[mirror]
    np.testing.assert_allclose(model.embed(pixels, aligned=True), unit(wanted), atol=1e-5)


@pytest.mark.parametrize(("color", "value"), [("grey", [76]), ("rgb", [255, 0, 0])])
def test_a_red_picture_is_the_same_by_every_way_in(color, value):
    path = save("set/a/red.png", np.full((112, 112, 3), (255, 0, 0), np.uint8))
    Path("set.bin").write_bytes(pickle.dumps(([path.read_bytes()] * 4, [True, False])))
    faces = [
        open_source(Path("set"), aligned=True)[0],
        open_source(Path("set"), write("list.txt", ["a/red.png 0"]), aligned=True)[0],
        open_source(write_recordio("rec", [path.read_bytes()], [0]))[0],
        pack.read(Location(protocol=Path("set.bin"))).faces[0],
    ]
    for crop in Aligner(CropSettings(color=color)).crops(faces):
        np.testing.assert_array_equal(crop.pixels, np.full((112, 96, len(value)), value))


@pytest.mark.parametrize(("target", "score"), [("accuracy", "cosine"), ("far=0.1", "cosine"), ("10%", "mls")])
def test_verify_makes_the_decisions_that_the_evaluation_counted(cli, confident, people, target, score):
    shutil.copy(confident, "model.safetensors")
    options = (
        "--model",
        "model.safetensors",
        "--store-threshold",
        target,
        "--score",
        score,
        "--json",
        "out.json",
    )
    cli("eval", "folder", "--root", "people", *options)
    counted = read_json("out.json")["stored_threshold"]
    model = FaceModel.load("model.safetensors")
    outcomes = [(a.parent == b.parent, model.verify(a, b).same) for a, b in itertools.combinations(people, 2)]
    assert outcomes.count((False, True)) == counted["false_accepts"]
    assert outcomes.count((True, False)) == counted["false_rejects"]
    assert target == "accuracy" or counted["false_accepts"] == 5  # Of 54 non-mated pairs.
    out = cli("verify", "--model", "model.safetensors", people[0], people[1]).out
    assert all(text in out for text in ("decision:", f"({score})", "66 pairs, 2", "κ:"))


def test_verify_without_a_threshold_with_folders_and_when_unsure(cli, trained, confident, people):
    out = cli("verify", "--model", trained, people[0], people[1]).out
    assert "decision" not in out
    assert "has no threshold" in out
    assert (
        "needs each face's κ" in cli("verify", "--model", trained, *people[:2], "--score", "mls", code=2).err
    )

    model = FaceModel.load(confident)
    faces = model.embed(people[:4])
    result = json.loads(cli("verify", "--model", confident, people[0].parent, people[3], "--json").out)
    assert result["score"] == pytest.approx(
        unit(faces.embeddings[:3].mean(0)) @ faces.embeddings[3], abs=1e-4
    )
    wanted = mutual_likelihood_score(faces.embeddings[0], faces.kappa[0], faces.embeddings[1], faces.kappa[1])
    assert model.verify(*people[:2], score="mls").score == pytest.approx(wanted.item(), abs=0.01)
    for limit, decision in (0, "same"), (1e9, "unsure"):
        model.card = model.card.model_copy(update={"unsure_below": limit})
        assert model.verify(*people[:2], threshold=-1).decision == decision


def test_identify_from_a_folder_or_embeddings(cli, trained, people, orl):
    probe = people[3].rename("probe.png")
    cli("embed", "--model", trained, "people", "--output", "gallery.npz")
    for gallery in "people", "gallery.npz":
        arguments = "identify", "--model", trained, "--gallery", gallery, probe
        (result,) = json.loads(cli(*arguments, "--json", "--top", 9, "--threshold", -1).out)
        scores = [match["score"] for match in result["matches"]]
        assert result["person"] == "=1+1"
        assert len(scores) == 4
        assert scores == sorted(scores, reverse=True)
        assert "probe.png: unknown" in cli(*arguments, "--threshold", 1).out
        assert "No decisions" in cli(*arguments).out
    other = FaceModel.load(trained)
    other.encoder.backbone.neck[1].weight.data[:8] *= 1.5
    with pytest.raises(InputError, match="not this model's"):
        other.identify(probe, "gallery.npz")


def test_embed_lists_what_it_could_not_use(cli, confident, people):
    save("people/=1+1/wall.png", pattern(0, size=(99, 99)))
    Path("people/=1+1/empty.jpg").touch()
    assert (
        "2 images could not be used"
        in cli("embed", "--model", confident, "people", "--output", "out.npz").err
    )
    with Path("out.skipped.csv").open(encoding="utf-8") as file:
        assert [row[:2] for row in csv.reader(file)][1:] == [
            ["'=1+1/empty.jpg", "unreadable"],
            ["'=1+1/wall.png", "no_face"],
        ]
    stored = np.load("out.npz")
    assert sorted(stored["names"]) == sorted(path.relative_to("people").as_posix() for path in people)
    wanted = FaceModel.load(confident).embed([f"people/{name}" for name in stored["names"]])
    np.testing.assert_allclose(Embeddings.load("out.npz"), wanted, atol=1e-4)
    np.testing.assert_allclose(stored["kappa"], wanted.kappa, rtol=1e-3)


@pytest.mark.parametrize(("precision", "error"), [("fp16", 1e-2), ("bf16", 5e-2)])
def test_half_precision_is_close_and_is_the_same_model(confident, people, precision, error, device):
    exact, half = (
        FaceModel.load(confident, device, precision=p).embed(people[:2]) for p in ("fp32", precision)
    )
    assert 0 < np.abs(half.embeddings - exact.embeddings).max() < error
    assert half.embeddings.dtype == np.float32
    assert half.is_comparable_with(exact)


def test_the_next_batch_is_read_while_one_is_used():
    made = [threading.Event() for _ in range(3)]
    batches = one_ahead(event.set() or number for number, event in enumerate(made))
    assert next(batches) == 0
    assert made[1].wait(20)
    assert not made[2].is_set()
    assert list(batches) == [1, 2]
