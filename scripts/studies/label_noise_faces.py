"""Run the study `lfw-label-noise` on lists with wrong labels, with every baseline.

With --tune, the script trains each method with several settings at 40% swapped labels, and tests it on the
identities of peopleDevTrain that have two to four images. Those are never trained on. Finished runs are
skipped, and several processes can share the work.
"""

import argparse
import csv
from itertools import product
from pathlib import Path

import numpy as np
import torch
import yaml
from label_noise import ANGLES, FINDINGS_HEADER, Noise, corrupt, findings_row, sub_center_outliers
from safetensors.torch import load_file

from vmffl import FaceModel
from vmffl.cli.options import print_table
from vmffl.devices import reuse_freed_memory
from vmffl.files.writing import write_text
from vmffl.settings import merged, read_yaml
from vmffl.study import VariantRun, load_study, run_study, study_table
from vmffl.training.recipes import find_config
from vmffl.training.run_folder import RunFolder, values_by_step

CLEAN = Noise("swapped", 0)
TUNED_ON = Noise("swapped", 0.4)
NOISES = [CLEAN, TUNED_ON, Noise("swapped", 0.2), Noise("outside", 0.4), Noise("similar", 0.2)]
SETTINGS = list(product([0.03, 0.1, 0.3], [0.25, 0.45]))  # The learning rate and the margin.
STUDY = read_yaml(find_config("studies/lfw-label-noise"))
TWICE = "sub-centers twice"
# The settings that --tune found best for the variants that the built-in study does not have.
BASELINES = {
    "softmax weighting": {"loss": {"name": "softmax_weighting"}},
    "removed": {"optim": {"lr": 0.3}, "loss": {"m": 0.25}},
}
ANGLE = 55


class Faces:
    """The images of peopleDevTrain, divided by the number of images of their identity."""

    def __init__(self, crops: Path) -> None:
        self.crops = crops
        lines = (crops.parent / "peopleDevTrain.txt").read_text().splitlines()[1:]
        folders = {line.split()[0]: sorted((crops / line.split()[0]).glob("*.png")) for line in lines}
        self.people = [name for name, paths in folders.items() if len(paths) >= 5]
        self.for_tuning = [name for name, paths in folders.items() if 2 <= len(paths) <= 4]
        self.outside = [paths[0] for paths in folders.values() if len(paths) == 1]
        self.paths = [path for name in self.people for path in folders[name]]
        self.labels = np.array([label for label, name in enumerate(self.people) for _ in folders[name]])


class Condition:
    """One kind of noise, and the folder of its lists and runs."""

    def __init__(self, faces: Faces, noise: Noise, output: Path, clean_model: Path | None = None) -> None:
        embeddings = None
        if noise.kind == "similar":
            embeddings = FaceModel.load(clean_model).embed(faces.paths).embeddings
        rows, self.labels, self.is_wrong = corrupt(faces.labels, noise, len(faces.outside), embeddings)
        all_paths = faces.paths + faces.outside
        self.paths = [all_paths[row] for row in rows]
        self.names = [path.relative_to(faces.crops).as_posix() for path in self.paths]
        self.faces = faces
        self.folder = output / str(noise)
        self.folder.mkdir(parents=True, exist_ok=True)

    def training_on(self, is_kept: np.ndarray, name: str) -> dict:
        """Return the keys that train on these examples, for as many steps as on all of them."""
        path = self.folder / f"{name}.txt"
        people = self.faces.people
        lines = [f"{self.names[row]} {people[self.labels[row]]}\n" for row in np.flatnonzero(is_kept)]
        write_text(path, "".join(lines))
        data = {"root": str(self.faces.crops), "list": str(path), "include": None, "min_images": 1}
        return {"data": data, "optim": {"epochs": round(STUDY["base"]["optim"]["epochs"] / is_kept.mean())}}

    def run(self, variants: dict, seeds: list[int], overrides: list[str]) -> list[VariantRun]:
        """Do what `vmffl study` does with these variants."""
        base = merged(STUDY["base"], self.training_on(np.ones(len(self.names), bool), "all"))
        path = self.folder / f"{next(iter(variants))} {seeds[0]}.yaml"
        write_text(
            path, yaml.safe_dump({"base": base, "seeds": seeds, "variants": variants}, sort_keys=False)
        )
        runs = load_study(path, self.folder, overrides)
        run_study(runs)
        return runs

    def single_stages(self) -> dict:
        """Return the variants that are trained once."""
        variants = {name: changes or {} for name, changes in (STUDY["variants"] | BASELINES).items()}
        variants["removed"] = merged(variants["removed"], self.training_on(~self.is_wrong, "right"))
        return variants

    def second_stage(self, first: VariantRun, angle: int, changes: dict) -> dict:
        """Return the variant that trains again without the outliers of a run with sub-centers."""
        folder = RunFolder(first.stages[0].output)
        features = torch.from_numpy(FaceModel.load(folder.model).embed(self.paths).embeddings)
        classes = folder.people.read_text().split()
        labels = torch.tensor([classes.index(self.faces.people[label]) for label in self.labels])
        weight = load_file(folder.checkpoint)["objective/loss.weight"]
        is_outlier = sub_center_outliers(features, labels, weight, angle)
        return merged(changes, self.training_on(~is_outlier, f"within {angle} of {folder.path.name}"))

    def findings_row(self, noise: Noise, runs: list[VariantRun]) -> str:
        """Score the findings of these runs."""
        rates = []
        flags = []
        for run in runs:
            folder = RunFolder(run.stages[0].output)
            rate_by_step = values_by_step(folder.records(), "noise_rate")
            rates.append(rate_by_step[max(rate_by_step)])
            with folder.findings.open(encoding="utf-8-sig") as file:
                flags.append(np.isin(self.names, [row["name"] for row in csv.DictReader(file)]))
        return findings_row(noise, self.is_wrong, rates, flags)


