"""What each release wrote keeps opening, and its configs keep their meaning. See `stored/record.py`."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from blob_detector import blobs
from helpers import REPOSITORY, pattern, read_json, write_dated_images, write_dated_squares, write_people
from networks import PIXELS

from vmffl import FaceModel, Gallery
from vmffl.embeddings import Embeddings
from vmffl.training import load_config

STORED = REPOSITORY / "tests/stored"


def each_release_with(name):
    releases = sorted(path.parent for path in STORED.glob(f"*/{name}"))
    assert releases
    return pytest.mark.parametrize("release", releases, ids=lambda path: path.name)


each_release = each_release_with("expected.json")


def flattened(values, prefix=""):
    for key, value in values.items() if isinstance(values, dict) else enumerate(values):
        is_section = isinstance(value, dict) or (key == "benchmarks" and value)
        yield from flattened(value, f"{prefix}{key}.") if is_section else [(f"{prefix}{key}", value)]


def assert_card_has(model, expected):
    assert dict(flattened(expected)).items() <= dict(flattened(model.card.model_dump(mode="json"))).items()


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
    assert_card_has(model, expected["card"])
    identities = [f"p{number}" for number in range(7)]
    assert name == "model.onnx" or model.trained_on.among([*identities, "p7"]) == identities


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
def test_a_saved_gallery_scores_and_decides_as_it_did_at_its_threshold(release):
    expected = read_json(release / "expected.json")["gallery"]
    model = FaceModel.load(release / "model.safetensors", "cpu")
    gallery = Gallery.load(release / "saved-gallery.npz")
    assert gallery.people == expected["people"]
    probes = model.embed([pattern(2, 9), pattern(20, 1), pattern(30)], aligned=True)
    found = gallery.search(probes, threshold=expected["found"][0]["threshold"])
    for result, before in zip(found, expected["found"], strict=True):
        assert result.decision == before["decision"]
        scores = {match["person"]: match["score"] for match in before["matches"]}
        assert {match.person: match.score for match in result.matches} == pytest.approx(scores, abs=1e-4)


@each_release_with("foreign.onnx")
@pytest.mark.parametrize("name", ["foreign.onnx", "imported.safetensors"])
def test_another_projects_model_keeps_its_preprocessing_kappa_and_threshold(release, name):
    expected = read_json(release / "expected.json")["foreign"]
    model = FaceModel.load(release / name, "cpu")
    faces = model.embed(PIXELS, aligned=True)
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


@each_release_with("calibrated.safetensors")
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_a_calibrated_model_keeps_its_kappa_ratio_and_threshold(release, is_saved_again):
    expected = read_json(release / "expected.json")["calibrated"]
    model = FaceModel.load(release / "calibrated.safetensors", "cpu", detector="yunet")
    if is_saved_again:
        model.save("again.safetensors")
        model = FaceModel.load("again.safetensors", "cpu")
    assert_card_has(model, expected["card"])
    verified = asdict(model.verify(pattern(0), pattern(0, 1), aligned=True))
    for key in "decision", "threshold", "threshold_origin", "unsure_below":
        assert verified[key] == expected["verified"][key]
    for key in "score", "kappa", "log10_lr":
        assert verified[key] == pytest.approx(expected["verified"][key], rel=1e-3, abs=1e-2)


@each_release_with("with-detector.onnx")
def test_an_export_with_its_detector_still_agrees_with_its_model(release, blob_yunet):
    expected = read_json(release / "expected.json")["calibrated"]["square"]
    image = blobs((240, 320), (150, 120, 48, 1))
    model = FaceModel.load(release / "calibrated.safetensors", "cpu", detector="yunet")
    session = onnxruntime.InferenceSession(release / "with-detector.onnx")
    np.testing.assert_allclose(model.embed(image).embeddings, expected, atol=1e-4)
    np.testing.assert_allclose(session.run(["embedding"], {"image": image})[0], expected, atol=1e-2)


@each_release_with("student.safetensors")
def test_a_student_is_still_linked_to_its_teacher(release):
    expected = read_json(release / "expected.json")["student"]
    student = FaceModel.load(release / "student.safetensors", "cpu")
    teacher = FaceModel.load(release / "calibrated.safetensors", "cpu")
    assert_card_has(student, expected["card"])
    faces = embedded(release / "student.safetensors")
    np.testing.assert_allclose(faces.embeddings, expected["embeddings"], atol=1e-4)
    teachers_faces = teacher.embed(write_people("gallery", 3, 2), aligned=True)
    assert faces.is_from_student_of(teachers_faces)
    assert Embeddings.load(release / "student-gallery.npz").is_from_student_of(teachers_faces)


@each_release_with("detected-gallery.npz")
def test_a_gallery_keeps_its_boxes_and_its_cropping(cli, release, blob_yunet):
    write_dated_squares("squares")
    stored = Embeddings.load(release / "detected-gallery.npz")
    model = FaceModel.load(release / "calibrated.safetensors", "cpu", detector="yunet")
    again = model.embed("squares", face="all")
    assert stored.cropping == again.cropping
    assert stored.cropping.detector == "yunet"
    np.testing.assert_allclose(stored.boxes, again.boxes, atol=0.02)
    np.testing.assert_allclose(stored.embeddings, again.embeddings, atol=1e-4)
    # The model names MTCNN, so only the gallery's record makes the command find the square.
    options = "--model", release / "calibrated.safetensors", "--gallery", release / "detected-gallery.npz"
    assert "p1" in cli("identify", "squares/p1/0.bmp", *options).out


@each_release_with("detected")
def test_a_folder_of_detected_faces_is_continued(cli, release, blob_yunet):
    shutil.copytree(release / "detected", "detected")
    write_dated_squares("squares")
    dates = {path: path.stat().st_mtime_ns for path in Path("detected").rglob("*.png")}
    model = release / "calibrated.safetensors"
    assert "3 ok" in cli("align", "squares", "detected", "--model", model, "--detector", "yunet").out
    assert {path: path.stat().st_mtime_ns for path in Path("detected").rglob("*.png")} == dates
    assert FaceModel.load(model).embed("detected", aligned=True).cropping.detector == "yunet"


RENAMED_RECIPES = {
    "msceleb": "msceleb-exact",
    "casia": "casia-exact",
    "msceleb-stable": "msceleb",
    "casia-stable": "casia",
}


@each_release_with("configs.jsonl")
def test_every_config_resolves_as_it_did(release):
    for line in (release / "configs.jsonl").read_text().splitlines():
        (recipe, *overrides), before = json.loads(line)
        overrides.append(f"output={before['output']}")
        if "model.crop.face=largest" in overrides:  # This key used to reset an IResNet's crop.
            overrides += ["model.crop.template=112x96", "model.crop.color=grey"]
        config = load_config(RENAMED_RECIPES.get(recipe, recipe), overrides)
        text = config.model_dump_json().replace(str(Path.cwd()), ".")
        now = dict(flattened(json.loads(text)))
        assert {key: now.get(key, "gone") for key in before} == before, recipe


@each_release_with("saved-gallery.npz")
def test_embed_replaces_an_earlier_gallery_only_if_the_folder_has_all_its_identities(cli, release):
    shutil.copy(release / "saved-gallery.npz", "gallery.npz")
    write_people("photos", people=7, each=1)
    command = (
        "embed",
        "photos",
        "--aligned",
        "--model",
        release / "model.safetensors",
        "--output",
        "gallery.npz",
    )
    assert "such as 'newcomer'" in cli(*command, code=2).err
    write_people("photos/newcomer", people=1, each=1)
    cli(*command)
