"""The examples that use a graph without vmffl must give the answers of `vmffl verify --detector yunet`."""

import json
import runpy
import shutil
import subprocess
import sys
import threading
import venv
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from blob_detector import blobs
from helpers import REPOSITORY, save
from PIL import ExifTags, Image

from vmffl import FaceModel
from vmffl.embeddings import Embeddings, Threshold, decisions
from vmffl.embeddings.scores import LikelihoodRatio

PYTHON_EXAMPLE = REPOSITORY / "examples/verify_onnx.py"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture
def model(exported, blob_yunet):
    """The exported model, with three photographs in the current folder."""
    save("a.png", blobs((240, 300), (150, 120, 56, 1)))
    save("empty.png", blobs((240, 300)))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright = blobs((800, 600), (200, 300, 140, 1), seed=1)
    Image.fromarray(np.rot90(upright)).save("phone.jpg", exif=exif, quality=95)
    return FaceModel.load(exported.model, "cpu", detector="yunet")


def bare_python(folder):
    """Return the Python of a new environment that has only onnxruntime, NumPy and Pillow."""
    venv.create(folder, symlinks=True)
    (packages,) = Path(folder).glob("lib/*/site-packages")
    for package in map(distribution, ["onnxruntime", "numpy", "pillow"]):
        for name in {file.parts[0] for file in package.files} - {".."}:
            (packages / name).symlink_to(package.locate_file(name))
    return Path(folder, "bin/python")


@pytest.mark.skipif(sys.platform == "win32", reason="the environment is made of links")
def test_the_python_example_needs_neither_torch_nor_vmffl(model, exported):
    python = bare_python("bare")

    def run(*arguments):
        return subprocess.run([python, "-I", *arguments], capture_output=True, text=True)

    assert all(run("-c", f"import {name}").returncode for name in ("torch", "vmffl"))
    result = run(PYTHON_EXAMPLE, exported.graph, "a.png", "phone.jpg")
    assert not result.stderr
    expected = model.verify("a.png", "phone.jpg")
    assert json.loads(result.stdout) == {
        "decision": expected.decision,
        "score": pytest.approx(expected.score, abs=2e-3),
        "log10_lr": pytest.approx(expected.log10_lr, abs=2e-2),
    }
    assert run(PYTHON_EXAMPLE, exported.graph, "a.png", "empty.png").stderr == "empty.png: no face found\n"


@pytest.mark.parametrize("kappa_range", [None, (20, 80)])
@pytest.mark.parametrize("missing", [None, "likelihood_ratio", "threshold", "unsure_below"])
def test_the_python_example_decides_as_vmffl_does(exported, kappa_range, missing):
    lines = 1 if kappa_range is None else 3
    ratio = LikelihoodRatio(
        kappa_range=kappa_range,
        slopes=[2, 3, 4][:lines],
        intercepts=[-0.3, -0.5, -1][:lines],
        bounds=(-2, 2),
        fitted_on="nothing",
    )
    threshold = Threshold(value=0.3, score="cosine", pool="mean", origin="made up")
    parts = {"likelihood_ratio": ratio, "threshold": threshold, "unsure_below": 50}
    parts.update({missing: None} if missing else {})
    card = FaceModel.load(exported.model, "cpu").card.model_copy(update=parts)
    angles = np.linspace(0, 3, 12)
    vectors = np.column_stack([np.cos(angles), np.sin(angles)])
    faces = Embeddings([""] * 12, vectors, kappa=np.random.default_rng(0).uniform(5, 100, 12))

    compare = runpy.run_path(PYTHON_EXAMPLE)["compare"]
    for pair in combinations(range(12), 2):
        expected = decisions.verify(*(faces.take([row]) for row in pair), card.rule())
        rows = [{"embedding": vectors[row], "kappa": faces.kappa[row]} for row in pair]
        assert compare(card.without_program(), rows) == {
            "decision": expected.decision,
            "score": pytest.approx(expected.score, abs=1e-5),
            "log10_lr": pytest.approx(expected.log10_lr, abs=1e-4),
        }


@pytest.fixture
def site(exported):
    """The address of a server that has the web example and the graph."""
    shutil.copytree(
        REPOSITORY / "examples/web", "web", ignore=shutil.ignore_patterns("node_modules", "*.onnx")
    )
    shutil.copy(exported.graph, "web/faces.onnx")
    shutil.copy(Path(__file__).with_name("browser.mjs"), "web")
    subprocess.run(["npm", "install", "--silent", "--no-audit", "playwright-core"], cwd="web", check=True)
    handler = partial(SimpleHTTPRequestHandler, directory=Path("web").absolute())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.skipif(not (CHROMIUM and shutil.which("npm")), reason="needs Chromium and npm")
def test_the_web_page_in_chromium(model, site):
    Path("text.jpg").write_text("This is no image.")
    files = "a.png", "phone.jpg", "empty.png", "text.jpg"
    command = ["node", "web/browser.mjs", CHROMIUM, site, *files]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    compared, unusable = report["pairs"]

    expected = model.verify("a.png", "phone.jpg")
    assert expected.decision in compared["answer"].lower()
    cosine = float(compared["answer"].partition("The cosine is ")[2].partition(". ")[0])
    assert cosine == pytest.approx(expected.score, abs=5e-3)
    assert f"{float(f'{10 ** abs(expected.log10_lr):.2g}'):,g} times as likely" in compared["answer"]
    assert compared["canvases"][1]["size"] == [600, 800]
    for canvas, name in zip(compared["canvases"], files, strict=False):
        np.testing.assert_allclose(canvas["box"], model.embed(name, face="all").boxes[0], atol=4)

    assert unusable["answer"].startswith("No face was found in empty.png. text.jpg could not be used")
    assert [canvas["box"] for canvas in unusable["canvases"]] == [None, None]
    assert not report["errors"]
    assert all(request.startswith(f"GET {site}") for request in report["requests"])
    assert len(report["requests"]) == report["requestsWhileLoading"]
