"""The HTML report, and the worst pairs that it shows."""

import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from helpers import made_up_faces, photograph, read_json, save, write

from vmffl.benchmarks import Benchmark, Face, Pairs
from vmffl.evaluation import evaluate

FACES = made_up_faces([4] * 25, 8, noise=0.9)
IDENTITIES = np.arange(100) // 4
LEFT, RIGHT = np.array(list(combinations(range(100), 2))).T
SAME = IDENTITIES[LEFT] == IDENTITIES[RIGHT]
BENCHMARK = Benchmark("all", [Face(name) for name in FACES.names], folds=[Pairs(LEFT, RIGHT, SAME)])


def scores_of(faces):
    return (faces.embeddings[LEFT] * faces.embeddings[RIGHT]).sum(axis=1)


def test_the_worst_mistakes_come_first():
    result = evaluate(BENCHMARK, FACES, with_details=True)
    scores = scores_of(FACES)
    rejected = sorted(scores[SAME & (scores < result.figures["threshold"])])
    assert len(rejected) > 10
    false_rejects = [mistake for mistake in result.details.mistakes if mistake.same]
    assert [mistake.score for mistake in false_rejects] == pytest.approx(rejected[:10], abs=1e-6)
    first, second = false_rejects[0].faces
    assert FACES.embeddings[first] @ FACES.embeddings[second] == pytest.approx(rejected[0], abs=1e-6)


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


def test_disagreements_say_which_model_is_right(cli):
    models = {"poor": FACES, "good": made_up_faces([4] * 25, 8, noise=0.3)}
    for label, faces in models.items():
        faces.save(f"{label}.npz")
    rows = zip(LEFT, RIGHT, SAME, strict=True)
    pairs = write("pairs.csv", [f"{FACES.names[a]},{FACES.names[b]},{int(same)}" for a, b, same in rows])
    sources = "--embeddings", "poor.npz", "--embeddings", "good.npz"
    cli("eval", "pairs", "--protocol", pairs, *sources, "--json", "o.json", "--report", "o.html")
    is_right = {
        label: (scores_of(faces) >= read_json("o.json")["models"][label]["threshold"]) == SAME
        for label, faces in models.items()
    }
    only_poor = (is_right["poor"] & ~is_right["good"]).sum()
    only_good = (is_right["good"] & ~is_right["poor"]).sum()
    page = Path("o.html").read_text()
    assert f"The models disagree on {only_poor + only_good} of 4,950 pairs" in page
    assert f"Correct decisions on these pairs: {only_poor} by poor, {only_good} by good." in page
