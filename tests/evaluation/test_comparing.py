"""Comparing several models, confidence intervals, groups, tables and retrieval."""

import csv
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import layouts
import numpy as np
import pytest
import torch
from helpers import made_up_faces, naive_tar, read_json, unit, write
from sklearn.metrics import roc_auc_score

from vmffl import FaceModel
from vmffl.embeddings import Embeddings
from vmffl.evaluation import evaluate_model, intervals
from vmffl.files.tables import write_table
from vmffl.metrics.bootstrap import Resampling

COUNTS = [2 + person % 4 for person in range(60)]


@pytest.fixture
def files():
    good = made_up_faces(COUNTS, 12, noise=0.6)
    poor = made_up_faces(COUNTS, 12, noise=1.1)
    good.save("good.npz")
    replace(poor, names=[f"wrapper/{name}" for name in poor.names]).take(np.arange(len(poor))[::-1]).save(
        "=poor_1.npz"
    )
    random = np.random.default_rng(0)
    pairs = combinations(good.names, 2)
    kept = [(a, b, int(Path(a).parent == Path(b).parent)) for a, b in pairs]
    write(
        "pairs.csv",
        [
            f"{a},{b},{same},{n % 3 + 1}"
            for n, (a, b, same) in enumerate(kept)
            if same or random.random() < 0.012
        ],
    )
    return good


@pytest.mark.parametrize("kept", [10_000, 400], ids=["exact", "thinned"])
def test_the_draws_are_the_figures_of_resampled_people(files, kept, monkeypatch):
    monkeypatch.setattr(intervals, "_KEPT_IMPOSTORS", 10**9 if kept == 10_000 else kept)
    result = evaluate_model(files, "folder")
    _, people = np.unique(files.whose(), return_inverse=True)
    table = files.embeddings @ files.embeddings.T
    threshold = result.figures["threshold"]
    wanted = []
    for counts in Resampling(60)._counts[:12]:
        drawn = [np.flatnonzero(people == person) for person in np.repeat(np.arange(60), counts)]
        genuine = np.array([table[a, b] for rows in drawn for a, b in combinations(rows, 2)])
        impostor = np.concatenate(
            [table[np.ix_(a, b)].ravel() for a, b in combinations(drawn, 2) if a[0] != b[0]]
        )
        balanced = ((genuine >= threshold).mean() + (impostor < threshold).mean()) / 2
        wanted.append([balanced, naive_tar(genuine, impostor, 0.1), naive_tar(genuine, impostor, 0.01)])
    found = np.stack([result.draws[key][:12] for key in ("accuracy", "tar@0.1", "tar@0.01")], axis=1)
    np.testing.assert_allclose(found, wanted, atol=1e-6 if kept == 10_000 else 0.03)
    assert result.figures["intervals"]["accuracy"] == pytest.approx(
        np.quantile(result.draws["accuracy"], [0.025, 0.975])
    )


def test_where_pairs_share_nobody_the_interval_is_the_binomial_one():
    faces = made_up_faces([2] * 1000 + [1] * 2000, 12, noise=1.1)
    numbered = Embeddings([f"{row}.jpg" for row in range(4000)], faces.embeddings)
    lines = [f"{2 * pair}.jpg,{2 * pair + 1}.jpg,{int(pair < 1000)}" for pair in range(2000)]
    result = evaluate_model(numbered, "pairs", protocol=write("pairs.csv", lines))
    accuracy = result.figures["accuracy"]
    low, high = result.figures["intervals"]["accuracy"]
    assert (high - low) / 2 == pytest.approx(1.96 * (accuracy * (1 - accuracy) / 2000) ** 0.5, rel=0.1)
    assert any("identities of the faces in this list are unknown" in note for note in result.notes)


@pytest.mark.parametrize(
    "benchmark", [["folder"], ["pairs", "--protocol", "pairs.csv"]], ids=lambda words: words[0]
)
def test_models_side_by_side(cli, files, benchmark):
    sources = "--embeddings", "good.npz", "--embeddings", "=poor_1.npz", "--embeddings", "good.npz"
    out = cli(
        "eval", *benchmark, *sources, "--json", "all.json", "--report", "r.html", "--table", "t.csv"
    ).out
    found = read_json("all.json")
    assert list(found["models"]) == ["good", "=poor_1", "good-3"]
    cli("eval", *benchmark, "--embeddings", "=poor_1.npz", "--json", "alone.json")
    for key in "accuracy", "auc", "intervals":
        assert found["models"]["=poor_1"][key] == read_json("alone.json")[key]
    worse, same, _ = (row for row in found["differences"] if row["figure"] == "accuracy")
    assert worse["low"] < worse["difference"] < worse["high"] < 0 == same["low"] == same["high"]
    assert worse["difference"] == found["models"]["=poor_1"]["accuracy"] - found["models"]["good"]["accuracy"]
    assert f"{100 * worse['difference']:+.2f} [{100 * worse['low']:+.2f}," in out
    assert Path("t.csv").read_text().startswith("benchmark,figure,good,'=poor_1,good-3,")
    assert "=poor_1: rejects" in Path("r.html").read_text()


