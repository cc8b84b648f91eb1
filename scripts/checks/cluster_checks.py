"""Helpers for check_slurm.py and check_two_nodes.py: synthetic data, a small run, and waiting for it."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

sys.path.append(str(Path(__file__).resolve().parents[1] / "bench"))  # It has the shared helpers.

import numpy as np
from made_up_crops import write_crops
from safetensors.numpy import load_file

from vmffl.embeddings import Embeddings

STEPS = 600


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Work in a new folder with synthetic crops, this Python's `vmffl` and one thread per process."""
    folder = Path(mkdtemp(prefix="vmffl-check-"))
    print(f"If a check fails, the logs stay in {folder}", flush=True)
    os.chdir(folder)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.update(VMFFL_CACHE=str(folder / "cache"), OMP_NUM_THREADS="1")
    write_crops(Path("crops"), identities=25, each=16)
    yield folder
    shutil.rmtree(folder)


def training(output: str, *overrides: str) -> list[str]:
    """Return the arguments of `vmffl train` for a small run with sharded classes and loader workers."""
    settings = [
        "data={root: crops, aligned: true, held_out_people: 0.2, workers: 1}",
        "model.backbone={width: 4, downsample: 4, dim: 16, batch_norm: none}",
        f"optim={{batch_size: 16, epochs: 100, max_steps: {STEPS}, lr: 0.01}}",
        "loss={shard: true, kappa: 4}",
        "run={device: cpu, precision: fp32}",
    ]
    return ["--config", "small-data", "--output", output, *settings, *overrides]


def output_of(*command: object) -> str:
    """Run a command that must succeed, and return all that it printed."""
    result = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def wait_until(condition: Callable[[], object], what: str, seconds: float = 240) -> None:
    """Return once the condition holds."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


def logged_step(output: str) -> int:
    """Return the last step in a run's log."""
    path = Path(output, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return json.loads(lines[-1])["step"] if lines else 0


def weight_difference(first: str, second: str) -> float:
    """Return the largest difference between two runs' final weights."""
    weights, other_weights = (load_file(Path(output, "model.safetensors")) for output in (first, second))
    return max(float(np.abs(weights[name] - other_weights[name]).max()) for name in weights)


def check_same_embeddings(first: str, second: str) -> None:
    """Check that two files have the same faces in the same order."""
    faces, other_faces = Embeddings.load(first), Embeddings.load(second)
    assert faces.names == other_faces.names
    np.testing.assert_array_equal(faces.embeddings, other_faces.embeddings)


def passed(what: str) -> None:
    """Report a check."""
    print(f"ok: {what}", flush=True)
