import copy

import helpers
import pytest
import torch
from helpers import pattern, records, tiny_run

from vmffl import FaceModel, VMFMixtureLoss
from vmffl.backbones import Ensemble, Res27
from vmffl.losses import EnsembleLoss


def network(dim=8):
    return Res27(dim=dim, width=2, blocks=(1, 1), downsample=4)


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_each_member_learns_as_it_would_alone(optimizer, device):
    alone = [torch.nn.ModuleList([network(), VMFMixtureLoss(8, 6)]) for _ in range(3)]
    copies = copy.deepcopy(alone)
    together = Ensemble([member for member, _ in copies]), EnsembleLoss(loss for _, loss in copies)
    sections = {"optim": {"name": optimizer, "lr": 0.01}, "run": {"precision": "fp32"}}
    steppers = [helpers.stepper(*parts, device, **sections) for parts in (together, *alone)]
    part = helpers.micro_batch(device)
    for _ in range(2):
        whole, *each = (stepper([part], 1.0).item() for stepper in steppers)
        assert whole == pytest.approx(sum(each) / 3, abs=1e-3)
    for member, single in zip(copies, alone, strict=True):
        torch.testing.assert_close(member.state_dict(), single.state_dict(), atol=1e-3, rtol=0)


def test_the_members_vote():
    loss = EnsembleLoss(VMFMixtureLoss(4, 4) for _ in range(3))
    for member in loss:
        member.weight.data = torch.eye(4)
    choices = torch.tensor([[0, 2, 2], [3, 1, 3]])
    assert loss.predict(torch.eye(4)[choices].flatten(1)).tolist() == [2, 3]


def test_what_does_not_fit_is_refused(cli, crops):
    with pytest.raises(ValueError, match="the same dim and the same map_shape"):
        Ensemble([network(8), network(4)])
    with pytest.raises(ValueError, match="among 2 members"):
        EnsembleLoss([VMFMixtureLoss(4, 3), VMFMixtureLoss(4, 3)])(torch.ones(1, 7), torch.tensor([0]))
    assert "model.members=1" in cli(*tiny_run(crops, "model.members=2", "loss.shard=true"), code=2).err


def test_an_ensemble_trains_and_is_trained_further(cli, crops):
    cli(*tiny_run(crops, "model.members=3", "data.held_out=0.2", "optim.epochs=15", "output=run"))
    assert records("run")[-1]["held_out/accuracy"] > 0.7

    triplets = "loss={name: triplet}", "data.per_person=3", "data.held_out=0.2"
    cli(*tiny_run(crops, "init=run", *triplets, "output=tuned"))
    assert "held_out/loss" in records("tuned")[-1]
    assert "single network" in cli(*tiny_run(crops, "init=run", "loss.shard=true"), code=2).err

    cli("train", "--config", "confidence", "init=run", f"data.root={crops}", "data.aligned=true")
    before = FaceModel.load("run").embed(pattern(0), aligned=True)
    after = FaceModel.load("runs/confidence").embed(pattern(0), aligned=True)
    assert after.embeddings.shape == (1, 3 * 16)
    assert after.embeddings == pytest.approx(before.embeddings, abs=1e-5)
    assert after.kappa[0] > 0