def is_finished(runs: list[VariantRun]) -> bool:
    return all(RunFolder(run.stages[0].output).model.exists() for run in runs)


def tune(faces: Faces, output: Path) -> None:
    condition = Condition(faces, TUNED_ON, output / "tuning")
    people = condition.folder / "tuning-people.txt"
    write_text(people, "\n".join(faces.for_tuning))
    overrides = [f"validation.benchmarks.0.protocol={people}"]
    variants = {
        f"{name} lr={lr} m={m}": merged(changes, {"optim": {"lr": lr}, "loss": {"m": m}})
        for name, changes in condition.single_stages().items()
        for lr, m in SETTINGS
    }
    runs = condition.run(variants, [0], overrides)
    if is_finished(runs):

        def best(method: str) -> VariantRun:
            own = [run for run in runs if run.variant.startswith(method)]
            return max(own, key=lambda run: RunFolder(run.stages[0].output).records()[-1]["folder/tar@0.01"])

        first, changes = best("sub-centers"), variants[best("removed").variant]
        second = {f"{TWICE} {angle}": condition.second_stage(first, angle, changes) for angle in ANGLES}
        runs += condition.run(second, [0], overrides)
    print_table(*study_table(runs))


def compare(faces: Faces, output: Path) -> None:
    findings = [FINDINGS_HEADER]
    for noise in NOISES:
        condition = Condition(faces, noise, output, clean_model=output / "clean/cosface/seed-0")
        variants = condition.single_stages()
        if noise == CLEAN:
            del variants["removed"]
            # The tuned settings differ in more than the weighting, and this variant isolates it.
            variants["label noise as cosface"] = merged(variants["cosface"], {"loss": {"label_noise": True}})
        if noise == TUNED_ON:
            for name in "cosface", "label noise":
                variants[f"{name} without a margin"] = merged(
                    variants[name], {"loss": {"margin": None, "m": None}}
                )
        runs = condition.run(variants, STUDY["seeds"], [])
        for first in [run for run in runs if run.variant == "sub-centers" and is_finished([run])]:
            second = condition.second_stage(first, ANGLE, BASELINES["removed"])
            runs += condition.run({TWICE: second}, [first.stages[0].seed], [])
        print(f"\n{noise}")
        print_table(*study_table(runs))
        if is_finished(runs):
            findings.append(
                condition.findings_row(noise, [run for run in runs if run.variant == "label noise"])
            )
    print("", *findings, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", type=Path, help="the folder of LFW's crops, next to its list files")
    parser.add_argument("--output", type=Path, default="runs/lfw-label-noise")
    parser.add_argument("--tune", action="store_true", help="choose the settings instead of comparing them")
    arguments = parser.parse_args()
    reuse_freed_memory()
    job = tune if arguments.tune else compare
    job(Faces(arguments.crops.absolute()), arguments.output.absolute())


if __name__ == "__main__":
    main()
