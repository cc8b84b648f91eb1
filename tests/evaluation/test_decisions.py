"""A model's stored threshold, and what an evaluation says about its likelihood ratios."""

import shutil
from itertools import combinations
from pathlib import Path

import layouts
import numpy as np
import pytest
from helpers import naive_cllr, pattern, read_json, save, write, write_people

from vmffl import FaceModel, InputError
from vmffl.benchmarks import lfw
from vmffl.embeddings import Threshold
from vmffl.embeddings.scores import LikelihoodRatio
from vmffl.evaluation import evaluate_model, load_settings, run_benchmark
from vmffl.metrics import min_cllr

LEFT, RIGHT = np.array(list(combinations(range(42), 2))).T
SAME = LEFT // 6 == RIGHT // 6


@pytest.fixture
def model(with_ratio, crops):
    """A model for which a third of the faces have a low κ, and whose ratio is strong for many pairs."""
    model = FaceModel.load(with_ratio, "cpu")
    faces = model.embed(crops, aligned=True)
    low, high = np.quantile(cosines_of(faces), [0.3, 0.7])
    slope = 2 / (high - low)
    ratio = LikelihoodRatio(
        kappa_range=np.quantile(faces.kappa, [0.1, 0.9]).tolist(),
        slopes=[slope, 1.1 * slope, 1.2 * slope],
        intercepts=[1 - slope * high] * 3,
        bounds=(-5, 5),
        fitted_on="made-up faces",
    )
    limit = float(np.quantile(faces.kappa, 1 / 3))
    model.card = model.card.model_copy(update={"unsure_below": limit, "likelihood_ratio": ratio})
    return model


def cosines_of(faces):
    return (faces.embeddings[LEFT] * faces.embeddings[RIGHT]).sum(axis=1)


def naive_unsure_share(model, crops):
    faces = model.embed(crops, aligned=True)
    has_low_kappa = np.minimum(faces.kappa[LEFT], faces.kappa[RIGHT]) < model.card.unsure_below
    answers = np.where(cosines_of(faces) >= model.card.threshold.value, 1, -1)
    is_unsure = has_low_kappa & (answers * log10_lr_of_all_pairs(model, crops) < 1)
    assert 0 < is_unsure.sum() < has_low_kappa.sum(), "the ratio must decide some of the pairs"
    return is_unsure.mean()


def log10_lr_of_all_pairs(model, crops):
    faces = model.embed(crops, aligned=True)
    return model.log10_lr(faces.take(LEFT), faces.take(RIGHT))


def test_cllr_and_the_unsure_share_are_verifys_whatever_the_evaluations_score(model, crops):
    faces = model.embed(crops, aligned=True)
    value = float(np.quantile(cosines_of(faces), 0.8501))
    threshold = Threshold(value=value, score="cosine", pool="mean", origin="made up")
    model.card = model.card.model_copy(update={"threshold": threshold})
    figures = evaluate_model(model, "folder", root=crops, aligned=True, score="mls").figures
    log10_lr = log10_lr_of_all_pairs(model, crops)
    assert figures["cllr"] == pytest.approx(naive_cllr(log10_lr, SAME), abs=1e-4)
    assert figures["min_cllr"] == pytest.approx(min_cllr(log10_lr, SAME), abs=1e-3)
    assert figures["unsure"] == pytest.approx(naive_unsure_share(model, crops))


def test_the_unsure_share_is_for_a_threshold_that_has_just_been_stored(model, crops):
    model.save("mine.safetensors")
    result = evaluate_model("mine.safetensors", "folder", root=crops, aligned=True, store_threshold="far=0.5")
    stored = FaceModel.load("mine.safetensors", "cpu")
    assert result.figures["unsure"] == pytest.approx(naive_unsure_share(stored, crops))
    assert not any("has no threshold" in note for note in result.notes)


