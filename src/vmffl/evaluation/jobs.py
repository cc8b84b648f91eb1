"""The ways in: from the settings of `vmffl eval`, or from the arguments of `evaluate_model`, to results."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vmffl.align import Status
from vmffl.data.crops import STATUSES
from vmffl.embeddings import Embeddings
from vmffl.errors import InputError
from vmffl.evaluation.config import OUTPUT_KEYS, BenchmarkSettings, JobSettings, OutputSettings
from vmffl.evaluation.models import ModelChoice, Models
from vmffl.evaluation.outputs import check_paths, input_files, require_listed_pairs, write_outputs
from vmffl.evaluation.result import Result
from vmffl.evaluation.run import Evaluation, compare, prepare
from vmffl.evaluation.threshold import parse_target, store_threshold_in
from vmffl.model import FaceModel
from vmffl.model.opening import card_file


def run_grid(
    grid: Sequence[Sequence[JobSettings]],
    with_details: bool = False,
    store_threshold: str | None = None,
    with_scores: bool = False,
    models: Models | None = None,
) -> list[list[Result]]:
    """Run each benchmark's jobs. `with_scores` requires listed pairs; see `run_benchmark` for the rest.

    `models` loads the models. If it has a team, the other processes must `serve` its `embed_share`.
    """
    if store_threshold is not None:
        [[job]] = grid
        _check_can_store(job, store_threshold)
    models = models or Models()
    # Every benchmark is checked before the first is run, so that a mistake costs no waiting.
    prepared = [prepare(jobs, models) for jobs in grid]
    if with_scores:
        require_listed_pairs(prepared[0][0].benchmark)
    results = []
    for jobs, evaluations in zip(grid, prepared, strict=True):
        evaluations = [
            _embedded_by_team(job, evaluation, models)
            for job, evaluation in zip(jobs, evaluations, strict=True)
        ]
        if store_threshold is None:
            results.append(compare(evaluations, with_details))
        else:
            results.append([_run_and_store(evaluations[0], job, store_threshold, with_details)])
    return results


def _embedded_by_team(job: JobSettings, evaluation: Evaluation, models: Models) -> Evaluation:
    """Return the evaluation with its model's embeddings, if there are several processes to make them."""
    if models.team.size == 1 or job.model is None or not evaluation.benchmark.faces:
        return evaluation
    return replace(evaluation, embedded=models.embed_as_team(ModelChoice.of(job), evaluation.benchmark))


def run_benchmark(job: JobSettings, with_details: bool = False, store_threshold: str | None = None) -> Result:
    """Run one job of `load_settings`.

    Args:
        job: The benchmark, and the model or the embeddings file.
        with_details: Whether to gather the curves and the worst pairs that a report shows.
        store_threshold: "accuracy" or a FAR. The threshold for it is written into the model's file.
    """
    [[result]] = run_grid([[job]], with_details, store_threshold)
    return result


def evaluate_model(
    model: FaceModel | Embeddings | str | os.PathLike[str], benchmark: str, **options: object
) -> Result:
    """Evaluate a model, embeddings, or the path of either on the benchmark with this name.

    `options` are those of `vmffl eval`, such as `root` and `report`. Those that load a model or write into
    its file, such as `device` and `store_threshold`, need a path.
    """
    values = {"benchmark": benchmark, **options}
    output_paths = {key: values.pop(key, None) for key in OUTPUT_KEYS}
    outputs = OutputSettings.parse(output_paths, "evaluate_model")
    if isinstance(model, FaceModel | Embeddings):
        return _evaluate_object(model, values, outputs)
    store_threshold = values.pop("store_threshold", None)
    key = "embeddings" if Path(model).suffix.lower() == ".npz" else "model"
    job = JobSettings.parse({**values, key: model}, "evaluate_model")
    check_paths(outputs, input_files([job]))
    target = None if store_threshold is None else str(store_threshold)
    comparisons = run_grid([[job]], bool(outputs.report), target, with_scores=bool(outputs.scores))
    write_outputs(outputs, [job.label], comparisons)
    return comparisons[0][0]


def _evaluate_object(
    source: FaceModel | Embeddings, values: dict[str, object], outputs: OutputSettings
) -> Result:
    groups = _as_path(values.pop("groups", None))
    quality = _as_path(values.pop("quality", None))
    settings = BenchmarkSettings.parse(values, "evaluate_model")
    check_paths(outputs, [groups, quality, *input_files([settings])])
    evaluation = Evaluation.open(settings, source).with_lists(groups, quality)
    if outputs.scores:
        require_listed_pairs(evaluation.benchmark)
    results = compare([evaluation], with_details=outputs.report is not None)
    write_outputs(outputs, [settings.label], [results])
    return results[0]


def _as_path(option: object) -> Path | None:
    return Path(str(option)) if option else None


def _check_can_store(job: JobSettings, target: str) -> None:
    parse_target(target)
    if job.model is None:
        raise InputError("--store-threshold needs a --model to store it in")
    card_file(job.model)  # It refuses a published model.


def _run_and_store(evaluation: Evaluation, job: JobSettings, target: str, with_details: bool) -> Result:
    model = evaluation.source
    assert isinstance(model, FaceModel) and job.model is not None
    embedded = evaluation.embed()
    [result] = compare([replace(evaluation, embedded=embedded)], with_details)
    has_face = embedded.statuses != STATUSES.index(Status.NO_FACE)
    store_threshold_in(model, job.model, result, parse_target(target), has_face)
    return result
