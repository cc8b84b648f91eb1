"""Writes that are killed, that overlap, or that are not allowed."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from vmffl import InputError
from vmffl.files import writing
from vmffl.files.writing import check_writable, replacing, write_text

KILLED_WRITER = """
import os, pathlib
from vmffl.files.writing import replacing
with replacing(pathlib.Path("a.txt")) as partial:
    partial.write_text("half")
    partial.with_name("a library's own temporary file").touch()
    os._exit(9)
"""


def test_the_next_write_removes_what_a_killed_one_left():
    write_text(Path("a.txt"), "old")
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER]).returncode == 9
    assert len(list(Path().iterdir())) == 2
    write_text(Path("b.txt"), "other")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a.txt": "old", "b.txt": "other"}


def test_a_write_in_progress_is_left_alone():
    with replacing(Path("a.txt")) as partial:
        partial.write_text("slow")
        write_text(Path("a.txt"), "quick")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a.txt": "slow"}


@pytest.mark.parametrize("names_a_file", [False, True])
def test_a_failed_write_names_the_users_file(names_a_file):
    with pytest.raises(OSError, match=r"No space: 'a\.txt'"), replacing(Path("a.txt")) as partial:
        raise OSError(errno.ENOSPC, "No space", *[str(partial)] * names_a_file)
    assert not list(Path().iterdir())


def test_a_file_cannot_be_a_folder():
    Path("a.txt").touch()
    check_writable(Path("new/folder/b.txt"))
    with pytest.raises(InputError, match=r"a\.txt/b\.txt cannot be written"):
        check_writable(Path("a.txt/b.txt"))


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("embed {crops} --model {model} --output out/g.npz", "out/g.npz"),
        ("gallery add out/g.npz {crops} --model {model}", "out/g.npz"),
        ("cluster {crops} --model {model} --output out/c.csv", "out/c.csv"),
        ("audit {crops} --model {model} --output out/f.csv", "out/f.csv"),
        ("calibrate {crops} --model {model}", "model.safetensors"),
        ("eval folder --root {crops} --model {model} --store-threshold accuracy", "model.safetensors"),
        ("eval folder --root {crops} --model {model} --report out/r.html", "out/r.html"),
        ("export --model {model} --output out/m.onnx", "out/m.onnx"),
        ("import {model} --output out/m.safetensors", "out/m.safetensors"),
        ("align {crops} out", "out"),
        ("train --config small-data data.root={crops} --output out", "out"),
        ("download lfw out --mirror file:///nowhere", "out"),
    ],
)
def test_a_command_finds_out_first_that_it_cannot_write(cli, monkeypatch, crops, trained, command, named):
    def refuse(dir):  # Permissions do not bind root, who may be running this.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(writing, "TemporaryFile", refuse)
    # Without `--aligned`, any work on these crops would end in another error.
    message = cli(*command.format(crops=crops, model=trained).split(), code=2).err
    assert named in message
    assert "cannot be written: Permission denied" in message
