"""The table, the JSON and the file of scores."""

import csv
from pathlib import Path

import pytest
from helpers import read_json
from sklearn.metrics import roc_auc_score

from vmffl.evaluation import evaluate_model
from vmffl.files.tables import write_table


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
    assert out.split()[:3] == ["benchmark", "metric", "good"]
    assert "=poor_1: rejects" in Path("r.html").read_text()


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
