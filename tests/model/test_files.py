import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from vmffl import FaceModel, InputError
from vmffl.embeddings import Embeddings
from vmffl.files.writing import write_text


def with_header(source, **changes):
    with safe_open(source, "pt") as file:
        header = json.loads(file.metadata()["vmffl"])
    save_file(load_file(source), "bad.safetensors", {"vmffl": json.dumps(header | changes)})


BAD = {
    "truncated, or not": lambda good: Path("bad.safetensors").write_bytes(good.read_bytes()[:-10]),
    "not a vmffl model": lambda _: torch.save({"weight": torch.ones(3)}, "bad.safetensors"),
    "was not written by vmffl": lambda _: save_file({"weight": torch.ones(3)}, "bad.safetensors"),
    "format 99 is newer": lambda good: with_header(good, version=99),
    "a vmffl checkpoint, but a model": lambda good: with_header(good, kind="checkpoint"),
    "do not fit": lambda good: with_header(good, contents={"model": {"backbone": {"width": 4000}}}),
    "no such file": lambda _: None,
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_model_file_is_refused_by_name(trained, message):
    BAD[message](trained)
    with pytest.raises(InputError, match=f"bad.safetensors: .*{message}"):
        FaceModel.load("bad.safetensors")


def test_a_model_survives_saving_and_is_readable_by_others(confident):
    FaceModel.load(confident).save("copy.safetensors")
    Path("plain").touch()
    assert Path("copy.safetensors").read_bytes() == confident.read_bytes()
    assert Path("copy.safetensors").stat().st_mode == Path("plain").stat().st_mode


@pytest.mark.parametrize("kind", ["model", "embeddings", "text"])
def test_a_full_disk_leaves_the_previous_file_whole(trained, kind):
    writers = {
        "model": FaceModel.load(trained).save,
        "embeddings": Embeddings(["a"] * 500, np.ones((500, 64))).save,
        "text": lambda path: write_text(path, "x" * 100_000),
    }
    Path("file").write_text("previous")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            writers[kind](Path("file"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(Path().iterdir()) == [Path("file")]
    assert Path("file").read_text() == "previous"


@pytest.mark.parametrize("given", ["run", "run/model.safetensors"])
def test_a_card_is_not_stored_over_a_model_that_has_changed(trained, confident, given):
    Path("run").mkdir()
    file = Path(shutil.copy(trained, "run/model.safetensors"))
    model = FaceModel.load(given, "cpu")
    for _ in range(2):  # Its own writes are no change.
        model.store_card(given)
    shutil.copy(confident, file)
    with pytest.raises(InputError, match="has changed since the model was loaded"):
        model.store_card(given)
    assert file.read_bytes() == confident.read_bytes()
