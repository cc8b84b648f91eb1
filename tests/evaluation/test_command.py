"""`vmffl eval` with one model."""

import re
from pathlib import Path

import layouts
import numpy as np
import pytest
from helpers import pattern, photograph, read_json, save, write

from vmffl import FaceModel
from vmffl.align import Aligner
from vmffl.embeddings import scores as templates


@pytest.fixture
def lfw():
    layout = layouts.lfw(Path("data"))
    random = np.random.default_rng(0)
    vectors = random.normal(size=(12, 6))[list(layout.people.values())] + random.normal(
        size=(len(layout.people), 6)
    )
    np.savez("faces.npz", names=list(layout.people), embeddings=vectors.astype(np.float16))
    return layout


@pytest.fixture
def photos(lfw, orl):
    for name, person in lfw.people.items():
        save(f"data/lfw/{name}", photograph(orl, 31 + person % 10, int(name[-5]) + 2 * (person // 10)))
    save("data/lfw/P_0/P_0_0001.jpg", pattern(0, size=(250, 250)))


def evaluate(cli, *options, code=0):
    result = cli("eval", "lfw", *options, "--json", "out.json", code=code)
    return result.err if code else read_json("out.json")


def test_raw_aligned_and_embedded_photographs_agree(cli, photos, trained):
    raw = evaluate(cli, "--root", "data/lfw", "--model", trained)
    assert raw["crops"] == {"detected": 23, "no face": 1}
    assert raw["pairs"] == 24
    cli("align", "data/lfw", "data/crops")
    aligned = evaluate(cli, "--root", "data/crops", "--model", trained, "--aligned")
    assert aligned == raw | {"crops": {"already aligned": 23, "no face": 1}}
    assert "size of aligned crops" in evaluate(cli, "--root", "data/crops", "--model", trained, code=2)
    assert "is 250×250, but an aligned crop" in evaluate(
        cli, "--root", "data", "--model", trained, "--aligned", code=2
    )
    Path("data/lfw/P_3/P_3_0002.jpg").write_bytes(b"")
    assert "P_3_0002.jpg: empty" in evaluate(cli, "--root", "data", "--model", trained, code=2)
    Path("data/lfw/P_3/P_3_0002.jpg").unlink()
    assert "P_3_0002.jpg: no such file" in evaluate(cli, "--root", "data", "--model", trained, code=2)


def test_a_second_run_is_cached_but_never_stale(cli, photos, trained, monkeypatch):
    model = FaceModel.load(trained)
    model.save("model.safetensors")
    options = "--root", "data", "--model", "model.safetensors"
    first = evaluate(cli, *options)
    with monkeypatch.context() as patch:
        patch.delattr(Aligner, "crops")
        patch.setattr(FaceModel, "embed_stored", None)
        assert evaluate(cli, *options) == first
    save("data/lfw/P_1/P_1_0001.jpg", pattern(1, size=(250, 250)))
    second = evaluate(cli, *options)
    assert second["crops"]["no face"] == 2
    model.encoder.backbone.neck[1].weight.data[:8] *= 3
    model.save("model.safetensors")
    assert evaluate(cli, *options)["threshold"] != second["threshold"]


def test_one_fold_view_1_and_one_class(cli, lfw):
    lines = Path("data/pairs.txt").read_text().splitlines()
    write("data/pairsDevTrain.txt", ["4", *lines[1:9]])
    write("data/pairsDevTest.txt", ["4", *lines[9:17]])
    options = "--embeddings", "faces.npz", "--root", "data"
    train, test = (evaluate(cli, *options, "--protocol", f"pairsDev{part}.txt") for part in ("Train", "Test"))
    assert test["standard_error"] is None
    assert test["tar_at_far"]["0.01"] is None
    assert "fitted on the evaluated pairs" in test["notes"][0]
    assert (
        evaluate(cli, *options, "--subset", "view1")["threshold"] == train["threshold"] != test["threshold"]
    )
    assert "not measurable" in cli("eval", "folder", *options).out
    write("data/pairs.txt", lines[1:])
    assert len(evaluate(cli, *options)["folds"]) == 3
    write("data/pairs.txt", lines[:-1])
    assert "specifies 24 pairs, but the file has 23" in evaluate(cli, *options, code=2)
    write("data/pairs.txt", ["2", *lines[1:5]])
    assert "fold 1 has no different-person pairs" in evaluate(cli, *options, code=2)


def test_a_folder_can_be_limited_to_listed_people(cli, lfw):
    write("some.txt", ["2", "P_1\t2", "P_4\t2"])
    cli("eval", "folder", "--embeddings", "faces.npz", "--protocol", "some.txt", "--json", "out.json")
    assert read_json("out.json")["genuine_pairs"] == 2
    assert read_json("out.json")["impostor_pairs"] == 4


def test_one_yaml_gives_one_table(cli, lfw):
    write(
        "all.yaml",
        [
            "embeddings: faces.npz",
            "json: all.json",
            "benchmarks:",
            "- {benchmark: LFW, root: data}",
            "- folder",
        ],
    )
    out = cli("eval", "--config", "all.yaml").out
    assert out.count("measured") == 1
    assert out.count("AUC") == 2
    assert read_json("all.json")["lfw"] == evaluate(cli, "--config", "all.yaml")
    assert "Did you mean 'root'?" in evaluate(cli, "--config", write("bad.yaml", ["rot: x"]), code=2)
    assert "needs each face's κ" in evaluate(cli, "--config", "all.yaml", "--score", "mls", code=2)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"names": ["a"]}, "no 'embeddings' array"),
        ({"names": ["a"], "embeddings": np.ones((2, 3))}, "expected N names"),
        ({"names": np.array(["a"], object), "embeddings": np.ones((1, 3))}, "holds Python objects"),
        ({"names": ["a", "b"], "embeddings": [[1, 2], [np.nan, 1]]}, "'embeddings' of b is NaN"),
        ({"names": ["a"], "embeddings": np.ones((1, 3)), "kappa": [-1]}, "'kappa' of a"),
        ({"names": ["a", "a"], "embeddings": np.eye(2)}, "two different embeddings"),
        ({"names": ["a"], "embeddings": np.ones((1, 3))}, "no embedding for P_0/P_0_0001.jpg"),
        ({"names": ["a"], "embeddings": np.ones((1, 3)), "version": 2}, "newer than this vmffl"),
    ],
)
def test_bad_embeddings_files(cli, lfw, arrays, message):
    np.savez("faces.npz", **arrays)
    assert message in evaluate(cli, "--embeddings", "faces.npz", "--root", "data", code=2)


