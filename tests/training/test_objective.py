"""Frozen layers, fitted class directions and the class prior in a run."""

import shutil

import pytest
import torch
from helpers import tiny_run, weights
from training.own_parts import IMAGES, Flickering, assert_same, calibrated_start, disturb_generators, run

from vmffl import FaceModel


def test_frozen_parameters_and_statistics_stay(cli, crops, trained):
    cli(
        *tiny_run(
            crops,
            f"init={trained}",
            "optim.freeze=[body.1, 'backbone.neck.*']",
            "optim.freeze_batch_norm=true",
            "output=run",
        )
    )
    before = weights(trained.parent, "model")
    after = weights("run", "model")
    del before["trained_on"]
    frozen = [
        k
        for k in before
        if k.startswith(("backbone.body.1.", "backbone.neck.")) or "running" in k or "tracked" in k
    ]
    assert [key for key in before if torch.equal(before[key], after[key])] == frozen


@pytest.mark.parametrize(
    ("patterns", "layers"),
    [
        (["backbone"], ("0.", "2.", "3.")),
        (["0"], ("0.",)),
        (["backbone.0.2"], ("0.2.",)),
        (["3.weight", "3.bias"], ("3.",)),
        (["3.weight"], ("3.weight",)),
    ],
)
def test_frozen_layers_keep_their_statistics_and_no_others_do(patterns, layers):
    calibrated = calibrated_start()
    run("run", optim={"freeze": patterns}, init="start")
    before = calibrated.encoder.backbone.state_dict()
    after = FaceModel.load("run").encoder.backbone.state_dict()
    unchanged = {name for name in before if before[name].equal(after[name])}
    assert unchanged == {"mask"} | {name for name in before if name.startswith(layers)}


@pytest.mark.parametrize("stage", ["backbone", "confidence"])
def test_the_seed_fixes_class_directions_from_random_images(stage):
    calibrated_start()
    for state in 1, 2:
        disturb_generators(state)
        run(f"{state}", optim={"fit_directions": True}, dataset=Flickering(IMAGES), init="start", stage=stage)
    assert_same("1", "2", "model")


@pytest.fixture
def long_tailed(crops, tmp_path):
    """The 7 identities, with 6, 6, 5, 4, 3, 2 and 1 crops."""
    root = shutil.copytree(crops, tmp_path / "long-tailed")
    for index, folder in enumerate(sorted(root.iterdir())):
        for path in sorted(folder.iterdir())[7 - index :]:
            path.unlink()
    return root


@pytest.mark.parametrize(("balance", "exponent"), [(0, 1), (0.5, 0.5), (1, 0)])
def test_the_prior_is_how_often_each_identity_is_drawn(cli, long_tailed, balance, exponent):
    settings = "loss.class_prior=true", f"data.balance={balance}", "data.min_images=1"
    cli(*tiny_run(long_tailed, "output=run", *settings))
    wanted = torch.tensor([6.0, 6, 5, 4, 3, 2, 1]) ** exponent
    torch.testing.assert_close(weights("run")["objective/loss.log_prior"].exp(), wanted / wanted.sum())


def test_a_run_with_a_prior_resumes_exactly(cli, long_tailed):
    settings = "loss.class_prior=true", "loss.sample_rate=0.5", "loss.margin=cosface"
    cli(*tiny_run(long_tailed, "output=whole", *settings))
    cli(*tiny_run(long_tailed, "output=parts", *settings, "optim.max_steps=2"))
    cli(*tiny_run(long_tailed, "output=parts", *settings), "--resume")
    torch.testing.assert_close(weights("parts"), weights("whole"), atol=0, rtol=0)


def test_a_loss_that_has_no_prior_refuses_one(cli, crops):
    result = cli(*tiny_run(crops, "loss.name=softmax", "loss.class_prior=true"), code=2)
    assert "loss.class_prior" in result.err
