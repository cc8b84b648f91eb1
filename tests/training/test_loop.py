"""Runs that stall or diverge, and the advice that they get."""

import math
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import pattern, records, save, tiny_run, weights
from torch import nn
from training.own_parts import ThreeNorms, run

from vmffl import VMFMixtureLoss
from vmffl.errors import Diverged
from vmffl.training import load_config
from vmffl.training.loop import brevity_warning, stall_warning
from vmffl.training.optimizer import rate_factor


def test_the_papers_recipe_stalls_and_the_one_that_it_points_to_learns(cli):
    for person, variant in np.ndindex(40, 12):  # as with faces, most of an image is the same for everyone
        pixels = 0.85 * pattern(1000) + 0.15 * pattern(person, variant)
        save(f"alike/p{person}/{variant}.png", pixels.astype(np.uint8))
    data = "data.root=alike", "data.aligned=true", "data.held_out=0"
    slim = [f"model.backbone.{option}" for option in ("width=4", "blocks=[0,0]", "downsample=4", "dim=64")]
    schedule = "optim.batch_size=24", "optim.milestones=[]", "run.device=cpu", "run.precision=fp32"

    def run(recipe):
        result = cli("train", "--config", recipe, *data, *slim, *schedule)
        return result.err, records(f"runs/{recipe}")[-1]

    messages, last = run("casia-exact")
    assert re.search("stalled: at step 100 .*batch_norm=feature.*msceleb and casia", messages)
    assert last["loss"] > math.log(40)
    messages, last = run("casia")
    assert "stalled" not in messages
    assert last["loss"] < 0.8 * math.log(40)

    # Earlier releases gave the exact settings the name `casia`.
    resume = "train", "--resume", "--output", "runs/casia-exact", "optim.max_steps=1", "--config"
    assert (
        "casia-exact/config.yaml as the config" in cli(*resume, "casia", *data, *slim, *schedule, code=2).err
    )
    cli(*resume, "runs/casia-exact/config.yaml")


def test_the_warning_waits_for_neither_a_log_line_nor_an_epoch(cli):
    for number in range(240):
        save(f"same/p{number // 20}/{number}.png", pattern(0))
    options = "model.backbone.batch_norm=none", "optim.batch_size=2", "run.log_every=100000"
    assert "stalled: at step 100 " in cli(*tiny_run("same", *options, "optim.max_steps=110")).err


@pytest.mark.parametrize(
    ("step", "length", "warmup", "is_stalled"),
    [
        (99, 0.99999, 0, False),
        (100, 0.95, 0, True),
        (300, 0.999, 36_000, False),
        (300, 0.99999, 36_000, True),
        (100, 0.95, 100, False),
        (200, 0.95, 100, True),
    ],
)
def test_a_slow_warm_up_is_no_stall_unless_the_features_collapse(step, length, warmup, is_stalled):
    warning = stall_warning(load_config("casia-exact"), step, 9.3, 9.2, length, warmup)
    assert (warning is not None) == is_stalled
    assert not (warning and warmup and "warm-up" in warning)


@pytest.mark.parametrize("given", [["casia"], ["casia", "optim.warmup_steps=3"], ["small-data"]])
def test_following_the_advice_to_train_longer_stretches_the_whole_schedule(given):
    recipe, *overrides = given
    brief = load_config(recipe, overrides)
    advice = shlex.split(brevity_warning(brief, 2).partition(" Try ")[2])
    longer = load_config(recipe, [*overrides, *advice])
    assert brevity_warning(longer, 2) is None
    assert longer.optim.warmup_steps == brief.optim.warmup_steps
    assert rate_factor(longer.optim, 110, 2) > 0.5


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(cli, crops, monkeypatch):
    arguments = tiny_run(crops, "optim.epochs=20", "model.backbone.batch_norm=none")
    cli(*arguments, "--output", "run", "optim.max_steps=3")
    before = Path("run/checkpoint.safetensors").read_bytes()
    forward = VMFMixtureLoss.forward
    monkeypatch.setattr(VMFMixtureLoss, "forward", lambda *arguments: forward(*arguments) * math.nan)
    result = cli(*arguments, "--output", "run", "--resume", code=1)
    assert "not finite at step 24. The checkpoint of step 3 is kept" in result.err
    assert Path("run/checkpoint.safetensors").read_bytes() == before


@pytest.mark.parametrize("value", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("ema", [None, 0.9])
def test_a_mask_is_no_divergence_and_is_saved_as_it_is(value, ema):
    run("run", {"mask": str(value)}, {"ema": ema})
    assert weights("run", "model")["backbone.mask"].equal(torch.full((3, 3), value).triu(1))


def test_a_buffer_that_overflows_in_training_is_divergence(monkeypatch):
    def overflowing(self, images):
        if self.training:
            self.mask.fill_(torch.inf)
        return nn.Sequential.forward(self, images)

    monkeypatch.setattr(ThreeNorms, "forward", overflowing)
    with pytest.raises(Diverged):
        run("run")
