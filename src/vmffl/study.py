"""A study: variants of a recipe, each trained with several seeds, and the table of their results."""

import json
import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field

from vmffl.errors import Diverged, InputError, RunStopped, setting
from vmffl.files.writing import write_text
from vmffl.metrics.bootstrap import interval
from vmffl.settings import Seed, Settings, read_yaml
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import with_lists_found
from vmffl.training.recipes import extended, find_config, overlaid, overridden
from vmffl.training.run import train
from vmffl.training.run_folder import FolderInUse, RunFolder, resume_advice, validation_keys
from vmffl.training.validation import HELD_OUT_LOSS, StoredDraws, is_fraction

logger = logging.getLogger(__name__)

_DIVERGED_FILE = "diverged.txt"  # It marks a run that is not worth trying again.
_FREE_KEYS = ("output", "init", "run")  # These may differ from the config that a run was started with.


def _as_stages(value: object) -> object:
    """Read a variant that is one mapping, or is empty, as a single stage."""
    if isinstance(value, list):
        return value
    return [value or {}]


FolderName = Annotated[str, Field(pattern=r"^\w[\w .=+-]*$")]
Stages = Annotated[list[dict[str, Any]], BeforeValidator(_as_stages), Field(min_length=1)]


class StudySettings(Settings):
    """A study: several variants of one training config, each trained with the same seeds.

    Attributes:
        base: The training config that all variants share. It takes any training key, and `extends` can name a
            recipe or a file.
        seeds: The random seeds. Every variant is trained once with each seed.
        variants: A mapping from each variant's name, which is also the name of its folder, to the training
            keys that it changes in `base`; these may include `extends`, or be empty. A list of such changes
            is a sequence of stages, each of which starts from the model of the stage before it. The table of
            results compares every other variant with the first one.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    base: dict[str, Any] = Field(default_factory=dict)
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=1000)] = (0,)
    variants: Annotated[dict[FolderName, Stages], Field(min_length=1)]


@dataclass(frozen=True)
class VariantRun:
    """One variant with one seed. Each stage starts from the model of the one before."""

    variant: str
    stages: list[TrainConfig]


def load_study(
    name: str | Path, output: Path | None = None, overrides: Sequence[str] = ()
) -> list[VariantRun]:
    """Return every run of a study, with its configs checked. The overrides apply to all of them."""
    path = find_config(name)
    study = StudySettings.parse(read_yaml(path), name)
    output = (output or Path("runs", path.stem)).absolute()
    base = extended(study.base, path.parent)
    distinct_seeds = dict.fromkeys(study.seeds)

    runs = []
    for seed in distinct_seeds:
        for variant, stages in study.variants.items():
            configs: list[TrainConfig] = []
            for number, changes in enumerate(stages, 1):
                recipe = overlaid(base, extended(changes, path.parent))
                values = overridden(recipe, overrides)
                values["seed"] = seed
                stage = "" if number == len(stages) else f"-stage-{number}"
                values["output"] = output / variant / f"seed-{seed}{stage}"
                if configs:
                    values["init"] = RunFolder(configs[-1].output).model
                configs.append(TrainConfig.parse(values, f"{name}, variant {variant}"))
            runs.append(VariantRun(variant, configs))
    return runs


def run_study(runs: Sequence[VariantRun]) -> None:
    """Train what is not finished. Several processes may share a study: each skips the others' runs."""
    for run in runs:
        for config in run.stages:
            _check_unchanged(config)
    for run in runs:
        _train_stages(run)


def _has_diverged(config: TrainConfig) -> bool:
    """Return whether this stage of a study has been tried and has diverged."""
    return (config.output / _DIVERGED_FILE).exists()


def _train_stages(run: VariantRun) -> None:
    """Train the unfinished stages in order. Stop at one that diverges or that another process is training."""
    for config in run.stages:
        folder = RunFolder(config.output)
        if folder.model.exists():
            continue
        if _has_diverged(config):
            return
        logger.info(f"== {config.output}")
        try:
            train(config, resume=folder.config.exists())
        except FolderInUse as error:
            logger.info(error)
            return
        except Diverged as error:
            logger.warning(error)
            write_text(config.output / _DIVERGED_FILE, f"{error}\n")
            return
        except RunStopped as error:  # A study has no setting for resuming, because it always resumes.
            raise type(error)(str(error).replace(resume_advice(), "run the study again to resume")) from None


def _check_unchanged(config: TrainConfig) -> None:
    """Raise InputError if the run's folder holds a run with other settings."""
    folder = RunFolder(config.output)
    if not folder.config.exists():
        return
    config = config.model_copy(update={"data": with_lists_found(config.data)})
    ignored = list(_FREE_KEYS)
    if config.init is not None:  # The stored model section is then that of the starting model.
        ignored.append("model")
    if changed := config.changes_since(read_yaml(folder.config), ignored):
        raise InputError(
            f"{folder.path}: this folder has a run with other settings ({'; '.join(changed)}). "
            f"Give the study its earlier values, remove that run, or choose another {setting('output')}"
        )


