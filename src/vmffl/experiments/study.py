"""A study: variants of a recipe, each trained with several seeds."""

import logging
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
from vmffl.training.run import train
from vmffl.training.run_folder import FolderInUse, RunFolder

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
                values["output"] = output / variant / _folder_name(seed, number, len(stages))
                if configs:
                    values["init"] = RunFolder(configs[-1].output).model
                configs.append(TrainConfig.parse(values, f"{name}, variant {variant}"))
            runs.append(VariantRun(variant, configs))
    return runs


def _folder_name(seed: int, stage: int, last_stage: int) -> str:
    if stage == last_stage:
        return f"seed-{seed}"
    return f"seed-{seed}-stage-{stage}"


def run_study(runs: Sequence[VariantRun]) -> None:
    """Train what is not finished. Several processes may share a study: each skips the others' runs."""
    for run in runs:
        for config in run.stages:
            _check_unchanged(config)
    for run in runs:
        _train_stages(run)


def has_diverged(config: TrainConfig) -> bool:
    """Return whether this stage of a study has been tried and has diverged."""
    return (config.output / _DIVERGED_FILE).exists()


def _train_stages(run: VariantRun) -> None:
    """Train the unfinished stages in order. Stop at one that diverges or that another process is training."""
    for config in run.stages:
        folder = RunFolder(config.output)
        if folder.model.exists():
            continue
        if has_diverged(config):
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
            "Remove that run, or choose another --output"
        )
