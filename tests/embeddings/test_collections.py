"""`vmffl cluster` and `vmffl audit`."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import made_up_faces, pattern, photograph, save, tiny_run, unit, write, write_people
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score

from vmffl import FaceModel
from vmffl.curation import clustering as clusters
from vmffl.embeddings import Embeddings
from vmffl.embeddings import arrays as nearest


def rows(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("largest", [1, 10_000], ids=["by neighbours", "by SciPy"])
@given(st.integers(2, 90), st.sampled_from([-0.2, 0.3, 0.6, 0.9]), st.integers(0, 99))
def test_clusters_are_scikit_learns_average_linkage(largest, count, threshold, seed):
    random = np.random.default_rng(seed)
    vectors = random.normal(size=(count, 4))[random.integers(count, size=count)]  # with exact duplicates
    wanted = AgglomerativeClustering(
        None, metric="cosine", linkage="average", distance_threshold=1 - threshold
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clusters, "_MAX_FOR_SCIPY", largest)
        patch.setattr(clusters, "_MAX_COSINES", 500)
        found = clusters.cluster(vectors, threshold)
    assert adjusted_rand_score(found, wanted.fit_predict(vectors)) == 1
    assert (np.diff(np.bincount(found)) <= 0).all()


def test_cluster_writes_groups_and_a_report_and_leaves_the_unsure_alone(cli, confident, orl):
    for name, person in {"=1+1": 33, "<b>bold": 35}.items():
        for number in 1, 2, 3:
            save(f"photos/{name}{number}.png", photograph(orl, person, 1, centre=(120 + 3 * number, 125)))
    save("photos/wall.png", pattern(0, size=(99, 99)))
    model = FaceModel.load(confident)
    for limit in 0, 1e9:
        model.card = model.card.model_copy(update={"unsure_below": limit})
        model.save(f"{limit:g}.safetensors")
    arguments = "cluster", "photos", "--output", "groups.csv", "--model"
    assert "there is no threshold" in cli(*arguments, "0.safetensors", code=2).err
    result = cli(*arguments, "0.safetensors", "--threshold", 0.85, "--report", "r.html", "--face", "all")
    assert "wall.png" in result.err
    written = rows("groups.csv")
    assert [row["name"][:2] for row in written] == ["<b"] * 3 + ["'="] * 3
    assert [row["group"] for row in written] == ["1"] * 3 + ["2"] * 3
    assert all(int(row["left"]) < 125 for row in written)
    page = Path("r.html").read_text()
    assert page.count("<img") == 6
    assert "<b>" not in page
    result = cli(*arguments, "1e+09.safetensors", "--threshold", 0.85)
    assert "6 of them because the model is unsure" in result.out


def test_audit_finds_what_was_planted(cli, monkeypatch, device):
    monkeypatch.setattr(nearest, "_MAX_SCORES", 50 * 1024)
    monkeypatch.setattr(nearest, "_MAX_QUERIES", 64)
    faces = made_up_faces([8] * 30 + [1, 1], 64, noise=0.6)
    names = list(faces.names)
    vectors = faces.embeddings
    names[0] = "p9/stray.jpg"
    names[8:11] = [f"=twin/{number}.jpg" for number in range(3)]
    vectors[17] = unit(vectors[16] + 0.01 * vectors[18])
    names[24:32] = [f"p4/other {number}.jpg" for number in range(8)]
    Embeddings(names, vectors).take(np.r_[:40, 44:242]).save("set.npz")
    others = made_up_faces([2] * 9, 64, seed=1)
    leaked = replace(faces.take(np.arange(40, 44)), names=[f"007/{number}.jpg" for number in range(4)])
    Embeddings.join([others, leaked]).save("test.npz")
    sets = "--embeddings", "set.npz", "--against", "test.npz"
    out = cli("audit", *sets, "--threshold", 0.55, "--output", "f.csv", "--device", device).out
    assert [(row["kind"], row["name"], row["other"]) for row in rows("f.csv")] == [
        ("wrong_label", "p9/stray.jpg", "p0"),
        ("duplicate", "p2/1.jpg", "p2/0.jpg"),
        ("same_person", "'=twin", "p1"),
        ("leak", "p5", "007"),
    ]
    assert float(rows("f.csv")[3]["score"]) == pytest.approx(
        (vectors[44:48] @ vectors[40:44].T).mean(), abs=1e-5
    )
    assert "two people: p4 (" in out


def test_an_audits_findings_are_shown_and_can_be_excluded(cli, trained):
    write_people("download/set", people=5, each=4)
    Path("download/set/p1/3.png").rename("download/set/p2/stray.png")
    shutil.copytree("download/set/p4", "test/someone")
    before = sorted(Path("download").rglob("*"))
    sets = "download", "--against", "test", "--aligned"
    cli("audit", *sets, "--model", trained, "--threshold", 0.9, "--output", "f.csv", "--report", "r.html")
    found = [(row["kind"], row["name"]) for row in rows("f.csv")]
    assert {("wrong_label", "set/p2/stray.png"), ("leak", "p4")} <= set(found)
    assert Path("r.html").read_text().count("<img") >= 7
    assert sorted(Path("download").rglob("*")) == before

    edited = [
        "Checked by me",
        "Name;Kind;Other",
        "set/p2/stray.jpg;wrong_label;p1",
        "",
        "P4;Leak;p0",
        "gone/1.png;duplicate;p0/1.png",
    ]
    message = cli(*tiny_run("download/set", f"data.exclude={write('f.csv', edited)}")).err
    assert "Training on 15 images of 4 people" in message
    assert "1 of 3 rows match no image or identity in the data" in message

    write("f.csv", edited[:2])
    assert "20 images" in cli(*tiny_run("download", "data.exclude=f.csv", "output=all")).err

    write("f.csv", [*edited[:2], "p1;typo;p2"])
    refused = cli(*tiny_run("download", "data.exclude=f.csv", "output=no"), code=2)
    assert "line 3: expected a kind" in refused.err


def test_what_cannot_be_audited(cli, trained):
    made_up_faces([3], 16).save("one.npz")
    made_up_faces([2, 2], 8).save("two.npz")
    arguments = "audit", "--output", "f.csv", "--threshold", 0.5, "--embeddings"
    assert "the same identity, p0" in cli(*arguments, "one.npz", code=2).err
    assert "different models" in cli(*arguments, "two.npz", "--against", "one.npz", code=2).err
    assert "not this model's" in cli(*arguments, "two.npz", "--model", trained, code=2).err
    assert "a model is needed to embed images" in cli(*arguments, "two.npz", "--against", ".", code=2).err
