import os
import subprocess
import sys
import zipfile
from pathlib import Path

from helpers import REPOSITORY


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "vmffl", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "train" in result.stdout
    assert not imported & {"torch", "numpy", "cv2", "pydantic", "matplotlib"}


def test_the_wheel_carries_its_recipes():
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()],
        cwd=REPOSITORY,
        check=True,
    )
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
    code = "from vmffl.training.recipes import find_config; print(find_config('quickstart'))"
    found = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": "site"}, text=True
    )
    assert Path(found.strip()).resolve() == Path("site/vmffl/recipes/quickstart.yaml").resolve()
    assert Path("site/vmffl/py.typed").exists()