def test_a_config_labels_its_models_and_flags_keep_their_order(cli, files, trained, crops):
    lines = [
        "models: {ours: good.npz, theirs: =poor_1.npz}",
        "json: out.json",
        "benchmarks: [folder, retrieval]",
    ]
    cli("eval", "--config", write("a.yaml", lines))
    assert [list(read_json("out.json")[key]["models"]) for key in ("folder", "retrieval")] == [
        ["ours", "theirs"]
    ] * 2
    own = "benchmarks: [{benchmark: folder, embeddings: good.npz}, {benchmark: folder, models: =poor_1.npz}]"
    assert "folder, =poor_1" in cli("eval", "--config", write("b.yaml", [lines[1], own])).out
    assert [value["faces"] for value in read_json("out.json").values()] == [210, 210]
    cli("embed", "--model", trained, crops, "--aligned", "--output", "e.npz")
    cli(
        "eval",
        "folder",
        "--root",
        crops,
        "--aligned",
        "--embeddings",
        "e.npz",
        "--model",
        trained,
        "--json",
        "out.json",
    )
    assert list(read_json("out.json")["models"]) == ["e", trained.parent.name]


def test_scores_give_scikit_learn_the_auc_and_are_a_pairs_file(cli, files):
    cli(
        "eval",
        "pairs",
        "--protocol",
        "pairs.csv",
        "--embeddings",
        "good.npz",
        "--json",
        "a.json",
        "--scores",
        "s.csv",
    )
    with Path("s.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert roc_auc_score(
        [int(row["same"]) for row in rows], [float(row["score"]) for row in rows]
    ) == pytest.approx(read_json("a.json")["auc"])
    assert (
        evaluate_model("good.npz", "pairs", protocol="s.csv").figures["folds"] == read_json("a.json")["folds"]
    )


@pytest.mark.parametrize(
    "benchmark", [["folder"], ["pairs", "--protocol", "pairs.csv"]], ids=lambda words: words[0]
)
def test_groups_are_counted_at_the_shared_threshold(cli, files, benchmark):
    lines = [
        "Cameras",
        "name;camera",
        *(f"P{person};{'old' if person < 40 else 'New'}" for person in range(59)),
        "p59/0.png;new",
        "nobody;new",
    ]
    out = cli(
        "eval",
        *benchmark,
        "--embeddings",
        "good.npz",
        "--groups",
        write("g.csv", lines),
        "--json",
        "out.json",
    ).out
    figures = read_json("out.json")
    rows = {name: row for row, name in enumerate(files.names)}
    listed = [line.split(",")[:2] for line in Path("pairs.csv").read_text().split()]
    pairs = listed if benchmark[0] == "pairs" else combinations(files.names, 2)
    inside = [(a, b) for a, b in pairs if max(rows[a], rows[b]) < sum(COUNTS[:40])]
    outcomes = [
        (
            Path(a).parent == Path(b).parent,
            files.embeddings[rows[a]] @ files.embeddings[rows[b]] >= figures["threshold"],
        )
        for a, b in inside
    ]
    for key, same in ("false_match", False), ("false_non_match", True):
        rate = figures["groups"]["old"][key]
        assert rate["errors"] == outcomes.count((same, not same))
        assert rate["pairs"] == sum(is_same == same for is_same, _ in outcomes)
        assert rate["low"] < rate["rate"] < rate["high"]
    assert list(figures["groups"]) == ["New", "old"]
    assert figures["groups"]["New"]["too_small"]
    assert not figures["groups"]["old"]["too_small"]
    assert all(
        text in out
        for text in (
            "too small to judge",
            "1 lines of g.csv match no identity or image",
            "4 of 210 faces have no group",
        )
    )


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--embeddings", "good.npz"], "cover different faces"),
        (["--groups", "pairs.csv"], "expected a name and one group"),
        (["--groups", "nobody.csv"], "no line matches an identity or an image of folder"),
        (["--table", "t.xlsx"], "must end in .csv, .md or .tex"),
        (["--scores", "s.csv"], "has no list"),
    ],
)
def test_mistakes_are_found_before_any_embedding(cli, files, trained, crops, more, message, monkeypatch):
    write("nobody.csv", ["ann,old"])
    monkeypatch.setattr("vmffl.evaluation.run.crops_of", None)
    assert (
        message in cli("eval", "folder", "--root", crops, "--aligned", "--model", trained, *more, code=2).err
    )


@pytest.mark.parametrize(
    ("suffix", "wanted"),
    [
        ("csv", "'=a_b|<i>&%,1 ± 2"),
        ("md", r"| =a\_b\|&lt;i&gt;&amp;% | 1 ± 2 |"),
        ("tex", r"=a\_b$|$$<$i$>$\&\% & 1 $\pm$ 2 \\"),
    ],
)
def test_names_stay_text_in_tables(suffix, wanted):
    write_table(Path(f"t.{suffix}"), ["name", "figure"], [["=a_b|<i>&%", "1 ± 2"]])
    assert wanted in Path(f"t.{suffix}").read_text().splitlines()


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


def test_retrieval_equals_pytorch_metric_learning(monkeypatch):
    from pytorch_metric_learning.distances import CosineSimilarity
    from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
    from pytorch_metric_learning.utils.inference import CustomKNN

    monkeypatch.setattr("vmffl.embeddings.scores._BLOCK", 900)
    faces = made_up_faces([1, 1, 30, *COUNTS], 8, noise=0.8)
    vectors = unit(faces.embeddings)
    _, labels = np.unique(faces.whose(), return_inverse=True)
    calculator = AccuracyCalculator(
        ("precision_at_1", "mean_average_precision_at_r"),
        k="max_bin_count",
        knn_func=CustomKNN(CosineSimilarity()),
    )
    theirs = calculator.get_accuracy(vectors, labels)
    figures = evaluate_model(faces, "retrieval").figures
    assert figures["recall_at"]["1"] == pytest.approx(theirs["precision_at_1"])
    assert figures["map_at_r"] == pytest.approx(theirs["mean_average_precision_at_r"])
    neighbours = np.argsort(-vectors @ vectors.T)[2:, 1:5]
    assert figures["recall_at"]["4"] == pytest.approx((labels[neighbours] == labels[2:, None]).any(1).mean())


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
