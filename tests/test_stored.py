"""Files that earlier releases wrote after two steps on made-up patterns, and what those releases gave."""

import shutil

import pytest
from helpers import REPOSITORY, pattern, write_people

from vmffl import FaceModel

FORMAT_1 = REPOSITORY / "tests/stored/format-1"


def embedding(model):
    return FaceModel.load(model, "cpu").embed(pattern(0), aligned=True).embeddings[0]


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_a_model_of_format_1_embeds_as_it_did(name):
    if name.endswith("onnx"):
        pytest.importorskip("onnxruntime")
    expected = [-0.6059, 0.1169, -0.0836, -0.1436, -0.4178, -0.1464, -0.1715, 0.6051]
    assert embedding(FORMAT_1 / name) == pytest.approx(expected, abs=1e-3)


def test_a_checkpoint_of_format_1_resumes_as_it_would_have(cli):
    write_people("crops", people=7, each=6)
    shutil.copytree(FORMAT_1, "run")
    resume = "train", "--config", "run/config.yaml", "--resume", "optim.max_steps=4"
    assert "model.members was 1, and is now 2" in cli(*resume, "model.members=2", code=2).err
    assert "strided was None" in cli(*resume, "model.backbone.strided=1", code=2).err
    assert "steps 2 to 4" in cli(*resume).err
    expected = [-0.4732, 0.1594, -0.1229, -0.4153, -0.263, -0.3349, -0.2727, 0.5545]
    assert embedding("run") == pytest.approx(expected, abs=5e-3)
