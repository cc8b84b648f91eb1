import math
import re
import signal
import statistics
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import records, tiny_run, weights, write

from vmffl import VMFMixtureLoss
from vmffl.study import load_study
from vmffl.training.recipes import RECIPES
from vmffl.training.step import Stepper

BASE = """base:
  extends: small-data
  loss: {margin: null, m: null}
  validation: {benchmarks: [{benchmark: folder}]}"""


def study(cli, crops, lines, *overrides, code=0, table=None):
    options = tiny_run(crops, *overrides)[3:]
    if table is not None:
        options += ["--table", table]
    return cli("study", "--config", write("s.yaml", [BASE, *lines]), *options, code=code)


def test_a_study_trains_once_and_reports_mean_and_spread(cli, crops):
    lines = ["seeds: [0, 1]", "variants:", "  vmf:", "  center: {loss: {name: center}}", "  triplet:"]
    lines += [
        "  - loss: {name: softmax}",
        "  - {loss: {name: triplet}, data: {per_person: 3}, optim: {lr: 1e-9}}",
    ]
    Path("runs/s/center/seed-1").mkdir(parents=True)
    with FileLock("runs/s/center/seed-1/.lock"):
        assert "1 of 2" in study(cli, crops, lines).out
    second = study(cli, crops, lines)
    assert second.err.count("Training on") == 1
    assert second.out.count("2 of 2") == 3
    tars = [100 * records(f"runs/s/vmf/seed-{seed}")[-1]["folder/tar@0.01"] for seed in (0, 1)]
    assert f"{statistics.mean(tars):.1f} ± {statistics.stdev(tars):.1f}" in second.out.splitlines()[1]
    assert re.search(r"center − vmf +[-+][\d.]+ \[[-+][\d.]+, [-+][\d.]+\]", second.out)
    study(cli, crops, lines, table="t.md")
    assert Path("t.md").read_text().count("2 of 2") == 3
    first = weights("runs/s/triplet/seed-1-stage-1", "model")
    last = weights("runs/s/triplet/seed-1", "model")
    torch.testing.assert_close(first["backbone.body.1.weight"], last["backbone.body.1.weight"])
    assert "optim.epochs was 3, and is now 4" in study(cli, crops, lines, "optim.epochs=4", code=2).err


def test_a_diverged_run_is_counted_and_not_tried_again(cli, crops, monkeypatch):
    forward = VMFMixtureLoss.forward
    monkeypatch.setattr(VMFMixtureLoss, "forward", lambda *arguments: forward(*arguments) * math.nan)
    first = study(cli, crops, ["variants: {0.1: {}}"])
    second = study(cli, crops, ["variants: {0.1: {}}"])
    assert "0 of 1, 1 diverged" in first.out
    assert second.out == first.out
    assert "Training on" not in second.err


def test_a_stopped_study_says_how_to_resume(cli, crops, monkeypatch):
    step = Stepper.__call__

    def signalled(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return step(*arguments)

    monkeypatch.setattr(Stepper, "__call__", signalled)
    assert "step 1 of 9; run the study again" in study(cli, crops, ["variants: {only: {}}"], code=1).err


def test_every_variant_is_checked_before_any_is_trained(cli, crops):
    lines = ["variants: {good: {}, bad: {optim: {rate: 1}}}"]
    assert "variant bad: unknown key 'optim.rate'" in study(cli, crops, lines, code=2).err
    assert "variants" in study(cli, crops, ["variants: {../up: {}}"], code=2).err
    assert not Path("runs").exists()


@pytest.mark.parametrize("path", sorted((RECIPES / "studies").glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_studies_give_each_variant_its_own_settings(path):
    runs = load_study(f"studies/{path.stem}")
    settings = {str([stage.model_dump(exclude={"output", "init"}) for stage in run.stages]) for run in runs}
    assert len(runs) > 1
    assert len(settings) == len(runs)
