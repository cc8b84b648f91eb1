"""A run's folder keeps what an earlier run wrote."""

from pathlib import Path

import pytest
from filelock import FileLock
from helpers import records, tiny_run, write, write_people
from training.own_parts import HELD_OUT, run

from vmffl import InputError
from vmffl.errors import Diverged


def test_a_run_folder_is_never_overwritten_unasked(cli, crops):
    arguments = [*tiny_run(crops), "--output", "run"]
    cli(*arguments)
    write("run/notes.txt", ["mine"])
    assert "is not empty" in cli(*arguments, code=2).err
    assert "optim.lr was 0.1, and is now 0.2" in cli(*arguments, "--resume", "optim.lr=0.2", code=2).err
    assert "have changed" in cli(*arguments, "--resume", f"data.root={write_people('new', 7, 5)}", code=2).err
    cli(*arguments, "--overwrite", "data.min_images=99", code=2)
    assert Path("run/model.safetensors").exists()
    with FileLock("run/.lock"):
        assert "another run is using" in cli(*arguments, "--overwrite", code=2).err
    cli(*arguments, "--overwrite", "optim.epochs=1")
    assert records("run")[-1]["step"] == 3
    assert Path("run/notes.txt").exists()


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


def test_a_program_is_told_the_arguments_and_the_command_its_flags(cli, crops):
    run("run")
    with pytest.raises(InputError, match="continue with `resume=True`, start again with `overwrite=True`"):
        run("run")
    assert "with --resume, start again with --overwrite" in cli(*tiny_run(crops, "output=run"), code=2).err
