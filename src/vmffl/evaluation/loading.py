"""Turning a YAML file and flags into jobs, with a row for each benchmark and a column for each model."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from vmffl.benchmarks import READERS
from vmffl.errors import InputError, suggestion
from vmffl.evaluation.config import (
    OUTPUT_KEYS,
    BenchmarkSettings,
    EvaluationSettings,
    JobSettings,
    registered_name,
)
from vmffl.evaluation.labels import with_labels
from vmffl.settings import read_yaml

logger = logging.getLogger(__name__)
Section = dict[str, object]

_KEYS_THAT_NAME_MODELS = ("model", "embeddings", "models")
_KEYS_FOR_IMAGES = ("preprocessing", "detector", "precision")
_KEYS_OF_A_MODEL = (
    "label",
    "model",
    "embeddings",
    "preprocessing",
    "detector",
    "precision",
    "device",
    "score",
    "pool",
)


def load_settings(path: Path | None, flags: Mapping[str, object]) -> EvaluationSettings:
    """Build the settings of an evaluation from a config file and flags, as `vmffl eval` does.

    Keys at the top level of the file apply to every entry of `benchmarks`. An entry's keys override those, a
    model's own keys override both, and flags override everything.

    Args:
        path: The YAML config file, or None to use only `flags`.
        flags: Values by config key, such as `{"benchmark": "lfw", "root": "data/lfw"}`. A value of None is
            ignored. If the file lists `benchmarks`, then `benchmark` selects the entries with that name.

    Returns:
        The validated settings. Each job in their `benchmarks` can be passed to `run_benchmark`.

    Raises:
        InputError: If the file cannot be read, a key is unknown, a value is invalid, or no benchmark or no
            model is given.

    Example:
        >>> from vmffl.evaluation import load_settings
        >>> flags = {"benchmark": "lfw", "root": "data/lfw", "models": {"old": "a.npz", "new": "b.npz"}}
        >>> [(job.benchmark, job.title) for job in load_settings(None, flags).benchmarks]
        [('lfw', 'old'), ('lfw', 'new')]
    """
    origin = path or "vmffl eval"
    shared: Section = read_yaml(path) if path else {}
    given = {key: value for key, value in flags.items() if value is not None}
    outputs = {}
    for key in OUTPUT_KEYS:
        from_file = shared.pop(key, None)
        outputs[key] = given.pop(key, from_file)

    listed = shared.pop("benchmarks", None)
    if listed is not None:
        entries = _chosen_entries(listed, given.pop("benchmark", None), origin)
    elif "benchmark" in shared or "benchmark" in given:
        entries = [{}]
    else:
        raise InputError(
            f"{origin}: no benchmark is given. Name a benchmark ({', '.join(READERS)}), or list several "
            "under 'benchmarks' in a config file"
        )

    grid = [_jobs_of_benchmark(shared, entry, given, origin) for entry in entries]
    widths = {len(jobs) for jobs in grid}
    if len(widths) > 1:
        raise InputError(
            f"{origin}: the benchmarks have different numbers of models. To compare models, list them once, "
            "under the top-level key 'models'"
        )
    jobs = [job for row in with_labels(grid, origin) for job in row]
    warn_of_idle_options(jobs)
    model_count = max(widths, default=1)
    has_title = any(layer.get("title") for layer in (shared, *entries))
    if has_title and model_count > 1:
        logger.warning("'title' has no effect when models are compared. Give each model a 'label' instead")
    values = {"benchmarks": jobs, "side_by_side": model_count, **outputs}
    return EvaluationSettings.parse(values, origin)


def _chosen_entries(listed: object, wanted: object, origin: object) -> list[Section]:
    """Return the entries under `benchmarks`, or only those of the benchmark that the command names."""
    if not isinstance(listed, list) or not all(isinstance(entry, dict | str) for entry in listed):
        raise InputError(f"{origin}: 'benchmarks' must be a list, as in [{{benchmark: lfw, root: DIR}}]")
    entries: list[Section] = [{"benchmark": entry} if isinstance(entry, str) else entry for entry in listed]
    if not wanted:
        return entries
    name = registered_name(str(wanted)).lower()
    chosen = [entry for entry in entries if registered_name(str(entry.get("benchmark"))).lower() == name]
    if not chosen:
        raise InputError(f"{origin} does not list the benchmark '{wanted}'")
    return chosen


def _jobs_of_benchmark(shared: Section, entry: Section, flags: Section, origin: object) -> list[JobSettings]:
    models = _models_in(flags) or _models_in(entry) or _models_in(shared)
    values = _without_models(shared | entry)
    overrides = _without_models(flags)
    if not models:
        return [JobSettings.parse(values | overrides, origin)]  # This raises the error that asks for a model.
    jobs = []
    for model in models:
        own = _own_values(model, origin)
        if len(models) == 1 and not own["title"]:  # Several models cannot share one title.
            own["title"] = str(values.get("title") or "")
        job = values | own | overrides
        if len(models) > 1 and not _has_suffix(model.get("model"), ".onnx"):
            job["preprocessing"] = own.get("preprocessing")  # A shared value applies only to ONNX files.
        jobs.append(JobSettings.parse(job, origin))
    return jobs


def _without_models(layer: Section) -> Section:
    return {key: value for key, value in layer.items() if key not in _KEYS_THAT_NAME_MODELS}


def _models_in(layer: Section) -> list[Section]:
    """Return a section for each model. A key may give one model, a list, or a mapping from labels."""
    models: list[Section] = []
    for key, value in layer.items():
        if key not in _KEYS_THAT_NAME_MODELS:
            continue
        if isinstance(value, Mapping):
            models += [{"label": label, **_as_section(key, item)} for label, item in value.items()]
        else:
            items = value if isinstance(value, list) else [value]
            models += [_as_section(key, item) for item in items if item is not None]
    return models


def _as_section(key: str, item: object) -> Section:
    """A model is given as a section or as a path. Under `models`, a path's extension says what it is."""
    if isinstance(item, Mapping):
        return dict(item)
    if key == "embeddings" or (key == "models" and _has_suffix(item, ".npz")):
        return {"embeddings": item}
    return {"model": item}


def _own_values(model: Section, origin: object) -> Section:
    unknown = [str(key) for key in model if key not in _KEYS_OF_A_MODEL]
    if unknown:
        key = min(unknown)
        raise InputError(
            f"{origin}: unknown key '{key}' in a model's section. {suggestion(key, _KEYS_OF_A_MODEL)}"
        )
    values = dict(model)
    values["title"] = str(values.pop("label", ""))
    return values


def warn_of_idle_options(jobs: Sequence[JobSettings]) -> None:
    """Warn about an option that has no effect on any of the jobs."""
    if all(job.model is None for job in jobs):
        for key in _KEYS_FOR_IMAGES:
            if any(getattr(job, key) != JobSettings.model_fields[key].default for job in jobs):
                logger.warning(
                    f"'{key}' has no effect on an embeddings file, because no images are processed"
                )
    warn_of_idle_frames(jobs)


def warn_of_idle_frames(jobs: Sequence[BenchmarkSettings]) -> None:
    """Warn if `frames` is set although none of the benchmarks has videos."""
    may_have_videos = any(job.benchmark == "ytf" or not READERS.is_built_in(job.benchmark) for job in jobs)
    if not may_have_videos and any(job.frames is not None for job in jobs):
        logger.warning("'frames' has no effect here. It only limits the number of frames per YTF video")


def _has_suffix(path: object, suffix: str) -> bool:
    return str(path).lower().endswith(suffix)