def test_groups_get_their_cllr_and_false_match_rates_between_them(cli, model, crops):
    model.save("mine.safetensors")
    groups = np.array(["a", "a", "b", "b", "b", "c", ""])
    write("groups.csv", [f"p{person},{group}" for person, group in enumerate(groups)])
    options = "--root", crops, "--aligned", "--groups", "groups.csv", "--json", "o.json"
    assert "between group" in cli("eval", "folder", "--model", "mine.safetensors", *options).out
    figures = read_json("o.json")
    left_group = groups[LEFT // 6]
    right_group = groups[RIGHT // 6]
    is_within = (left_group == "b") & (right_group == "b")
    expected = naive_cllr(log10_lr_of_all_pairs(model, crops)[is_within], SAME[is_within])
    assert figures["groups"]["b"]["cllr"] == pytest.approx(expected, abs=1e-4)
    assert figures["groups"]["c"]["cllr"] is None

    is_accepted = cosines_of(model.embed(crops, aligned=True)) >= figures["threshold"]
    assert is_accepted[~SAME].any(), "there must be false matches to count"
    for first, second in combinations("abc", 2):
        is_between = (left_group == first) & (right_group == second)
        rate = figures["groups"][first]["false_match_with"][second]
        assert rate == figures["groups"][second]["false_match_with"][first]
        assert rate["pairs"] == is_between.sum()
        assert rate["errors"] == is_accepted[is_between].sum()
        assert rate["low"] <= rate["rate"] <= rate["high"]


def test_a_comparison_shows_the_ratio_of_the_one_model_that_has_one(cli, trained, with_ratio, crops):
    shutil.copy(trained, "plain.safetensors")
    shutil.copy(with_ratio, "calibrated.safetensors")
    models = "--model", "plain.safetensors", "--model", "calibrated.safetensors"
    outputs = "--json", "o.json", "--table", "o.csv", "--report", "o.html"
    cli("eval", "folder", "--root", crops, "--aligned", *models, *outputs)
    figures = read_json("o.json")["models"]
    assert not {"cllr", "min_cllr", "unsure"} & figures["plain"].keys()
    assert f",Cllr,,{figures['calibrated']['cllr']:.4f}," in Path("o.csv").read_text()
    for title, count in ("Reliability diagram", 1), ("Tippett plot", 1), ("Error versus discard", 2):
        assert Path("o.html").read_text().count(f'alt="{title}"') == count


@pytest.mark.parametrize(
    ("is_view2", "fitted_on"), [(True, "peopleDevTrain"), (True, "mine"), (False, "peopleDevTrain")]
)
def test_cllr_on_view_2_says_that_it_shares_identities_with_the_calibration(
    model, monkeypatch, is_view2, fitted_on
):
    root = Path("data")
    for name, person in layouts.lfw(root).people.items():
        save(root / "lfw" / name, pattern(person, int(name[-5])))
    if is_view2:
        monkeypatch.setattr(lfw, "_VIEW2_FOLD_SIZES", [8] * 3)
    ratio = model.card.likelihood_ratio.model_copy(update={"fitted_on": fitted_on})
    model.card = model.card.model_copy(update={"likelihood_ratio": ratio})
    evaluate_model(model, "lfw", root=root, aligned=True, json="o.json", table="o.tex")
    overlaps = is_view2 and fitted_on == "peopleDevTrain"
    for output in "o.json", "o.tex":
        assert ("shares identities with peopleDevTrain" in Path(output).read_text()) == overlaps


@pytest.mark.parametrize("benchmark", ["folder", "pairs"])
def test_images_without_a_face_set_no_threshold(trained, benchmark):
    def stored_threshold():
        paths = sorted(Path("set").rglob("*.png"))
        names = ["/".join(path.parts[-2:]) for path in paths]
        write("set/pairs.csv", [f"{a},{b},{a[:2] == b[:2]}" for a, b in combinations(names, 2)])
        result = evaluate_model(
            "m.safetensors", benchmark, root="set", aligned=True, store_threshold="far=0.1"
        )
        return FaceModel.load("m.safetensors").card.threshold.value, result.notes

    FaceModel.load(trained).save("m.safetensors")
    write_people("set", people=4, each=3)
    expected, _ = stored_threshold()
    for identity in range(4):  # `vmffl align` keeps the central crops of such images here.
        save(f"set/.no-face/p{identity}/blank.png", pattern(99))
    found, notes = stored_threshold()
    assert found == pytest.approx(expected, abs=1e-5)
    assert "That threshold was fitted without the 4 images in which no face was found." in notes


def test_a_threshold_is_fitted_without_the_training_identities(trained):
    write_people("photos", people=7, each=4)
    write("new.txt", ["p3", "p4", "p5", "p6"])
    model = FaceModel.load(trained, "cpu")

    def stored(trained_on, **options):
        model.trained_on = trained_on
        model.save("model.safetensors")
        options |= {"root": "photos", "aligned": True, "store_threshold": "far=0.1"}
        return evaluate_model("model.safetensors", "folder", **options).figures["stored_threshold"]

    found = stored(["P0", "p1", "p2"])
    assert found["pairs"] == 16 * 15 // 2
    assert found["value"] == pytest.approx(stored([], protocol="new.txt")["value"])
    nearly_all = [f"p{number}" for number in range(6)]
    with pytest.raises(InputError, match=r"6 identities are left out.*assume_unseen=True"):
        stored(nearly_all)
    assert stored(nearly_all, assume_unseen=True)["pairs"] == 28 * 27 // 2
    flags = {"benchmark": "folder", "root": "photos", "aligned": True, "model": "model.safetensors"}
    (job,) = load_settings(None, flags).benchmarks
    result = run_benchmark(job, store_threshold="far=0.1", assume_unseen=True)
    assert result.figures["stored_threshold"]["pairs"] == 28 * 27 // 2
