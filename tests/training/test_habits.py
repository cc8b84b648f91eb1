"""Datasets, loggers, freezing, averaging and the best model."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import pattern, records, save, tiny_run, weights
from torchvision import transforms
from torchvision.datasets import ImageFolder

from vmffl import FaceModel, InputError
from vmffl.evaluation import evaluate_model
from vmffl.training import load_config, train
from vmffl.training.validation import Validator

RESIZED = "model.crop={template: resize, size: [32, 40], color: rgb}", "data.aligned=null"


def config(root, *overrides):
    return load_config("small-data", tiny_run(root, *overrides)[3:])


def assert_same_run(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)


@pytest.mark.parametrize("transform", [None, transforms.ToTensor()])
def test_a_dataset_trains_as_its_files_do_and_is_logged(crops, transform):
    train(config(crops, "output=files", "data.held_out=0.2"))
    seen = []
    dataset = ImageFolder(crops, transform)
    train(
        config("nowhere", "output=run", "data.held_out=0.2", "data.workers=2"),
        dataset=dataset,
        on_record=seen.append,
    )
    assert_same_run("files", "run")
    assert seen == records("run")
    assert FaceModel.load("run").trained_on == dataset.classes


def test_faces_are_found_in_a_dataset_as_in_files(orl):
    overrides = "data.aligned=null", "optim.max_steps=2"
    train(config(orl / "test", *overrides, "output=files"))
    train(config("nowhere", *overrides, "output=run"), dataset=ImageFolder(orl / "test"))
    assert_same_run("files", "run")


class Noisy:
    """Images of any size that are no faces, with labels that are not 0, 1, 2, and random transforms."""

    def __len__(self):
        return 30

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        identity = index % 5
        image = pattern(identity, index, (20 + index, 50)) + np.uint8(10 * noise)
        return image, torch.tensor(10 * identity)


def test_random_transforms_follow_the_seed_and_the_step():
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    train(config("nowhere", *RESIZED, "output=whole"), dataset=Noisy())
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    train(
        config("nowhere", *RESIZED, "output=broken", "optim.max_steps=3", "data.workers=2"), dataset=Noisy()
    )
    train(config("nowhere", *RESIZED, "output=broken"), resume=True, dataset=Noisy())
    assert_same_run("whole", "broken")
    assert FaceModel.load("whole").trained_on == ["0", "10", "20", "30", "40"]


def test_labels_are_the_items_not_the_targets(crops):
    train(
        config(crops, "output=run"),
        dataset=ImageFolder(crops, target_transform=lambda label: "ab"[label % 2]),
    )
    assert FaceModel.load("run").trained_on == ["a", "b"]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([], "it is empty"),
        (iter([1]), "not map-style"),
        ([pattern(0)] * 4, r"dataset\[0\] must be a pair"),
        ([(pattern(0), 0.5)] * 4, "must be an integer or a string"),
        ([(torch.randn(3, 112, 96), n % 2) for n in range(4)], "cannot tell which value is white"),
    ],
)
def test_a_dataset_that_will_not_do_is_refused(dataset, message):
    with pytest.raises(InputError, match=message):
        train(config("nowhere", "output=run"), dataset=dataset)
    assert not Path("run/config.yaml").exists()


def test_resizing_needs_no_face(cli, monkeypatch):
    monkeypatch.setattr("vmffl.align.aligner.MTCNN", lambda *_: pytest.fail("no detector is needed"))
    for number in range(20):
        save(f"things/{number % 4}/{number}.png", pattern(number % 4, number, (112, 96 if number else 300)))
    cli(
        *tiny_run(
            "things", *RESIZED, "validation={best: map@r, benchmarks: [{benchmark: retrieval}]}", "output=run"
        )
    )
    assert evaluate_model("run", "retrieval", root="things").figures["crops"] == {"resized": 20}
    model = FaceModel.load("run")
    image = pattern(0, size=(32, 40))
    np.testing.assert_allclose(
        model.embed(image.repeat(3, 0).repeat(2, 1)), model.embed_crops(image[None]), atol=1e-6
    )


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


def test_the_model_is_the_moving_average(cli, crops):
    average = None
    for step in 1, 2, 3:
        cli(*tiny_run(crops, "optim.ema=0.75", f"optim.max_steps={step}", "output=run"), "--resume")
        now = {
            k.replace("objective/network", "backbone"): v
            for k, v in weights("run").items()
            if k.startswith("objective/net") and v.is_floating_point()
        }
        average = now if average is None else {key: 0.75 * average[key] + 0.25 * now[key] for key in now}
    saved = weights("run", "model")
    torch.testing.assert_close({key: saved[key] for key in average}, average)


@pytest.mark.parametrize(("key", "step"), [("folder/eer", 2), ("accuracy", 3)])
def test_the_best_model_is_kept_across_a_resume(cli, crops, monkeypatch, key, step):
    cli(*tiny_run(crops, "output=until", f"optim.max_steps={step}"))
    values = iter([0.5, 0.1, 0.9, 0.5, 0.8, 0.2])
    metrics = "folder/eer", "folder/accuracy"
    monkeypatch.setattr(Validator, "benchmark_metrics", lambda *_: dict.fromkeys(metrics, next(values)))
    arguments = tiny_run(
        crops, f"validation={{best: {key}, every_steps: 1, benchmarks: [{{benchmark: folder}}]}}"
    )
    cli(*arguments, "output=run", "optim.max_steps=4")
    assert f"model of step {step}," in cli(*arguments, "output=run", "optim.max_steps=6", "--resume").err
    assert "Did you mean 'folder/eer'?" in cli(*arguments, "validation.best=folder/err", code=2).err
    torch.testing.assert_close(weights("run", "best"), weights("until", "model"), atol=0, rtol=0)
