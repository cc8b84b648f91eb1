"""A study: variants of a recipe, each trained with several seeds, and their figures side by side."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from vmffl.errors import Diverged, InputError
from vmffl.files import write_text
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


def study_table(trials: Sequence[Trial]) -> tuple[list[str], list[list[str]]]:
    """A header and a row a variant: each last validation figure in %, as mean ± deviation over the seeds."""
    variants = list(dict.fromkeys(trial.variant for trial in trials))
    finished: dict[str, list[dict[str, float]]] = {variant: [] for variant in variants}
    for trial in trials:
        if (folder := RunFolder(trial.stages[-1].output)).model.exists():
            records = folder.records()
            last = {key: value for record in records for key, value in record.items() if value is not None}
            finished[trial.variant].append({key: last[key] for key in validation_keys(records)})
    keys = [
        *dict.fromkeys(k for runs in finished.values() for run in runs for k in run if k != "held_out/loss")
    ]

    def cell(values: list[float]) -> str:
        spread = f" ± {100 * statistics.stdev(values):.1f}" if len(values) > 1 else ""
        return f"{100 * statistics.mean(values):.1f}{spread}" if values else ""

    rows = []
    for variant, runs in finished.items():
        own = [trial for trial in trials if trial.variant == variant]
        diverged = sum((config.output / _DIVERGED).exists() for trial in own for config in trial.stages)
        count = f"{len(runs)} of {len(own)}" + (f", {diverged} diverged" if diverged else "")
        rows.append([variant, count, *(cell([run[key] for run in runs if key in run]) for key in keys)])
    return ["variant", "runs", *keys], rows
