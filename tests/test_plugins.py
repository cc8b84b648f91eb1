import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PLUGIN, TINY, pattern, read_json, records, tiny_run, weights, write

import vmffl
from vmffl import FaceModel, InputError
from vmffl.backbones import BACKBONES, BackboneSettings
from vmffl.evaluation import BenchmarkSettings, open_benchmark
from vmffl.losses.factory import LossSettings, create_loss
from vmffl.model.card import ModelCard
from vmffl.plugins import load_plugins
from vmffl.training import load_config

MINE = (
    "model.backbone={name: plain, depth: 3}",
    "loss={name: proxy, tau: 0.2}",
    "optim.name=muon",
    "optim.lr=0.02",
)


@pytest.fixture(autouse=True)
def _loaded():
    load_plugins([str(PLUGIN)])


def alone(*arguments, **environment):
    """Run the command in a process of its own, which has loaded no plugin."""
    command = [sys.executable, "-m", "vmffl", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_users_parts_work_from_training_to_onnx(cli, crops):
    validation = "validation.benchmarks=[{benchmark: neighbours, count: 7}]"
    arguments = tiny_run(crops, *MINE, validation, "optim.epochs=12", "run.log_every=3")
    cli(*arguments, "--output", "run")
    losses = [record["loss"] for record in records("run") if "loss" in record]
    assert losses[-1] < losses[0] / 2
    assert records("run")[-1]["neighbours/accuracy"] == 1
    cli(*arguments, "--output", "broken", "optim.max_steps=4")
    resume = "train", "--config", "broken/config.yaml", "--resume", "optim.max_steps=null"
    assert "loss.tau was 0.2, and is now 0.3" in cli(*resume, "loss.tau=0.3", code=2).err
    cli(*resume)
    torch.testing.assert_close(weights("run"), weights("broken"), atol=0, rtol=0)

    cli(
        "train",
        "--config",
        "confidence",
        "init=run",
        f"data.root={crops}",
        "data.aligned=true",
        "output=sure",
    )
    cli(
        "eval", "neighbours", "count=5", "--root", crops, "--aligned", "--model", "sure", "--json", "out.json"
    )
    assert read_json("out.json")["pairs"] == 10
    cli("export", "--model", "sure", "--output", "sure.onnx")

    verify = "verify", crops / "p0/0.png", crops / "p0/1.png", "--aligned", "--model"
    missing = alone(*verify, "sure")
    assert missing.returncode == 2
    assert all(text in missing.stderr for text in ("model.safetensors", "backbone 'plain'", "--plugin"))
    assert alone(*verify, "sure.onnx").stdout == cli(*verify, "sure").out != ""


def test_code_comes_from_the_environment_and_from_entry_points():
    write("site/installed.py", ["import sys; print('installed loaded', file=sys.stderr)"])
    write("site/x-1.dist-info/METADATA", ["Name: x", "Version: 1"])
    write("site/x-1.dist-info/entry_points.txt", ["[vmffl.plugins]", "x = installed"])
    for name in "first", "second":
        write(f"code/{name}.py", [f"import sys, beside; print('{name} loaded', file=sys.stderr)"])
    write("code/beside.py", [])
    done = alone(
        "--plugin",
        "code/second.py",
        "train",
        "--help",
        PYTHONPATH="site",
        VMFFL_PLUGINS="code/first.py:code/second.py",
    )
    assert done.stderr.splitlines() == ["installed loaded", "first loaded", "second loaded"]


def test_no_config_loads_code(cli, crops):
    write("evil.py", ["open('ran', 'w')"])
    for name in "evil", "evil.py", "./evil.py", "evil:net", "timm/hf-hub:some/model":
        assert (
            "there is no backbone"
            in cli("train", "--config", "msceleb", f"model.backbone.name={name}", code=2).err
        )
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.backbone.name=plane", "no backbone 'plane'. Did you mean 'plain'?"),
        ("model.backbone.name=timm/resnet17", "no backbone 'timm/resnet17'. Did you mean 'resnet"),
        ("model.backbone.name=timm/resnet18.a1_1k", "Did you mean 'resnet18.a1_in1k'?"),
        ("loss.name=proxi", "Did you mean 'proxy'?"),
        ("loss.margin=shift", "no margin 'shift'. Did you mean 'shifted'?"),
        ("model.backbone={name: plain, depht: 1}", "Did you mean 'model.backbone.depth'?"),
        (
            "model.backbone={name: plain, depth: deep}",
            "model.backbone.depth: Input should be a valid integer",
        ),
        ("loss={name: proxy, kappa: 3}", "unknown key 'loss.kappa': the loss proxy has no such option"),
        ("validation.benchmarks=[{benchmark: neighbours, cont: 1}]", "mean 'validation.benchmarks.0.count'?"),
        (
            "model.backbone.name=unflattened",
            "must return a tensor of shape (N, dim), but returned the shape (3, 2, 7, 6)",
        ),
        ("model.backbone.name=deaf", "'deaf' must give shape (N, dim) with dim=128, but gave (N, 5)"),
        ("model.backbone.name=broken", f"'broken' could not be built: KeyError: 'oops' ({PLUGIN}, line"),
        (
            "loss={name: proxy, reduction: none}",
            "'proxy' must return the mean over the batch as a scalar tensor",
        ),
    ],
)
def test_mistakes_are_named_before_the_first_step(cli, crops, override, message):
    arguments = [word for word in tiny_run(crops) if word not in TINY]
    assert message in cli(*arguments, override, code=2).err
    assert not list(Path().glob("runs/*/config.yaml"))


