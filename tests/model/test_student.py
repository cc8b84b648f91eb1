"""Searching with a student in its teacher's gallery, and the other way round."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import pattern

from vmffl import FaceModel, Gallery, InputError
from vmffl.embeddings import Embeddings, Threshold

PROBES = [pattern(person, 7) for person in range(100, 124)]


@pytest.fixture
def teacher(distilled):
    return FaceModel.load(distilled.teacher, "cpu")


@pytest.fixture
def student(distilled):
    return FaceModel.load(distilled.student, "cpu")


@pytest.mark.parametrize("enrols", ["teacher", "student"])
def test_either_searches_the_others_gallery_never_below_the_teachers_threshold(
    cli, distilled, many_crops, enrols
):
    probing = distilled.student if enrols == "teacher" else distilled.teacher
    cli("embed", "--model", getattr(distilled, enrols), many_crops, "--aligned", "--output", "gallery.npz")
    Gallery.load("gallery.npz").save("gallery.npz")
    result = cli(
        "identify", "--model", probing, "--gallery", "gallery.npz", many_crops, "--aligned", "--json"
    )
    assert "cropped differently" not in result.err
    found = json.loads(result.out)

    enrolled = Embeddings.load("gallery.npz")
    means = enrolled.embeddings.reshape(24, 3, -1).mean(1)
    cosines = FaceModel.load(probing).embed(many_crops, aligned=True).embeddings @ means.T
    wanted = (cosines / np.linalg.norm(means, axis=1)).max(1)
    np.testing.assert_allclose([row["matches"][0]["score"] for row in found], wanted, atol=1e-5)
    assert all(0.7 <= row["threshold"] < 1 for row in found)
    assert {match["log10_lr"] for row in found for match in row["matches"]} == {None}


def test_with_an_fpir_each_probes_threshold_is_printed(cli, distilled, teacher, many_crops):
    teacher.embed(many_crops, aligned=True).save("gallery.npz")
    flags = "--gallery", "gallery.npz", "--aligned", "--fpir", "0.5"
    printed = cli("identify", "--model", distilled.student, many_crops / "p100", *flags).out
    assert printed.count("(threshold)") == 3
    assert "adjusted for each probe" in printed


def test_the_students_own_threshold_is_only_for_its_own_galleries(student, teacher, many_crops):
    own = Threshold(value=0.999999, score="cosine", pool="mean", origin="made up")
    teachers = own.model_copy(update={"value": 0.999995})
    link = student.card.teacher.model_copy(update={"threshold": teachers})
    student.card = student.card.model_copy(update={"threshold": own, "teacher": link})

    def threshold(enrols, **options):
        [result] = student.identify(
            PROBES[0], enrols.embed(many_crops, aligned=True), aligned=True, **options
        )
        return result.threshold

    assert threshold(student) == own.value
    assert threshold(teacher) == teachers.value
    assert threshold(teacher, threshold=0.2) == 0.2


def test_the_two_models_kappas_are_never_compared(student, teacher, many_crops, caplog):
    gallery = Gallery(replace(teacher.embed(many_crops, aligned=True), kappa=np.full(72, 900.0)))
    probes = replace(student.embed(PROBES, aligned=True), kappa=np.full(24, 50.0))
    assert gallery.search(probes, score="mls")[0].score_kind == "cosine"
    assert "so the cosine is used" in caplog.text
    with pytest.raises(InputError, match="cannot compare"):
        gallery.search(probes, score="mls", threshold=-100)


def test_unrelated_models_are_refused_and_one_model_enrols_a_whole_gallery(student, teacher, many_crops):
    gallery = Gallery(teacher.embed(many_crops, aligned=True))
    with pytest.raises(InputError, match="enrolled by the same model"):
        gallery.add(student.embed(PROBES[0], aligned=True), "new")
    assert len(gallery) == 24
    with torch.no_grad():
        for parameter in teacher.encoder.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    with pytest.raises(InputError, match="not this model's"):
        student.identify(PROBES, teacher.embed(many_crops, aligned=True), aligned=True)


def test_changing_the_weights_in_your_own_loop_drops_the_link(student, teacher, many_crops, caplog):
    gallery = teacher.embed(many_crops, aligned=True)
    encoder = student.encoder
    assert student.identify(PROBES[0], gallery, aligned=True)  # Reading the weights changes nothing.
    with torch.no_grad():
        for parameter in encoder.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    student.save("changed.safetensors")
    assert "link to its teacher" in caplog.text
    for model in student, FaceModel.load("changed.safetensors"):
        with pytest.raises(InputError, match="not this model's"):
            model.identify(PROBES[0], gallery, aligned=True)


def test_exports_keep_the_link_and_the_licence(student, teacher, many_crops, blob_yunet):
    student.export("student.onnx")
    gallery = teacher.embed(many_crops, aligned=True)
    by_onnx = FaceModel.load("student.onnx").identify(PROBES, gallery, aligned=True)
    by_torch = student.identify(PROBES, gallery, aligned=True)
    assert [result.person for result in by_onnx] == [result.person for result in by_torch]

    student.export_with_detector("faces.onnx")
    metadata = onnxruntime.InferenceSession("faces.onnx").get_modelmeta().custom_metadata_map
    card = json.loads(metadata["vmffl"])["contents"]
    assert card["licence"] == "the teacher's terms"
    assert card["teacher"]["threshold"]["value"] == 0.7
