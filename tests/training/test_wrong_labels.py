"""A run with `loss.label_noise`: its estimate, its findings, and leaving those out of another run."""

import csv
import shutil
from pathlib import Path

import pytest
from helpers import pattern, records, save, tiny_run, write, write_people

from vmffl.training import load_config, train

WRONG = {
    f"p{(person + shift) % 8}/stray{shift}.png": f"p{person}" for person in range(8) for shift in (1, 3, 6)
}


def findings(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.usefixtures("with_curves")
@pytest.mark.parametrize("members", [1, 2])
def test_a_run_names_the_wrong_labels_and_the_next_one_leaves_them_out(cli, members):
    write_people("photos", people=8, each=12)
    for name, person in WRONG.items():
        save(f"photos/{name}", pattern(int(person[1:]), variant=90 + int(name[-5])))
    options = "augment.erase=0", "optim.batch_size=26", "optim.epochs=20", "data.held_out=0.02"
    arguments = tiny_run("photos", "loss.label_noise=true", f"model.members={members}", *options)
    result = cli(*arguments, "--output", "run")

    rows = findings("run/findings.csv")
    right = {row["name"]: row["other"] for row in rows}.items() & WRONG.items()
    assert len(right) >= max(8, 0.85 * len(rows))  # Rounding changes a run as much as its seed does.
    assert {row["kind"] for row in rows} == {"wrong_label"}
    assert f"{len(rows)} of 118 labels are probably wrong" in result.err
    rate = [record["noise_rate"] for record in records("run") if "noise_rate" in record][-1]
    assert rate == pytest.approx(0.2, abs=0.1)
    report = Path("run/report.html").read_text()
    assert f"An estimated {rate:.1%} of the labels" in report
    assert "Estimated share of wrong labels" in report

    cleaned = cli(*tiny_run("photos", "data.exclude=run/findings.csv", "optim.max_steps=1", "output=clean"))
    assert f"Training on {120 - len(rows)} images" in cleaned.err
    assert not Path("clean/findings.csv").exists()
    assert "noise_rate" not in records("clean")[0]


def test_reviewed_findings_are_never_lost(cli, crops):
    arguments = tiny_run(crops, "loss.label_noise=true", "output=run")
    reviewed = "kind,name,other,score\nwrong_label,p0/0.png,p1,1\n"
    cli(*arguments, "optim.max_steps=1")
    Path("run/findings.csv").write_text(reviewed)
    cli(*arguments, "optim.max_steps=1", "--resume")
    assert "Copy it" in cli(*arguments, "data.exclude=run/findings.csv", "--overwrite", code=2).err
    assert Path("run/findings.csv").read_text() == reviewed

    cli(*arguments, "optim.max_steps=2", "--resume")
    assert Path("run/earlier-findings.csv").read_text() == reviewed
    shutil.copy("run/earlier-findings.csv", "run/findings.csv")
    cli(*arguments, "optim.max_steps=1", "loss.label_noise=false", "--overwrite")
    assert Path("run/earlier-findings-2.csv").read_text() == reviewed
    assert not Path("run/findings.csv").exists()


def test_the_confidence_stage_refuses_label_noise(cli):
    result = cli("train", "--config", "confidence", "init=model", "loss.label_noise=true", code=2)
    assert "for the backbone stage only" in result.err


def test_findings_name_the_rows_of_a_dataset():
    dataset = [(pattern(row % 3, row, (16, 16)), row % 3) for row in range(12)]
    write("findings.csv", ["kind,name,other,score", "wrong_label,dataset[4],2,1"])
    overrides = ["data.exclude=findings.csv", "optim.max_steps=1", "model.backbone.width=4"]
    run = train(load_config("images", overrides), dataset=dataset)
    assert "has 11 images" in run.report.read_text()