def test_the_report_is_self_contained_and_keeps_names_as_text(cli, orl, confident):
    for person, name in (31, "<script>alert(1)"), (32, "=Zoë 李"):
        for number in 1, 2, 3:
            save(
                f"people/{name}/{number}.png", photograph(orl, person if number < 3 else 63 - person, number)
            )
    cli("eval", "folder", "--root", "people", "--model", confident, "--report", "out.html")
    page = Path("out.html").read_text()
    assert "<script" not in page
    assert all(
        text in page
        for text in ("&lt;script&gt;alert(1)", "=Zoë 李", "Worst false", ", κ ", "data:image/png")
    )
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))


def test_small_blocks_and_the_dense_path_give_the_same_scores(cli, lfw, monkeypatch):
    random = np.random.default_rng(0)
    pooled = templates.Templates(random.normal(size=(90, 5)), None, np.ones(90))
    left, right = random.integers(3, 90, size=(2, 120_000))
    cli("eval", "folder", "--embeddings", "faces.npz", "--json", "whole.json")
    monkeypatch.setattr(templates, "_BLOCK", 120)
    cli("eval", "folder", "--embeddings", "faces.npz", "--json", "blocks.json")
    for key in "auc", "eer", "tar_at_far", "false_accepts", "pairs":
        assert read_json("blocks.json")[key] == read_json("whole.json")[key]
    wanted = (pooled.directions[left] * pooled.directions[right]).sum(1)
    np.testing.assert_allclose(templates.score_pairs(pooled, left, right, "cosine"), wanted)
