"""Mistakes in a config are named before training starts."""

from pathlib import Path

import pytest
from helpers import tiny_run, write


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.epocs=3", "unknown key 'optim.epocs'. Did you mean 'optim.epochs'?"),
        ("model.width=3", "Did you mean 'model.backbone.width'?"),
        ("optim.lr=fast", "optim.lr: Input should be a valid number"),
        ("optim.lr", "expected section.key=value"),
        ("optim.accumulate=9", "Increase optim.batch_size"),
        ("run.device=cuda:99", "cuda devices here"),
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
        ("optim.batch_size=1000000000001", "less than or equal to 1000000000000"),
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
