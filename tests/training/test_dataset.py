"""The sources of training images, and which of the images are used."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import pattern, records, save, tiny_run, write, write_people
from layouts import write_recordio
from torchvision import transforms
from torchvision.datasets import ImageFolder
from training.own_parts import Flickering, assert_same, disturb_generators

from vmffl import FaceModel, InputError
from vmffl.data.datasets import open_dataset
from vmffl.evaluation import evaluate_model
from vmffl.images.reading import encode_png
from vmffl.training import load_config, train

RESIZED = "model.crop={template: resize, size: [32, 40], color: rgb}", "data.aligned=null"


def config(root, *overrides):
    return load_config("small-data", tiny_run(root, *overrides)[3:])


def test_folders_lists_and_recordio_train_the_same_model(cli, crops):
    files = sorted(crops.rglob("*.png"))
    labels = [int(file.parent.name[1:]) for file in files]
    write(
        "list.txt", [f"{file.relative_to(crops)} {label}" for file, label in zip(files, labels, strict=True)]
    )
    write_recordio("rec", [file.read_bytes() for file in files], labels)
    cli(*tiny_run(crops), "--output", "a")
    for number, source in enumerate(
        [["data.list=list.txt"], ["data.root=rec"], ["data.root=rec/train.rec", "data.cache=false"]]
    ):
        cli(*tiny_run(crops, *source), "--output", number)
        assert_same("a", number)


def assert_trained_on(run, identities):
    trained_on = FaceModel.load(run).trained_on
    assert len(trained_on) == len(identities)
    assert all(identity in trained_on for identity in identities)


def test_who_is_trained_on(cli, caplog):
    write_people("photos", people=5, each=3)
    save("photos/rare/0.png", pattern(9))
    Path("photos/p1/0.png").write_bytes(encode_png(pattern(1))[:200])
    write("keep.txt", ["5", *(f"{name}\t3" for name in ("p0", "p1", "p2", "p3", "rare"))])
    write("drop.txt", ["P2"])
    options = ["data.min_images=3", "data.include=keep.txt", "data.exclude=drop.txt"]
    assert "cannot be read, such as p1/0.png" in cli(*tiny_run("photos", *options), "--output", "run").err
    assert_trained_on("run", ["p0", "p3"])


def test_a_very_small_set_still_holds_people_out_and_is_told_to_train_longer(cli):
    result = cli(*tiny_run(write_people("photos", people=12, each=2), "data.held_out_people=0.001"))
    assert "Training on 18 images of 9 identities" in result.err
    advice = "Try optim.epochs=300 optim.warmup_epochs=100"
    assert f"only 3 steps, which is too few to learn much. {advice}" in result.err
    assert "held_out_people/eer" in result.out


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
    assert_same("files", "run")
    assert seen == records("run")
    assert_trained_on("run", dataset.classes)


def test_faces_are_found_in_a_dataset_as_in_files(orl):
    overrides = "data.aligned=null", "optim.max_steps=2"
    train(config(orl / "test", *overrides, "output=files"))
    train(config("nowhere", *overrides, "output=run"), dataset=ImageFolder(orl / "test"))
    assert_same("files", "run")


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
    assert_same("whole", "broken")
    assert_trained_on("whole", ["0", "10", "20", "30", "40"])


def test_labels_are_the_items_not_the_targets(crops):
    train(
        config(crops, "output=run"),
        dataset=ImageFolder(crops, target_transform=lambda label: "ab"[label % 2]),
    )
    assert_trained_on("run", ["a", "b"])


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
    result = cli(
        *tiny_run(
            "things", *RESIZED, "validation={best: map@r, benchmarks: [{benchmark: retrieval}]}", "output=run"
        )
    )
    assert "images of 4 classes" in result.err
    assert evaluate_model("run", "retrieval", root="things").figures["crops"] == {"resized": 20}
    model = FaceModel.load("run")
    image = pattern(0, size=(32, 40))
    np.testing.assert_allclose(
        model.embed(image.repeat(3, 0).repeat(2, 1)), model.snapshot().embed(image[None]), atol=1e-6
    )


def test_images_that_are_cropped_once_do_not_depend_on_earlier_draws():
    """The cache reads an image twice, for its key and for its crop."""
    dataset = Flickering((pattern(row % 2, row, (24, 24)), row % 2) for row in range(4))
    stamps = []
    for state in 1, 2:
        disturb_generators(state)
        faces = open_dataset(dataset, is_cached=True)
        stamps.append(list(faces.stamps()))
    assert stamps[0] == stamps[1]
