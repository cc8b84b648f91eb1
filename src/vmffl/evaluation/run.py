"""From settings to results: one model on one benchmark, or several side by side."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vmffl.align import Status
from vmffl.benchmarks import Benchmark
from vmffl.data.crops import STATUSES, CachedCrops
from vmffl.embeddings import Embeddings
from vmffl.embeddings.templates import require_kappa
from vmffl.errors import InputError
from vmffl.evaluation.config import BenchmarkSettings, JobSettings
from vmffl.evaluation.evaluate import evaluate
from vmffl.evaluation.faces import crops_of, in_order_of, locate, open_benchmark, overlap_note, rows_for
from vmffl.evaluation.groups import group_figures, read_groups
from vmffl.evaluation.intervals import Bootstrap
from vmffl.evaluation.result import Result
from vmffl.evaluation.threshold import parse_target, store_threshold_in
from vmffl.model import FaceModel
from vmffl.model.opening import card_file

_WAYS = {
    Status.DETECTED: "detected",
    Status.ALIGNED: "already aligned",
    Status.LANDMARKS: "given landmarks",
    Status.BOX: "given box",
    Status.NO_FACE: "no face",
    Status.RESIZED: "resized",
}


@dataclass(frozen=True)
class Entrant:
    """A model, or its embeddings of the benchmark's faces, checked and ready to be scored."""

    settings: BenchmarkSettings
    source: FaceModel | Embeddings
    benchmark: Benchmark
    label: str = ""
    groups: tuple[np.ndarray, list[str]] | None = None

    @classmethod
    def of(
        cls,
        settings: BenchmarkSettings,
        source: FaceModel | Embeddings,
        label: str = "",
        origin: object = "the embeddings",
    ) -> "Entrant":
        if isinstance(source, FaceModel):
            require_kappa(source.card.has_kappa, settings.score, settings.pool)
            return cls(settings, source, open_benchmark(settings, crop=source.card.model.crop), label)
        require_kappa(source.kappa is not None, settings.score, settings.pool)
        benchmark = open_benchmark(settings, source.names, people=source.people)
        return cls(settings, rows_for(benchmark, source, origin), benchmark, label)


def prepare(jobs: Sequence[JobSettings], models: dict[Any, FaceModel] | None = None) -> list[Entrant]:
    """The jobs of one benchmark, over the same faces in the same order. `models` keeps those already open."""
    models, entrants = {} if models is None else models, []
    for job in jobs:
        if job.model is None:
            assert job.embeddings is not None
            entrants.append(Entrant.of(job, Embeddings.load(job.embeddings), job.title, job.embeddings))
            continue
        how = job.model, job.device, job.preprocessing, job.detector, job.precision
        models[how] = models.get(how) or FaceModel.load(*how)
        entrants.append(Entrant.of(job, models[how], job.title))
    first = entrants[0]
    for place, other in enumerate(entrants[1:], 1):
        benchmark, rows = in_order_of(first.benchmark, other.benchmark, f"{first.label} and {other.label}")
        source = other.source.take(rows) if isinstance(other.source, Embeddings) else other.source
        entrants[place] = replace(other, benchmark=benchmark, source=source)
    groups = jobs[0].groups and read_groups(jobs[0].groups, first.benchmark)
    return [replace(entrant, groups=groups or None) for entrant in entrants]


def compare(entrants: Sequence[Entrant], with_details: bool = False) -> list[Result]:
    """Each one's result, with intervals from the same draws."""
    bootstrap = Bootstrap(entrants[0].benchmark)
    return [_run(entrant, bootstrap, with_details) for entrant in entrants]


def run_benchmark(job: JobSettings, with_details: bool = False, store_threshold: str | None = None) -> Result:
    """`store_threshold` is "accuracy" or a FAR: the threshold for it is written into the model's file."""
    if store_threshold is not None:
        parse_target(store_threshold)
        if job.model is None:
            raise InputError("--store-threshold needs a --model to store it in")
        card_file(job.model)
    (entrant,) = prepare([job])
    (result,) = compare([entrant], with_details)
    if store_threshold is not None and job.model is not None and isinstance(entrant.source, FaceModel):
        store_threshold_in(entrant.source, job.model, result, parse_target(store_threshold))
    return result


def evaluate_model(
    model: FaceModel | Embeddings | str | os.PathLike[str], benchmark: str, **options: Any
) -> Result:
    """`model` may also be the path of a model or of an `.npz`.

    `options` are `vmffl eval`'s, such as `root`.
    """
    values = {"benchmark": benchmark, **options}
    if not isinstance(model, FaceModel | Embeddings):
        key = "embeddings" if Path(model).suffix.lower() == ".npz" else "model"
        return run_benchmark(JobSettings.parse({**values, key: model}, "evaluate_model"))
    groups = values.pop("groups", None)
    entrant = Entrant.of(BenchmarkSettings.parse(values, "evaluate_model"), model)
    return compare(
        [replace(entrant, groups=read_groups(Path(groups), entrant.benchmark) if groups else None)]
    )[0]


def _run(entrant: Entrant, bootstrap: Bootstrap, with_details: bool) -> Result:
    settings, source, benchmark = entrant.settings, entrant.source, entrant.benchmark
    if isinstance(source, Embeddings):
        result = evaluate(benchmark, source, settings.score, settings.pool, with_details, bootstrap)
    else:
        crops = crops_of(benchmark, source)
        # Weights that someone else holds may differ at every call, and would only fill the cache.
        is_fixed = getattr(source.runner, "is_fixed", False)
        faces = (
            source.embed_cached(crops)
            if is_fixed
            else Embeddings.join(source.embed_stored(crops, np.arange(len(crops.keys))))
        )
        faces = replace(faces, names=[face.name for face in benchmark.faces])
        result = evaluate(benchmark, faces, settings.score, settings.pool, with_details, bootstrap)
        _describe_model(result, source, crops, settings)
    result.label = entrant.label
    if entrant.groups is not None and result.scorer is not None:
        result.figures["groups"] = group_figures(
            result.scorer, bootstrap, entrant.groups[0], result.figures["threshold"]
        )
        result.notes += entrant.groups[1]
    if result.details is not None:
        shown = [index for mistake in result.details.mistakes for index in mistake.faces]
        result.details.faces = dict(zip(shown, locate(benchmark, shown, settings.aligned), strict=True))
    return result


def _describe_model(
    result: Result, model: FaceModel, crops: CachedCrops, settings: BenchmarkSettings
) -> None:
    counts = np.bincount(crops.statuses)
    result.figures["crops"] = {_WAYS[STATUSES[index]]: int(counts[index]) for index in counts.nonzero()[0]}
    if faceless := result.figures["crops"].get(_WAYS[Status.NO_FACE]):
        result.notes.append(
            f"No face was found in {faceless:,} pictures: the central 55% of each was used instead."
        )
    if note := overlap_note(model, result.benchmark):
        result.notes.append(note)
    if model.card.licence and settings.benchmark not in ("folder", "pairs", "retrieval"):
        result.notes.append(
            f"{model.card.licence}: its training people are not listed, and may include these."
        )
