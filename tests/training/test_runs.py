import copy
import math
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import helpers
import pytest
import torch
from filelock import FileLock
from helpers import pattern, photograph, records, save, tiny_run, wait_for_step, weights, write, write_people
from layouts import write_recordio

from vmffl import FaceModel, VMFMixtureLoss
from vmffl.backbones import Res27
from vmffl.images.reading import encode_png
from vmffl.model.files import read_tensors, write_tensors
from vmffl.training.step import Stepper


def assert_same_run(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)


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
    assert FaceModel.load("run").trained_on == people
    assert Path("run/people.txt").read_text().split() == people


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["optim.name=adamw", "optim.lr=0.01"],
        ["optim.name=muon", "loss.sample_rate=0.5", "optim.batch_size=4"],
        ["optim.name=muon", "model.members=2", "model.backbone.dropout=0.3"],
        ["loss.sample_rate=0.5", "optim.batch_size=4", "optim.accumulate=2"],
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
    assert_same_run("whole", "broken")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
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
    assert_same_run("whole", "broken")
    assert [(r["step"], r["loss"]) for r in records("broken")] == [
        (r["step"], r["loss"]) for r in records("whole")
    ]


def test_accumulation_gives_the_step_of_the_whole_batch(cli, crops):
    for passes in 1, 3:
        cli(
            *tiny_run(
                crops, "model.backbone.batch_norm=none", "optim.max_steps=2", f"optim.accumulate={passes}"
            ),
            "--output",
            passes,
        )
    torch.testing.assert_close(weights(1), weights(3), atol=1e-4, rtol=1e-3)


def test_folders_lists_and_recordio_train_the_same_model(cli, crops):
    files = sorted(crops.rglob("*.png"))
    labels = [int(file.parent.name[1:]) for file in files]
    write(
        "list.txt", [f"{file.relative_to(crops)} {label}" for file, label in zip(files, labels, strict=True)]
    )
    write_recordio("rec", [file.read_bytes() for file in files], labels)
    cli(*tiny_run(crops), "--output", "a")
    for number, source in enumerate(
        [["data.list=list.txt"], ["data.root=rec"], ["data.root=rec/train.rec", "data.cache=false"]]
    ):
        cli(*tiny_run(crops, *source), "--output", number)
        assert_same_run("a", number)


def test_who_is_trained_on(cli, caplog):
    write_people("photos", people=5, each=3)
    save("photos/rare/0.png", pattern(9))
    Path("photos/p1/0.png").write_bytes(encode_png(pattern(1))[:200])
    write("keep.txt", ["5", *(f"{name}\t3" for name in ("p0", "p1", "p2", "p3", "rare"))])
    write("drop.txt", ["P2"])
    options = ["data.min_images=3", "data.include=keep.txt", "data.exclude=drop.txt"]
    assert "cannot be read, such as p1/0.png" in cli(*tiny_run("photos", *options), "--output", "run").err
    assert FaceModel.load("run").trained_on == ["p0", "p3"]


def test_a_very_small_set_still_holds_people_out_and_is_told_to_train_longer(cli):
    result = cli(*tiny_run(write_people("photos", people=12, each=2), "data.held_out_people=0.001"))
    assert "Training on 18 images of 9 people" in result.err
    advice = "Try optim.epochs=300 optim.warmup_epochs=100"
    assert f"only 3 steps, which is too few to learn much. {advice}" in result.err
    assert "held_out_people/eer" in result.out


def test_shared_people_are_warned_of(cli, crops):
    result = cli(
        *tiny_run(crops, "validation.benchmarks=[{benchmark: folder}]", "run.tensorboard=true"),
        "--output",
        "run",
    )
    assert "includes 7 of the 7 identities" in result.err
    assert "includes 7 of the 7 identities" in Path("run/report.html").read_text()
    assert any(Path("run/tensorboard").iterdir())


def test_starting_from_a_model_on_new_people(cli, crops, trained):
    cli(*tiny_run(crops, f"init={trained}", "optim.lr=1e-9"), "--output", "run")
    key = "backbone.body.1.weight"
    torch.testing.assert_close(weights("run", "model")[key], weights(trained.parent, "model")[key])
    assert len(weights("run")["objective/loss.weight"]) == 7
    assert len(FaceModel.load("run").trained_on) == 37


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(cli, crops, monkeypatch):
    arguments = tiny_run(crops, "optim.epochs=20", "model.backbone.batch_norm=none")
    cli(*arguments, "--output", "run", "optim.max_steps=3")
    before = Path("run/checkpoint.safetensors").read_bytes()
    forward = Stepper._summed_loss
    monkeypatch.setattr(Stepper, "_summed_loss", lambda self, part: forward(self, part) * math.nan)
    result = cli(*arguments, "--output", "run", "--resume", code=1)
    assert "not finite at step 24. The checkpoint of step 3 is kept" in result.err
    assert Path("run/checkpoint.safetensors").read_bytes() == before


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_a_bad_step_changes_no_weight_momentum_or_statistic(optimizer, device):
    network = Res27(dim=8, width=2, blocks=(1,), downsample=4, batch_norm="all")
    step = helpers.stepper(
        network, VMFMixtureLoss(8, 6), device, optim={"name": optimizer}, run={"precision": "fp32"}
    )

    def state():
        tensors = {k: v for k, v in step.objective.state_dict().items() if "tracked" not in k}
        return copy.deepcopy([tensors, [trained.state for trained in step.optimizer.states()]])

    step([helpers.micro_batch(device)], 1.0)
    before = state()
    with network.body[1].register_forward_hook(lambda layer, inputs, output: output * math.inf):
        step([helpers.micro_batch(device)], 1.0)
    torch.testing.assert_close(state(), before, atol=0, rtol=0)
    assert step([helpers.micro_batch(device)], 1.0).isfinite()
    assert not torch.equal(state()[0]["network.body.1.weight"], before[0]["network.body.1.weight"])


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


