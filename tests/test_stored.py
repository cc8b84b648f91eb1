"""What each release wrote keeps opening, and what it offered keeps working. See `stored/record.py`."""

import json
import shutil
from pathlib import Path

import interface
import numpy as np
import pytest
from helpers import REPOSITORY, pattern, read_json, write_dated_images, write_people
from networks import PIXELS

from vmffl import FaceModel, Gallery
from vmffl.model import Embeddings

STORED = REPOSITORY / "tests/stored"


def each_release_with(name):
    releases = sorted(path.parent for path in STORED.glob(f"*/{name}"))
    assert releases
    return pytest.mark.parametrize("release", releases, ids=lambda path: path.name)


each_release = each_release_with("expected.json")


def embedded(model):
    return FaceModel.load(model, "cpu").embed([pattern(0), pattern(20)], aligned=True)


@each_release
@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx", "saved again"])
def test_a_model_embeds_and_decides_as_it_did(release, name):
    path = release / name
    expected = read_json(release / "expected.json")
    if name == "saved again":
        FaceModel.load(release / "model.safetensors").save(path := "again.safetensors")
    faces = embedded(path)
    model = FaceModel.load(path, "cpu")
    np.testing.assert_allclose(faces.embeddings, expected["model"]["embeddings"], atol=1e-4)
    np.testing.assert_allclose(faces.kappa, expected["model"]["kappa"], rtol=1e-4)
    card = dict(interface.flattened(model.card.model_dump(mode="json")))
    assert dict(interface.flattened(expected["card"])).items() <= card.items()
    assert name == "model.onnx" or model.trained_on == [f"p{number}" for number in range(7)]


@each_release
def test_a_gallery_is_still_its_models(release):
    model = FaceModel.load(release / "model.safetensors", "cpu")
    stored = Embeddings.load(release / "gallery.npz")
    again = model.embed(write_people("g", 3, 2), aligned=True)
    assert stored.names == again.names
    for key in "embeddings", "kappa", "norms", "signature":
        np.testing.assert_allclose(getattr(stored, key), getattr(again, key), atol=1e-4, rtol=1e-4)
    (found,) = model.identify(pattern(2, 1), release / "gallery.npz", aligned=True)
    assert found.matches[0].person == "p2"


@each_release
def test_a_checkpoint_resumes_as_it_would_have(cli, release):
    write_people("crops", people=7, each=6)
    Path("run").mkdir()
    for name in "config.yaml", "checkpoint.safetensors":
        shutil.copy(release / name, "run")
    resume = "train", "--config", "run/config.yaml", "--resume", "optim.max_steps=4"
    assert "model.members was" in cli(*resume, "model.members=3", code=2).err
    assert "strided was" in cli(*resume, "model.backbone.strided=2", code=2).err
    assert "steps 2 to 4" in cli(*resume).err
    expected = read_json(release / "expected.json")["resumed"]["embeddings"]
    found = np.asarray(embedded("run"))
    # The bias before the last batch norm has only rounding error for a gradient, which AdamW scales up.
    # So each kind of CPU shifts all faces a little, and their difference is the sharper test.
    np.testing.assert_allclose(found, expected, atol=2e-2)
    np.testing.assert_allclose(np.diff(found, axis=0), np.diff(expected, axis=0), atol=2e-3)


@each_release_with("saved-gallery.npz")
def test_a_saved_gallery_decides_as_it_did(release):
    expected = read_json(release / "expected.json")["gallery"]
    model = FaceModel.load(release / "model.safetensors", "cpu")
    gallery = Gallery.load(release / "saved-gallery.npz")
    assert gallery.people == expected["people"]
    probes = model.embed([pattern(2, 9), pattern(20, 1), pattern(30)], aligned=True)
    # The file's own non-mated scores gave more weight to identities with more faces, so they are not used.
    [measured_again] = Gallery(Embeddings.load(release / "saved-gallery.npz")).search(
        probes.take([0]), fpir=0.1
    )
    for result, before in zip(gallery.search(probes, fpir=0.1), expected["found"], strict=True):
        assert result.threshold == measured_again.threshold
        assert result.threshold == pytest.approx(before["threshold"], abs=2e-4)
        assert result.decision == before["decision"]
        scores = {match["person"]: match["score"] for match in before["matches"]}
        assert {match.person: match.score for match in result.matches} == pytest.approx(scores, abs=1e-4)


@each_release_with("foreign.onnx")
@pytest.mark.parametrize("name", ["foreign.onnx", "imported.safetensors"])
def test_another_projects_model_keeps_its_preprocessing_kappa_and_threshold(release, name):
    expected = read_json(release / "expected.json")["foreign"]
    model = FaceModel.load(release / name, "cpu")
    faces = model.embed_crops(PIXELS)
    np.testing.assert_allclose(faces.embeddings, expected["embeddings"], atol=1e-4)
    np.testing.assert_allclose(faces.kappa, expected["kappa"], rtol=1e-3)
    assert model.card.threshold.model_dump() == expected["threshold"]
    assert model.card.unsure_below == expected["unsure_below"]


@each_release_with("aligned")
def test_a_crop_folder_is_continued_and_evaluated(cli, release):
    shutil.copytree(release / "aligned", "aligned")
    write_dated_images("images", with_faceless=True)
    dates = {path: path.stat().st_mtime_ns for path in Path("aligned").rglob("*.png")}
    assert "4 already_aligned, 1 no_face" in cli("align", "images", "aligned", "--no-aligned").out
    assert {path: path.stat().st_mtime_ns for path in Path("aligned").rglob("*.png")} == dates
    model = release / "model.safetensors"
    cli("eval", "folder", "--root", "aligned", "--aligned", "--model", model, "--json", "result.json")
    assert read_json("result.json")["faces"] == 5  # A benchmark also finds the faceless crop.


def recorded(release, kind):
    lines = [json.loads(line) for line in (release / "interface.jsonl").read_text().splitlines()]
    return {key: value for section, key, value in lines if section == kind}


@each_release_with("interface.jsonl")
def test_every_name_keeps_its_place_and_its_arguments(release):
    now = interface.names(recorded(release, "exported"))
    for name, before in recorded(release, "names").items():
        assert name in now
        if before is None:
            continue
        positional = [parameter for parameter in before if "POSITIONAL" in parameter]
        assert now[name][: len(positional)] == positional, name
        assert set(before) <= set(now[name]), name
        added = set(now[name]) - set(before)
        assert not [new for new in added if new.endswith("required") and "VAR" not in new], name


@each_release_with("interface.jsonl")
def test_every_flag_stays(release):
    now = interface.flags()
    for command, flags in recorded(release, "flags").items():
        assert set(flags) <= set(now[command])


@each_release_with("interface.jsonl")
def test_every_config_resolves_as_it_did(release):
    for arguments, before in recorded(release, "configs").items():
        now = interface.resolved(*json.loads(arguments))
        assert {key: now.get(key, "gone") for key in before} == before, arguments
