"""The recipes, their schedules, and what a config inherits from another."""

import numpy as np
import pytest
from helpers import TINY, write

from vmffl import InputError
from vmffl.model.files import read_tensors
from vmffl.study import load_study
from vmffl.training import load_config, train
from vmffl.training.config import OptimSettings
from vmffl.training.optimizer import rate_factor
from vmffl.training.recipes import RECIPES, overlaid, overridden

NEEDED = {"confidence": ["init=model"], "distill": ["teacher.model=sface"]}


def test_every_recipe_loads_and_the_papers_is_the_papers(orl):
    configs = {path.stem: load_config(path, NEEDED.get(path.stem, [])) for path in RECIPES.glob("*.yaml")}
    paper = configs["msceleb-exact"]
    assert paper.optim.weight_decay == 5e-4
    assert paper.optim.batch_size == 120
    assert paper.data.min_images == 30
    assert paper.data.held_out == 0.05
    rates = [paper.optim.lr * rate_factor(paper.optim, step, 1) for step in range(paper.optim.epochs)]
    np.testing.assert_allclose(rates, [0.1, 0.1, 0.01, 0.001, 0.0001])


@pytest.mark.parametrize(("recipe", "rate"), [("msceleb", 0.001), ("lfw-study", 0.001), ("small-data", 0.1)])
def test_only_the_papers_recipes_keep_its_rate_for_kappa(crops, recipe, rate):
    loss = "loss={learn_kappa: true, margin: null}"
    data = f"data={{root: {crops}, aligned: true}}"
    config = load_config(recipe, [*TINY, loss, data, "optim.max_steps=1", "validation.benchmarks=[]"])
    _, header = read_tensors(train(config).checkpoint, "checkpoint", header_only=True)
    assert header["learning_rates"]["loss.raw_kappa"] == pytest.approx(0.1 * rate)


def test_a_run_from_before_kappa_rate_resumes_with_its_recipe():
    config = load_config("small-data")
    stored = config.model_dump()
    stored["optim"]["kappa_rate"] = 0.5
    assert config.changes_since(stored, []) == ["optim.kappa_rate was 0.5, and is now None"]
    del stored["optim"]["kappa_rate"]
    assert not config.changes_since(stored, [])


def test_warm_up_and_cosine():
    settings = OptimSettings(schedule="cosine", warmup_epochs=1, epochs=3)
    np.testing.assert_allclose([rate_factor(settings, step, 4) for step in (0, 3, 4, 8)], [0.25, 1, 1, 0.5])


@pytest.mark.parametrize("paper", ["msceleb", "casia"])
def test_a_recipe_adds_only_a_batch_norm_to_the_papers(paper):
    changes = load_config(paper).changes_since(load_config(f"{paper}-exact").model_dump(), ["output"])
    assert changes == ["model.backbone.batch_norm was None, and is now feature"]


@pytest.mark.parametrize("recipe", ["msceleb", "casia"])
def test_the_error_for_a_stable_recipe_names_the_one_that_learns(recipe):
    for name in f"{recipe}-stable", write("mine.yaml", [f"extends: {recipe}-stable"]):
        with pytest.raises(InputError, match=rf"now called '{recipe}'.*config\.yaml"):
            load_config(name)


@pytest.mark.parametrize("study", ["paper-losses", "paper-settings"])
def test_every_run_of_the_papers_studies_has_batch_norm(study):
    configs = [config for run in load_study(f"studies/{study}") for config in run.stages]
    assert {config.model.backbone.batch_norm for config in configs} == {"feature"}


@pytest.mark.parametrize("steps_per_epoch", [55, 36_000])
def test_a_warm_up_in_steps_does_not_depend_on_the_epoch(steps_per_epoch):
    steps = 0, 49, 99, 100, 2 * steps_per_epoch
    factors = [rate_factor(OptimSettings(warmup_steps=100), step, steps_per_epoch) for step in steps]
    np.testing.assert_allclose(factors, [0.01, 0.5, 1, 1, 0.1])


@pytest.mark.parametrize(
    ("recipe", "key", "value", "steps"),
    [
        ("small-data", "warmup_steps", 7, 7),
        ("small-data", "warmup_steps", 0, 0),
        ("warm.yaml", "warmup_epochs", 0.5, 500),
        ("warm.yaml", "lr", 0.2, 100),
    ],
)
def test_a_warm_up_replaces_an_inherited_one_of_either_unit(recipe, key, value, steps):
    write("warm.yaml", ["optim: {warmup_steps: 100}"])
    file = write("mine.yaml", [f"extends: {recipe}", f"optim: {{{key}: {value}}}"])
    for config in load_config(file), load_config(recipe, [f"optim.{key}={value}"]):
        assert config.optim.warmup(steps_per_epoch=1000) == steps


def test_inherited_options_are_resolved_before_validation(caplog):
    caplog.set_level("INFO", logger="vmffl")
    base = {"loss": {"kappa": 24, "margin": "cosface", "m": 0.3}}
    softmax = overlaid(base, {"loss": {"name": "softmax"}})

    assert overridden(softmax, ["loss.name=vmf"]) == {"loss": {"name": "vmf", **base["loss"]}}
    assert caplog.messages == []

    assert overridden(softmax, []) == {"loss": {"name": "softmax", "kappa": 24}}
    assert caplog.messages == [
        "Dropped the inherited options that the loss softmax does not take: margin=cosface, m=0.3"
    ]


def test_two_warm_ups_at_once_are_refused():
    with pytest.raises(InputError, match="optim: warmup_epochs and warmup_steps are both set"):
        load_config("casia", ["optim.warmup_epochs=1", "optim.warmup_steps=5"])


@pytest.mark.parametrize("backbone", ["iresnet18", "mobilefacenet"])
@pytest.mark.parametrize("change", ["detector=yunet", "face=largest", "color=grey"])
def test_one_key_of_the_crop_leaves_a_backbones_other_defaults(backbone, change):
    file = write("own.yaml", [f"model: {{backbone: {{name: {backbone}}}}}"])
    key, value = change.split("=")
    wanted = load_config(file).model.crop.model_dump() | {key: value}
    assert wanted["template"] == "arcface"
    assert load_config(file, [f"model.crop.{change}"]).model.crop.model_dump() == wanted
