"""Runs with a teacher. `tests/model/test_student.py` covers what can be done with the student."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import WELL_TAUGHT, pattern, photograph, records, save, tiny_run, tiny_student, weights, write

from vmffl import FaceModel
from vmffl.losses import teacher_loss
from vmffl.model.embedder import Embedder
from vmffl.training import load_config, train
from vmffl.training.dataset import load_data
from vmffl.training.models import load_teacher
from vmffl.vmf import VonMisesFisher


def distil(cli, root, teacher, *overrides, flags=(), code=0):
    return cli("train", "--config", "distill", *tiny_student(root, teacher, *overrides), *flags, code=code)


def test_the_loss_is_the_negative_log_likelihood_above_its_minimum():
    features = 5 * torch.randn(7, 9, dtype=torch.float64)
    targets = 3 * torch.randn(7, 9, dtype=torch.float64)
    around_teacher = VonMisesFisher(torch.nn.functional.normalize(targets), 11.0)
    wanted = around_teacher.log_prob(around_teacher.loc) - around_teacher.log_prob(
        torch.nn.functional.normalize(features)
    )
    torch.testing.assert_close(teacher_loss(features, targets, 11), wanted)


def test_a_student_learns_from_a_flat_folder_to_embed_new_images_as_its_teacher_does(distilled):
    new = [pattern(person, 7) for person in range(100, 124)]
    student, teacher = (
        FaceModel.load(path).embed(new, aligned=True) for path in (distilled.student, distilled.teacher)
    )
    cosines = student.embeddings @ teacher.embeddings.T
    assert np.diag(cosines).mean() > 0.85
    assert np.mean(cosines.argmax(1) == np.arange(24)) > 0.8
    run = distilled.student.parent
    last = records(run)[-1]
    assert last["held_out/agreement"] > 0.7
    assert last["held_out/loss"] == pytest.approx(16 * (1 - last["held_out/agreement"]), abs=1e-3)
    assert (run / "people.txt").read_text() == ""
    assert "61 images without labels" in (run / "report.html").read_text()


def test_the_students_file_records_its_teacher(distilled):
    student = FaceModel.load(distilled.student)
    teacher = FaceModel.load(distilled.teacher)
    assert student.card.teacher.name == "its teacher"
    assert student.card.licence == "the teacher's terms"
    assert student.trained_on == teacher.trained_on
    assert student.card.threshold is None


def test_the_teachers_loss_is_added_with_its_weight(cli, crops, trained):
    def first_loss(*overrides):
        cli(*tiny_run(crops, "output=run", "optim.max_steps=1", *overrides), "--overwrite")
        return records("run")[0]["loss"]

    labels_alone = first_loss()
    teacher_alone = first_loss(f"teacher.model={trained}", "loss.name=none")
    both = first_loss(f"teacher.model={trained}", "teacher.weight=3")
    assert teacher_alone > 1
    assert both == pytest.approx(labels_alone + 3 * teacher_alone, rel=1e-5)


def test_the_teacher_takes_its_own_crop_and_images_without_a_face_are_counted(orl, trained, caplog):
    paths = [save(f"photos/{number}.png", photograph(orl, 31 + number)) for number in range(4)]
    save("photos/blank.png", np.zeros((200, 200, 3), np.uint8))
    overrides = (
        "data.aligned=null",
        "data.held_out=0",
        "model.crop={template: resize, size: [32, 32], color: rgb}",
    )
    config = load_config("distill", tiny_student("photos", trained, *overrides))
    teacher = load_teacher(config, torch.device("cpu"))
    data = load_data(config.data, config.model.crop, "cpu", teacher=teacher, uses_labels=False)
    assert "left out 1 of 5 images that show no face, such as blank.png" in caplog.text
    assert data.crops.take(data.train.indices).shape == (4, 32, 32, 3)
    wanted = FaceModel.load(trained, "cpu").embed(paths).embeddings
    np.testing.assert_allclose(data.targets[data.train.indices], wanted, atol=1e-5)


def test_the_teacher_looks_for_the_same_face_as_the_student(trained):
    config = load_config("distill", tiny_student("photos", trained, "model.crop.face=largest"))
    crop = load_teacher(config, torch.device("cpu")).card.model.crop
    assert (crop.face, crop.detector) == ("largest", "yunet")
    assert (crop.template, crop.color) == ("112x96", "grey")


def test_a_second_run_takes_the_teachers_embeddings_from_the_cache(cli, distilled, monkeypatch):
    monkeypatch.setattr(Embedder, "stored", lambda *arguments: pytest.fail("embedded again"))
    distil(cli, distilled.images, distilled.teacher, "output=run")
    assert Path("run/model.safetensors").exists()


def test_a_run_resumes_exactly_and_only_with_the_same_teacher(cli, distilled):
    settings = "optim.ema=0.5", "validation.best=agreement"
    distil(cli, distilled.images, distilled.teacher, "output=whole", *settings)
    distil(cli, distilled.images, distilled.teacher, "output=parts", *settings, "optim.max_steps=2")
    resumed = "output=parts", *settings
    refusal = distil(cli, distilled.images, distilled.student, *resumed, flags=["--resume"], code=2)
    assert "teacher.model has changed" in refusal.err
    moved = shutil.copy(distilled.teacher, "moved.safetensors")
    distil(cli, distilled.images, moved, *resumed, flags=["--resume"])
    torch.testing.assert_close(weights("parts"), weights("whole"), atol=0, rtol=0)
    for name in "model", "best":
        assert FaceModel.load(f"parts/{name}.safetensors").card.teacher is not None


def test_a_resumed_run_cannot_gain_or_lose_a_teacher(cli, crops, trained):
    teacher = [f"teacher.model={trained}"]
    for first, second in (teacher, []), ([], teacher):
        cli(*tiny_run(crops, "output=run", "optim.max_steps=1", *first), "--overwrite")
        refusal = cli(*tiny_run(crops, "output=run", *second), "--resume", code=2)
        assert "teacher.model has changed" in refusal.err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["teacher.model=null"], "the run can learn only from a teacher"),
        (["teacher.model=missing.safetensors"], "teacher.model: "),
        (["teacher.model=broken.safetensors"], "teacher.model: "),
        (["teacher.model=run"], "teacher.model names a model in this run's own folder"),
        (["model.backbone.dim=9"], "have dimension 16. Set model.backbone.dim=16"),
        (["model.members=3"], "Set model.members=1 model.backbone.dim=16"),
        (["stage=confidence", "init=other"], "the confidence stage learns from identity labels"),
        (["teacher.weight=0"], "teacher.weight"),
        (["data.root=one"], "two usable images, but found 1"),
        (["data.root=empty"], "no images in this folder"),
    ],
)
def test_a_mistake_is_named_before_the_earlier_run_is_touched(cli, distilled, overrides, message):
    shutil.copytree(distilled.student.parent, "run")
    write("broken.safetensors", ["not a model"])
    save("one/1.png", pattern(0, 0))
    Path("empty").mkdir()
    result = distil(
        cli, distilled.images, distilled.teacher, "output=run", *overrides, flags=["--overwrite"], code=2
    )
    assert message in result.err
    assert Path("run/model.safetensors").read_bytes() == distilled.student.read_bytes()


def test_any_model_can_teach_and_gives_the_student_its_dimension(cli, distilled, stand_in):
    foreign = shutil.copy(stand_in, "foreign.onnx")
    with Path(foreign).open("ab") as file:
        file.write(b"\x32\x01x")  # A description, so that it is not recognised as sface.
    refusal = distil(cli, distilled.images, foreign, "output=run", code=2)
    assert "teacher.preprocessing" in refusal.err
    stated = "teacher.preprocessing={color: bgr, mean: 0, std: 1}"
    for teacher, overrides in ("sface", ["model.members=2"]), (foreign, [stated]):
        distil(cli, distilled.images, teacher, "output=run", *overrides, flags=["--overwrite"])
        assert len(FaceModel.load("run").signature()) == 8
        cli("train", "--config", "run/config.yaml", "--resume")


def test_every_image_is_used_wherever_it_lies(cli, trained):
    for number, name in enumerate(["a.png", "b.png", "2019/x/c.png", "2019/y/d.png", "2019/y/e.png"]):
        save(f"photos/{name}", pattern(number, 0))
    write("list.txt", ["a.png", '"2019\\x\\c.png"', "2019/y/d.png 7"])
    for overrides, count in ([], 5), (["data.list=list.txt"], 3):
        result = distil(cli, "photos", trained, "data.held_out=0", *overrides, flags=["--overwrite"])
        assert f"Training on {count} images" in result.err


def test_a_dataset_of_bare_images_trains_as_its_files_do(distilled):
    def config(name):
        return load_config("distill", tiny_student(distilled.images, distilled.teacher, f"output={name}"))

    train(config("files"))
    train(config("dataset"), dataset=[path.read_bytes() for path in sorted(distilled.images.iterdir())])
    torch.testing.assert_close(weights("files"), weights("dataset"), atol=1e-5, rtol=0)


def test_further_training_keeps_the_link_only_with_the_teacher(cli, distilled, crops):
    start = f"init={distilled.student}"
    network = "model.backbone={}"  # That of the student replaces it.
    result = cli(*tiny_run(crops, start, network, "output=alone"))
    assert "link to its teacher" in result.err and "train it with teacher.model" in result.err
    alone = FaceModel.load("alone")
    assert alone.card.teacher is None
    assert alone.card.licence == "the teacher's terms"

    cli(*tiny_run(crops, start, network, f"teacher.model={distilled.teacher}", "output=taught"))
    assert FaceModel.load("taught").card.teacher is not None
    assert FaceModel.load("taught").card.licence == "the teacher's terms"

    head = "data.aligned=true", "optim.epochs=1", "optim.batch_size=12"
    cli("train", "--config", "confidence", start, f"data.root={crops}", *head, "output=head")
    assert FaceModel.load("head").card.teacher is not None


@pytest.mark.cuda
def test_a_student_learns_on_a_gpu_in_mixed_precision(distilled):
    gpu = "run.device=cuda", "run.precision=auto", "data.workers=2", *WELL_TAUGHT, "output=run"
    train(load_config("distill", tiny_student(distilled.images, distilled.teacher, *gpu)))
    assert records("run")[-1]["held_out/agreement"] > 0.7
