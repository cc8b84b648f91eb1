"""Running evaluations: checking the jobs, running them side by side, and writing the results."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from vmffl.align import Status
from vmffl.align.faces import DetectorName
from vmffl.benchmarks import Benchmark, Metric
from vmffl.benchmarks.description import listed_pairs
from vmffl.data.crops import STATUSES, Crops
from vmffl.devices.hardware import Precision
from vmffl.embeddings import Embeddings
from vmffl.embeddings.scores import Pooling, Score, require_kappa
from vmffl.errors import InputError, setting
from vmffl.evaluation.config import BenchmarkSettings, JobSettings, OutputSettings, warn_of_idle_options
from vmffl.evaluation.decisions import ThresholdTarget, fit_and_store, measure_ratio
from vmffl.evaluation.faces import (
    ModelChoice,
    Models,
    in_order_of,
    locate,
    open_benchmark,
    overlap_note,
    rows_for,
)
from vmffl.evaluation.groups import Groups, measure_groups, read_groups
from vmffl.evaluation.intervals import Bootstrap
from vmffl.evaluation.metrics import measure
from vmffl.evaluation.open_set import measure_open_set
from vmffl.evaluation.outputs import Comparison, write_json, write_scores, write_summary
from vmffl.evaluation.quality import Qualities, read_qualities
from vmffl.evaluation.result import Details, Measurement, Result
from vmffl.evaluation.scorer import Scorer
from vmffl.files.tables import table_suffix
from vmffl.files.writing import check_outputs
from vmffl.model import FaceModel
from vmffl.model.files import model_file

PathLike = str | os.PathLike[str]

_BENCHMARKS_OF_OWN_IMAGES = ("folder", "pairs", "retrieval")
_CROP_LABELS = {
    Status.DETECTED: "detected",
    Status.ALIGNED: "already aligned",
    Status.LANDMARKS: "given landmarks",
    Status.BOX: "given box",
    Status.NO_FACE: "no face",
    Status.RESIZED: "resized",
}


def evaluate_model(
    model: FaceModel | Embeddings | PathLike,
    benchmark: str,
    *,
    root: PathLike | None = None,
    protocol: PathLike | None = None,
    subset: str | None = None,
    aligned: bool | None = None,
    score: Score = "cosine",
    pool: Pooling | None = None,
    frames: int | None = None,
    groups: PathLike | None = None,
    quality: PathLike | None = None,
    title: str = "",
    json: PathLike | None = None,
    report: PathLike | None = None,
    table: PathLike | None = None,
    scores: PathLike | None = None,
    device: str | None = None,
    detector: DetectorName | None = None,
    precision: Precision | None = None,
    preprocessing: str | None = None,
    store_threshold: str | float | None = None,
    assume_unseen: bool = False,
    **options: object,
) -> Result:
    """Evaluate one model, or one set of embeddings, on one benchmark.

    This is the Python form of `vmffl eval`, and its arguments are the keys of that command's config. It
    writes the files that you ask for, but does not print the table. Face crops are cached between calls. A
    `FaceModel` is always evaluated with its current weights, so you can call this in a training loop.

    The arguments from `device` to `store_threshold` need the path of a model. With the path of an `.npz`
    file, the first four of them have no effect. To set the batch size, pass a model that you loaded with
    `FaceModel.load`. To read a config file, use `load_settings` and `run_benchmark`.

    Args:
        model: A `FaceModel`, an `Embeddings` object, or a path. A path that ends in `.npz` is an embeddings
            file. Any other path, or `"sface"`, is opened with `FaceModel.load`.
        benchmark: The name of the benchmark, such as `"lfw"` or `"folder"`.
        root: The folder of the images. `BenchmarkSettings` fully describes the arguments up to `frames`.
        protocol: The benchmark's list file, or the folder of its list files.
        subset: The variant of the benchmark.
        aligned: Whether the images are already aligned face crops.
        score: How two templates are compared.
        pool: How the faces of a template are combined.
        frames: The maximum number of frames to use from each video.
        groups: A CSV file that assigns identities or images to groups, each of which gets its error rates.
        quality: A CSV file with the scores of image quality methods, each of which gets a curve.
        title: The model's name in the report.
        json: The JSON file to write, with all results.
        report: The HTML report to write.
        table: The `.csv`, `.md` or `.tex` file to write, with the table of the main metrics.
        scores: The CSV file to write, with the score of each listed pair.
        device: Where the model runs. The default is `"auto"`.
        detector: The face detector to use instead of the model's own.
        precision: The floating-point precision in which the model runs. The default is `"fp32"`.
        preprocessing: The preprocessing of another project's ONNX model.
        store_threshold: The target of a threshold to store with the model, as for `run_benchmark`. It is
            fitted without the identities that the model was trained on.
        assume_unseen: Whether to fit that threshold on all the identities, because any names that they share
            with the training identities are a coincidence.
        **options: The options of the benchmark, such as `fpir` and `identities` for `"search"`.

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
        >>> result.metrics["accuracy"].label
        'balanced accuracy'
        >>> result.metrics["auc"].value > 0.5
        True
    """
    values = {
        "benchmark": benchmark,
        "root": root,
        "protocol": protocol,
        "subset": subset,
        "aligned": aligned,
        "score": score,
        "pool": pool,
        "frames": frames,
        "groups": groups,
        "quality": quality,
        "title": title,
        **options,
    }
    loading = {"device": device, "detector": detector, "precision": precision, "preprocessing": preprocessing}
    values |= {key: value for key, value in loading.items() if value is not None}
    if isinstance(model, FaceModel | Embeddings):
        source = model
        for key, value in (*loading.items(), ("store_threshold", store_threshold)):
            if value is not None:
                raise InputError(f"evaluate_model: {setting(key)} needs the path of a model, not an object")
    else:
        source = None
        values["embeddings" if Path(model).suffix.lower() == ".npz" else "model"] = model
    job = JobSettings.parse(values, "evaluate_model", context=source)
    files = {"json": json, "report": report, "table": table, "scores": scores}
    outputs = OutputSettings.parse(files, "evaluate_model")
    warn_of_idle_options([job])
    check_paths(outputs, [job])

    target = None
    if store_threshold is not None:
        target = ThresholdTarget.parse(str(store_threshold), job.model, assume_unseen)
    comparisons = run_grid([[job]], bool(report), target, bool(scores), source=source)
    write_outputs(outputs, [job.label], comparisons)
    return comparisons[0][0]


def run_benchmark(
    job: JobSettings,
    with_details: bool = False,
    store_threshold: str | None = None,
    assume_unseen: bool = False,
) -> Result:
    """Run one job from `load_settings`: one model or embeddings file on one benchmark.

    The output files of the settings, such as the report, are not written. `evaluate_model` writes them.

    Args:
        job: An item of `EvaluationSettings.benchmarks`.
        with_details: Whether to fill `Result.details` with the curves and the worst pairs for a report.
        store_threshold: The target of a threshold to fit on the benchmark and to store with the model:
            `"accuracy"`, or a false accept rate (FAR, or FMR) such as `"far=0.001"`, `"0.001"` or `"0.1%"`.
            It is fitted without the model's training identities. With None, the model is not changed.
        assume_unseen: Whether to fit that threshold on all the identities, as for `evaluate_model`.

    Returns:
        The result, with confidence intervals.

    Raises:
        InputError: If a file is missing or invalid, or the score or the pooling needs a κ that is not
            available. Also if the threshold cannot be fitted, or if the job has an embeddings file or a
            published model, in which a threshold cannot be stored.
    """
    target = None
    if store_threshold is not None:
        target = ThresholdTarget.parse(store_threshold, job.model, assume_unseen)
    [[result]] = run_grid([[job]], with_details, target)
    return result


def run_grid(
    grid: Sequence[Sequence[JobSettings]],
    with_details: bool = False,
    target: ThresholdTarget | None = None,
    with_scores: bool = False,
    models: Models | None = None,
    source: FaceModel | Embeddings | None = None,
) -> list[list[Result]]:
    """Run each benchmark's jobs. `with_scores` requires listed pairs, and a `target` needs a single job.

    `models` loads and runs the models. `source` is evaluated by a job that names no file.
    """
    models = models or Models()
    # Every benchmark is checked before the first is run, so that mistakes are reported early.
    prepared = [_prepare(jobs, models, source) for jobs in grid]
    first = prepared[0][0].benchmark
    if with_scores and not listed_pairs(first):
        raise InputError(
            f"{setting('scores')} needs a list of pairs, but {first.title} has no list. To score your own "
            "list of pairs, use `vmffl eval pairs`"
        )
    comparisons = []
    for evaluations in prepared:
        bootstrap = Bootstrap(evaluations[0].benchmark)  # The models share the bootstrap samples.
        comparisons.append([evaluation.run(bootstrap, with_details, target) for evaluation in evaluations])
    return comparisons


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
        models: Runs the model, perhaps on several processes.
    """

    settings: BenchmarkSettings
    source: FaceModel | Embeddings
    benchmark: Benchmark
    label: str = ""
    groups: Groups | None = None
    qualities: Qualities | None = None
    crops: Crops | None = None
    models: Models = field(default_factory=Models)

    def run(
        self, bootstrap: Bootstrap | None, with_details: bool = False, target: ThresholdTarget | None = None
    ) -> Result:
        """Embed the faces if the source is a model, measure everything, and store any `target` threshold."""
        benchmark = self.benchmark
        if isinstance(self.source, Embeddings):
            faces = self.source
            has_face = np.ones(len(faces), bool)
        else:
            faces, statuses = self.models.embed(self.source, benchmark, self.crops)
            has_face = statuses != STATUSES.index(Status.NO_FACE)
            if benchmark.faces:  # A warning about an embedding can then name its image.
                faces = replace(faces, names=[face.name for face in benchmark.faces])
        scorer = Scorer.of(benchmark, faces, self.settings.score, self.settings.pool)
        details = Details() if with_details else None
        found = measure(scorer, len(faces), bootstrap, self.qualities, details)
        threshold = found.threshold
        if benchmark.open_set is not None:
            score = self.settings.score
            own_rule = self.source.rule(score) if isinstance(self.source, FaceModel) else None
            found += measure_open_set(benchmark, faces, has_face, score, own_rule, bootstrap)

        stored = Measurement()
        evidence = None
        if isinstance(self.source, FaceModel):
            if target is not None:  # This comes first, because the unsure pairs depend on the threshold.
                stored = fit_and_store(self.source, target, scorer, has_face)
            rule = self.source.rule()
            if rule.ratio is not None and threshold is not None:
                of_ratio, evidence = measure_ratio(scorer, faces, rule, threshold)
                found += of_ratio
            found += _count_crops(statuses, benchmark) + Measurement(
                notes=self._notes_on_training_data(self.source)
            )
        if bootstrap is not None and (self.groups is not None or benchmark.fold_groups):
            assert threshold is not None
            found += measure_groups(scorer, bootstrap, self.groups, threshold, evidence)
        if details is not None:
            shown = [index for mistake in details.mistakes for index in mistake.faces]
            details.faces = dict(zip(shown, locate(benchmark, shown, self.settings.aligned), strict=True))
        return (found + stored).as_result(scorer, details, self.label, evidence)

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


