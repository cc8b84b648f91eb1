"""`loss.class_prior` in a run."""

import shutil

import pytest
import torch
from helpers import tiny_run, weights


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
