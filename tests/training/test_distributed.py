"""Real gloo processes on this machine. 7 classes and batches of 13 divide among neither 2 nor 3."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import PLUGIN, REPOSITORY, records, tiny_run, wait_for_step, weights, write

PLAIN = ["model.backbone.batch_norm=none", "optim.lr=0.01", "loss.learn_kappa=true", "data.held_out=0.2"]
VALIDATED = ["validation={every_steps: 2, benchmarks: [{benchmark: folder}]}"]
COMPARED = {"loss", "noise_rate", "held_out/loss", "held_out/accuracy", "held_out/agreement"}
VARIANTS = {
    "replicated": ["optim.accumulate=2", "loss.label_noise=true"],
    "sharded": ["loss.shard=true", "loss.margin=arcface", "optim.clip=1", "optim.ema=0.5"],
    "accumulated": [
        "loss.shard=true",
        "loss.margin=adaface",
        "optim.accumulate=2",
        "loss.label_smoothing=0.1",
        "model.backbone={name: plain}",  # in Res-27 one PReLU's input rounds to either side of zero here
    ],
    "sampled": ["loss.sample_rate=0.99", "loss.label_noise=true"],  # every class, but by the sparse path
    "a teacher alone": ["loss={name: none}", "teacher.model=teacher"],
    "sharded magface, with a teacher": [
        "teacher.model=teacher",
        "optim.accumulate=2",
        "loss.shard=true",
        "loss.margin=magface",
        "loss.min_norm=0.1",
        "optim.clip=1",
        "optim.clip_scope=backbone",
    ],
    "ensemble": ["model.members=2"],
    "plugin": ["model.backbone={name: plain}", "loss={name: proxy}", "optim.accumulate=2"],
}


def torchrun(ranks, *arguments):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    environment = dict(os.environ)
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    return subprocess.Popen([*command, *map(str, arguments)], env=environment)


def train_on(ranks, runs):
    runs_file = write("runs.jsonl", map(json.dumps, runs))
    with torchrun(ranks, Path(__file__).with_name("ranks.py"), runs_file) as process:
        assert process.wait(240) == 0


def signal_one_of_two_ranks(arguments, number, at_step):
    with torchrun(2, "-m", "vmffl", *arguments) as process:
        try:
            wait_for_step(process, "run", at_step)
            ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            os.kill(int(ranks[-1]), number)
            assert process.wait(90) != 0
        finally:
            process.terminate()


def assert_close(first, second):
    # The momentum of a checkpoint is a sum of gradients, so this compares those too.
    torch.testing.assert_close(weights(first), weights(second), atol=2e-4, rtol=1e-3)


def test_any_number_of_ranks_gives_the_gradients_of_one_and_resumes_on_any_other(
    cli, crops, trained, monkeypatch
):
    monkeypatch.setenv("VMFFL_PLUGINS", str(PLUGIN))
    shutil.copytree(trained.parent, "teacher")

    def run(variant, output, steps):
        return tiny_run(
            crops, *PLAIN, *VALIDATED, *VARIANTS[variant], f"output={output}", f"optim.max_steps={steps}"
        )

    train_on(2, [run(variant, f"{variant}-2", 2) for variant in VARIANTS])
    for variant in VARIANTS:
        cli(*run(variant, f"{variant}-1", 2))
        assert_close(f"{variant}-1", f"{variant}-2")
        for ranks in 1, 3:
            shutil.copytree(f"{variant}-2", f"{variant}-2-then-{ranks}")
    train_on(3, [run(variant, f"{variant}-2-then-3", 4) for variant in VARIANTS])
    for variant in VARIANTS:
        for name in "1", "2-then-1":
            cli(*run(variant, f"{variant}-{name}", 4), "--resume")
        for name in "2-then-1", "2-then-3":
            assert_close(f"{variant}-1", f"{variant}-{name}")
        for alone, together in zip(records(f"{variant}-1"), records(f"{variant}-2-then-3"), strict=True):
            for key in alone.keys() & COMPARED:
                assert together[key] == pytest.approx(alone[key], abs=1e-3)


def test_sampled_classes_on_several_ranks(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "tests"), prepend=os.pathsep)
    with torchrun(2, REPOSITORY / "tests/losses/sampled_ranks.py") as process:
        assert process.wait(120) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
def test_one_signalled_rank_stops_all_at_the_next_step(crops, capfd):
    arguments = tiny_run(crops, "loss.shard=true", "output=run", "optim.epochs=5000", "run.log_every=1000")
    signal_one_of_two_ranks(arguments, signal.SIGTERM, at_step=3)
    step = records("run")[-1]["step"]
    assert step < 1000
    assert capfd.readouterr().err.count(f"stopped at step {step} of") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
def test_when_a_rank_dies_the_job_ends_and_can_be_resumed(cli, crops):
    arguments = tiny_run(crops, "loss.shard=true", "run.log_every=1", "output=run")
    signal_one_of_two_ranks([*arguments, "optim.epochs=5000"], signal.SIGKILL, at_step=7)
    last = records("run")[-1]["step"] + 3
    assert "steps 0 to" not in cli(*arguments, "optim.epochs=5000", f"optim.max_steps={last}", "--resume").err
    assert [record["step"] for record in records("run")] == list(range(1, last + 1))
