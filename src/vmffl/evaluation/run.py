"""Running evaluations: checking the jobs, running them side by side, and writing the results."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from vmffl.align import Status
from vmffl.benchmarks import Benchmark
from vmffl.data.crops import STATUSES, Crops
from vmffl.embeddings import Embeddings
from vmffl.embeddings.scores import require_kappa
from vmffl.errors import InputError
from vmffl.evaluation.config import (
    OUTPUT_KEYS,
    BenchmarkSettings,
    JobSettings,
    OutputSettings,
    warn_of_idle_frames,
    warn_of_idle_options,
)
from vmffl.evaluation.evaluate import evaluate
from vmffl.evaluation.evidence import measure_evidence
from vmffl.evaluation.faces import (
    EmbeddedFaces,
    ModelChoice,
    Models,
    crops_of,
    in_order_of,
    locate,
    open_benchmark,
    overlap_note,
    rows_for,
)
from vmffl.evaluation.groups import Groups, groups_of_folds, measure_groups, read_groups
from vmffl.evaluation.intervals import Bootstrap
from vmffl.evaluation.outputs import check_paths, input_files, require_listed_pairs, write_outputs
from vmffl.evaluation.quality_file import Qualities, read_qualities
from vmffl.evaluation.result import Result
from vmffl.evaluation.threshold import parse_target, store_threshold_in
from vmffl.model import FaceModel
from vmffl.model.opening import card_file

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
    # Every benchmark is checked before the first is run, so that mistakes are reported early.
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
    """Run one job from `load_settings`: one model or embeddings file on one benchmark.

    The output files of the settings, such as the report, are not written. `evaluate_model` writes them.

    Args:
        job: An item of `EvaluationSettings.benchmarks`.
        with_details: Whether to fill `Result.details` with the curves and the worst pairs for a report.
        store_threshold: The target of a threshold to fit on the benchmark and to store with the model:
            `"accuracy"`, or a false accept rate (FAR, or FMR) such as `"far=0.001"`, `"0.001"` or `"0.1%"`.
            With None, the model is not changed.

    Returns:
        The result, with confidence intervals.

    Raises:
        InputError: If a file is missing or invalid, or the score or the pooling needs a κ that is not
            available. Also if the threshold cannot be fitted, or if the job has an embeddings file or a
            published model, in which a threshold cannot be stored.
    """
    [[result]] = run_grid([[job]], with_details, store_threshold)
    return result


def evaluate_model(
    model: FaceModel | Embeddings | str | os.PathLike[str], benchmark: str, **options: object
) -> Result:
    """Evaluate one model, or one set of embeddings, on one benchmark.

    This is the Python form of `vmffl eval`. It writes the files that you ask for, but does not print the
    table. Face crops are cached between calls. A `FaceModel` is always evaluated with its current weights, so
    you can call this in a training loop.

    The options have the names of the flags of `vmffl eval`. Which of them are accepted depends on `model`:

    - Always: `root`, `protocol`, `subset`, `aligned`, `score`, `pool`, `frames`, `groups`, `quality`, the
      output files `json`, `report`, `table` and `scores`, and the options of a custom benchmark.
    - With the path of a model, also `device`, `detector`, `precision`, `preprocessing`, `store_threshold`
      (see `run_benchmark`) and `title` (the model's name in the report; it has no flag).
    - With the path of an `.npz` file, also `title`. `device`, `detector`, `precision` and `preprocessing` are
      accepted but have no effect. A warning is logged for the last three.

    `config` and `batch_size` are never accepted. To read a config file, use `load_settings` and
    `run_benchmark`. To set the batch size, pass a model that you loaded with `FaceModel.load`.

    Args:
        model: A `FaceModel`, an `Embeddings` object, or a path. A path that ends in `.npz` is an embeddings
            file. Any other path, or `"sface"`, is opened with `FaceModel.load`.
        benchmark: The name of the benchmark, such as `"lfw"` or `"folder"`.
        **options: The options listed above. `BenchmarkSettings` describes those from `root` to `frames`.

    Returns:
        The result, with confidence intervals.

    Raises:
        InputError: If an option is not accepted or is invalid, a file is missing or invalid, an output would
            overwrite an input, or the score or the pooling needs a κ that is not available.

    Example:
        >>> from vmffl.evaluation import evaluate_model
        >>> result = evaluate_model("model.safetensors", "folder", root="photos")
        >>> result.figures["genuine_pairs"], result.figures["impostor_pairs"]
        (12, 54)
        >>> accuracy = result.metrics["accuracy"]
        >>> accuracy.label, 0.5 <= accuracy.value <= 1
        ('balanced accuracy', True)
    """
    values = {"benchmark": benchmark, **options}
    output_paths = {key: values.pop(key, None) for key in OUTPUT_KEYS}
    outputs = OutputSettings.parse(output_paths, "evaluate_model")
    if isinstance(model, FaceModel | Embeddings):
        return _evaluate_object(model, values, outputs)
    store_threshold = values.pop("store_threshold", None)
    key = "embeddings" if Path(model).suffix.lower() == ".npz" else "model"
    job = JobSettings.parse({**values, key: model}, "evaluate_model")
    warn_of_idle_options([job])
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
    warn_of_idle_frames([settings])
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
        raise InputError(
            "--store-threshold needs --model. A threshold cannot be stored in an embeddings file"
        )
    card_file(job.model)  # This raises an error for a published model.


def _run_and_store(evaluation: Evaluation, job: JobSettings, target: str, with_details: bool) -> Result:
    model = evaluation.source
    assert isinstance(model, FaceModel) and job.model is not None
    embedded = evaluation.embed()
    [result] = compare([replace(evaluation, embedded=embedded)], with_details)
    has_face = embedded.statuses != STATUSES.index(Status.NO_FACE)
    store_threshold_in(model, job.model, result, parse_target(target), has_face)
    return result
