"""From a YAML file and flags to a grid of jobs, with a row for each benchmark and a column for each model."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vmffl.benchmarks import READERS
from vmffl.errors import InputError, suggestion
from vmffl.evaluation.config import EvaluationSettings, JobSettings
from vmffl.evaluation.labels import with_labels
from vmffl.settings import read_yaml

Section = dict[str, object]

_OUTPUT_KEYS = ("json", "report", "table", "scores")
_KEYS_THAT_NAME_MODELS = ("model", "embeddings", "models")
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
    """Combine a config file, if there is one, with flags. A flag that is None counts as not given.

    The keys beside `benchmarks` apply to every entry under it. An entry's keys override those, and flags
    override both.
    """
    origin = path or "vmffl eval"
    shared: Section = read_yaml(path) if path else {}
    given = {key: value for key, value in flags.items() if value is not None}
    outputs = {}
    for key in _OUTPUT_KEYS:
        from_file = shared.pop(key, None)
        outputs[key] = given.pop(key, from_file)

    listed = shared.pop("benchmarks", None)
    if listed is not None:
        entries = _chosen_entries(listed, given.pop("benchmark", None), origin)
    elif "benchmark" in shared or "benchmark" in given:
        entries = [{}]
    else:
        raise InputError(f"{origin}: name a benchmark ({', '.join(READERS)}), or several under 'benchmarks'")

    grid = [_jobs_of_benchmark([shared, entry, given], origin) for entry in entries]
    widths = {len(jobs) for jobs in grid}
    if len(widths) > 1:
        raise InputError(f"{origin}: to compare models, list them once, under 'models' beside 'benchmarks'")
    jobs = [job for row in with_labels(grid, origin) for job in row]
    values = {"benchmarks": jobs, "side_by_side": max(widths, default=1), **outputs}
    return EvaluationSettings.parse(values, origin)


def _chosen_entries(listed: object, wanted: object, origin: object) -> list[Section]:
    """Return the entries under `benchmarks`, or only those of the benchmark that the command names."""
    if not isinstance(listed, list) or not all(isinstance(entry, dict | str) for entry in listed):
        raise InputError(f"{origin}: 'benchmarks' must be a list, as in [{{benchmark: lfw, root: DIR}}]")
    entries: list[Section] = [{"benchmark": entry} if isinstance(entry, str) else entry for entry in listed]
    if not wanted:
        return entries
    chosen = [entry for entry in entries if str(entry.get("benchmark")).lower() == str(wanted).lower()]
    if not chosen:
        raise InputError(f"{origin} does not list the benchmark '{wanted}'")
    return chosen


def _jobs_of_benchmark(layers: Sequence[Section], origin: object) -> list[JobSettings]:
    """Later layers override earlier ones. The models are those of the last layer that names any."""
    values: Section = {}
    models: list[Section] = []
    for layer in layers:
        values |= {key: value for key, value in layer.items() if key not in _KEYS_THAT_NAME_MODELS}
        models = _models_in(layer) or models
    if not models:
        return [JobSettings.parse(values, origin)]  # This raises the error that asks for a model.
    own_values = [_job_values(model, len(models) > 1, origin) for model in models]
    return [JobSettings.parse(values | own, origin) for own in own_values]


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


def _job_values(model: Section, is_one_of_several: bool, origin: object) -> Section:
    unknown = [str(key) for key in model if key not in _KEYS_OF_A_MODEL]
    if unknown:
        key = min(unknown)
        raise InputError(f"{origin}: a model has no key '{key}'. {suggestion(key, _KEYS_OF_A_MODEL)}")
    values = dict(model)
    values["title"] = str(values.pop("label", ""))
    if is_one_of_several and not _has_suffix(model.get("model"), ".onnx"):
        values.setdefault(
            "preprocessing", None
        )  # A preprocessing for all models is meant for the ONNX files.
    return values


def _has_suffix(path: object, suffix: str) -> bool:
    return str(path).lower().endswith(suffix)
