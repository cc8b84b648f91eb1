import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY, read_json
from sklearn.preprocessing import normalize


def run(name, *arguments, **environment):
    command = [sys.executable, REPOSITORY / "scripts" / name, "--device", "cpu", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_gpu_check_rehearses_on_a_cpu_and_goes_on_past_a_failure():
    only = "resume", "group", "tests", "calibration", "search"
    result = run(
        "checks/gpu_check.py",
        "--tiny",
        "--only",
        *only,
        TORCH_COMPILE_DISABLE="1",
        PYTEST_ADDOPTS="--no-such-flag",
    )
    stages = read_json("runs/gpu-check.json")["stages"]
    assert result.returncode == 1, result.stderr
    assert len(stages) == len(only), result.stderr
    assert [name for name, stage in stages.items() if stage["error"]] == ["tests"], result.stderr
    for stage, name in ("resume", "resumed"), ("group of one", "gloo"):
        assert (
            stages[stage]["figures"][name]["last_loss"] < 0.7 * stages[stage]["figures"][name]["first_loss"]
        )


def test_gpu_check_leaves_out_what_a_device_lacks(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(REPOSITORY / "scripts/checks"), *sys.path])
    check = runpy.run_path(str(REPOSITORY / "scripts/checks/gpu_check.py"))
    stages = check["all_stages"](Path(), torch.device("cpu"), tiny=True)
    left_out = {
        name: {stage for stage in stages if not check["applies"](stage, torch.device(name))}
        for name in ("cuda", "xpu", "mps")
    }
    assert left_out["cuda"] == set()
    assert left_out["xpu"] == set(check["ONLY_FOR_CUDA"])
    assert left_out["mps"] == left_out["xpu"] | {"group of one"}


@pytest.mark.parametrize(
    ("name", "last_words"),
    [
        ("bench_data.py", "bare decoding"),
        ("bench_scoring.py", "AUC"),
        ("bench_step.py", "vmffl:"),
        ("bench_loss.py", "120 × 612, vmffl"),
        ("bench_classifier.py", "predict_proba"),
    ],
)
def test_a_benchmark_script_runs(monkeypatch, capsys, name, last_words):
    """It runs in this process, because each new one would take seconds to import torch."""
    monkeypatch.syspath_prepend(REPOSITORY / "scripts/bench")
    monkeypatch.setattr("timing.in_new_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr("concurrent.futures.ProcessPoolExecutor", ThreadPoolExecutor)
    monkeypatch.setattr(sys, "argv", [name, "--device", "cpu", "--tiny"])
    # The scripts change these two.
    monkeypatch.setenv("VMFFL_CACHE", "cache")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    runpy.run_path(str(REPOSITORY / "scripts/bench" / name), run_name="__main__")
    assert last_words in capsys.readouterr().out


def test_the_plain_example_learns(capsys):
    runpy.run_path(str(REPOSITORY / "examples/plain_loop.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split("%")[0].split()[-1]) > 90


def test_the_intents_example_measures_every_method():
    example = runpy.run_path(str(REPOSITORY / "examples/intents.py"))
    random = np.random.default_rng(0)
    labels = np.arange(120) % 3

    def drawn(axes):
        return normalize(np.eye(8)[axes] + 0.1 * random.standard_normal((len(axes), 8)))

    splits = [example["Labelled"](drawn(labels), labels) for _ in range(3)]
    for method in example["METHODS"]:
        accuracy, ece, auroc, fpr, _ = example["measure"](method, *splits, out_of_scope=drawn(labels + 3))
        assert accuracy == 1
        assert ece < 0.02
        assert auroc > 0.99
        assert fpr < 0.05
    assert example["calibration_error"](np.array([[0.9, 0.1], [0.3, 0.7]]), [0, 0]) == pytest.approx(0.4)


@pytest.mark.parametrize("kind", ["swapped", "outside", "similar"])
def test_the_studies_of_label_noise_make_the_stated_share_wrong(monkeypatch, kind):
    monkeypatch.setattr("vmffl.register_loss", lambda name: lambda loss: loss)
    shared = runpy.run_path(str(REPOSITORY / "scripts/studies/label_noise.py"))
    labels = np.arange(400) % 8
    embeddings = np.eye(8)[labels] + 2 * np.eye(8)[labels // 4]  # Each half of the classes is alike.
    rows, found, is_wrong = shared["corrupt"](labels, shared["Noise"](kind, 0.3), 200, embeddings)
    assert is_wrong.sum() == 120
    assert len(set(rows)) == 400
    np.testing.assert_array_equal(rows >= 400, is_wrong & (kind == "outside"))
    np.testing.assert_array_equal(found != labels, is_wrong & (kind != "outside"))
    assert (found // 4 != labels // 4).any() == (kind == "swapped")
