from pathlib import Path

import pytest
import torch
from helpers import records, weights, write, write_people

from vmffl import FaceModel


def test_fine_tuning_starts_at_the_class_means_and_says_when_it_harms(cli, trained):
    arguments = (
        "train",
        "--config",
        "finetune",
        f"init={trained}",
        "data.root=demo:train",
        "run.log_every=1",
        "optim.epochs=1",
    )
    losses = []
    for fit in "true", "false":
        result = cli(*arguments, f"optim.fit_directions={fit}", "optim.lr=3", f"output={fit}")
        losses.append(next(record["loss"] for record in records(fit) if "loss" in record))
    assert losses[0] < losses[1] / 2
    assert "training made the model worse" in result.err
    before = weights(trained.parent, "model")
    best = weights("false", "best")
    assert all(torch.equal(before[name], best[name]) for name in before if name != "trained_on")


def train_from(trained, crops, recipe, *overrides):
    data = f"data.root={crops}", "data.aligned=true", "data.held_out_people=0", "optim.max_steps=1"
    return "train", "--config", recipe, f"init={trained}", *data, "output=run", *overrides


@pytest.mark.parametrize("recipe", ["small-data", "small-ensemble", "arcface-ms1mv3-r50"])
def test_the_starting_model_replaces_a_recipes_network_but_not_the_users_choices(cli, trained, crops, recipe):
    before = FaceModel.load(trained).card.model
    agreeing = f"model.backbone.width={before.backbone.width}", "model.backbone.activation=prelu"
    cli(*train_from(trained, crops, recipe, "model.crop.face=largest", "loss.shard=false", *agreeing))
    assert FaceModel.load("run").card.model == before.with_crop(face="largest")
    cli("train", "--config", "run/config.yaml", "--resume", "optim.max_steps=2")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("mirror", "none"),
        ("members", 2),
        ("crop.color", "rgb"),
        ("backbone.dim", 128),  # The recipe has this value too.
        ("backbone.dropout", 0.45),
        ("backbone.name", "casianet"),
    ],
)
def test_a_choice_that_the_starting_model_cannot_have_is_refused(cli, trained, crops, key, value):
    section, _, last = key.rpartition(".")
    text = f"{{{section}: {{{last}: {value}}}}}" if section else f"{{{last}: {value}}}"
    file = write("mine.yaml", ["extends: small-data", f"model: {text}"])
    for given in ("small-data", f"model.{key}={value}"), (file,):
        message = cli(*train_from(trained, crops, *given), code=2).err
        assert f"model.{key} is {value}, but the starting model" in message


@pytest.mark.parametrize(("identities", "share"), [(3, 0.15), (4, 0.01), (5, 0.99)])
def test_a_few_identities_are_enough_and_the_folder_means_the_best_model(cli, trained, identities, share):
    write_people("photos", people=identities, each=3)
    data = "data.root=photos", "data.aligned=true", f"data.held_out_people={share}", "optim.lr=1"
    cli("train", "--config", "finetune", f"init={trained}", *data, "output=run")
    can_validate = identities > 3
    assert len(Path("run/people.txt").read_text().split()) == identities - 2 * can_validate
    assert Path("run/best.safetensors").exists() == can_validate
    if can_validate:
        best, last = (FaceModel.load(f"run/{name}.safetensors").signature() for name in ("best", "model"))
        assert (FaceModel.load("run").signature() == best).all()
        assert (best != last).any()
        Path("run/run.json").unlink()  # As in an earlier release.
        assert (FaceModel.load("run").signature() == last).all()
