"""Validation during a run, and the best model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_json, records, tiny_run, weights
from training.own_parts import HELD_OUT, run, write_benchmark

from vmffl.evaluation import evaluate_model
from vmffl.model.files import read_tensors
from vmffl.training.validation import Validator


def test_shared_people_are_warned_of(cli, crops):
    result = cli(
        *tiny_run(crops, "validation.benchmarks=[{benchmark: folder}]", "run.tensorboard=true"),
        "--output",
        "run",
    )
    assert "includes 7 of the 7 identities" in result.err
    assert "includes 7 of the 7 identities" in Path("run/report.html").read_text()
    assert any(Path("run/tensorboard").iterdir())


def test_the_bootstrap_samples_of_a_head_are_those_of_the_calibrated_model():
    benchmark = write_benchmark("mixed", lambda row: row % 3) | {"score": "mls"}
    run("start")
    run("head", init="start", stage="confidence", validation={"benchmarks": [benchmark]})
    wanted = evaluate_model("head", **benchmark).draws["accuracy"]
    found = read_json("head/bootstrap.json")["folder/accuracy"]["draws"]
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(("key", "step"), [("folder/eer", 2), ("accuracy", 3)])
def test_the_best_model_is_kept_across_a_resume(cli, crops, monkeypatch, key, step):
    cli(*tiny_run(crops, "output=until", f"optim.max_steps={step}"))
    values = iter([0.5, 0.1, 0.9, 0.5, 0.8, 0.2])
    metrics = "folder/eer", "folder/accuracy"
    monkeypatch.setattr(Validator, "benchmark_metrics", lambda *_: dict.fromkeys(metrics, next(values)))
    arguments = tiny_run(
        crops, f"validation={{best: {key}, every_steps: 1, benchmarks: [{{benchmark: folder}}]}}"
    )
    cli(*arguments, "output=run", "optim.max_steps=4")
    assert f"model of step {step}," in cli(*arguments, "output=run", "optim.max_steps=6", "--resume").err
    assert "Did you mean 'folder/eer'?" in cli(*arguments, "validation.best=folder/err", code=2).err
    torch.testing.assert_close(weights("run", "best"), weights("until", "model"), atol=0, rtol=0)


def test_the_best_model_outlasts_a_resume_with_another_metric():
    run("run", optim={"max_steps": 2}, **HELD_OUT)
    before = Path("run/best.safetensors").read_bytes()
    run("run", resume=True, data=HELD_OUT["data"], validation={"best": "held_out/accuracy"})
    assert Path("run/earlier-best.safetensors").read_bytes() == before


@pytest.mark.parametrize("is_only_moved", [True, False])
def test_a_best_value_outlasts_a_move_of_its_benchmark_but_not_other_images(is_only_moved):
    easy = write_benchmark("easy", lambda row: row % 4)
    run("run", optim={"max_steps": 2}, validation={"best": "eer", "benchmarks": [easy]})
    first_best = Path("run/best.safetensors").read_bytes()

    identities = 4 if is_only_moved else 3  # With three, each folder is a mixture of them.
    other = write_benchmark("other", lambda row: row % identities)
    run("run", resume=True, validation={"best": "eer", "benchmarks": [other]})

    eers = [record["folder/eer"] for record in records("run") if "folder/eer" in record]
    _, progress = read_tensors(Path("run/checkpoint.safetensors"), "checkpoint")
    if is_only_moved:
        assert progress["best"]["value"] == min(eers)
        assert not Path("run/earlier-best.safetensors").exists()
    else:
        assert progress["best"]["value"] == min(eers[1:])
        assert Path("run/earlier-best.safetensors").read_bytes() == first_best
