"""A plugin that registered a name before vmffl had a part of that name keeps its own part."""

import os
import subprocess
import sys

import pytest
from helpers import write

from vmffl import InputError, register_margin

PLUGIN = """
import vmffl
from vmffl.losses import CosFace

@vmffl.register_margin("magface")
def magface(strength: float = 1):
    return CosFace(strength)

@vmffl.register_benchmark("rfw")
@vmffl.register_benchmark("tinyface", subsets=["mine"])
def read(location, own: int = 0):
    pass
"""
PROGRAM = """
from vmffl.benchmarks import SUBSETS
from vmffl.evaluation import BenchmarkSettings
from vmffl.losses.factory import LossSettings, create_loss

print(create_loss(LossSettings(margin="magface", strength=2), 4, 3).margin)
print(BenchmarkSettings(benchmark="rfw", own=3).options(), "rfw" in SUBSETS, SUBSETS["tinyface"])
"""


def test_the_plugins_part_wins_with_a_warning_even_if_nothing_else_would_load_it():
    environment = os.environ | {"VMFFL_PLUGINS": str(write("mine.py", [PLUGIN]))}
    result = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["CosFace(m=2.0)", "{'own': 3} False ('mine',)"], result.stderr
    assert result.stderr.count("replaces the built-in one") == 3


def test_a_name_that_was_always_built_in_is_still_refused():
    with pytest.raises(InputError, match="is a built-in margin"):
        register_margin("arcface")(lambda: None)
