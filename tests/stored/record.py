"""Record what a release writes, for the tests that later releases still open it.

    PYTHONPATH=RELEASE/src:tests python tests/stored/record.py tests/stored/COMMIT

The networks are tiny, and the images are patterns and bright squares, which show no face. The script records
what the newest release can write; each earlier release was recorded by the script of its own time.
"""

import json
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from blob_detector import blobs, play_yunet
from helpers import pattern, tiny_student, write_dated_images, write_dated_squares, write_people
from networks import IMAGES, PIXELS, Assorted, as_if_trained

from vmffl import FaceModel, Gallery
from vmffl.cli import app
from vmffl.evaluation import load_settings, run_benchmark
from vmffl.training import load_config, train

DATA = ["data.root=crops", "data.aligned=true", "data.held_out_people=0", "optim.batch_size=13"]
NETWORK = ["model.backbone={dim: 8, width: 2, blocks: [0, 1, 0, 0], batch_norm: all, downsample: 8}"]
RUN = [*DATA, *NETWORK, "run.device=cpu", "run.precision=fp32", "optim.epochs=3", "optim.lr=0.01"]
MUON_ENSEMBLE = ["optim.name=muon", "model.members=2", "model.backbone.strided=1"]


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


def record_trained_model(target):
    write_people("crops", people=7, each=6)
    train(with_relative_paths(load_config("small-data", [*RUN, *MUON_ENSEMBLE, "optim.max_steps=2"])))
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
    return {"model": embedded("sure"), "resumed": embedded("run"), "card": model.card.model_dump()}


def record_gallery(target):
    """A gallery that has gained an identity, lost one, and calibrated its threshold."""
    model = FaceModel.load("sure", "cpu")
    gallery = Gallery(model.embed("crops", aligned=True), "cpu")
    gallery.add(model.embed(pattern(20), aligned=True), "newcomer")
    gallery.remove("p3")
    probes = model.embed([pattern(2, 9), pattern(20, 1), pattern(30)], aligned=True)
    found = gallery.search(probes, fpir=0.1)
    gallery.save(target / "saved-gallery.npz")
    return {"people": gallery.people, "found": [asdict(result) for result in found]}


def record_foreign_onnx(target):
    """Another project's ONNX file, the sidecar that holds its κ and threshold, and its import."""
    torch.manual_seed(0)
    network = as_if_trained(Assorted())
    torch.onnx.export(network, (IMAGES[:1],), "foreign.onnx", dynamo=False)
    model = ["--model", "foreign.onnx", "--aligned"]
    run("calibrate", "crops", *model, "--preprocessing", "{color: bgr}")
    run("eval", "folder", "--root", "crops", *model, "--store-threshold", "accuracy")
    run("import", "foreign.onnx", "--output", "imported.safetensors")
    for name in "foreign.onnx", "foreign.onnx.vmffl.json", "imported.safetensors":
        shutil.copy(name, target)
    foreign = FaceModel.load("foreign.onnx", "cpu")
    faces = foreign.embed(PIXELS, aligned=True)
    return {
        "embeddings": faces.embeddings.tolist(),
        "kappa": faces.kappa.tolist(),
        "threshold": foreign.card.threshold.model_dump(),
        "unsure_below": foreign.card.unsure_below,
    }


def record_calibrated_model(target):
    """A model with a κ from its feature's length, a likelihood ratio and a threshold, and its two exports."""
    write_people("many", people=24, each=3, first=100)
    shutil.copy("run/model.safetensors", "calibrated.safetensors")
    options = ["--model", "calibrated.safetensors", "--aligned"]
    run("calibrate", "many", *options)
    run("eval", "folder", "--root", "many", *options, "--store-threshold", "far=0.05")
    shutil.copy("calibrated.safetensors", target)
    model = FaceModel.load("calibrated.safetensors", "cpu", detector="yunet")
    model.export_with_detector(target / "with-detector.onnx")
    return {
        "card": model.card.model_dump(),
        "verified": asdict(model.verify(pattern(0), pattern(0, 1), aligned=True)),
        "square": model.embed(blobs((240, 320), (150, 120, 48, 1))).embeddings.tolist(),
    }


def record_student(target):
    """A student of the calibrated model, and its embeddings of the teacher's gallery."""
    overrides = [*tiny_student("many", "calibrated.safetensors"), "model.backbone.width=2", "output=student"]
    train(load_config("distill", overrides))
    shutil.copy("student/model.safetensors", target / "student.safetensors")
    student = FaceModel.load("student", "cpu")
    student.embed("gallery", aligned=True).save(target / "student-gallery.npz")
    return {"card": student.card.model_dump(), **embedded("student")}


def record_detected_faces(target):
    """Crops and a gallery whose faces the stand-in detector found, so that both name their detector."""
    write_dated_squares("squares")
    model = ["--model", "calibrated.safetensors", "--detector", "yunet"]
    run("align", "squares", "detected", *model)
    shutil.copytree(
        "detected", target / "detected", ignore=shutil.ignore_patterns(".lock"), dirs_exist_ok=True
    )
    run("embed", "squares", *model, "--face", "all", "--output", str(target / "detected-gallery.npz"))


def record_crop_folder(target):
    """Four images that were aligned already, and one in which no face was found."""
    write_dated_images("images")
    run("align", "images", "aligned", "--aligned")
    write_dated_images("images", with_faceless=True)
    run("align", "images", "aligned", "--no-aligned")
    shutil.copytree("aligned", target / "aligned", ignore=shutil.ignore_patterns(".lock"), dirs_exist_ok=True)


def run(*arguments):
    app(list(arguments), standalone_mode=False)


def record_files(target):
    expected = record_trained_model(target)
    expected["gallery"] = record_gallery(target)
    expected["foreign"] = record_foreign_onnx(target)
    record_crop_folder(target)
    with pytest.MonkeyPatch.context() as monkeypatch:
        play_yunet(monkeypatch, Path("models").absolute())
        expected["calibrated"] = record_calibrated_model(target)
        record_detected_faces(target)
    expected["student"] = record_student(target)
    (target / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    target.mkdir(exist_ok=True)
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["VMFFL_CACHE"] = f"{scratch}/cache"
        record_files(target)
