"""Error-versus-discard curves, rejection curves, and the file of `--quality`."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from helpers import made_up_faces, naive_discard_curve, naive_threshold, read_json, write

from vmffl import InputError
from vmffl.benchmarks import Benchmark, Face, Pairs
from vmffl.evaluation import evaluate, evaluate_model
from vmffl.evaluation.quality import read_qualities

RANDOM = np.random.default_rng(1)
FACES = replace(made_up_faces([4] * 15, 16, noise=0.7), norms=RANDOM.uniform(1, 9, 60).astype(np.float32))
SHARPNESS = RANDOM.integers(8, size=60) / 4
LEFT, RIGHT = np.array(list(combinations(range(60), 2))).T
SAME = LEFT // 4 == RIGHT // 4
SCORES = (FACES.embeddings[LEFT] * FACES.embeddings[RIGHT]).sum(axis=1)
THRESHOLD = naive_threshold(SCORES[~SAME], 0.001)
ROWS = [f"{name},{value}" for name, value in zip(FACES.names, SHARPNESS, strict=True)]
BENCHMARK = Benchmark("test", [Face("Ann/1.jpg"), Face("Bo/1.jpg")], folds=[Pairs([0], [1], [False])])


def assert_curve(curve, quality, is_counted=SAME):
    pair_quality = np.minimum(quality[LEFT], quality[RIGHT])
    discarded, fnmr = naive_discard_curve(SCORES[is_counted] < THRESHOLD, pair_quality[is_counted])
    assert curve["threshold"] == pytest.approx(THRESHOLD)
    assert curve["discarded"] == pytest.approx(discarded)
    assert curve["fnmr"] == pytest.approx(fnmr)
    assert curve["pauc"] == pytest.approx(np.diff(np.minimum([*discarded, 1], 0.2)) @ fnmr)


@pytest.mark.parametrize("benchmark", ["folder", "pairs"])
def test_each_method_gets_a_curve_and_a_row_of_the_table(cli, benchmark):
    FACES.save("faces.npz")
    write("quality.csv", ["name,<i>$sharp_$", *ROWS])
    pairs = zip(LEFT, RIGHT, SAME, strict=True)
    write("pairs.csv", [f"{FACES.names[a]},{FACES.names[b]},{int(same)}" for a, b, same in pairs])
    options = ["--protocol", "pairs.csv"] if benchmark == "pairs" else ["--report", "o.html"]
    outputs = "--json", "o.json", "--table", "o.tex"
    cli("eval", benchmark, *options, "--embeddings", "faces.npz", "--quality", "quality.csv", *outputs)
    curves = read_json("o.json")["edc"]
    qualities = {"kappa": FACES.kappa, "norm": FACES.norms, "<i>$sharp_$": SHARPNESS}
    assert curves.keys() == qualities.keys()
    for method, quality in qualities.items():
        assert_curve(curves[method], quality)
        assert f"{curves[method]['pauc']:.5f}" in Path("o.tex").read_text()
    if benchmark == "folder":
        assert "<td>&lt;i&gt;$sharp_$</td>" in Path("o.html").read_text()


def test_images_without_a_quality_are_named_and_leave_every_curve():
    quality = write("quality.csv", ["name,sharp", "p0/1.jpg,", "p0/2.jpg,#N/A", *ROWS[3:], "other/0.jpg,1"])
    result = evaluate_model(FACES, "folder", quality=quality)
    assert "has no quality score for 3 of 60 images, such as p0/0.jpg, p0/1.jpg, p0/2.jpg" in " ".join(
        result.notes
    )
    assert_curve(result.figures["edc"]["sharp"], SHARPNESS, SAME & (LEFT > 2))
    assert_curve(result.figures["edc"]["kappa"], FACES.kappa, SAME & (LEFT > 2))


def test_a_list_that_is_too_short_for_the_fmr_says_which_it_uses():
    result = evaluate_model(FACES.take(np.arange(20)), "folder")
    assert result.figures["edc"]["kappa"]["threshold"] == pytest.approx(SCORES[~SAME & (RIGHT < 20)].max())
    assert "FMR 0.625%" in result.metrics["pauc:kappa"].label


@pytest.mark.parametrize(
    "text",
    [
        "name,sharp\nAnn/1.jpg,0.5\nBo/1.jpg,-2",
        "\ufeffName;sharp;\r\nAnn\\1.jpg;0,5;\r\n;;\r\nBO/1.JPG;-2,0;\r\n",
        "Image quality\n\nsharp\tFilename\n5e-1\t/data/Ann/1.png\n-2\t/data/Bo/1.png",
        ',name,sharp\n0,"Ann/1","0,5"\n1,Bo/1,-2\n1,Bo/1,-2',
        "name sharp\nAnn/1.jpg 0.5\nBo/1.jpg   −2",
    ],
)
def test_a_quality_file_is_read_as_people_save_it(text):
    Path("q.csv").write_bytes(text.encode())
    qualities = read_qualities(Path("q.csv"), BENCHMARK)
    assert qualities.of_templates.keys() == {"sharp"}
    assert qualities.of_templates["sharp"].tolist() == [0.5, -2]
    assert not qualities.notes


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["Ann/1.jpg,1"], "expected a header with 'name'"),
        (["name,a", "Ann/1.jpg,"], "found no quality scores for the benchmark's images"),
        (["name,a,a", "Ann/1.jpg,1,2"], "two columns have the heading 'a'"),
        (["name,Kappa", "Ann/1.jpg,1"], "Rename that column"),
        (["name,a", "Ann/1.jpg,good", "Bo/1.jpg,1"], "line 2, column 'a': expected a number"),
        (["name,a", "Ann/1.jpg,inf", "Bo/1.jpg,1"], "line 2, column 'a': expected a number"),
        (["name,a", "Ann/1.jpg,0,5"], "line 2: there are more cells than headings"),
        (["name,a", 'Ann/1.jpg,"1,250"'], "a thousands separator or a decimal separator"),
        (["name;a;b", "Ann/1.jpg;0,5;1.250"], "line 2: the separator in 1.250"),
        (["name,a", "Ann/1.jpg,1", "ann/1.png,2"], "line 3: an earlier line"),
        (["name,a", "1.jpg,1"], "could be Ann/1.jpg or Bo/1.jpg"),
        (["name,a", "Cy/2.jpg,1"], "no line matches an image"),
    ],
)
def test_a_faulty_quality_file_is_refused(lines, message):
    with pytest.raises(InputError, match=message):
        read_qualities(write("q.csv", lines), BENCHMARK)


def test_a_column_of_text_is_left_out_with_a_note():
    qualities = read_qualities(write("q.csv", ["name,camera,q", "Ann/1,door,1", "Bo/1,lobby,2"]), BENCHMARK)
    assert qualities.of_templates.keys() == {"q"}
    assert "'camera'" in qualities.notes[0]


def test_a_templates_quality_is_the_mean_of_those_of_its_faces_that_have_one():
    faces = [Face(f"{letter}.jpg") for letter in "abcd"]
    benchmark = replace(BENCHMARK, faces=faces, owners=np.array([0, 0, 0, 1]), members=np.array([3, 0, 1, 2]))
    qualities = read_qualities(write("q.csv", ["name,q", "a.jpg,1", "d.jpg,4"]), benchmark)
    np.testing.assert_array_equal(qualities.of_templates["q"], [2.5, np.nan])


def test_a_pair_is_rejected_by_the_lower_of_its_two_kappas():
    benchmark = Benchmark("all", [Face(name) for name in FACES.names], folds=[Pairs(LEFT, RIGHT, SAME)])
    figures = evaluate(benchmark, FACES).figures
    is_wrong = (figures["threshold"] <= SCORES) != SAME
    assert is_wrong.any()
    lower_kappa = np.minimum(FACES.kappa[LEFT], FACES.kappa[RIGHT])
    for fraction, found in zip(figures["rejection"]["rejected"], figures["rejection"]["kappa"], strict=True):
        # The pairs at the limit share one κ, and count in part.
        rejected = fraction * len(is_wrong)
        limit = np.sort(lower_kappa)[int(rejected)]
        kept_at_limit = (lower_kappa <= limit).sum() - rejected
        errors = is_wrong[lower_kappa > limit].sum() + kept_at_limit * is_wrong[lower_kappa == limit].mean()
        assert found == pytest.approx(errors / (len(is_wrong) - rejected))
