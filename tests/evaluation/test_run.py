"""Whole evaluations, by `vmffl eval` and by `evaluate_model`."""

from itertools import combinations
from pathlib import Path

import layouts
import numpy as np
import pytest
import torch
from helpers import made_up_faces, pattern, photograph, read_json, save, write
from sklearn.metrics import roc_auc_score

from vmffl import FaceModel, InputError
from vmffl.align import Aligner
from vmffl.benchmarks import Benchmark, Face, Pairs
from vmffl.embeddings import Embeddings
from vmffl.embeddings import scores as templates
from vmffl.evaluation import evaluate, evaluate_model
from vmffl.metrics import k_fold_accuracy
from vmffl.model.embedder import Embedder

FACES = made_up_faces([3] * 12, 8, noise=0.8)
LEFT, RIGHT = np.array(list(combinations(range(36), 2))).T
SAME = LEFT // 3 == RIGHT // 3
SCORES = (FACES.embeddings[LEFT] * FACES.embeddings[RIGHT]).sum(axis=1)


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


def run_lfw(cli, *options, code=0):
    result = cli("eval", "lfw", *options, "--json", "out.json", code=code)
    return result.err if code else read_json("out.json")


def test_raw_aligned_and_embedded_photographs_agree(cli, photos, trained):
    raw = run_lfw(cli, "--root", "data/lfw", "--model", trained)
    assert raw["crops"] == {"detected": 23, "no face": 1}
    assert raw["pairs"] == 24
    cli("align", "data/lfw", "data/crops")
    aligned = run_lfw(cli, "--root", "data/crops", "--model", trained, "--aligned")
    assert aligned == raw | {"crops": {"already aligned": 23, "no face": 1}}
    assert "size of aligned crops" in run_lfw(cli, "--root", "data/crops", "--model", trained, code=2)
    assert "is 250×250, but an aligned crop" in run_lfw(
        cli, "--root", "data", "--model", trained, "--aligned", code=2
    )
    Path("data/lfw/P_3/P_3_0002.jpg").write_bytes(b"")
    assert "P_3_0002.jpg: empty" in run_lfw(cli, "--root", "data", "--model", trained, code=2)
    Path("data/lfw/P_3/P_3_0002.jpg").unlink()
    assert "P_3_0002.jpg: no such file" in run_lfw(cli, "--root", "data", "--model", trained, code=2)


def test_a_second_run_is_cached_but_never_stale(cli, photos, trained, monkeypatch):
    model = FaceModel.load(trained)
    model.save("model.safetensors")
    options = "--root", "data", "--model", "model.safetensors"
    first = run_lfw(cli, *options)
    with monkeypatch.context() as patch:
        patch.delattr(Aligner, "crops")
        patch.setattr(Embedder, "stored", None)
        assert run_lfw(cli, *options) == first
    save("data/lfw/P_1/P_1_0001.jpg", pattern(1, size=(250, 250)))
    second = run_lfw(cli, *options)
    assert second["crops"]["no face"] == 2
    model.encoder.backbone.neck[1].weight.data[:8] *= 3
    model.save("model.safetensors")
    assert run_lfw(cli, *options)["threshold"] != second["threshold"]


def test_one_fold_view_1_and_one_class(cli, lfw):
    lines = Path("data/pairs.txt").read_text().splitlines()
    write("data/pairsDevTrain.txt", ["4", *lines[1:9]])
    write("data/pairsDevTest.txt", ["4", *lines[9:17]])
    options = "--embeddings", "faces.npz", "--root", "data"
    train, test = (run_lfw(cli, *options, "--protocol", f"pairsDev{part}.txt") for part in ("Train", "Test"))
    assert test["standard_error"] is None
    assert test["tar_at_far"]["0.01"] is None
    assert "cross-validated by identity" in test["notes"][0]
    assert run_lfw(cli, *options, "--subset", "view1")["threshold"] == train["threshold"] != test["threshold"]
    assert "not measurable" in cli("eval", "folder", *options).out
    write("data/pairs.txt", lines[1:])
    assert len(run_lfw(cli, *options)["folds"]) == 3
    write("data/pairs.txt", lines[:-1])
    assert "specifies 24 pairs, but the file has 23" in run_lfw(cli, *options, code=2)
    write("data/pairs.txt", ["2", *lines[1:5]])
    assert "fold 1 has no different-person pairs" in run_lfw(cli, *options, code=2)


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
    assert read_json("all.json")["lfw"] == run_lfw(cli, "--config", "all.yaml")
    assert "Did you mean 'root'?" in run_lfw(cli, "--config", write("bad.yaml", ["rot: x"]), code=2)
    assert "needs each face's κ" in run_lfw(cli, "--config", "all.yaml", "--score", "mls", code=2)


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
        ({"names": ["a"], "embeddings": np.ones((1, 3)), "version": 3}, "newer than this vmffl"),
    ],
)
def test_bad_embeddings_files(cli, lfw, arrays, message):
    np.savez("faces.npz", **arrays)
    assert message in run_lfw(cli, "--embeddings", "faces.npz", "--root", "data", code=2)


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


@pytest.fixture
def pairs_file():
    FACES.save("faces.npz")
    rows = zip(LEFT, RIGHT, SAME, strict=True)
    return write("pairs.csv", [f"{FACES.names[a]},{FACES.names[b]},{int(same)}" for a, b, same in rows])


