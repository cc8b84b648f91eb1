"""The settings of an evaluation."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from vmffl.align.description import DetectorName
from vmffl.benchmarks import READERS, SUBSETS
from vmffl.data.demo import DataPath
from vmffl.devices import Precision
from vmffl.embeddings.scoring import Pooling, Score
from vmffl.errors import suggestion
from vmffl.published import ModelPath
from vmffl.registry import PartSettings
from vmffl.settings import AbsolutePath, Count, Settings

OUTPUT_KEYS = ("json", "report", "table", "scores")
LowerCase = Annotated[str, StringConstraints(to_lower=True)]


class BenchmarkSettings(PartSettings):
    """Which benchmark, where it is, and how its templates are compared. Further keys are its own options."""

    registry = READERS
    name_key = "benchmark"

    benchmark: str
    root: DataPath | None = None
    protocol: Path | None = None
    subset: LowerCase | None = None
    aligned: bool | None = None
    score: Score = "cosine"
    pool: Pooling | None = None
    frames: Count | None = None

    @classmethod
    def _spelled(cls, name: str) -> str:
        """Read `IJB-A` as `ijba`."""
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
        """The benchmark's name in logs and in the JSON output, such as `lfw-view1`."""
        return f"{self.benchmark}-{self.subset}" if self.subset else self.benchmark


class JobSettings(BenchmarkSettings):
    """One model, or one embeddings file, on one benchmark."""

    model: ModelPath | None = None
    embeddings: AbsolutePath | None = None
    preprocessing: str | None = None
    device: str = "auto"
    detector: DetectorName | None = None
    precision: Precision = "fp32"
    groups: AbsolutePath | None = None
    quality: AbsolutePath | None = None
    title: str = ""  # The model's label.

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.model is None) == (self.embeddings is None):
            raise ValueError("give one of --model and --embeddings")
        return self


class OutputSettings(Settings):
    """The files that an evaluation writes."""

    json_file: Annotated[AbsolutePath | None, Field(alias="json")] = None
    report: AbsolutePath | None = None
    table: AbsolutePath | None = None
    scores: AbsolutePath | None = None


class EvaluationSettings(OutputSettings):
    """A grid of jobs, with a row for each benchmark and a column for each model, and the files to write.

    `comparisons` returns the grid. `benchmarks` lists its jobs row by row, and `side_by_side` is its width.
    """

    benchmarks: Annotated[list[JobSettings], Field(min_length=1)]
    side_by_side: Count = 1

    def comparisons(self) -> list[list[JobSettings]]:
        """Return the jobs of each benchmark, one for each model."""
        starts = range(0, len(self.benchmarks), self.side_by_side)
        return [self.benchmarks[start : start + self.side_by_side] for start in starts]
