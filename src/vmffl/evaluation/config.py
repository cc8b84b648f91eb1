"""What to evaluate, from flags or YAML."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StringConstraints, model_validator

from vmffl.align.pipeline import DetectorName
from vmffl.benchmarks import READERS, SUBSETS
from vmffl.data.demo import DataPath
from vmffl.devices import Precision
from vmffl.embeddings.scoring import Pooling, Score
from vmffl.errors import InputError, suggestion
from vmffl.published import ModelPath
from vmffl.registry import PartSettings
from vmffl.settings import AbsolutePath, Count, Settings, read_yaml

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

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.model is None) == (self.embeddings is None):
            raise ValueError("give one of --model and --embeddings")
        return self


class EvaluationSettings(Settings):
    benchmarks: Annotated[list[JobSettings], Field(min_length=1)]
    json_file: Annotated[AbsolutePath | None, Field(alias="json")] = None
    report: AbsolutePath | None = None


def load_settings(path: Path | None, flags: Mapping[str, Any]) -> EvaluationSettings:
    """Keys beside `benchmarks` hold for each of them, and flags win over both. None flags are unset."""
    values, origin = read_yaml(path) if path else {}, path or "vmffl eval"
    flags = {key: value for key, value in flags.items() if value is not None}
    outputs = {key: flags.pop(key, values.pop(key, None)) for key in ("json", "report")}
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
    jobs = [JobSettings.parse(_layered(values, entry, flags), origin) for entry in entries]
    return EvaluationSettings.parse({"benchmarks": jobs, **outputs}, origin)


def _layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for layer in layers:
        if layer.keys() & {"model", "embeddings"}:  # either replaces both
            result |= {"model": None, "embeddings": None}
        result |= layer
    return result
