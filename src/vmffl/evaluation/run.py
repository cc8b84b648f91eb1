"""Running evaluations: `prepare` checks a benchmark's jobs, and `compare` runs them side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vmffl.align import Status
from vmffl.benchmarks import Benchmark
from vmffl.data.crops import STATUSES, Crops
from vmffl.embeddings import Embeddings
from vmffl.embeddings.templates import require_kappa
from vmffl.evaluation.config import BenchmarkSettings, JobSettings
from vmffl.evaluation.evaluate import evaluate
from vmffl.evaluation.evidence import measure_evidence
from vmffl.evaluation.faces import crops_of, locate, open_benchmark, overlap_note
from vmffl.evaluation.group_file import Groups, groups_of_folds, read_groups
from vmffl.evaluation.groups import measure_groups
from vmffl.evaluation.intervals import Bootstrap
from vmffl.evaluation.matching import in_order_of, rows_for
from vmffl.evaluation.models import EmbeddedFaces, ModelChoice, Models
from vmffl.evaluation.quality_file import Qualities, read_qualities
from vmffl.evaluation.result import Result
from vmffl.model import FaceModel

_BENCHMARKS_OF_OWN_IMAGES = ("folder", "pairs", "retrieval")
_CROP_LABELS = {
    Status.DETECTED: "detected",
    Status.ALIGNED: "already aligned",
    Status.LANDMARKS: "given landmarks",
    Status.BOX: "given box",
    Status.NO_FACE: "no face",
    Status.RESIZED: "resized",
}


@dataclass(frozen=True)
class Evaluation:
    """One model on one benchmark, checked and ready to run. Training's validation uses it too.

    Attributes:
        settings: How templates are pooled and scored.
        source: The model, or its embeddings of the benchmark's faces in their order.
        benchmark: The benchmark to run.
        label: The model's name in tables.
        groups: The user's groups, if error rates are wanted for each.
        qualities: The user's own quality methods, if their error-versus-discard curves are wanted.
        crops: The crops of the benchmark's faces, if they are made already.
        embedded: The model's embeddings of those faces, if they are made already.
    """

    settings: BenchmarkSettings
    source: FaceModel | Embeddings
    benchmark: Benchmark
    label: str = ""
    groups: Groups | None = None
    qualities: Qualities | None = None
    crops: Crops | None = None
    embedded: EmbeddedFaces | None = None

    @classmethod
    def open(
        cls,
        settings: BenchmarkSettings,
        source: FaceModel | Embeddings,
        label: str = "",
        origin: object = "the embeddings",
    ) -> "Evaluation":
        """Read the benchmark, and find its images or its rows among the embeddings from `origin`."""
        if isinstance(source, FaceModel):
            require_kappa(source.card.has_kappa, settings.score, settings.pool)
            return cls(settings, source, open_benchmark(settings, crop=source.card.model.crop), label)
        require_kappa(source.kappa is not None, settings.score, settings.pool)
        benchmark = open_benchmark(settings, source.names, people=source.people)
        return cls(settings, rows_for(benchmark, source, origin), benchmark, label)

    def with_lists(self, groups: Path | None, quality: Path | None) -> "Evaluation":
        """Return the evaluation with the user's files of groups and of qualities, if they are given."""
        return replace(
            self,
            groups=None if groups is None else read_groups(groups, self.benchmark),
            qualities=None if quality is None else read_qualities(quality, self.benchmark),
        )

    def embed(self) -> EmbeddedFaces:
        """Return the model's embeddings of the benchmark's faces."""
        assert isinstance(self.source, FaceModel)
        if self.embedded is not None:
            return self.embedded
        crops = self.crops or crops_of(self.benchmark, self.source)
        return EmbeddedFaces(self.source.embed_cached(crops), crops.statuses)

    def run(self, bootstrap: Bootstrap | None, with_details: bool = False) -> Result:
        """Embed the faces if the source is a model, and measure everything."""
        if isinstance(self.source, Embeddings):
            result = self._measure(self.source, bootstrap, with_details)
        else:
            faces, statuses = self.embed()
            if self.benchmark.faces:  # A warning about an embedding can then name its image.
                faces = replace(faces, names=[face.name for face in self.benchmark.faces])
            result = self._measure(faces, bootstrap, with_details)
            measure_evidence(result, faces, self.source.rule())
            _count_crops(result, statuses)
            result.notes += self._notes_on_training_data(self.source)
        if self.groups is not None:
            assert bootstrap is not None
            measure_groups(result, bootstrap, self.groups)
        elif self.benchmark.fold_groups and bootstrap is not None:
            measure_groups(result, bootstrap, groups_of_folds(self.benchmark), across=False)
        return result

    def _measure(self, faces: Embeddings, bootstrap: Bootstrap | None, with_details: bool) -> Result:
        settings = self.settings
        result = evaluate(
            self.benchmark, faces, settings.score, settings.pool, with_details, bootstrap, self.qualities
        )
        result.label = self.label
        if result.details is not None:
            shown = [index for mistake in result.details.mistakes for index in mistake.faces]
            result.details.faces = dict(
                zip(shown, locate(self.benchmark, shown, settings.aligned), strict=True)
            )
        return result

    def _notes_on_training_data(self, model: FaceModel) -> list[str]:
        notes = []
        if overlap := overlap_note(model, self.benchmark):
            notes.append(overlap)
        is_published = bool(model.card.licence)
        if is_published and self.settings.benchmark not in _BENCHMARKS_OF_OWN_IMAGES:
            notes.append(
                f"{model.card.licence}: the identities in its training data are not listed, so they may "
                "include identities of this benchmark."
            )
        return notes


def prepare(jobs: Sequence[JobSettings], models: Models) -> list[Evaluation]:
    """Open the jobs of one benchmark, with the same faces in the same order. Nothing is embedded yet."""
    first, *others = [_open_job(job, models) for job in jobs]
    evaluations = [first, *(_in_order_of(first, other) for other in others)]
    return [evaluation.with_lists(jobs[0].groups, jobs[0].quality) for evaluation in evaluations]


def compare(evaluations: Sequence[Evaluation], with_details: bool = False) -> list[Result]:
    """Run the evaluations of one benchmark. All use the same bootstrap samples."""
    bootstrap = Bootstrap(evaluations[0].benchmark)
    return [evaluation.run(bootstrap, with_details) for evaluation in evaluations]


def _open_job(job: JobSettings, models: Models) -> Evaluation:
    if job.model is None:
        assert job.embeddings is not None
        return Evaluation.open(job, Embeddings.load(job.embeddings), job.title, origin=job.embeddings)
    return Evaluation.open(job, models.open(ModelChoice.of(job)), job.title)


def _in_order_of(first: Evaluation, other: Evaluation) -> Evaluation:
    benchmark, rows = in_order_of(first.benchmark, other.benchmark, f"{first.label} and {other.label}")
    source = other.source.take(rows) if isinstance(other.source, Embeddings) else other.source
    return replace(other, benchmark=benchmark, source=source)


def _count_crops(result: Result, crop_statuses: np.ndarray) -> None:
    """Report how many crops were made in each way."""
    statuses, counts = np.unique(crop_statuses, return_counts=True)
    by_status = {STATUSES[status]: int(count) for status, count in zip(statuses, counts, strict=True)}
    result.figures["crops"] = {_CROP_LABELS[status]: count for status, count in by_status.items()}
    if Status.NO_FACE in by_status:
        result.notes.append(
            f"No face was found in {by_status[Status.NO_FACE]:,} images. "
            "The central 55% of each image was used instead."
        )
