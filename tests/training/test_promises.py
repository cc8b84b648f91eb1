"""Seeds, resuming, freezing and the best model, with a user's own network, loss and dataset."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import pattern, read_json, records, save, weights
from torch import nn

from vmffl import FaceModel, register_backbone, register_loss
from vmffl.data.datasets import open_dataset
from vmffl.embeddings import Threshold
from vmffl.errors import Diverged, InputError
from vmffl.evaluation import evaluate_model
from vmffl.model.card import LengthKappa
from vmffl.model.files import read_tensors, write_tensors
from vmffl.training import TrainConfig, train
from vmffl.training.validation import Validator

IMAGES = [(pattern(row % 4, row, (8, 8)), row % 4) for row in range(24)]
HELD_OUT = {"data": {"held_out": 0.3}, "validation": {"best": "held_out/loss", "untrained": True}}


def draw():
    return random.random() + np.random.rand() + torch.rand(()).item()


@register_backbone("three_norms")
class ThreeNorms(nn.Sequential):
    def __init__(self, input_shape, pretrained: bool = False, noise: float = 0.0, mask: str = "0"):
        stem = nn.Sequential(nn.Conv2d(3, 2, 4, 4), nn.BatchNorm2d(2), nn.BatchNorm2d(2, affine=False))
        super().__init__(stem, nn.Flatten(), nn.Linear(8, 6), nn.BatchNorm1d(6))
        self.noise = noise
        self.gain = 1 + noise * draw()
        self.register_buffer("mask", torch.full((3, 3), float(mask)).triu(1))
        if pretrained:
            self[2].weight.data = torch.arange(48.0).view(6, 8).sin()

    def forward(self, images):
        return self.gain * super().forward(images) + self.noise * draw()


@register_loss("random_scale")
class RandomScale(nn.Linear):
    def __init__(self, in_features, num_classes):
        super().__init__(in_features, num_classes)
        self.scale = draw()

    def forward(self, features, labels):
        return F.cross_entropy((self.scale + draw()) * super().forward(features), labels)


class Flickering(list):
    def __getitem__(self, row):
        image, label = super().__getitem__(row)
        return image // 2 + np.uint8(40 * draw()), label


def run(output, backbone=(), optim=(), dataset=IMAGES, resume=False, overwrite=False, **sections):
    config = {
        "output": output,
        "model": {
            "backbone": {"name": "three_norms", **dict(backbone)},
            "crop": {"template": "resize", "size": [8, 8], "color": "rgb"},
        },
        "optim": {"batch_size": 8, "epochs": 2, "lr": 0.01, **dict(optim)},
        "run": {"device": "cpu", "precision": "fp32"},
    }
    train(TrainConfig.parse(config | sections, "the test"), resume, overwrite, dataset=dataset)


def assert_same(first, second, name="checkpoint"):
    torch.testing.assert_close(weights(first, name), weights(second, name), atol=0, rtol=0)


def write_benchmark(root, identity_of):
    """Write 24 images in four folders, and return a benchmark's settings."""
    for row in range(24):
        save(f"{root}/{row % 4}/{row}.png", pattern(identity_of(row), row, (8, 8)))
    return {"benchmark": "folder", "root": root}


def disturb_generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@pytest.fixture(autouse=True)
def _without_report(monkeypatch):
    """Drawing the curves takes longer than these runs do."""
    monkeypatch.setattr("vmffl.training.run.write_report", lambda *_: None)


@pytest.fixture
def calibrated():
    """A model with a threshold and a κ."""
    run("start")
    model = FaceModel.load("start")
    threshold = Threshold(value=0.4, score="cosine", pool="mean", origin="a test")
    kappa = LengthKappa(ceiling=50, length=2, power=3)
    model.card = model.card.model_copy(update={"threshold": threshold, "length_kappa": kappa})
    model.trained_on = ["someone else"]
    model.save("start/model.safetensors")
    return model


def test_random_parts_give_one_result_with_workers_a_resume_and_any_earlier_state():
    parts = {"backbone": {"noise": 0.1}, "loss": {"name": "random_scale"}, "dataset": Flickering(IMAGES)}
    run("whole", **parts, data={"held_out": 0.3})
    disturb_generators(1)
    run("broken", **parts, data={"held_out": 0.3, "workers": 1}, optim={"max_steps": 2})
    disturb_generators(2)
    run("broken", **parts, data={"held_out": 0.3}, resume=True)
    assert_same("whole", "broken")
    whole, broken = (
        [record.get("held_out/loss") for record in records(name)] for name in ("whole", "broken")
    )
    assert whole == broken


@pytest.mark.parametrize("stage", ["backbone", "confidence"])
def test_the_seed_fixes_class_directions_from_random_images(calibrated, stage):
    for state in 1, 2:
        disturb_generators(state)
        run(f"{state}", optim={"fit_directions": True}, dataset=Flickering(IMAGES), init="start", stage=stage)
    assert_same("1", "2", "model")


def test_a_head_is_calibrated_alike_after_a_crash_behind_the_last_step(calibrated):
    head = {"dataset": Flickering(IMAGES), "init": "start", "stage": "confidence"}
    run("run", **head)
    before = weights("run", "model")
    Path("run/model.safetensors").unlink()
    run("run", **head, resume=True)
    torch.testing.assert_close(weights("run", "model"), before, atol=0, rtol=0)