@pytest.mark.parametrize(
    ("source", "key", "value"),
    [
        ("faces.npz", "detector", "yunet"),
        ("faces.npz", "precision", "bf16"),
        ("faces.npz", "preprocessing", "arcface"),
        ("faces.npz", "frames", 3),
        (FACES, "frames", 3),
    ],
)
def test_evaluate_model_also_names_an_option_without_effect(caplog, source, key, value):
    FACES.save("faces.npz")
    evaluate_model(source, "retrieval", **{key: value})
    assert caplog.text.count("has no effect") == 1
    assert f"'{key}' has no effect" in caplog.text


@pytest.mark.parametrize("source", [FACES, "faces.npz"], ids=["object", "path"])
def test_evaluate_model_writes_the_commands_files(pairs_file, source):
    outputs = {"json": "o.json", "report": "o.html", "table": "o.md", "scores": "o.csv"}
    result = evaluate_model(source, "pairs", protocol=pairs_file, **outputs)
    assert read_json("o.json")["auc"] == pytest.approx(roc_auc_score(SAME, SCORES))
    for name in "o.html", "o.md":
        assert result.metrics["auc"].value_text() in Path(name).read_text()
    assert len(Path("o.csv").read_text().splitlines()) == 1 + len(SAME)
    with pytest.raises(InputError, match="is also an input"):
        evaluate_model(source, "pairs", protocol=pairs_file, scores=pairs_file)


def test_the_accuracy_of_an_unbalanced_list_comes_with_both_error_rates(cli, pairs_file):
    out = cli("eval", "pairs", "--protocol", pairs_file, "--embeddings", "faces.npz", "--json", "o.json").out
    is_accepted = read_json("o.json")["threshold"] <= SCORES
    assert f"the same answer would score {1 - SAME.mean():.2%}" in out
    assert f"rejects {1 - is_accepted[SAME].mean():.2%} of the genuine pairs" in out
    assert f"accepts {is_accepted[~SAME].mean():.2%} of the impostor pairs" in out
    assert "TAR at FAR 1%" in out


@pytest.mark.parametrize("same", [SAME.astype(int), SAME.astype(float), SAME.astype(int).tolist()])
def test_labels_may_be_ones_and_zeros(same):
    benchmark = Benchmark("own", [Face(name) for name in FACES.names], folds=[Pairs(LEFT, RIGHT, same)])
    assert evaluate(benchmark, FACES).figures["auc"] == pytest.approx(roc_auc_score(SAME, SCORES))
    folds = np.arange(len(SAME)) % 2
    assert k_fold_accuracy(SCORES, np.array(same), folds) == k_fold_accuracy(SCORES, SAME, folds)


@pytest.mark.parametrize(
    ("same", "message"), [([1, -1], "it has -1"), (["1", "0"], "it has '1'"), ([1], "one entry")]
)
def test_other_labels_are_refused(same, message):
    with pytest.raises(InputError, match=message):
        Pairs([0, 1], [1, 2], same)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--embeddings", "good.npz"], "cover different faces"),
        (["--groups", "pairs.csv"], "the group could be in column 2 or column 3"),
        (["--groups", "nobody.csv"], "no line matches an identity or an image of folder"),
        (["--table", "t.xlsx"], "must end in .csv, .md or .tex"),
        (["--scores", "s.csv"], "has no list"),
    ],
)
def test_mistakes_are_found_before_any_embedding(cli, files, trained, crops, more, message, monkeypatch):
    write("nobody.csv", ["ann,old"])
    monkeypatch.setattr("vmffl.evaluation.faces.crops_of", None)
    assert (
        message in cli("eval", "folder", "--root", crops, "--aligned", "--model", trained, *more, code=2).err
    )


def test_someones_own_loop_sees_its_current_weights(crops, device):
    network = torch.nn.Sequential(
        torch.nn.AvgPool2d(16), torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(147, 16)
    ).to(device)
    model = FaceModel.from_module(network)
    aucs = []
    for _ in range(2):
        aucs.append(evaluate_model(model, "folder", root=crops, aligned=True).figures["auc"])
        network[3].weight.data[2:] = 0
    assert aucs[0] > aucs[1]
    assert network[2].training
    assert network[3].weight.device.type == device


def test_corrected_lfw_leaves_out_the_errata_and_says_so(cli):
    names = [
        name.replace("P_1", "Jim_OBrien").replace("P_2", "Debra_Messing")
        for name in layouts.lfw(Path("data")).people
    ]
    path = Path("data/pairs.txt")
    path.write_text(path.read_text().replace("P_1", "Jim_OBrien").replace("P_2", "Debra_Messing"))
    Embeddings(names, np.random.default_rng(0).normal(size=(len(names), 4))).save("e.npz")
    out = cli(
        "eval",
        "lfw",
        "--root",
        "data",
        "--embeddings",
        "e.npz",
        "--subset",
        "corrected",
        "--json",
        "out.json",
    ).out
    assert read_json("out.json")["genuine_pairs"] == 10
    assert "not the standard result: it leaves out 2 pairs" in out


@pytest.mark.parametrize(("key", "value"), [("device", "cpu"), ("store_threshold", "accuracy")])
def test_an_option_of_a_models_file_is_refused_for_an_object(key, value):
    with pytest.raises(InputError, match=f"`{key}` needs the path of a model"):
        evaluate_model(FACES, "folder", **{key: value})


def test_an_object_and_a_file_cannot_both_be_given():
    with pytest.raises(InputError, match="exactly one of `model` and `embeddings`"):
        evaluate_model(FACES, "folder", embeddings="faces.npz")
