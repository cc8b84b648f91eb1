"""`vmffl calibrate`, and the ratio that a training run stores."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import tiny_run, write

from vmffl import FaceModel, Gallery
from vmffl.calibration.calibrate import calibrate_on_folder
from vmffl.calibration.ratio import pairs_of_crops
from vmffl.data.crops import CachedCrops
from vmffl.data.sources import open_source
from vmffl.evaluation import BenchmarkSettings
from vmffl.model.embedder import Embedder

MODEL = "--model", "mine.safetensors"


def card_of(path="mine.safetensors"):
    return FaceModel.load(path, "cpu").card


def test_a_folder_gives_a_kappa_and_a_ratio(cli, trained, many_crops):
    shutil.copy(trained, "mine.safetensors")
    out = cli("calibrate", many_crops, "--aligned", *MODEL).out
    assert "minimum Cllr" in out
    assert "over 24 identities" in out
    assert card_of().length_kappa is not None
    assert card_of().likelihood_ratio.uses_kappa
    assert card_of().likelihood_ratio.fitted_on == "its owner's data"


def test_a_small_set_gives_a_new_kappa_and_drops_the_ratio_of_the_old_one(cli, with_ratio, crops):
    shutil.copy(with_ratio, "mine.safetensors")
    err = cli("calibrate", crops, "--aligned", *MODEL).err
    assert "needs 20 identities with two or more faces each, but this set has 7" in err
    assert "is dropped" in err
    assert card_of().length_kappa != card_of(with_ratio).length_kappa
    assert card_of().likelihood_ratio is None


def test_a_head_keeps_its_kappa_and_gets_only_the_ratio(cli, confident, many_crops, crops):
    shutil.copy(confident, "mine.safetensors")
    assert "needs 20 identities" in cli("calibrate", crops, "--aligned", *MODEL, code=2).err
    cli("calibrate", many_crops, "--aligned", *MODEL)
    assert card_of().likelihood_ratio.uses_kappa
    assert card_of().model_copy(update={"likelihood_ratio": None, "non_mated": None}) == card_of(confident)


def test_features_of_one_length_give_a_ratio_of_the_cosine_alone(many_crops):
    class Normalised(torch.nn.Conv2d):
        def forward(self, images):
            return torch.nn.functional.normalize(super().forward(images).flatten(1))

    model = FaceModel.from_module(Normalised(3, 1, 16, 16))
    calibrate_on_folder(model, BenchmarkSettings(benchmark="folder", root=many_crops, aligned=True))
    first, second = sorted(many_crops.glob("p100/*"))[:2]
    result = model.verify(first, second, aligned=True)
    assert result.kappa is None
    assert result.log10_lr > 0


def test_the_fit_has_pairs_of_no_one_and_two_degraded_faces(trained, many_crops, monkeypatch):
    model = FaceModel.load(trained, "cpu")
    faces = open_source(many_crops, aligned=True)
    crops = CachedCrops(faces, model.card.model.crop)
    originals = {crop.tobytes() for crop in crops.take(np.arange(72))}
    embed_crops = Embedder.embed

    def with_kappa_one_if_clean(embedder, pixels):
        is_clean = np.array([crop.tobytes() in originals for crop in pixels])
        return replace(embed_crops(embedder, pixels), kappa=is_clean.astype(float))

    monkeypatch.setattr(Embedder, "embed", with_kappa_one_if_clean)
    pairs = pairs_of_crops(model, crops, np.arange(72), faces.labels)
    clean_faces = pairs.kappa.sum(axis=0).astype(int)
    assert np.bincount(clean_faces[pairs.same]).tolist() == [72, 144, 72]
    assert np.bincount(clean_faces[~pairs.same]).tolist() == [2484, 4968, 2484]


def test_embeddings_are_fitted_as_they_are(cli, with_ratio, many_crops):
    shutil.copy(with_ratio, "mine.safetensors")
    faces = FaceModel.load(with_ratio, "cpu").embed(many_crops, aligned=True)
    faces.save("clean.npz")
    replace(faces, norms=faces.norms * np.resize([1, 0.1], len(faces))).save("mixed.npz")
    assert "of 72 faces have a low κ" in cli("calibrate", "--embeddings", "clean.npz", *MODEL).err

    write("some.txt", [f"p{number}" for number in range(100, 121)])
    result = cli("calibrate", "--embeddings", "mixed.npz", "--protocol", "some.txt", *MODEL)
    assert "low κ" not in result.err
    assert "over 21 identities" in result.out
    assert card_of().likelihood_ratio.fitted_on == "its owner's data"
    assert card_of().length_kappa == card_of(with_ratio).length_kappa


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda faces: faces.take(np.arange(30)), "this set has 10"),
        (lambda faces: replace(faces, people=[""] * len(faces)), "this set has 0"),
        (lambda faces: replace(faces, signature=-faces.signature), "not computed by this model"),
    ],
)
def test_unusable_embeddings_change_nothing(cli, with_ratio, many_crops, change, message):
    shutil.copy(with_ratio, "mine.safetensors")
    change(FaceModel.load(with_ratio, "cpu").embed(many_crops, aligned=True)).save("faces.npz")
    assert message in cli("calibrate", "--embeddings", "faces.npz", *MODEL, code=2).err
    assert card_of() == card_of(with_ratio)


def test_an_onnx_file_keeps_its_ratio_in_the_sidecar(cli, stand_in, many_crops):
    cli("calibrate", many_crops, "--aligned", "--model", stand_in)
    cli("import", stand_in, "--output", "mine.safetensors")
    assert card_of(stand_in).likelihood_ratio.fitted_on == "its owner's data"
    assert card_of().likelihood_ratio == card_of(stand_in).likelihood_ratio


def test_a_run_stores_a_ratio_only_from_enough_identities_that_the_model_never_saw(
    cli, with_ratio, many_crops
):
    def train(output, *overrides):
        return cli(
            *tiny_run(many_crops, "optim.max_steps=2", "data.min_images=2", *overrides), "--output", output
        )

    hold_out = "data.held_out_people=0.8"
    train("enough", hold_out, "validation.best=held_out_people/eer")
    assert card_of("enough/model.safetensors").likelihood_ratio is not None
    assert card_of("enough/best.safetensors").likelihood_ratio is not None

    assert re.search("has lost .*likelihood ratio", train("none", f"init={with_ratio}").err)
    assert card_of("none").likelihood_ratio is None

    train("memorised", hold_out, "init=none")
    assert card_of("memorised").likelihood_ratio is None


def test_a_confidence_run_fits_a_new_ratio_for_its_new_kappa(cli, with_ratio, many_crops):
    options = "stage=confidence", f"init={with_ratio}", "data.held_out_people=0.8", "optim.max_steps=2"
    cli(*tiny_run(many_crops, "data.min_images=2", *options), "--output", "head")
    assert card_of("head").likelihood_ratio not in (None, card_of(with_ratio).likelihood_ratio)


def test_the_training_identities_are_left_out_of_a_calibration(cli, trained, many_crops):
    identities = sorted(folder.name for folder in many_crops.iterdir())
    model = FaceModel.load(trained, "cpu")
    cli("embed", many_crops, "--aligned", "--model", trained, "--output", "faces.npz")
    for source in (many_crops, "--aligned"), ("--embeddings", "faces.npz"):
        calibrate = "calibrate", *source, "--model", "model.safetensors"
        model.trained_on = identities[:2]
        model.save("model.safetensors")
        assert f"over {len(identities) - 2} identities" in cli(*calibrate).out
        model.trained_on = identities[5:]
        model.save("model.safetensors")
        assert "--assume-unseen" in cli(*calibrate, code=2).err
    assert f"over {len(identities)} identities" in cli(*calibrate, "--assume-unseen").out


def test_the_non_mated_scores_are_those_of_the_clean_faces_and_decide_a_small_gallery(with_ratio, many_crops):
    model = FaceModel.load(with_ratio, "cpu")
    faces = model.embed(many_crops, aligned=True)
    good = faces.take(faces.kappa >= model.card.unsure_below)
    people = np.array(good.people)
    cosines = (good.embeddings @ good.embeddings.T)[people[:, None] < people]
    assert model.card.non_mated.quantiles == pytest.approx(np.quantile(cosines, [0.9, 0.99]), abs=2e-3)
    [result] = Gallery(good.take([0]), "cpu").search(good.take([0]))
    assert (result.decision, result.threshold) == ("known", pytest.approx(model.card.non_mated.quantiles[1]))
