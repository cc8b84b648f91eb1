"""A whole run, and the model that it writes."""

from pathlib import Path

import pytest
import torch
from helpers import records, tiny_run, weights, write_people
from training.own_parts import HELD_OUT, calibrated_start, run

from vmffl import FaceModel
from vmffl.training.validation import Validator


@pytest.mark.usefixtures("with_curves")
def test_a_run_learns_validates_and_reports(cli, crops, device):
    write_people("others", people=4, each=4, first=20)
    validation = (
        "validation={untrained: true, benchmarks: [{benchmark: folder, root: others, aligned: true}]}"
    )
    options = [
        "optim.epochs=15",
        "data.held_out=0.2",
        f"run.device={device}",
        "run.precision=auto",
        "loss.learn_kappa=true",
    ]
    result = cli(*tiny_run(crops, *options, validation), "--output", "run")
    log = records("run")
    losses = [record["loss"] for record in log if "loss" in record]
    assert sum(losses[-3:]) / 3 < 0.6 * losses[0]  # rounding changes a run as much as its seed does
    assert log[0]["step"] == 0
    assert log[-1]["held_out/accuracy"] > 0.7
    assert log[-1]["folder/eer"] < 0.3
    assert "untrained" in result.out
    assert "The training data includes" not in result.err
    assert Path("run/report.html").read_text().count("<img") >= 4
    people = [f"p{n}" for n in range(7)]
    assert FaceModel.load("run").trained_on.among(people) == people
    assert Path("run/people.txt").read_text().split() == people


def test_starting_from_a_model_on_new_people(cli, crops, trained):
    cli(*tiny_run(crops, f"init={trained}", "optim.lr=1e-9"), "--output", "run")
    key = "backbone.body.1.weight"
    torch.testing.assert_close(weights("run", "model")[key], weights(trained.parent, "model")[key])
    assert len(weights("run")["objective/loss.weight"]) == 7
    assert len(FaceModel.load("run").trained_on) == 37


def test_only_unchanged_weights_keep_the_starting_models_card(monkeypatch):
    calibrated = calibrated_start()
    monkeypatch.setattr(Validator, "_held_out_metrics", lambda *_: {"held_out/loss": 1.0})
    run("run", init="start", **HELD_OUT)
    best = FaceModel.load("run/best.safetensors")
    assert best.card == calibrated.card
    assert len(best.trained_on) == 1
    assert "someone else" in best.trained_on
    assert FaceModel.load("run").card == best.card
    last = FaceModel.load("run/model.safetensors").card
    assert last.threshold is None
    assert last.length_kappa is None


def test_a_wholly_frozen_backbone_keeps_its_card():
    calibrated = calibrated_start()
    run("run", optim={"freeze": "backbone", "ema": 0.9}, init="start")
    assert FaceModel.load("run").card == calibrated.card
