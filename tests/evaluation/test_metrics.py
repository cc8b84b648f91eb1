"""The metrics of a benchmark, both built-in and its own."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import layouts
import numpy as np
import pytest
from helpers import made_up_faces, read_json, records, tiny_run, write

from vmffl import InputError, register_benchmark
from vmffl.benchmarks import READERS, Metric, folder
from vmffl.embeddings import Embeddings
from vmffl.evaluation import Figures, evaluate_model
from vmffl.evaluation.metrics import headline_metrics
from vmffl.metrics import retrieval

COUNTS = [2 + person % 4 for person in range(60)]


def test_the_retrieval_benchmark_reports_the_retrieval_metrics():
    faces = made_up_faces([1, 1, 30, *COUNTS], 8, noise=0.8)
    wanted = retrieval(faces.embeddings, faces.whose())
    figures = evaluate_model(faces, "retrieval").figures
    assert figures["recall_at"] == {str(rank): value for rank, value in wanted.recall_at.items()}
    assert figures["map_at_r"] == pytest.approx(wanted.map_at_r)


def test_blufr_reports_the_mean_minus_one_standard_deviation(monkeypatch):
    # The miniature lists have too few impostors for BLUFR's own FARs.
    monkeypatch.setattr("vmffl.metrics.Scores.tar_at_far", lambda scores, far: float(scores.genuine.mean()))
    layout = layouts.blufr(Path("data"))
    faces = Embeddings(list(layout.people), np.random.default_rng(0).random((48, 4)))
    figures = evaluate_model(faces, "blufr", root="data").figures
    tars = [trial["tar_at_far"]["0.001"] for trial in figures["trials"]]
    assert np.std(tars) > 1e-4
    assert figures["vr"] == pytest.approx(np.mean(tars) - np.std(tars, ddof=1))


@pytest.fixture
def register():
    """Registers `mine`: the `folder` benchmark, with the metrics that a function gives for its one trial."""

    def register(metrics_for):
        @register_benchmark("mine")
        def mine(location):
            benchmark = folder.read(location)
            return replace(benchmark, metrics=metrics_for(benchmark.trials[0]))

    yield register
    del READERS["mine"]


def worst_impostor(trial):
    def measure(scoring):
        return scoring.trial(trial).top[-1]

    return [Metric("worst", "highest impostor score", higher_is_better=False, measure=measure)]


def naive_worst_impostor(faces):
    pairs = combinations(zip(faces.whose(), faces.embeddings, strict=True), 2)
    return max(float(a @ b) for (first, a), (second, b) in pairs if first != second)


def test_an_own_metric_appears_in_every_output(cli, register):
    register(worst_impostor)
    faces = {"a": made_up_faces([3] * 5, 8), "b": made_up_faces([3] * 5, 8, seed=1)}
    for label, own in faces.items():
        own.save(f"{label}.npz")
    sources = "--embeddings", "a.npz", "--embeddings", "b.npz"
    out = cli("eval", "mine", *sources, "--json", "o.json", "--report", "o.html", "--table", "o.md").out
    for label, own in faces.items():
        expected = naive_worst_impostor(own)
        assert read_json("o.json")["models"][label]["worst"] == pytest.approx(expected, abs=1e-6)
        for text in out, Path("o.html").read_text(), Path("o.md").read_text():
            assert "highest impostor score" in text
            assert f"{expected:.4f}" in text


def test_an_own_metric_is_a_record_like_a_built_in_metric(register):
    share = Metric(
        "share", "share", format=".1%", json_path=("shares", "all"), measure=lambda _: (0.5, (0.25, 0.75))
    )
    register(lambda trial: [share, Metric("never", "never", measure=lambda _: np.nan)])
    result = evaluate_model(made_up_faces([3] * 5, 8), "mine")
    assert result.figures["shares"] == {"all": 0.5}
    assert result.metrics["share"].interval == (0.25, 0.75)
    assert result.metrics["share"].interval_text() == "[25.0, 75.0]"
    assert result.metrics["share"].value_text() == "50.0%"
    assert result.metrics["never"].value_text() == "not measurable"
    assert result.metrics["tar@0.1"].value == result.figures["tar_at_far"]["0.1"]
    assert result.metrics["tar@0.1"].interval == tuple(result.figures["intervals"]["tar@0.1"])
    assert not result.metrics["eer"].higher_is_better


def test_training_logs_an_own_metric_and_keeps_the_model_that_is_best_by_it(cli, crops, register):
    values = iter([3.0, 1.0, 2.0])
    register(lambda trial: [Metric("cost", "cost", higher_is_better=False, measure=lambda _: next(values))])
    validation = "validation={best: cost, every_steps: 1, benchmarks: [{benchmark: mine}]}"
    done = cli(*tiny_run(crops, validation, "optim.max_steps=3", "output=run"))
    assert [record["mine/cost"] for record in records("run") if "mine/cost" in record] == [3, 1, 2]
    assert "the model of step 2, with mine/cost 1.0000" in done.err
    assert "<td>2.000</td>" in Path("run/report.html").read_text()  # It is not a percentage.


def test_a_study_shows_an_own_metric_in_its_own_unit(cli, crops, register):
    register(lambda trial: [Metric("cost", "cost", measure=lambda _: 2.5)])
    lines = [
        "base: {extends: small-data, validation: {benchmarks: [{benchmark: mine}]}}",
        "variants: {a: {}}",
    ]
    overrides = tiny_run(crops, "optim.max_steps=1")[3:]
    header, row = cli("study", "--config", write("s.yaml", lines), *overrides).out.splitlines()[:2]
    assert header.split()[-1] == "mine/cost"
    assert row.split()[-1] == "2.500"


def metric(key, measure=lambda scoring: 1.0, **options):
    return Metric(key, "label", measure=measure, **options)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([Metric("a", "label")], "must be a Metric with a `measure` function"),
        ([len], "must be a Metric with a `measure` function"),
        ([metric("a/b")], "must not be empty or contain '/'"),
        ([metric("threshold")], "metric 'threshold': vmffl already uses that name"),
        ([metric("tar@0.1")], "vmffl already uses that name"),
        ([metric("a", json_path=("folds", "a"))], "vmffl already uses that name"),
        ([metric("a"), metric("a")], "another of the benchmark's metrics has that name"),
        ([metric("a"), metric("b", json_path=("a", "b"))], "another of the benchmark's metrics"),
        ([metric("a", lambda _: 1 / 0)], r"metric 'a': ZeroDivisionError.*test_metrics\.py, line"),
        ([metric("a", lambda _: "high")], "metric 'a': TypeError"),
        ([metric("a", format="percent")], "'percent' is not a format for a number"),
    ],
)
def test_a_wrong_metric_is_named(register, metrics, message):
    register(lambda trial: metrics)
    with pytest.raises(InputError, match=message):
        evaluate_model(made_up_faces([3] * 5, 8), "mine")


@pytest.mark.parametrize("name", ["lfw", "blufr", "ijbc", "folder", "retrieval"])
def test_a_result_has_documented_keys_and_the_headline_that_training_expects(name):
    Path("data").mkdir()
    layout = layouts.LAYOUTS.get(name, layouts.folder)(Path("data"))
    faces = Embeddings(list(layout.people), np.random.default_rng(0).random((len(layout.people), 4)))
    result = evaluate_model(faces, name, root="data")
    assert result.figures.keys() <= Figures.__annotations__.keys()
    assert list(result.headline()) == [metric.key for metric in headline_metrics(result.benchmark)]
    assert not {"threshold", "pairs", "standard_error"} & result.metrics.keys()


def test_several_trials_give_means_deviations_and_total_counts():
    layout = layouts.ijba(Path("data"))
    faces = Embeddings(list(layout.people), np.random.default_rng(0).random((len(layout.people), 4)))
    result = evaluate_model(faces, "ijba", root="data")
    figures = result.figures
    aucs = [trial["auc"] for trial in figures["trials"]]
    assert figures["auc"] == pytest.approx(np.mean(aucs))
    assert figures["deviation"]["auc"] == pytest.approx(np.std(aucs, ddof=1))
    assert figures["pairs"] == sum(trial["pairs"] for trial in figures["trials"]) == len(layout.pairs)
    ranks = [search["rank"]["1"] for search in figures["searches"]]
    assert result.metrics["rank1"].deviation == figures["deviation"]["rank"]["1"] == np.std(ranks, ddof=1)
    assert result.metrics["auc"].deviation is None
