"""A calibrated model: its likelihood ratios and its probabilities."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import pattern

from vmffl import FaceModel, InputError
from vmffl.embeddings import Embeddings
from vmffl.embeddings.scores import LikelihoodRatio

FIRST = [pattern(0), pattern(1), pattern(2)]
SECOND = [pattern(0, 1), pattern(5), pattern(2, 1)]


@pytest.fixture
def model(with_ratio):
    return FaceModel.load(with_ratio, "cpu")


def ratio_of(model):
    return model.verify(FIRST[0], SECOND[0], aligned=True).log10_lr


@pytest.mark.parametrize("score", ["cosine", "mls"])
def test_verify_identify_and_log10_lr_agree(model, score):
    second = model.embed(SECOND, aligned=True)
    by_row = model.log10_lr(model.embed(FIRST, aligned=True), second)
    assert by_row[0] > by_row[1] + 0.1  # Both are near zero, and their signs vary by processor.
    for row, expected in enumerate(by_row):
        verified = model.verify(FIRST[row], SECOND[row], aligned=True, score=score)
        [found] = model.identify(FIRST[row], second.take([row]), aligned=True, score=score)
        assert verified.log10_lr == pytest.approx(expected, abs=1e-3)
        assert found.matches[0].log10_lr == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kappa", [None, np.full(3, 1e-3)], ids=["none", "an earlier one"])
def test_a_gallery_from_before_the_calibration_gets_the_present_kappa(model, kappa):
    gallery = model.embed(SECOND, aligned=True)
    [expected] = model.identify(FIRST[0], gallery, aligned=True)
    [found] = model.identify(FIRST[0], replace(gallery, kappa=kappa), aligned=True)
    assert found.matches == expected.matches


def test_a_kappa_from_an_earlier_head_enters_no_ratio(confident):
    model = FaceModel.load(confident, "cpu")
    gallery = model.embed(SECOND, aligned=True)
    ratio = LikelihoodRatio(
        kappa_range=(1, 99), slopes=[1, 2, 3], intercepts=[0] * 3, bounds=(-9, 9), fitted_on=""
    )
    for unsure_below, has_ratio in (model.card.unsure_below, True), (2 * model.card.unsure_below, False):
        model.card = model.card.model_copy(update={"likelihood_ratio": ratio, "unsure_below": unsure_below})
        [found] = model.identify(FIRST[0], gallery, aligned=True)
        assert (found.matches[0].log10_lr is not None) == has_ratio


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda faces: faces.take([0]), "row by row"),
        (lambda faces: faces.embeddings, "must be an Embeddings"),
        (lambda faces: replace(faces, signature=-faces.signature), "were made by another model"),
        (lambda faces: Embeddings(faces.names, faces.embeddings), "needs a κ"),
    ],
)
def test_log10_lr_refuses_unusable_embeddings(model, change, message):
    faces = model.embed(FIRST, aligned=True)
    with pytest.raises(InputError, match=message):
        model.log10_lr(faces, change(faces))


@pytest.mark.parametrize("prior", [0, 1, 50, -0.1, float("nan"), None])
def test_an_impossible_prior_is_refused(model, prior):
    with pytest.raises(InputError, match="prior must be a probability"):
        model.verify(FIRST[0], SECOND[0], aligned=True, prior=prior)


def test_a_model_without_a_ratio_gives_none(trained, caplog):
    model = FaceModel.load(trained, "cpu")
    result = model.verify(FIRST[0], SECOND[0], aligned=True, prior=0.1)
    assert result.log10_lr is None
    assert result.probability is None
    assert "the prior has no effect" in caplog.text
    with pytest.raises(InputError, match="vmffl calibrate"):
        model.log10_lr(*[model.embed(FIRST, aligned=True)] * 2)


@pytest.mark.parametrize(
    ("log10_lr", "prior", "words"),
    [
        (2.1, 0.01, "130 times as likely for one person as for two people, so with a prior of 0.01 the "),
        (2.1, 0.01, "probability of one person is 55.98%."),
        (-1, 0.5, "10 times as likely for two people as for one person"),
        (6, 0.5, "1,000,000 times"),
        (6, 0.5, "is above 99.99%."),
        (-6, 0.5, "is below 0.01%."),
    ],
)
def test_the_terminal_says_it_in_one_sentence(cli, model, crops, log10_lr, prior, words):
    fixed = LikelihoodRatio(kappa_range=None, slopes=[0], intercepts=[log10_lr], bounds=(-9, 9), fitted_on="")
    model.card = model.card.model_copy(update={"likelihood_ratio": fixed})
    model.save("fixed.safetensors")
    images = crops / "p0/0.png", crops / "p0/1.png"
    assert words in cli("verify", *images, "--aligned", "--model", "fixed.safetensors", "--prior", prior).out


def test_the_commands_json_has_the_ratio_and_only_verifys_a_probability(cli, with_ratio, crops):
    options = "--aligned", "--model", with_ratio, "--json"
    verified = json.loads(cli("verify", crops / "p0/0.png", crops / "p1", *options).out)
    [found] = json.loads(cli("identify", crops / "p0/0.png", "--gallery", crops, "--top", 7, *options).out)
    [match] = [match for match in found["matches"] if match["person"] == "p1"]
    assert verified["prior"] == 0.5
    assert verified["probability"] == pytest.approx(1 / (1 + 10 ** -verified["log10_lr"]))
    assert match.keys() == {"person", "score", "log10_lr"}
    assert match["log10_lr"] == pytest.approx(verified["log10_lr"], abs=1e-3)


def test_the_ratio_survives_reading_the_encoder_and_an_export(model):
    expected = ratio_of(model)
    assert model.encoder is not None
    model.export("model.onnx")
    assert ratio_of(model) == pytest.approx(expected)
    assert ratio_of(FaceModel.load("model.onnx", "cpu")) == pytest.approx(expected, abs=1e-2)
