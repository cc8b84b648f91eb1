"""A resumed run gives the result of one that was never interrupted."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import photograph, records, save, tiny_run, wait_for_step, weights
from training.own_parts import IMAGES, Flickering, assert_same, calibrated_start, disturb_generators, run

from vmffl import InputError
from vmffl.model.files import read_tensors, write_tensors


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["optim.name=adamw", "optim.lr=0.01"],
        ["optim.name=muon", "loss.sample_rate=0.5", "optim.batch_size=4"],
        ["optim.name=muon", "model.members=2", "model.backbone.dropout=0.3", "loss.label_noise=true"],
        ["loss.sample_rate=0.5", "optim.batch_size=4", "optim.accumulate=2", "loss.label_noise=true"],
        ["loss.margin=adaface", "run.precision=fp16"],
        [
            "optim.ema=0.9",
            "optim.clip=0.5",
            "optim.freeze=[body.1]",
            "optim.freeze_batch_norm=true",
            "data.workers=2",
        ],
    ],
)
def test_resuming_in_mid_epoch_gives_the_same_weights(cli, crops, options):
    arguments = tiny_run(crops, "optim.max_steps=8", *options)
    cli(*arguments, "--output", "whole")
    cli(*arguments, "--output", "broken", "optim.max_steps=4")
    cli("train", "--config", "broken/config.yaml", "--resume", "optim.max_steps=8")
    assert_same("whole", "broken")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])  # `test_preemption.py` sends SIGTERM.
def test_a_killed_run_resumes_to_the_same_weights(cli, crops, number):
    arguments = tiny_run(crops, "optim.epochs=25", "run.log_every=1")
    is_killed = number == signal.SIGKILL
    workers = "data.workers=0" if is_killed else "data.workers=1"  # An orphaned one lingers for some seconds.
    command = [sys.executable, "-m", "vmffl", *arguments, workers, "--output", "broken"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        wait_for_step(process, "broken", 5)
        os.killpg(process.pid, number)  # as a terminal does
        message = process.communicate()[1]
    if is_killed:
        assert process.returncode == -9
        assert "continue with --resume" not in message
    else:
        assert process.returncode == 1
        assert "continue with --resume" in message
    cli(*arguments, "--output", "broken", "--resume")
    cli(*arguments, "--output", "whole")
    assert_same("whole", "broken")
    assert [(r["step"], r["loss"]) for r in records("broken")] == [
        (r["step"], r["loss"]) for r in records("whole")
    ]


def test_random_parts_give_one_result_with_workers_a_resume_and_any_earlier_state():
    parts = {"backbone": {"noise": 0.1}, "loss": {"name": "random_scale"}, "dataset": Flickering(IMAGES)}
    run("whole", **parts, data={"held_out": 0.3})
    disturb_generators(1)
    run("broken", **parts, data={"held_out": 0.3, "workers": 1}, optim={"max_steps": 2})
    disturb_generators(2)
    run("broken", **parts, data={"held_out": 0.3}, resume=True)
    assert_same("whole", "broken")
    whole, broken = (
        [record.get("held_out/loss") for record in records(name)] for name in ("whole", "broken")
    )
    assert whole == broken


def test_a_head_is_calibrated_alike_after_a_crash_behind_the_last_step():
    calibrated_start()
    head = {"dataset": Flickering(IMAGES), "init": "start", "stage": "confidence"}
    run("run", **head)
    before = weights("run", "model")
    Path("run/model.safetensors").unlink()
    run("run", **head, resume=True)
    torch.testing.assert_close(weights("run", "model"), before, atol=0, rtol=0)


def test_a_head_resumes_only_on_the_backbone_that_it_started_from():
    run("start")
    run("whole", init="start", stage="confidence")
    run("broken", optim={"max_steps": 2}, init="start", stage="confidence")
    Path("start/model.safetensors").rename("moved.safetensors")
    run("start", optim={"epochs": 3}, resume=True)
    with pytest.raises(InputError, match="does not have the weights that this run started from"):
        run("broken", init="start", stage="confidence", resume=True)
    run("broken", init="moved.safetensors", stage="confidence", resume=True)
    assert_same("whole", "broken", "model")


@pytest.mark.parametrize("has_rates", [True, False])
def test_relative_rates_of_a_pretrained_network_outlast_a_resume(has_rates):
    relative = {"name": "adamw", "relative": True}
    run("whole", {"pretrained": True}, relative)
    run("broken", {"pretrained": True}, relative | {"max_steps": 2})
    if not has_rates:  # Earlier releases did not store them.
        checkpoint = Path("broken/checkpoint.safetensors")
        tensors, progress = read_tensors(checkpoint, "checkpoint")
        progress.pop("learning_rates", None)
        write_tensors(checkpoint, "checkpoint", tensors, progress)
    run("broken", {"pretrained": True}, relative, resume=True)
    assert_same("whole", "broken")


def test_relative_rates_outlast_a_change_of_the_starting_model():
    relative = {"name": "adamw", "relative": True}
    run("start")
    run("whole", optim=relative, init="start")
    run("broken", optim=relative | {"max_steps": 2}, init="start")
    run("start", optim={"epochs": 3}, resume=True)
    run("broken", optim=relative, init="start", resume=True)
    assert_same("whole", "broken")


def test_a_run_of_the_first_release_resumes_although_more_faces_are_now_found(cli, orl, monkeypatch):
    for person in range(31, 41):
        for number in 1, 2, 3:
            save(
                f"set/s{person}/{number}.png",
                photograph(orl, person, number, (104, 84) if number == 1 else (200, 200)),
            )
    arguments = tiny_run("set", "data.aligned=null", "output=run")
    with monkeypatch.context() as patch:
        patch.setenv("VMFFL_CACHE", "earlier")
        patch.setattr(
            "vmffl.align.detection._checked_for_rotation", lambda detector, image, choice, first: first
        )
        before = re.search(r"Training on \d+ images", cli(*arguments, "optim.max_steps=1").err)[0]
    tensors, progress = read_tensors(Path("run/checkpoint.safetensors"), "checkpoint")
    assert progress.pop("left_out")
    write_tensors(Path("run/checkpoint.safetensors"), "checkpoint", tensors, progress)
    assert before in cli(*arguments, "--resume").err
    assert before not in cli(*arguments, "--overwrite").err
