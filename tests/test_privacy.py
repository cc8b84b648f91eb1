"""Files that people share name nobody, and the cache keeps faces only for their owner and their images."""

import gc
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import REPOSITORY, pattern, save, tiny_run, write_people

from vmffl import FaceModel
from vmffl.data.crops import CachedCrops
from vmffl.data.sources import open_source
from vmffl.evaluation import evaluate_model

STORED = REPOSITORY / "tests/stored/067134b"
PATIENTS = [f"Patient_Zoë_{number}" for number in range(4)]


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch):
    monkeypatch.setenv("VMFFL_CACHE", "cache")


def write_clinic(root, names):
    for number, name in enumerate(names):
        for variant in range(3):
            save(f"{root}/{name}/{variant}.png", pattern(number, variant))


@pytest.mark.usefixtures("with_curves")
def test_no_shared_file_of_a_run_or_its_student_names_a_patient_or_a_folder(cli):
    write_clinic("secret_one", PATIENTS)
    write_clinic("secret_two", ["Other_1", "Other_2", "Other_3"])
    cli(*tiny_run("secret_one", "validation.benchmarks=[{benchmark: folder}]", "output=secret_run"))
    store = "--aligned", "--store-threshold", "accuracy"
    cli("eval", "folder", "--root", "secret_two", "--model", "secret_run", *store)
    cli(*tiny_run("secret_two", "teacher.model=secret_run/model.safetensors", "output=student"))
    cli("export", "--model", "student", "--output", "student.onnx")
    for file in "secret_run/model.safetensors", "student/model.safetensors", "student.onnx":
        assert not any(word in Path(file).read_bytes() for word in (b"Patient", b"Other_", b"secret"))
    for run in "secret_run", "student":
        report = Path(run, "report.html").read_text()
        assert str(Path.cwd()) not in report
        assert "Patient_" not in report

    student = FaceModel.load("student")
    assert len(student.trained_on) == 7
    assert all(name in student.trained_on for name in (*PATIENTS, "patient zoe\u0308 1", "Other_3"))
    assert "Patient_Zoë_4" not in student.trained_on
    notes = evaluate_model(student, "folder", root="secret_one", aligned=True).notes
    assert any("includes 4 of the 4 identities" in note for note in notes)


def test_saving_an_earlier_model_removes_its_names_and_keeps_the_check():
    model = FaceModel.load(STORED / "model.safetensors", "cpu")
    names = list(model.trained_on)
    model.save("a.safetensors")
    saved = FaceModel.load("a.safetensors", "cpu").trained_on
    assert not set(saved) & set(names)
    assert saved.among([*names, "p7"]) == names
    assert len(saved.with_more(["P0", "p7"])) == len(names) + 1

    model.trained_on = names[:-1]
    model.save("b.safetensors")
    assert not set(saved) & set(FaceModel.load("b.safetensors", "cpu").trained_on)  # Each set has its salt.


def test_an_export_of_an_earlier_model_omits_the_folder_of_its_calibration():
    model = FaceModel.load(STORED / "calibrated.safetensors", "cpu")
    before = model.card
    assert " pairs of folder" in before.threshold.origin
    model.export("a.onnx")
    after = FaceModel.load("a.onnx", "cpu").card
    assert "folder" not in after.threshold.origin
    assert after.likelihood_ratio.fitted_on != before.likelihood_ratio.fitted_on
    assert after.threshold.value == before.threshold.value


def test_only_the_owner_can_enter_the_cache_even_if_it_was_open_before(trained):
    write_people("photos", people=3, each=2)
    Path("cache/crops").mkdir(parents=True)
    Path("cache/crops").chmod(0o755)
    earlier = Path(f"cache/crops/{'a' * 40}.records")
    earlier.write_bytes(b"a face from an earlier release")
    umask = os.umask(0o022)
    try:
        evaluate_model(trained, "folder", root="photos", aligned=True, json="results.json")
    finally:
        os.umask(umask)
    assert {Path("cache", kind).stat().st_mode & 0o777 for kind in ("crops", "embeddings")} == {0o700}
    assert Path("results.json").stat().st_mode & 0o777 == 0o644
    assert not earlier.exists()


def cached_bytes():
    gc.collect()  # This ends the leases of finished jobs.
    return b"".join(path.read_bytes() for path in Path("cache").rglob("*") if path.is_file())


COMMANDS = {
    "eval": ("eval", "folder", "--root", "photos"),
    "embed": ("embed", "photos", "--output", "faces.npz"),
    "align": ("align", "photos", "crops"),
    "cluster": ("cluster", "photos", "--threshold", "0.5", "--output", "groups.csv"),
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("was_alone", [False, True])
def test_a_deleted_or_replaced_image_leaves_the_cache_and_the_others_stay(cli, trained, command, was_alone):
    write_people("photos", people=4, each=2)
    model = FaceModel.load(trained, "cpu")

    def records(root):
        crops = CachedCrops(open_source(Path(root), aligned=True, needs_labels=False), model.card.model.crop)
        embeddings = model.snapshot().cached(crops).embeddings
        pixels = crops.take(np.arange(len(embeddings)))
        return [(crop.tobytes(), row.tobytes()) for crop, row in zip(pixels, embeddings, strict=True)]

    if was_alone:  # The deleted images then have a segment of their own.
        records("photos/p0")
    before = records("photos")
    cache = cached_bytes()
    assert all(part in cache for record in before for part in record)

    shutil.rmtree("photos/p0")
    save("photos/p1/0.png", pattern(50))
    cli(*COMMANDS[command], "--model", trained, "--aligned")
    cache = cached_bytes()
    assert [[part in cache for part in record] for record in before] == 3 * [[False] * 2] + 5 * [[True] * 2]
    assert b"photos/p0/" not in cache
    assert records("photos")[1:] == before[3:]
