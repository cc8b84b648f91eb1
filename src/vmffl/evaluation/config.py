"""What to evaluate, from flags or YAML."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StringConstraints, model_validator

from vmffl.align.description import DetectorName
from vmffl.benchmarks import READERS, SUBSETS
from vmffl.data.demo import DataPath
from vmffl.devices import Precision
from vmffl.embeddings.scoring import Pooling, Score
from vmffl.errors import InputError, suggestion
from vmffl.published import ModelPath
from vmffl.registry import PartSettings
from vmffl.settings import AbsolutePath, Count, Settings, read_yaml

_SOURCES = ("model", "embeddings", "models")
_OF_A_MODEL = (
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
Lower = Annotated[str, StringConstraints(to_lower=True)]


class BenchmarkSettings(PartSettings):
    registry = READERS
    name_key = "benchmark"

    benchmark: str
    root: DataPath | None = None
    protocol: Path | None = None
    subset: Lower | None = None
    aligned: bool | None = None
    score: Score = "cosine"
    pool: Pooling | None = None
    frames: Count | None = None

    @classmethod
    def _spelled(cls, name: str) -> str:
        """`IJB-A` is `ijba`."""
        plain = name.lower().replace("-", "")
        return plain if plain in READERS and name not in READERS else name

    @model_validator(mode="after")
    def _subset_exists(self) -> Self:
        subsets = SUBSETS.get(self.benchmark, ())
        if self.subset is not None and self.subset not in subsets:
            hint = suggestion(self.subset, subsets) if subsets else "It has no subsets."
            raise ValueError(f"{self.benchmark} has no subset '{self.subset}'. {hint}")
        return self

    @property
    def label(self) -> str:
        return f"{self.benchmark}-{self.subset}" if self.subset else self.benchmark


class JobSettings(BenchmarkSettings):
    """A benchmark with what is to be measured on it."""

    model: ModelPath | None = None
    embeddings: AbsolutePath | None = None
    preprocessing: str | None = None
    device: str = "auto"
    detector: DetectorName | None = None
    precision: Precision = "fp32"
    groups: AbsolutePath | None = None
    title: str = ""  # the model's label

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.model is None) == (self.embeddings is None):
            raise ValueError("give one of --model and --embeddings")
        return self


class EvaluationSettings(Settings):
    benchmarks: Annotated[list[JobSettings], Field(min_length=1)]
    json_file: Annotated[AbsolutePath | None, Field(alias="json")] = None
    report: AbsolutePath | None = None
    table: AbsolutePath | None = None
    scores: AbsolutePath | None = None
    side_by_side: Count = 1  # how many jobs in a row are different models on one benchmark

    def comparisons(self) -> list[list[JobSettings]]:
        starts = range(0, len(self.benchmarks), self.side_by_side)
        return [self.benchmarks[start : start + self.side_by_side] for start in starts]


def load_settings(path: Path | None, flags: Mapping[str, Any]) -> EvaluationSettings:
    """Keys beside `benchmarks` hold for each of them, and flags win over both. None flags are unset."""
    values, origin = read_yaml(path) if path else {}, path or "vmffl eval"
    flags = {key: value for key, value in flags.items() if value is not None}
    outputs = {key: flags.pop(key, values.pop(key, None)) for key in ("json", "report", "table", "scores")}
    entries = values.pop("benchmarks", None)
    if entries is None:
        if "benchmark" not in values | flags:
            raise InputError(
                f"{origin}: name a benchmark ({', '.join(READERS)}), or several under 'benchmarks'"
            )
        entries = [{}]
    elif not isinstance(entries, list) or not all(isinstance(entry, dict | str) for entry in entries):
        raise InputError(f"{origin}: 'benchmarks' must be a list, as in [{{benchmark: lfw, root: DIR}}]")
    else:
        entries = [{"benchmark": entry} if isinstance(entry, str) else entry for entry in entries]
        if wanted := flags.pop("benchmark", None):
            entries = [entry for entry in entries if str(entry.get("benchmark")).lower() == wanted.lower()]
            if not entries:
                raise InputError(f"{origin} does not list the benchmark '{wanted}'")
    jobs, counts = [], set()
    for entry in entries:
        job = _layered(values, entry, flags)
        sources = _sources(job.pop("models"), job, origin)
        counts.add(len(sources))
        jobs += [JobSettings.parse(job | source, origin) for source in sources]
    if len(counts) > 1:
        raise InputError(f"{origin}: to compare models, list them once, under 'models' beside 'benchmarks'")
    settings = {
        "benchmarks": _labelled(jobs, max(counts, default=1), origin),
        "side_by_side": max(counts, default=1),
        **outputs,
    }
    return EvaluationSettings.parse(settings, origin)


def _sources(models: list[Any], job: dict[str, Any], origin: object) -> list[dict[str, Any]]:
    """Each model's own keys of a job."""
    sources = []
    for source in map(dict, models):
        if foreign := source.keys() - _OF_A_MODEL:
            raise InputError(
                f"{origin}: a model has no key '{min(map(str, foreign))}'. "
                f"{suggestion(min(map(str, foreign)), _OF_A_MODEL)}"
            )
        source["title"] = str(source.pop("label", ""))
        if len(models) > 1 and not str(source.get("model")).lower().endswith(".onnx"):
            source.setdefault("preprocessing", None)  # one for all is meant for the ONNX files among them
        sources.append(source)
    return sources or [{}]


def _labelled(jobs: list[JobSettings], side_by_side: int, origin: object) -> list[JobSettings]:
    """A model without a label goes by as much of its path as tells it from the others."""
    paths = [job.model or job.embeddings or Path() for job in jobs]
    names = {
        path: (
            path.parent
            if path.name == "model.safetensors"
            else path.with_suffix("")
            if path.is_file()
            else path
        ).parts
        for path in paths
    }
    if len(set(names.values())) < len(names):
        names = {path: path.parts for path in paths}
    depth = next(n for n in count(1) if len({parts[-n:] for parts in names.values()}) == len(names))
    titles = [job.title or "/".join(names[path][-depth:]) for job, path in zip(jobs, paths, strict=True)]
    for place, job in enumerate(jobs):
        if titles[place] in titles[place - place % side_by_side : place]:
            if job.title:
                raise InputError(f"{origin}: two models have the label '{job.title}'")
            titles[place] += f"-{place % side_by_side + 1}"
    return [job.model_copy(update={"title": title}) for job, title in zip(jobs, titles, strict=True)]


def _layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """With the models of the last layer that names any, as a list under `models`."""
    result: dict[str, Any] = {"models": []}
    for layer in layers:
        result |= {key: value for key, value in layer.items() if key not in _SOURCES}
        if named := [item for key, value in layer.items() if key in _SOURCES for item in _items(key, value)]:
            result["models"] = named
    return result


def _items(key: str, value: Any) -> list[Any]:
    if isinstance(value, Mapping):  # by label
        return [{"label": label, **_as_keys(key, item)} for label, item in value.items()]
    return [
        _as_keys(key, item) for item in (value if isinstance(value, list) else [value]) if item is not None
    ]


def _as_keys(key: str, item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    is_embeddings = key == "embeddings" or (key == "models" and str(item).lower().endswith(".npz"))
    return {"embeddings" if is_embeddings else "model": item}
