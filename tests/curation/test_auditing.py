"""`vmffl.audit` and the command of the same name."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import made_up_faces, tiny_run, unit, write, write_people

import vmffl
from vmffl import FaceModel, InputError
from vmffl.embeddings import Embeddings, Finding, arrays


def read_csv(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_audit_returns_typed_findings_with_the_documented_scores():
    faces = made_up_faces([6, 6, 6], 64)
    vectors = faces.embeddings
    people = ["Ada"] * 5 + ["Grace"] * 7 + ["Kim"] * 4 + ["Kimberly"] * 2
    test_set = replace(faces.take(np.arange(2)), people=["A. L."] * 2)
    findings = vmffl.audit(replace(faces, people=people), 0.55, against=test_set)

    lead = vectors[5] @ unit(vectors[:5].sum(axis=0)) - vectors[5] @ unit(vectors[6:12].sum(axis=0))
    kim_cosine = (vectors[12:16] @ vectors[16:].T).mean()
    ada_cosine = (vectors[:5] @ vectors[:2].T).mean()
    assert findings == [
        Finding("wrong_label", "p0/5.jpg", "Ada", pytest.approx(lead, abs=1e-5)),
        Finding("same_person", "Kimberly", "Kim", pytest.approx(kim_cosine, abs=1e-5)),
        Finding("leak", "Ada", "A. L.", pytest.approx(ada_cosine, abs=1e-5)),
    ]


def test_audit_gives_what_the_command_writes(cli, trained):
    model = FaceModel.load(trained, "cpu")
    model.card = model.card.model_copy(update={"cluster_threshold": 0.6})
    model.save("model.safetensors")
    faces = made_up_faces([6] * 8, len(model.signature()))
    faces = replace(faces, people=["p7", *faces.whose()[1:]])
    test_set = faces.take(np.arange(12, 15))
    faces.save("faces.npz")
    test_set.save("test.npz")
    sets = "--embeddings", "faces.npz", "--against", "test.npz"
    cli("audit", *sets, "--model", "model.safetensors", "--output", "findings.csv")
    written = [
        Finding(row["kind"], row["name"], row["other"], pytest.approx(float(row["score"]), abs=1e-6))
        for row in read_csv("findings.csv")
    ]
    assert {"wrong_label", "leak"} <= {finding.kind for finding in written}
    assert vmffl.audit(faces, against=test_set, model=model) == written


def test_integer_identities_are_named_as_text():
    faces = made_up_faces([6], 64)
    (finding,) = vmffl.audit(replace(faces, people=np.array([0, 0, 0, 0, 1, 1])), 0.55)
    assert finding.name == "1"
    assert finding.other == "0"


def test_no_faces_give_no_findings():
    assert vmffl.audit(made_up_faces([2], 8).take([]), 0.5) == []


def test_audit_finds_what_was_planted(cli, monkeypatch, device):
    monkeypatch.setattr(arrays, "_MAX_SCORES", 50 * 1024)
    monkeypatch.setattr(arrays, "_MAX_QUERIES", 64)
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
    assert [(row["kind"], row["name"], row["other"]) for row in read_csv("f.csv")] == [
        ("wrong_label", "p9/stray.jpg", "p0"),
        ("duplicate", "p2/1.jpg", "p2/0.jpg"),
        ("same_person", "'=twin", "p1"),
        ("leak", "p5", "007"),
    ]
    assert float(read_csv("f.csv")[3]["score"]) == pytest.approx(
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
    found = [(row["kind"], row["name"]) for row in read_csv("f.csv")]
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
    assert "Training on 15 images of 4 identities" in message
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


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda faces: vmffl.audit(faces.embeddings, 0.5), "must be an Embeddings"),
        (lambda faces: vmffl.audit(replace(faces, names=list("abcd")), 0.5), "no face has an identity"),
        (lambda faces: vmffl.audit(faces, 0.5, made_up_faces([2], 5)), "different models"),
    ],
)
def test_mistakes(use, message):
    with pytest.raises(InputError, match=message):
        use(made_up_faces([2, 2], 8))
