import subprocess
import sys

import pytest
from helpers import REPOSITORY


def run(name, *arguments):
    command = [sys.executable, REPOSITORY / "scripts" / name, "--device", "cpu", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_gpu_check_runs_every_stage_on_a_cpu():
    result = run("gpu_check.py", "--tiny")
    assert (result.returncode, result.stdout.count("\nok: ")) == (0, 5), result.stdout + result.stderr


@pytest.mark.parametrize(("name", "last_words"), [("bench_data.py", "erasing"), ("bench_scoring.py", "AUC")])
def test_a_benchmark_script_runs(name, last_words):
    result = run(name, "--tiny")
    assert last_words in result.stdout, result.stderr
