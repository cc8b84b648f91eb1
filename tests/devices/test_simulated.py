"""The device code, on an accelerator that is simulated in Python."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.__version__ < "2.14", reason="an older torch cannot run this backend")
def test_an_accelerator_gives_the_answers_of_the_cpu():
    tests = Path(__file__).with_name("on_simulated.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp=files", tests]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-10_000:]
