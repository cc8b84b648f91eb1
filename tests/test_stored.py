"""Files of earlier formats keep opening.

No weights are committed, so the files are made again here. The config, the tensors' names and shapes, and
the embeddings expected are those of the release that wrote the format.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import REPOSITORY, pattern, weights, write_people
from safetensors import safe_open
from safetensors.torch import save_file

from vmffl import FaceModel

FORMAT_1 = REPOSITORY / "tests/stored/format-1"


def embedding(model):
    return FaceModel.load(model, "cpu").embed(pattern(0), aligned=True).embeddings[0]


def as_format_1(header):
    header = json.loads(header)
    model = header["contents"].get("config", header["contents"])["model"]
    del model["members"], model["backbone"]["strided"]
    return json.dumps(header | {"version": 1})


@pytest.fixture
def format_1_run(cli):
    write_people("crops", people=7, each=6)
    cli("train", "--config", FORMAT_1 / "config.yaml")
    shutil.copy(FORMAT_1 / "config.yaml", "run")
    shapes = []
    for kind in "model", "checkpoint":
        with safe_open(f"run/{kind}.safetensors", "pt") as file:
            header = as_format_1(file.metadata()["vmffl"])
        tensors = weights("run", kind)
        save_file(tensors, f"run/{kind}.safetensors", {"vmffl": header})
        shapes += [f"{kind} {name} {list(tensors[name].shape)}" for name in sorted(tensors)]
    assert shapes == (FORMAT_1 / "shapes.txt").read_text().splitlines()


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_a_model_of_format_1_embeds_as_it_did(name, format_1_run):
    path = Path("run", name)
    if name.endswith("onnx"):
        pytest.importorskip("onnxruntime")
        onnx = pytest.importorskip("onnx")
        FaceModel.load("run").export(path)
        graph = onnx.load(path)
        (header,) = (entry for entry in graph.metadata_props if entry.key == "vmffl")
        header.value = as_format_1(header.value)
        onnx.save(graph, path)
    expected = [-0.6059, 0.1169, -0.0836, -0.1436, -0.4178, -0.1464, -0.1715, 0.6051]
    assert embedding(path) == pytest.approx(expected, abs=1e-3)


def test_a_checkpoint_of_format_1_resumes_as_it_would_have(cli, format_1_run):
    resume = "train", "--config", "run/config.yaml", "--resume", "optim.max_steps=4"
    assert "model.members was 1, and is now 2" in cli(*resume, "model.members=2", code=2).err
    assert "strided was None" in cli(*resume, "model.backbone.strided=1", code=2).err
    assert "steps 2 to 4" in cli(*resume).err
    expected = [-0.4732, 0.1594, -0.1229, -0.4153, -0.263, -0.3349, -0.2727, 0.5545]
    assert embedding("run") == pytest.approx(expected, abs=5e-3)
