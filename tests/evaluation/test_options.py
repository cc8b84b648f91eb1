"""Every option has its effect, and no result misleads."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from helpers import made_up_faces, pattern, read_json, save, write, write_people
from sklearn.metrics import roc_auc_score

from vmffl import FaceModel, InputError
from vmffl.benchmarks import Benchmark, Face, Pairs
from vmffl.evaluation import evaluate, evaluate_model, load_settings
from vmffl.metrics import k_fold_accuracy

FACES = made_up_faces([3] * 12, 8, noise=0.8)
LEFT, RIGHT = np.array(list(combinations(range(36), 2))).T
SAME = LEFT // 3 == RIGHT // 3
SCORES = (FACES.embeddings[LEFT] * FACES.embeddings[RIGHT]).sum(axis=1)


@pytest.fixture
def pairs_file():
    FACES.save("faces.npz")
    rows = zip(LEFT, RIGHT, SAME, strict=True)
    return write("pairs.csv", [f"{FACES.names[a]},{FACES.names[b]},{int(same)}" for a, b, same in rows])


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


@pytest.mark.parametrize("benchmark", ["folder", "pairs"])
def test_images_without_a_face_set_no_threshold(trained, benchmark):
    def stored_threshold():
        paths = sorted(Path("set").rglob("*.png"))
        names = ["/".join(path.parts[-2:]) for path in paths]
        write("set/pairs.csv", [f"{a},{b},{a[:2] == b[:2]}" for a, b in combinations(names, 2)])
        result = evaluate_model(
            "m.safetensors", benchmark, root="set", aligned=True, store_threshold="far=0.1"
        )
        return FaceModel.load("m.safetensors").card.threshold.value, result.notes

    FaceModel.load(trained).save("m.safetensors")
    write_people("set", people=4, each=3)
    expected, _ = stored_threshold()
    for identity in range(4):  # `vmffl align` keeps the central crops of such images here.
        save(f"set/.no-face/p{identity}/blank.png", pattern(99))
    found, notes = stored_threshold()
    assert found == pytest.approx(expected, abs=1e-5)
    assert "That threshold was fitted without the 4 images in which no face was found." in notes
