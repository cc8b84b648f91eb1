"""The recipe for images that are not faces."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import pattern, records, save

from vmffl import FaceModel
from vmffl.metrics import retrieval
from vmffl.training import dataset

QUICKLY = "train", "--config", "images", "model.backbone.width=4", "optim.max_steps=3", "data.root=things"
FACE_WORDS = re.compile(r"identit|\bperson|\bpeople(?!\.txt)|\bfaces?\b")


def write_things(classes, each=5):
    for label in range(classes):
        for number in range(each):
            save(
                f"things/{label}/{number}.png",
                pattern(label, 0, (40, 20 + 30 * number))[:: 1 - number % 2 * 2],
            )


@pytest.mark.parametrize("classes", [4, 15])
def test_it_measures_retrieval_on_held_out_classes_and_speaks_of_classes(cli, monkeypatch, classes):
    monkeypatch.setattr("vmffl.align.aligner.MTCNN", lambda *_: pytest.fail("no detector is needed"))
    write_things(classes)
    save("things/stray.png", pattern(0))
    result = cli(*QUICKLY, "model.crop.color=gray", "output=run")
    report = Path("run/report.html").read_text().partition("Config")[0]
    messages = result.out + result.err + cli("eval", "retrieval", "--model", "run", "--root", "things").err
    assert not FACE_WORDS.findall((messages + report).replace(str(Path.cwd()), ""))

    trained = Path("run/people.txt").read_text().split()
    paths = [path for path in Path("things").glob("*/*") if path.parent.name not in trained]
    model = FaceModel.load("run")
    wanted = retrieval(model.embed(paths).embeddings, [path.parent.name for path in paths])
    last = records("run")[-1]
    assert len(paths) >= 10
    assert last["held_out_classes/recall@1"] == pytest.approx(wanted.recall_at[1])
    assert last["held_out_classes/map@r"] == pytest.approx(wanted.map_at_r)
    assert model.card.model.crop.color == "grey"

    image = pattern(0, size=(32, 32))
    original, flipped = model.embed([image, image[:, ::-1]]).embeddings
    assert not np.allclose(original, flipped, atol=1e-3)


def test_too_few_classes_are_named_as_classes(cli):
    save("things/1.png", pattern(0))
    assert "one subfolder per class" in cli(*QUICKLY, code=2).err
    write_things(1)
    assert "at least two classes" in cli(*QUICKLY, code=2).err
    write_things(3)
    assert "leaves no class to train on" in cli(*QUICKLY, "data.min_images=9", code=2).err
    assert "too few classes to hold out two" in cli(*QUICKLY).err


def test_one_large_class_does_not_crowd_out_the_other_held_out_ones(cli, monkeypatch):
    monkeypatch.setattr(dataset, "_MOST_UNSEEN_FACES", 4)
    monkeypatch.setattr(dataset, "_MOST_UNSEEN_PER_CLASS", 2)
    write_things(4)
    assert "held_out_classes/map@r" in cli(*QUICKLY).out