def test_a_plugin_that_fails_is_named(cli):
    write("bad.py", ["", "import nothing_of_this_name"])
    message = cli("--plugin", "bad.py", "train", "--config", "msceleb", code=2).err
    assert all(text in message for text in ("plugin bad.py", "nothing_of_this_name", "bad.py, line 2"))
    assert "gone.py: no such file" in cli("--plugin", "gone.py", "train", "--config", "msceleb", code=2).err


@pytest.mark.parametrize(
    ("kind", "name"), [("backbone", "res27"), ("loss", "none"), ("margin", "magface"), ("benchmark", "rfw")]
)
def test_a_built_in_name_is_refused(kind, name):
    with pytest.raises(InputError, match=f"'{name}' is a built-in {kind}. Register yours under another name"):
        getattr(vmffl, f"register_{kind}")(name)(lambda: None)


def test_a_program_never_runs_a_built_in_part_in_place_of_a_plugins(monkeypatch, crops):
    plugin = write("clash.py", ["import vmffl", "vmffl.register_margin('magface')(lambda: None)"])
    monkeypatch.setenv("VMFFL_PLUGINS", str(plugin))
    with pytest.raises(InputError, match="'magface' is a built-in margin"):
        create_loss(LossSettings(margin="magface"), 4, 3)
    with pytest.raises(InputError, match="'magface' is a built-in margin"):
        open_benchmark(BenchmarkSettings(benchmark="folder", root=crops))


def test_a_part_that_replaces_one_from_another_file_gives_a_warning(cli, monkeypatch):
    monkeypatch.setitem(BACKBONES, "plain", BACKBONES["plain"])  # This restores it afterwards.
    write("again.py", ["import vmffl", "vmffl.register_backbone('plain')(lambda shape: None)"])
    warning = cli("--plugin", "again.py", "train", "--help").err
    assert f"again.py replaces the one from {PLUGIN}" in warning


def test_a_failed_download_is_named(cli, crops, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", unreachable)
    backbone = "model.backbone={name: timm/test_resnet.r160_in1k, pretrained: true}"
    assert "download or load the weights of timm/test_resnet" in cli(*tiny_run(crops, backbone), code=2).err


def test_another_part_keeps_only_the_inherited_options_that_it_takes():
    config = load_config(
        "small-ensemble", ["model.backbone.depth=4", "model.backbone.name=plain", "loss.name=proxy"]
    )
    assert config.model.backbone.options() == {"dim": 256, "depth": 4, "blocks": "its own meaning"}
    assert config.loss.options() == {"tau": 0.1, "margin": 0.0, "reduction": "mean"}
    write(
        "a.yaml",
        ["extends: small-ensemble", "model: {backbone: {name: iresnet18}}", "loss: {margin: shifted}"],
    )
    config = load_config("a.yaml")
    assert config.model.backbone.options() == {
        "dim": 256,
        "width": 16,
        "blocks": (2, 2, 2, 2),
        "downsample": 2,
        "dropout": 0.3,
        "first_shortcut": "convolution",
    }
    assert config.loss.kappa == 24
    assert config.loss.m is None
    assert config.loss.shift == 0.1
    assert load_config("a.yaml", ["model.backbone.name=res27"]).model.backbone.strided == 1
    with pytest.raises(InputError, match=r"unknown key 'model\.backbone\.strided'"):
        load_config("small-ensemble", ["model.backbone.name=iresnet18", "model.backbone.strided=1"])


def test_a_plugin_may_give_a_shared_option_another_type():
    backbone = BackboneSettings(name="plain", blocks="text")
    assert backbone.blocks == "text"
    assert backbone.model_dump(mode="json", warnings="error")["blocks"] == "text"


def test_an_onnx_card_names_its_backbone_without_looking_it_up():
    section = {"name": "not installed", "blocks": "text", "cls": True}
    values = {"model": {"backbone": section}}
    card = ModelCard.parse_for_onnx(values, "model.onnx")
    assert card.model.backbone.model_dump(exclude_unset=True) == section
    with pytest.raises(InputError, match="there is no backbone 'not installed'"):
        ModelCard.parse(values, "model.safetensors")
    with pytest.raises(InputError, match=r"model\.members: Input should be greater"):
        ModelCard.parse_for_onnx({"model": {"backbone": section, "members": 0}}, "model.onnx")


def test_a_users_margin_equals_the_built_in_one_that_it_copies(cli, crops):
    cli(*tiny_run(crops, "output=ours"))
    cli(*tiny_run(crops, "loss.margin=shifted", "loss.shift=0.25", "output=theirs"))
    torch.testing.assert_close(weights("ours"), weights("theirs"), atol=0, rtol=0)


def test_a_study_compares_users_parts_and_their_ensembles(cli, crops):
    data = f"{{root: {crops}, aligned: true, held_out_people: 0}}"
    lines = [
        f"base: {{extends: small-data, data: {data}, optim: {{max_steps: 2}}}}",
        "variants:",
        "  plain: {model: {backbone: {name: plain}, members: 2}, loss: {name: proxy}}",
        "  tokens: {model: {backbone: {name: tokens}}}",
    ]
    assert cli("study", "--config", write("s.yaml", lines)).out.count("1 of 1") == 2
    assert np.asarray(FaceModel.load("runs/s/plain/seed-0").embed(pattern(0), aligned=True)).shape == (1, 256)
    assert FaceModel.load("runs/s/tokens/seed-0").card.model.std == 255
