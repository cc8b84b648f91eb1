"""No command destroys what the user had."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import tiny_run, write, write_people

from vmffl import FaceModel
from vmffl.files.writing import write_text


def evaluation(crops, model):
    return "eval", "folder", "--root", crops, "--aligned", "--model", model


def test_a_threshold_outlasts_resuming_a_finished_run_but_not_more_training(cli, crops):
    arguments = tiny_run(crops, "output=run")
    cli(*arguments)
    cli(*evaluation(crops, "run"), "--store-threshold", "accuracy", "--assume-unseen")
    before = Path("run/model.safetensors").read_bytes()
    cli(*arguments, "--resume")
    assert Path("run/model.safetensors").read_bytes() == before
    assert "lost what was fitted before: threshold" in cli(*arguments, "--resume", "optim.epochs=4").err
    assert FaceModel.load("run").card.threshold is None


def test_overwriting_keeps_the_old_model_until_there_is_a_new_one(cli, crops):
    arguments = tiny_run(crops, "output=run")
    cli(*arguments)
    before = Path("run/model.safetensors").read_bytes()
    for _ in range(2):
        cli(*arguments, "--overwrite", "optim.lr=1e30", code=1)
        assert Path("run/previous-model.safetensors").read_bytes() == before
    cli(*arguments, "--overwrite")
    assert [path.name for path in Path("run").glob("*model*")] == ["model.safetensors"]
    assert "would overwrite it" in cli(*arguments, "--overwrite", "data.include=run/people.txt", code=2).err


@pytest.mark.parametrize("flag", ["--json", "--report"])
@pytest.mark.parametrize(
    "target", ["run/model.safetensors", "run/checkpoint.safetensors", "link.json", "set/p0/0.png", "who.json"]
)
def test_an_output_never_replaces_an_input_or_another_kind_of_file(cli, trained, flag, target):
    shutil.copytree(trained.parent, "run")
    Path("link.json").symlink_to("run/model.safetensors")
    arguments = *evaluation(write_people("set", 2, 2), "run"), "--protocol", write("who.json", ["p0", "p1"])
    before = Path(target).read_bytes()
    assert target in cli(*arguments, flag, target, code=2).err
    assert Path(target).read_bytes() == before


def test_two_outputs_are_two_files_and_may_be_written_again(cli, crops, trained):
    assert "another output" in cli(*evaluation(crops, trained), "--json", "a", "--report", "a", code=2).err
    for _ in range(2):
        cli(*evaluation(crops, trained), "--json", "a", "--report", "b")
    assert Path("a").read_text()[0] == "{"
    assert Path("b").read_text()[0] == "<"


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_rewritten_file_keeps_its_permissions_and_links(cli, crops, trained, mode):
    Path(shutil.copy(trained, "model.safetensors")).chmod(mode)
    Path("current.safetensors").symlink_to("model.safetensors")
    cli(*evaluation(crops, "current.safetensors"), "--store-threshold", "accuracy")
    assert Path("current.safetensors").is_symlink()
    assert Path("model.safetensors").stat().st_mode & 0o777 == mode
    assert FaceModel.load("model.safetensors").card.threshold is not None


def test_a_pipe_is_written_to_not_replaced():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_text(Path("pipe"), "figures")
    assert os.read(reader, 99) == b"figures"
    os.close(reader)


def test_damaged_crops_do_not_stop_an_uncached_run(cli):
    write_people("set", people=4, each=4)
    os.truncate("set/p0/0.png", 200)
    message = cli(*tiny_run("set", "data.cache=false")).err
    assert message.count("skipped p0/0.png: truncated") == 1
