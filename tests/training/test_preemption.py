"""A signal at any moment of a run leaves a checkpoint, from which the same command gives the same result."""

import multiprocessing
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import records, tiny_run, weights

from vmffl.training import run, validation
from vmffl.training.step import Stepper

VALIDATED = ["data.held_out=0.2", "validation={every_steps: 2, benchmarks: [{benchmark: folder}], best: eer}"]


def on_call(monkeypatch, owner, name, number, action):
    """Run `action` just before this call of a function."""
    original = getattr(owner, name)
    calls = []

    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)


def terminate():
    signal.raise_signal(signal.SIGTERM)


def terminate_twice():
    terminate()
    terminate()


def terminate_during_long_work():
    terminate()
    pytest.fail("the work was not abandoned")


def validations(folder):
    return [record for record in records(folder) if "loss" not in record]


@pytest.mark.parametrize(
    ("owner", "name", "number", "action", "message"),
    [
        (Stepper, "__call__", 3, terminate_twice, "stopped at step 3 of 6"),
        (Stepper, "__call__", 4, terminate, "stopped at step 4 of 6"),
        (validation, "to_input", 2, terminate, "stopped at step 4 of 6"),
        (validation.Evaluation, "run", 2, terminate_during_long_work, "stopped at step 4 of 6"),
        (validation.Evaluation, "run", 3, terminate_during_long_work, "stopped at step 6 of 6"),
        (run, "load_data", 1, terminate_during_long_work, "stopped by SIGTERM"),
        (run, "add_ratio", 1, terminate_during_long_work, "stopped by SIGTERM"),
    ],
    ids=["twice", "before validation", "held out", "benchmark", "last validation", "loading", "finishing"],
)
def test_sigterm_loses_nothing(cli, crops, monkeypatch, owner, name, number, action, message):
    command = tiny_run(crops, *VALIDATED, "optim.max_steps=6", "--resume", "--output")
    cli(*command, "whole")
    on_call(monkeypatch, owner, name, number, action)
    assert f"{message}; continue with --resume" in cli(*command, "broken", code=1).err
    cli(*command, "broken")
    for file in "checkpoint", "model", "best":
        torch.testing.assert_close(weights("broken", file), weights("whole", file), atol=0, rtol=0)
    assert validations("broken") == validations("whole")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process who signalled it")
def test_loader_workers_outlive_a_schedulers_signal_and_obey_the_trainers(cli, crops, monkeypatch):
    def signal_the_job():
        workers = [str(worker.pid) for worker in multiprocessing.active_children()]
        assert len(workers) == 2
        subprocess.run(["sh", "-c", f"kill -TERM {' '.join(workers)}"], check=True)
        time.sleep(0.2)
        first, second = multiprocessing.active_children()
        first.terminate()
        first.join(10)
        assert multiprocessing.active_children() == [second]
        terminate()

    on_call(monkeypatch, Stepper, "__call__", 2, signal_the_job)
    assert "stopped at step 2" in cli(*tiny_run(crops, "data.workers=2", "output=run"), code=1).err
    assert not multiprocessing.active_children()


def test_a_second_ctrl_c_ends_a_lone_process_at_once(cli, crops, monkeypatch):
    on_call(monkeypatch, Stepper, "__call__", 2, lambda: [signal.raise_signal(signal.SIGINT) for _ in "12"])
    assert "stopped at step" not in cli(*tiny_run(crops, "output=run"), code=130).err