def test_a_head_resumes_only_on_the_backbone_that_it_started_from():
    run("start")
    run("whole", init="start", stage="confidence")
    run("broken", optim={"max_steps": 2}, init="start", stage="confidence")
    Path("start/model.safetensors").rename("moved.safetensors")
    run("start", optim={"epochs": 3}, resume=True)
    with pytest.raises(InputError, match="does not have the weights that this run started from"):
        run("broken", init="start", stage="confidence", resume=True)
    run("broken", init="moved.safetensors", stage="confidence", resume=True)
    assert_same("whole", "broken", "model")


def test_the_bootstrap_samples_of_a_head_are_those_of_the_calibrated_model():
    benchmark = write_benchmark("mixed", lambda row: row % 3) | {"score": "mls"}
    run("start")
    run("head", init="start", stage="confidence", validation={"benchmarks": [benchmark]})
    wanted = evaluate_model("head", **benchmark).draws["accuracy"]
    found = read_json("head/bootstrap.json")["folder/accuracy"]["draws"]
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("has_rates", [True, False])
def test_relative_rates_of_a_pretrained_network_outlast_a_resume(has_rates):
    relative = {"name": "adamw", "relative": True}
    run("whole", {"pretrained": True}, relative)
    run("broken", {"pretrained": True}, relative | {"max_steps": 2})
    if not has_rates:  # Earlier releases did not store them.
        checkpoint = Path("broken/checkpoint.safetensors")
        tensors, progress = read_tensors(checkpoint, "checkpoint")
        progress.pop("learning_rates", None)
        write_tensors(checkpoint, "checkpoint", tensors, progress)
    run("broken", {"pretrained": True}, relative, resume=True)
    assert_same("whole", "broken")


def test_relative_rates_outlast_a_change_of_the_starting_model():
    relative = {"name": "adamw", "relative": True}
    run("start")
    run("whole", optim=relative, init="start")
    run("broken", optim=relative | {"max_steps": 2}, init="start")
    run("start", optim={"epochs": 3}, resume=True)
    run("broken", optim=relative, init="start", resume=True)
    assert_same("whole", "broken")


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
def test_frozen_layers_keep_their_statistics_and_no_others_do(calibrated, patterns, layers):
    run("run", optim={"freeze": patterns}, init="start")
    before = calibrated.encoder.backbone.state_dict()
    after = FaceModel.load("run").encoder.backbone.state_dict()
    unchanged = {name for name in before if before[name].equal(after[name])}
    assert unchanged == {"mask"} | {name for name in before if name.startswith(layers)}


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


def test_failed_overwrites_keep_every_best_model_until_a_run_finishes():
    run("run", **HELD_OUT)
    written = []
    for seed in 1, 2, 3:
        written.append(Path("run/best.safetensors").read_bytes())
        with pytest.raises(Diverged):
            run("run", optim={"lr": 1e30}, seed=seed, overwrite=True, **HELD_OUT)
    assert {path.read_bytes() for path in Path("run").glob("previous-best*")} == set(written)
    Path("run/previous-best-of-mine.safetensors").touch()
    run("run", overwrite=True, **HELD_OUT)
    assert [path.name for path in Path("run").glob("previous*")] == ["previous-best-of-mine.safetensors"]


def test_the_best_model_outlasts_a_resume_with_another_metric():
    run("run", optim={"max_steps": 2}, **HELD_OUT)
    before = Path("run/best.safetensors").read_bytes()
    run("run", resume=True, data=HELD_OUT["data"], validation={"best": "held_out/accuracy"})
    assert Path("run/earlier-best.safetensors").read_bytes() == before


@pytest.mark.parametrize("is_only_moved", [True, False])
def test_a_best_value_outlasts_a_move_of_its_benchmark_but_not_other_images(is_only_moved):
    easy = write_benchmark("easy", lambda row: row % 4)
    run("run", optim={"max_steps": 2}, validation={"best": "eer", "benchmarks": [easy]})
    first_best = Path("run/best.safetensors").read_bytes()

    identities = 4 if is_only_moved else 3  # With three, each folder is a mixture of them.
    other = write_benchmark("other", lambda row: row % identities)
    run("run", resume=True, validation={"best": "eer", "benchmarks": [other]})

    eers = [record["folder/eer"] for record in records("run") if "folder/eer" in record]
    _, progress = read_tensors(Path("run/checkpoint.safetensors"), "checkpoint")
    if is_only_moved:
        assert progress["best"]["value"] == min(eers)
        assert not Path("run/earlier-best.safetensors").exists()
    else:
        assert progress["best"]["value"] == min(eers[1:])
        assert Path("run/earlier-best.safetensors").read_bytes() == first_best


def test_only_unchanged_weights_keep_the_starting_models_card(calibrated, monkeypatch):
    monkeypatch.setattr(Validator, "_held_out_metrics", lambda *_: {"held_out/loss": 1.0})
    run("run", init="start", **HELD_OUT)
    best = FaceModel.load("run/best.safetensors")
    assert best.card == calibrated.card
    assert best.trained_on == ["someone else"]
    last = FaceModel.load("run").card
    assert last.threshold is None
    assert last.length_kappa is None


def test_a_wholly_frozen_backbone_keeps_its_card(calibrated):
    run("run", optim={"freeze": "backbone", "ema": 0.9}, init="start")
    assert FaceModel.load("run").card == calibrated.card


def test_images_that_are_cropped_once_do_not_depend_on_earlier_draws():
    """The cache reads an image twice, for its key and for its crop."""
    dataset = Flickering((pattern(row % 2, row, (24, 24)), row % 2) for row in range(4))
    stamps = []
    for state in 1, 2:
        disturb_generators(state)
        faces = open_dataset(dataset, is_cached=True)
        stamps.append(list(faces.stamps()))
    assert stamps[0] == stamps[1]
