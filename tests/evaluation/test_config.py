"""The jobs that a config file and flags give."""

import pytest
from helpers import read_json, write

from vmffl.evaluation import load_settings


def test_a_flag_overrides_a_models_own_key():
    lines = [
        "benchmark: folder",
        "score: mls",
        "models: [a.npz, {embeddings: b.npz, score: cosine, pool: mean}]",
    ]
    jobs = load_settings(write("c.yaml", lines), {"pool": "kappa"}).benchmarks
    assert [job.score for job in jobs] == ["mls", "cosine"]
    assert [job.pool for job in jobs] == ["kappa", "kappa"]


@pytest.mark.parametrize(
    ("lines", "labels"),
    [
        (["benchmark: lfw", "embeddings: a.npz", "title: 2024"], ["2024"]),
        (["benchmarks: [{benchmark: lfw, title: mine}, ytf]", "embeddings: a.npz"], ["mine", "a.npz"]),
        (["benchmark: lfw", "embeddings: {own: a.npz}", "title: mine"], ["own"]),
        (["benchmark: lfw", "embeddings: a.npz", "title: null"], ["a.npz"]),
        (["benchmark: lfw", "embeddings: [a.npz, b.npz]", "title: mine"], ["a.npz", "b.npz"]),
    ],
)
def test_a_title_labels_a_single_model_that_has_no_label(caplog, lines, labels):
    settings = load_settings(write("c.yaml", lines), {})
    assert [job.title for job in settings.benchmarks] == labels
    assert ("'title' has no effect" in caplog.text) == (settings.side_by_side > 1)


@pytest.mark.parametrize(("listed", "named"), [("IJB-A", "ijba"), ("ijba", "IJB-A")])
def test_any_spelling_selects_a_benchmark_of_the_config(listed, named):
    config = write("c.yaml", [f"benchmarks: [lfw, {listed}]", "embeddings: a.npz"])
    assert [job.benchmark for job in load_settings(config, {"benchmark": named}).benchmarks] == ["ijba"]


@pytest.mark.parametrize(("key", "value"), [("detector", "yunet"), ("precision", "bf16"), ("frames", 3)])
def test_an_option_without_effect_is_named(caplog, key, value):
    load_settings(None, {"benchmark": "folder", "embeddings": "a.npz", key: value})
    assert f"'{key}' has no effect" in caplog.text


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