def _prepare(
    jobs: Sequence[JobSettings], models: Models, source: FaceModel | Embeddings | None
) -> list[Evaluation]:
    """Open the jobs of one benchmark, with the same faces in the same order. Nothing is embedded yet."""
    first, *others = [_open(job, models, source) for job in jobs]
    evaluations = [first]
    for other in others:
        benchmark, rows = in_order_of(first.benchmark, other.benchmark, f"{first.label} and {other.label}")
        in_order = other.source.take(rows) if isinstance(other.source, Embeddings) else other.source
        evaluations.append(replace(other, benchmark=benchmark, source=in_order))
    groups = jobs[0].groups
    quality = jobs[0].quality
    return [
        replace(
            evaluation,
            groups=None if groups is None else read_groups(groups, evaluation.benchmark),
            qualities=None if quality is None else read_qualities(quality, evaluation.benchmark),
        )
        for evaluation in evaluations
    ]


def _open(job: JobSettings, models: Models, source: FaceModel | Embeddings | None) -> Evaluation:
    """Load a job's model or embeddings and read its benchmark, and find each face's image or row."""
    if job.model is not None:
        source = models.open(
            ModelChoice(job.model, job.device, job.preprocessing, job.detector, job.precision)
        )
    elif job.embeddings is not None:
        source = Embeddings.load(job.embeddings)
    assert source is not None
    if isinstance(source, FaceModel):
        require_kappa(source.card.has_kappa, job.score, job.pool)
        benchmark = open_benchmark(job, crop=source.card.model.crop)
    else:
        require_kappa(source.kappa is not None, job.score, job.pool)
        benchmark = open_benchmark(job, source.names, people=source.people)
        source = rows_for(benchmark, source, job.embeddings or "the embeddings")
    return Evaluation(job, source, benchmark, job.title, models=models)


