"""One benchmark, from its settings to its result."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from vmffl.align import Status
from vmffl.benchmarks import Benchmark
from vmffl.data.crops import STATUSES, CachedCrops
from vmffl.embeddings import Embeddings
from vmffl.embeddings.templates import require_kappa
from vmffl.errors import InputError
from vmffl.evaluation.calibration import calibrate_length
from vmffl.evaluation.config import BenchmarkSettings, JobSettings
from vmffl.evaluation.evaluate import evaluate, make_scorer
from vmffl.evaluation.faces import crops_of, locate, open_benchmark, overlap_note, rows_for
from vmffl.evaluation.result import Result
from vmffl.evaluation.threshold import fit_threshold, parse_target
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


def run_benchmark(job: JobSettings, with_details: bool = False, store_threshold: str | None = None) -> Result:
    """`store_threshold` is "accuracy" or a FAR: the threshold for it is written into the model's file."""
    if store_threshold is not None:
        parse_target(store_threshold)
        if job.model is None:
            raise InputError("--store-threshold needs a --model to store it in")
        card_file(job.model)
    if job.model is None:
        assert job.embeddings is not None
        stored = Embeddings.load(job.embeddings)
        benchmark = open_benchmark(job, stored.names, people=stored.people)
        result = evaluate(
            benchmark, rows_for(benchmark, stored, job.embeddings), job.score, job.pool, with_details
        )
    else:
        result = _run_model(job, job.model, with_details, store_threshold)
    if result.details is not None:
        shown = [index for mistake in result.details.mistakes for index in mistake.faces]
        result.details.faces = dict(zip(shown, locate(result.benchmark, shown, job.aligned), strict=True))
    return result


def _run_model(job: JobSettings, path: Path, with_details: bool, store_threshold: str | None) -> Result:
    model = FaceModel.load(path, job.device, job.preprocessing, job.detector, job.precision)
    require_kappa(model.card.has_kappa, job.score, job.pool)
    benchmark = open_benchmark(job, crop=model.card.model.crop)
    crops = crops_of(benchmark, model)
    faces = replace(model.embed_cached(crops), names=[face.name for face in benchmark.faces])
    result = evaluate(benchmark, faces, job.score, job.pool, with_details)
    counts = np.bincount(crops.statuses)
    result.figures["crops"] = {_WAYS[STATUSES[index]]: int(counts[index]) for index in counts.nonzero()[0]}
    if faceless := result.figures["crops"].get(_WAYS[Status.NO_FACE]):
        result.notes.append(
            f"No face was found in {faceless:,} pictures: the central 55% of each was used instead."
        )
    if note := overlap_note(model, benchmark):
        result.notes.append(note)
    if model.card.licence and job.benchmark not in ("folder", "pairs"):
        result.notes.append(
            f"{model.card.licence}: its training people are not listed, and may include these."
        )
    if store_threshold is not None:
        _store(model, path, benchmark, faces, result, store_threshold)
    return result


def _store(
    model: FaceModel, path: Path, benchmark: Benchmark, faces: Embeddings, result: Result, target: str
) -> None:
    scorer = make_scorer(benchmark, faces, result.figures["score"], result.figures["pool"])
    threshold, counted = fit_threshold(scorer, result.figures["pool"], parse_target(target))
    model.card = model.card.model_copy(update={"threshold": threshold})
    model.store_card(path)
    result.figures["stored_threshold"] = counted
    result.notes.append(
        f"Stored in {card_file(path)}: the threshold {threshold.value:.4f} ({threshold.origin}), which makes "
        f"{counted['false_accepts']:,} false accepts and {counted['false_rejects']:,} false rejects there."
    )
    if (unsure := model.card.rule().is_unsure(scorer.templates.kappa, len(scorer.templates))).any():
        result.notes.append(
            f"{unsure.sum():,} of {len(unsure):,} faces have a low κ: `verify` calls their pairs unsure, "
            "and gives the decision counted here as `same`."
        )


def calibrate_on(model: FaceModel, folder: BenchmarkSettings) -> None:
    benchmark = open_benchmark(folder, crop=model.card.model.crop)
    if note := overlap_note(model, benchmark, "κ will be too high"):
        logging.getLogger(__name__).warning(note)
    assert benchmark.subjects is not None
    crops = CachedCrops(benchmark.faces, model.card.model.crop, str(model.device))
    usable = np.flatnonzero(crops.usable)
    calibrate_length(model, crops, usable, benchmark.subjects[usable])