def test_a_run_folder_is_never_overwritten_unasked(cli, crops):
    arguments = [*tiny_run(crops), "--output", "run"]
    cli(*arguments)
    write("run/notes.txt", ["mine"])
    assert "is not empty" in cli(*arguments, code=2).err
    assert "optim.lr was 0.1, and is now 0.2" in cli(*arguments, "--resume", "optim.lr=0.2", code=2).err
    assert "have changed" in cli(*arguments, "--resume", f"data.root={write_people('new', 7, 5)}", code=2).err
    cli(*arguments, "--overwrite", "data.min_images=99", code=2)
    assert Path("run/model.safetensors").exists()
    with FileLock("run/.lock"):
        assert "another run is using" in cli(*arguments, "--overwrite", code=2).err
    cli(*arguments, "--overwrite", "optim.epochs=1")
    assert records("run")[-1]["step"] == 3
    assert Path("run/notes.txt").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.epocs=3", "unknown key 'optim.epocs'. Did you mean 'optim.epochs'?"),
        ("model.width=3", "Did you mean 'model.backbone.width'?"),
        ("optim.lr=fast", "optim.lr: Input should be a valid number"),
        ("optim.lr", "expected section.key=value"),
        ("optim.accumulate=9", "Increase optim.batch_size"),
        ("run.device=cuda:99", "CUDA GPUs here"),
        ("data.root=nowhere", "does not exist"),
        ("data.include=nobody.txt", "no file 'nobody.txt'"),
        ("data.aligned=null", "size of aligned crops"),
        ("loss={name: softmax, margin: cosface}", "the loss softmax has no such option"),
        ("loss={m: 0.3}", "the loss vmf without a margin has no such option"),
        ("loss={margin: multiplier}", "loss.m: the loss vmf with the margin multiplier needs this option"),
        ("optim.freeze=stem", "'stem' matches no parameter. The parameters are in these modules: body.1"),
        ("optim.freeze=*", "nothing to train"),
        ("validation.best=eer", "this run has no validation metrics"),
        ("model.crop.size=[64,64]", "has a fixed size. Remove `size`, or set `template: resize`"),
        ("model.backbone={width: 4096}", "parameters, and the limit is 2,000,000,000"),
        ("model.backbone.blocks=[100000000]", "less than or equal to 200"),
        (f"seed={2**64}", "seed: Input should be less than"),
        ("optim.accumulate=1000000000000", "less than or equal to 65536"),
        ("loss.kappa=1e300", "loss.kappa: Input should be less than"),
        ("seed=" + "[" * 30 + "]" * 30, "20 levels of nesting"),
        ("seed=[&a [*a]]", "exceeds the limit"),
        (
            "seed=[&a [1,1,1,1,1,1,1,1,1,1,1,1]"
            + "".join(f", &{b} [{f'*{a},' * 12}]" for a, b in ("ab", "bc", "cd"))
            + "]",
            "exceeds the limit",
        ),
        ("seed=[2026-13-45]", "seed: Input should be a valid integer"),
        ("stage=confidence", "needs a trained model"),
        ("validation.benchmarks=[{benchmark: lfw}]", "found no pairs.txt"),
        ("validation.benchmarks=[{benchmark: folder, score: mls}]", "needs each face's κ"),
    ],
)
def test_mistakes_are_found_before_the_first_step(cli, crops, override, message):
    assert message in cli(*tiny_run(crops, override), "--output", "run", code=2).err
    assert not Path("run/config.yaml").exists()


def test_yaml_mistakes_name_the_line(cli):
    assert (
        "line 3: 'optim' is set twice"
        in cli("train", "--config", write("a.yaml", ["optim: {}", "seed: 1", "optim: {}"]), code=2).err
    )
    assert "extends itself" in cli("train", "--config", write("b.yaml", ["extends: b.yaml"]), code=2).err
    assert "Did you mean 'quickstart'?" in cli("train", "--config", "quikstart", code=2).err