def _count_crops(statuses: np.ndarray, benchmark: Benchmark) -> Measurement:
    """Count how many crops were made in each way."""
    counts = []
    notes = []
    for position, count in zip(*np.unique(statuses, return_counts=True), strict=True):
        way = _CROP_LABELS[STATUSES[position]]
        name = f"crops: {way}"
        counts.append(Metric(name, name, int(count), format=",", json_path=("crops", way)))
        if STATUSES[position] == Status.NO_FACE:
            remedy = (
                "They are left out"
                if benchmark.open_set
                else "The central 55% of each image was used instead"
            )
            notes.append(f"No face was found in {count:,} images. {remedy}.")
    return Measurement(counts, notes)


def check_paths(outputs: OutputSettings, jobs: Iterable[JobSettings], config: Path | None = None) -> None:
    """Refuse, before any work, an output that would replace an input or another output."""
    inputs = [config]
    for job in jobs:
        inputs += [job.protocol, job.embeddings, job.groups, job.quality]
        if job.model:
            inputs.append(model_file(job.model))
        if job.root and job.benchmark == "pairs":
            inputs.append(job.root / "pairs.csv")
    paths = {".json": outputs.json_file, ".html": outputs.report, ".csv": outputs.scores}
    check_outputs(paths, inputs)
    if outputs.table:
        check_outputs({table_suffix(outputs.table): outputs.table}, [*inputs, *paths.values()])


def write_outputs(
    outputs: OutputSettings, benchmark_labels: Sequence[str], comparisons: Sequence[Comparison]
) -> None:
    """Write each file that was asked for. A report needs results with details."""
    if outputs.json_file:
        write_json(outputs.json_file, benchmark_labels, comparisons)
    if outputs.table:
        write_summary(outputs.table, comparisons)
    if outputs.scores:
        write_scores(outputs.scores, comparisons[0])
    if outputs.report:
        from vmffl.evaluation.report import write_report  # It imports Matplotlib, which is slow.

        write_report(outputs.report, comparisons)
