"""What each release wrote keeps opening, and what it offered keeps working. See `stored/record.py`."""

import json
import shutil
from pathlib import Path

import interface
import numpy as np
import pytest
from helpers import REPOSITORY, pattern, read_json, write_people

from vmffl import FaceModel
from vmffl.model import Embeddings

STORED = REPOSITORY / "tests/stored"
each_release = pytest.mark.parametrize(
    "release", sorted(path.parent for path in STORED.glob("*/expected.json")), ids=lambda path: path.name
)


def embedded(model):
    return FaceModel.load(model, "cpu").embed([pattern(0), pattern(20)], aligned=True)


@each_release
@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx", "saved again"])
def test_a_model_embeds_and_decides_as_it_did(release, name):
    path, expected = release / name, read_json(release / "expected.json")
    if name == "saved again":
        FaceModel.load(release / "model.safetensors").save(path := "again.safetensors")
    faces, model = embedded(path), FaceModel.load(path, "cpu")
    np.testing.assert_allclose(faces.embeddings, expected["model"]["embeddings"], atol=1e-4)
    np.testing.assert_allclose(faces.kappa, expected["model"]["kappa"], rtol=1e-4)
    card = dict(interface.flattened(model.card.model_dump(mode="json")))
    assert dict(interface.flattened(expected["card"])).items() <= card.items()
    assert name == "model.onnx" or model.trained_on == [f"p{number}" for number in range(7)]


@each_release
def test_a_gallery_is_still_its_models(release):
    model = FaceModel.load(release / "model.safetensors", "cpu")
    stored, again = (
        Embeddings.load(release / "gallery.npz"),
        model.embed(write_people("g", 3, 2), aligned=True),
    )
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


def recorded(kind):
    lines = [json.loads(line) for path in STORED.glob("*/interface.jsonl") for line in path.open()]
    return {key: value for section, key, value in lines if section == kind}


def test_every_name_keeps_its_place_and_its_arguments():
    now = interface.names(recorded("exported"))
    for name, before in recorded("names").items():
        assert name in now
        if before is None:
            continue
        positional = [parameter for parameter in before if "POSITIONAL" in parameter]
        assert now[name][: len(positional)] == positional, name
        assert set(before) <= set(now[name]), name
        assert not [p for p in set(now[name]) - set(before) if p.endswith("required") and "VAR" not in p], (
            name
        )


def test_every_flag_stays():
    now = interface.flags()
    for command, flags in recorded("flags").items():
        assert set(flags) <= set(now[command])


@pytest.mark.parametrize(
    ("arguments", "before"), recorded("configs").items(), ids=lambda value: f"{value!s:.60}"
)
def test_a_config_resolves_as_it_did(arguments, before):
    now = interface.resolved(*json.loads(arguments))
    assert {key: now.get(key, "gone") for key in before} == before
