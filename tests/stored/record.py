"""Record what a release writes and offers, for the tests that hold later releases to it.

    PYTHONPATH=RELEASE/src:tests python tests/stored/record.py tests/stored/COMMIT [--interface]

The network is tiny, and its pictures are `helpers.pattern`'s: no faces.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from helpers import pattern, write_people

from vmffl import FaceModel
from vmffl.evaluation import load_settings, run_benchmark
from vmffl.training import load_config, train

DATA = ["data.root=crops", "data.aligned=true", "data.held_out_people=0", "optim.batch_size=13"]
NETWORK = ["model.backbone={dim: 8, width: 2, blocks: [0, 1, 0, 0], batch_norm: all, downsample: 8}"]
RUN = [*DATA, *NETWORK, "run.device=cpu", "run.precision=fp32", "optim.epochs=3", "optim.lr=0.01"]
SINCE_FORMAT_2 = ["optim.name=muon", "model.members=2", "model.backbone.strided=1"]


def with_relative_paths(config):
    """A resolved config has absolute paths, which would be this machine's."""
    data = config.data.model_copy(update={"root": Path("crops")})
    return config.model_copy(update={"output": Path("run"), "data": data})


def embedded(model):
    faces = FaceModel.load(model, "cpu").embed([pattern(0), pattern(20)], aligned=True)
    return {
        key: getattr(faces, key).tolist()
        for key in ("embeddings", "kappa")
        if getattr(faces, key) is not None
    }


def record_files(target):
    write_people("crops", people=7, each=6)
    newer = SINCE_FORMAT_2 if "members" in load_config("msceleb").model.model_dump() else []
    train(with_relative_paths(load_config("small-data", [*RUN, *newer, "optim.max_steps=2"])))
    for name in "config.yaml", "checkpoint.safetensors":
        shutil.copy(f"run/{name}", target)
    train(load_config("run/config.yaml", ["optim.max_steps=4"]), resume=True)
    train(load_config("confidence", [*DATA, "init=run", "output=sure", "optim.epochs=2"]))
    flags = {"benchmark": "folder", "root": "crops", "aligned": True, "model": "sure"}
    run_benchmark(load_settings(None, flags).benchmarks[0], store_threshold="accuracy")
    shutil.copy("sure/model.safetensors", target)
    model = FaceModel.load("sure", "cpu")
    model.export(target / "model.onnx")
    model.embed(write_people("gallery", people=3, each=2), aligned=True).save(target / "gallery.npz")
    expected = {"model": embedded("sure"), "resumed": embedded("run"), "card": model.card.model_dump()}
    (target / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    target.mkdir(exist_ok=True)
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["VMFFL_CACHE"] = f"{scratch}/cache"
        record_files(target)
        if "--interface" in sys.argv:
            from interface import record_interface

            record_interface(target)