@dataclass(frozen=True)
class _FinishedRun:
    """The last value of each validation metric of a run, and the metrics' bootstrap samples."""

    metrics: dict[str, float]
    bootstraps: dict[str, StoredDraws]


@dataclass(frozen=True)
class _Outcome:
    """One metric of one variant, over its finished seeds."""

    key: str
    values: list[float]
    people_checksum: int | None = None
    samples: np.ndarray | None = None  # The mean over the seeds, in each bootstrap sample.


def study_table(runs: Sequence[VariantRun]) -> tuple[list[str], list[list[str]]]:
    """Return a header and rows: each variant's last validation metrics, and then the differences.

    Fractions are shown as percentages.
    """
    runs_by_variant: dict[str, list[VariantRun]] = {}
    for run in runs:
        runs_by_variant.setdefault(run.variant, []).append(run)
    finished = {variant: _read_finished(its_runs) for variant, its_runs in runs_by_variant.items()}
    keys = list(dict.fromkeys(key for seeds in finished.values() for run in seeds for key in run.metrics))

    rows = []
    outcomes = {}
    for variant, its_runs in runs_by_variant.items():
        outcomes[variant] = [_outcome(key, finished[variant]) for key in keys]
        cells = [_outcome_cell(outcome) for outcome in outcomes[variant]]
        rows.append([variant, _count_cell(its_runs, len(finished[variant])), *cells])

    variants = list(runs_by_variant)
    for variant in variants[1:]:
        baseline = variants[0]
        pairs = zip(outcomes[variant], outcomes[baseline], strict=True)
        cells = [_difference_cell(outcome, baseline_outcome) for outcome, baseline_outcome in pairs]
        if any(cells):
            rows.append([f"{variant} − {baseline}", "", *cells])
    return ["variant", "runs", *keys], rows


def _read_finished(runs: list[VariantRun]) -> list[_FinishedRun]:
    finished = []
    for run in runs:
        folder = RunFolder(run.stages[-1].output)
        if not folder.model.exists():
            continue
        records = folder.records()
        last_values = {key: value for record in records for key, value in record.items() if value is not None}
        metrics = {key: last_values[key] for key in validation_keys(records) if key != HELD_OUT_LOSS.key}
        bootstraps = json.loads(folder.bootstrap.read_text()) if folder.bootstrap.exists() else {}
        finished.append(_FinishedRun(metrics, bootstraps))
    return finished


def _outcome(key: str, runs: list[_FinishedRun]) -> _Outcome:
    """Gather a metric over the seeds. It has bootstrap samples if all seeds resampled the same identities."""
    values = [run.metrics[key] for run in runs if key in run.metrics]
    bootstraps = [run.bootstraps[key] for run in runs if key in run.bootstraps]
    checksums = {bootstrap["people"] for bootstrap in bootstraps}
    if len(bootstraps) < len(runs) or len(checksums) != 1:
        return _Outcome(key, values)
    samples = np.mean([bootstrap["draws"] for bootstrap in bootstraps], axis=0)
    return _Outcome(key, values, bootstraps[0]["people"], samples)


def _count_cell(runs: list[VariantRun], finished: int) -> str:
    diverged = [config for run in runs for config in run.stages if _has_diverged(config)]
    cell = f"{finished} of {len(runs)}"
    if diverged:
        cell += f", {len(diverged)} diverged"
    return cell


def _outcome_cell(outcome: _Outcome) -> str:
    """Return "mean ± standard deviation [confidence interval]", without the parts that are not known."""
    if not outcome.values:
        return ""
    scale, number_format = (100, ".1f") if is_fraction(outcome.key) else (1, ".3f")
    cell = f"{scale * statistics.mean(outcome.values):{number_format}}"
    if len(outcome.values) > 1:
        cell += f" ± {scale * statistics.stdev(outcome.values):{number_format}}"
    if outcome.samples is not None:
        cell += _interval_text(outcome.samples, ".1f")
    return cell


def _difference_cell(outcome: _Outcome, baseline: _Outcome) -> str:
    """Return the difference and its confidence interval, if the two have paired bootstrap samples."""
    if outcome.samples is None or baseline.samples is None:
        return ""
    if outcome.people_checksum != baseline.people_checksum:
        return ""
    difference = statistics.mean(outcome.values) - statistics.mean(baseline.values)
    return f"{100 * difference:+.1f}" + _interval_text(outcome.samples - baseline.samples, "+.1f")


def _interval_text(samples: np.ndarray, number_format: str) -> str:
    """Return a confidence interval in percent. Only fractions are resampled."""
    bounds = interval(samples)
    if bounds is None:
        return ""
    low, high = bounds
    return f" [{100 * low:{number_format}}, {100 * high:{number_format}}]"
