"""A study: variants of a recipe, each trained with several seeds, and their figures side by side."""

import json
import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field

from vmffl.errors import Diverged, InputError
from vmffl.files import write_text
from vmffl.metrics.bootstrap import interval
from vmffl.settings import Seed, Settings, read_yaml
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import with_lists_found
from vmffl.training.recipes import extended, find_config, overlaid, overridden
from vmffl.training.report import validation_keys
from vmffl.training.run import train
from vmffl.training.run_folder import FolderInUse, RunFolder

logger = logging.getLogger(__name__)
_DIVERGED = "diverged.txt"  # marks a run that is not worth trying again
_FREE_KEYS = ("output", "init", "run")

FolderName = Annotated[str, Field(pattern=r"^\w[\w .=+-]*$")]
Stages = Annotated[
    list[dict[str, Any]],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value or {}]),
    Field(min_length=1),
]


class StudySettings(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    base: dict[str, Any] = Field(default_factory=dict)
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=1000)] = (0,)
    variants: Annotated[dict[FolderName, Stages], Field(min_length=1)]


@dataclass(frozen=True)
class Trial:
    """One variant with one seed. Each stage starts from the model of the one before."""

    variant: str
    stages: list[TrainConfig]


def load_study(name: str | Path, output: Path | None = None, overrides: Sequence[str] = ()) -> list[Trial]:
    """Every run's config, checked. The overrides hold for all of them."""
    path = find_config(name)
    study = StudySettings.parse(read_yaml(path), name)
    output = (output or Path("runs", path.stem)).absolute()
    base, trials = extended(study.base, path.parent), []
    for seed in dict.fromkeys(study.seeds):
        for variant, stages in study.variants.items():
            configs: list[TrainConfig] = []
            for number, changes in enumerate(stages, 1):
                values = overridden(overlaid(base, extended(changes, path.parent)), overrides)
                suffix = "" if number == len(stages) else f"-stage-{number}"
                values |= {"seed": seed, "output": output / variant / f"seed-{seed}{suffix}"}
                values |= {"init": RunFolder(configs[-1].output).model} if configs else {}
                configs.append(TrainConfig.parse(values, f"{name}, variant {variant}"))
            trials.append(Trial(variant, configs))
    return trials


def run_study(trials: Sequence[Trial]) -> None:
    """Train what is not finished. Several processes may share a study: each passes over the others' runs."""
    for trial in trials:
        for config in trial.stages:
            _check_unchanged(config)
    for trial in trials:
        for config in trial.stages:
            if RunFolder(config.output).model.exists():
                continue
            if (config.output / _DIVERGED).exists():
                break
            logger.info(f"== {config.output}")
            try:
                train(config, resume=RunFolder(config.output).config.exists())
            except FolderInUse as error:
                logger.info(error)
                break
            except Diverged as error:
                logger.warning(error)
                write_text(config.output / _DIVERGED, f"{error}\n")
                break


def _check_unchanged(config: TrainConfig) -> None:
    folder = RunFolder(config.output)
    if folder.config.exists():
        config = config.model_copy(update={"data": with_lists_found(config.data)})
        ignored = _FREE_KEYS + ("model",) * (config.init is not None)  # then it is the starting model's
        if changed := config.changes_since(read_yaml(folder.config), ignored):
            raise InputError(
                f"{folder.path}: {'; '.join(changed)}. Remove that run, or give another --output"
            )


@dataclass(frozen=True)
class _Outcome:
    """One figure of one variant, over its finished seeds."""

    values: list[float]
    people: int | None  # tells whether two sets of draws are of the same people
    draws: np.ndarray | None  # the seeds' mean, in each draw of the bootstrap

    @classmethod
    def of(cls, key: str, runs: list[tuple[dict[str, float], dict[str, Any]]]) -> "_Outcome":
        values, kept = (
            [figures[key] for figures, _ in runs if key in figures],
            [drawn.get(key) for _, drawn in runs],
        )
        if not kept or None in kept or len({own["people"] for own in kept if own}) > 1:
            return cls(values, None, None)
        return cls(values, runs[0][1][key]["people"], np.mean([own["draws"] for own in kept if own], axis=0))

    def cell(self) -> str:
        spread = f" ± {100 * statistics.stdev(self.values):.1f}" if len(self.values) > 1 else ""
        return (
            f"{100 * statistics.mean(self.values):.1f}{spread}{_bounds(self.draws, '.1f')}"
            if self.values
            else ""
        )

    def cell_against(self, first: "_Outcome") -> str:
        if self.draws is None or first.draws is None or self.people != first.people:
            return ""
        change = statistics.mean(self.values) - statistics.mean(first.values)
        return f"{100 * change:+.1f}{_bounds(self.draws - first.draws, '+.1f')}"


def _bounds(draws: np.ndarray | None, form: str) -> str:
    found = None if draws is None else interval(draws)
    return "" if found is None else f" [{100 * found[0]:{form}}, {100 * found[1]:{form}}]"


def _last_figures(folder: RunFolder) -> tuple[dict[str, float], dict[str, Any]]:
    records = folder.records()
    last = {key: value for record in records for key, value in record.items() if value is not None}
    drawn = json.loads(folder.bootstrap.read_text()) if folder.bootstrap.exists() else {}
    return {key: last[key] for key in validation_keys(records) if key != "held_out/loss"}, drawn


def study_table(trials: Sequence[Trial]) -> tuple[list[str], list[list[str]]]:
    """A header; each variant's last validation figures, in %; and their differences from the first's."""
    variants = list(dict.fromkeys(trial.variant for trial in trials))
    folders = {
        v: [RunFolder(trial.stages[-1].output) for trial in trials if trial.variant == v] for v in variants
    }
    finished = {
        v: [_last_figures(folder) for folder in folders[v] if folder.model.exists()] for v in variants
    }
    keys = list(dict.fromkeys(key for runs in finished.values() for figures, _ in runs for key in figures))
    outcomes = {variant: [_Outcome.of(key, finished[variant]) for key in keys] for variant in variants}
    rows = []
    for variant in variants:
        stages = [config for trial in trials if trial.variant == variant for config in trial.stages]
        diverged = sum((config.output / _DIVERGED).exists() for config in stages)
        count = f"{len(finished[variant])} of {len(folders[variant])}" + (
            f", {diverged} diverged" if diverged else ""
        )
        rows.append([variant, count, *(outcome.cell() for outcome in outcomes[variant])])
    for variant in variants[1:]:
        changes = list(map(_Outcome.cell_against, outcomes[variant], outcomes[variants[0]]))
        rows += [[f"{variant} − {variants[0]}", "", *changes]] if any(changes) else []
    return ["variant", "runs", *keys], rows
