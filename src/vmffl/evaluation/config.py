"""The settings of an evaluation, and the grid of jobs that a YAML file and flags give."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, StringConstraints, ValidationInfo, model_validator

from vmffl.align.faces import DetectorName
from vmffl.benchmarks import READERS, SUBSETS
from vmffl.data.download import DataPath
from vmffl.devices.hardware import Precision
from vmffl.embeddings.scores import Pooling, Score
from vmffl.errors import InputError, setting, suggestion
from vmffl.files.published import ModelPath
from vmffl.registry import PartSettings
from vmffl.settings import AbsolutePath, Count, Settings, read_yaml

logger = logging.getLogger(__name__)

_OUTPUT_KEYS = ("json", "report", "table", "scores")
_KEYS_THAT_NAME_MODELS = ("model", "embeddings", "models")
_KEYS_FOR_IMAGES = ("preprocessing", "detector", "precision")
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
_FILE_OF_A_RUN = "model.safetensors"

Section = dict[str, object]
LowerCase = Annotated[str, StringConstraints(to_lower=True)]


def _registered_name(name: str) -> str:
    """Return the name under which a benchmark is registered, such as `ijba` for `IJB-A`."""
    plain = name.lower().replace("-", "")
    return plain if plain in READERS and name not in READERS else name


class BenchmarkSettings(PartSettings):
    """A benchmark, the location of its files, and how its faces are compared.

    Each entry of `validation.benchmarks` takes these keys, and so does `vmffl eval --config`. Any other key
    is an option of a custom benchmark. A template is a set of faces that is compared as one item, such as the
    frames of a video. In most benchmarks, each template is a single image.

    Attributes:
        benchmark: The name of the benchmark: `lfw`, `blufr`, `ytf`, `cacd`, `calfw`, `cplfw`, `cfp`, `ijba`,
            `ijbb`, `ijbc`, `tinyface`, `rfw`, or one that you registered. For other data, use `bin` (an
            InsightFace `.bin` file), `pairs` (a CSV file of pairs), `folder` (all pairs in a folder with one
            subfolder per identity), `search` (galleries from such a folder, with the further keys `fpir` and
            `identities`) or `retrieval` (each image in such a folder is a query among the others).
        root: The folder of the benchmark's images, or `demo:train` or `demo:test` for the demo data. It may
            be `null` for `bin` and with an embeddings file. In `validation.benchmarks`, `null` means that
            `data.root` and `data.aligned` are used, except for `bin`.
        protocol: The benchmark's list file, or the folder of its list files; for `folder`, `search` and
            `retrieval`, an optional list of the identities to keep. A relative path is looked up in the
            current folder, in `root` and then in the parent of `root`. With `null`, the standard lists are
            searched for in and near `root`.
        subset: The variant of the benchmark: `view2`, `view1` or `corrected` for `lfw`; `original` or
            `corrected` for `ytf`; `fp` (frontal-profile) or `ff` (frontal-frontal) for `cfp`; `verification`
            or `identification` for `ijba`, `ijbb` and `ijbc`; `african`, `asian`, `caucasian` or `indian` for
            `rfw`. With `null`, `lfw`, `ytf` and `cfp` use the first of their subsets, and the others use all.
        aligned: `true` if the images are already aligned face crops, and `false` if they must be aligned.
            `null` is like `false`, except that it is an error if the images have the size of aligned crops.
            A 112×112 crop is converted for a 112×96 model by the geometry of the two landmark templates,
            without scaling.
        score: How two templates are compared. `cosine` is the cosine similarity. `mls` is the mutual
            likelihood score, which needs a κ (confidence) for each face.
        pool: How the faces of a template are combined: `mean` averages their unit embeddings, as in the
            paper; `media` averages within each video or image first; `kappa` weights each face by its κ. With
            `null`, it is `kappa` if `score` is `mls`, otherwise `media` for `ijbb` and `ijbc`, and otherwise
            `mean`.
        frames: The maximum number of frames to use from each `ytf` video. The frames are evenly spaced. With
            `null`, all frames are used.
    """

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
        return _registered_name(name)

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
    """The evaluation of one model, or one embeddings file, on one benchmark.

    It has the keys of `BenchmarkSettings` and those below. Exactly one of `model` and `embeddings` is set.

    Attributes:
        model: The model to evaluate: `sface`, a `.safetensors` or `.onnx` file, or the folder of a training
            run. To compare models, a config file may give a list, or a mapping from labels to models. With
            `null`, `embeddings` must be set.
        embeddings: An `.npz` file of embeddings to evaluate instead of a model, so that no images are needed.
            A config file may give several, as for `model`. With `null`, `model` must be set.
        preprocessing: The preprocessing of another project's ONNX model: `arcface` (InsightFace's), YAML
            text, or the path of a YAML file. When models are compared, a shared value applies only to the
            ONNX files. With `null`, the preprocessing that is stored with the model is used.
        device: Where the model runs: `cpu`, an accelerator such as `cuda:1` or `mps`, or `auto` (a CUDA GPU
            if there is one, and otherwise the CPU).
        detector: The face detector to use instead of the model's own: `mtcnn` or `yunet`. With `null`, the
            model's own detector is used.
        precision: The floating-point precision in which the model runs. `fp32` is full precision, and `bf16`
            and `fp16` are 16-bit types that are faster on a GPU, but not available for a model that runs in
            onnxruntime. `auto` uses 16 bits only if both the hardware and the model support them.
        groups: A CSV file that assigns identities or images to groups, such as cameras or age ranges. The
            false match and false non-match rates are reported for each group, at one shared threshold. With
            `null`, only the benchmark's own groups are reported, if it has any.
        quality: A CSV file with a `name` column and one column of scores for each image quality method, where
            higher is better. Each method gets an error-versus-discard curve. With `null`, only κ and the
            feature norm get a curve.
        title: The model's name in tables and reports. In a config file, it applies only to a single model
            that has no label. To name several models, use `label` in each model's section, or a mapping from
            labels to models. By default, it is the shortest end of the model's path that distinguishes it
            from the other models.
    """

    model: ModelPath | None = None
    embeddings: AbsolutePath | None = None
    preprocessing: str | None = None
    device: str = "auto"
    detector: DetectorName | None = None
    precision: Precision = "fp32"
    groups: AbsolutePath | None = None
    quality: AbsolutePath | None = None
    title: str = ""

    @model_validator(mode="after")
    def _has_one_source(self, info: ValidationInfo) -> Self:
        # `evaluate_model` passes a model or embeddings that are already in memory as the context.
        if sum(source is not None for source in (self.model, self.embeddings, info.context)) != 1:
            raise ValueError(f"give exactly one of {setting('model')} and {setting('embeddings')}")
        return self


class OutputSettings(Settings):
    """The files that an evaluation writes.

    Attributes:
        json_file: The JSON file for all results. In a config file and in `evaluate_model`, this key is
            spelled `json`. With `null`, it is not written.
        report: The self-contained HTML report, with all metrics, the plots, and the worst false accepts and
            false rejects. It contains the face images of those pairs. With `null`, it is not written.
        table: The file for the printed table of results. Its extension selects the format: `.csv`, `.md`
            (Markdown) or `.tex` (LaTeX with booktabs). With `null`, it is not written.
        scores: The CSV file for the score of each pair, with the columns `first`, `second`, `same`, `fold`
            and `score` (with several models, `score_LABEL` for each). It needs a single benchmark that has a
            list of pairs. With `null`, it is not written.
    """

    json_file: Annotated[AbsolutePath | None, Field(alias="json")] = None
    report: AbsolutePath | None = None
    table: AbsolutePath | None = None
    scores: AbsolutePath | None = None


class EvaluationSettings(OutputSettings):
    """The settings of `vmffl eval`: which models to evaluate on which benchmarks, and the files to write.

    Most keys of a config file are also flags of the same name. Keys at the top level apply to every entry of
    `benchmarks`. An entry's keys override those, a model's own keys override both, and flags override
    everything.

    To compare models, list them under the top-level key `models`, as a list or as a mapping from labels to
    models. Each model is a path, where `.npz` means an embeddings file, or a section with the keys `model` or
    `embeddings`, `label`, `preprocessing`, `detector`, `precision`, `device`, `score` and `pool`.

    In Python, `load_settings` creates these settings. The output files are the attributes `json_file`,
    `report`, `table` and `scores`.

    Attributes:
        benchmarks: The benchmarks to run. In a config file, each entry is a benchmark's name or a section
            such as `{benchmark: lfw, root: data/lfw}`, and a single benchmark may be given by the top-level
            key `benchmark` instead. After loading, the list has one job for each benchmark and model, ordered
            by benchmark.
        side_by_side: The number of models that are compared on each benchmark. It is computed from the
            models that are given, and cannot be set in a config file.
    """

    benchmarks: Annotated[list[JobSettings], Field(min_length=1)]
    side_by_side: Count = 1

    def comparisons(self) -> list[list[JobSettings]]:
        """Group the jobs by benchmark.

        Returns:
            One list for each benchmark, with one job for each model.
        """
        starts = range(0, len(self.benchmarks), self.side_by_side)
        return [self.benchmarks[start : start + self.side_by_side] for start in starts]


def load_settings(path: Path | None, flags: Mapping[str, object]) -> EvaluationSettings:
    """Build the settings of an evaluation from a config file and flags, as `vmffl eval` does.

    Keys at the top level of the file apply to every entry of `benchmarks`. An entry's keys override those, a
    model's own keys override both, and flags override everything.

    Args:
        path: The YAML config file, or None to use only `flags`.
        flags: Values by config key, such as `{"benchmark": "lfw", "root": "data/lfw"}`. A value of None is
            ignored. If the file lists `benchmarks`, then `benchmark` selects the entries with that name.

    Returns:
        The validated settings. Each job in their `benchmarks` can be passed to `run_benchmark`.

    Raises:
        InputError: If the file cannot be read, a key is unknown, a value is invalid, or no benchmark or no
            model is given.

    Example:
        >>> from vmffl.evaluation import load_settings
        >>> flags = {"benchmark": "lfw", "root": "data/lfw", "models": {"old": "a.npz", "new": "b.npz"}}
        >>> [(job.benchmark, job.title) for job in load_settings(None, flags).benchmarks]
        [('lfw', 'old'), ('lfw', 'new')]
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
        raise InputError(
            f"{origin}: no benchmark is given. Name a benchmark ({', '.join(READERS)}), or list several "
            "under 'benchmarks' in a config file"
        )

    grid = [_jobs_of_benchmark(shared, entry, given, origin) for entry in entries]
    widths = {len(jobs) for jobs in grid}
    if len(widths) > 1:
        raise InputError(
            f"{origin}: the benchmarks have different numbers of models. To compare models, list them once, "
            "under the top-level key 'models'"
        )
    jobs = [job for row in _with_labels(grid, origin) for job in row]
    warn_of_idle_options(jobs)
    model_count = max(widths, default=1)
    has_title = any(layer.get("title") for layer in (shared, *entries))
    if has_title and model_count > 1:
        logger.warning("'title' has no effect when models are compared. Give each model a 'label' instead")
    values = {"benchmarks": jobs, "side_by_side": model_count, **outputs}
    return EvaluationSettings.parse(values, origin)


def _chosen_entries(listed: object, wanted: object, origin: object) -> list[Section]:
    """Return the entries under `benchmarks`, or only those of the benchmark that the command names."""
    if not isinstance(listed, list) or not all(isinstance(entry, dict | str) for entry in listed):
        raise InputError(f"{origin}: 'benchmarks' must be a list, as in [{{benchmark: lfw, root: DIR}}]")
    entries: list[Section] = [{"benchmark": entry} if isinstance(entry, str) else entry for entry in listed]
    if not wanted:
        return entries
    name = _registered_name(str(wanted)).lower()
    chosen = [entry for entry in entries if _registered_name(str(entry.get("benchmark"))).lower() == name]
    if not chosen:
        raise InputError(f"{origin} does not list the benchmark '{wanted}'")
    return chosen


def _jobs_of_benchmark(shared: Section, entry: Section, flags: Section, origin: object) -> list[JobSettings]:
    models = _models_in(flags) or _models_in(entry) or _models_in(shared)
    values = _without_models(shared | entry)
    overrides = _without_models(flags)
    if not models:
        return [JobSettings.parse(values | overrides, origin)]  # This raises the error that asks for a model.
    jobs = []
    for model in models:
        own = _own_values(model, origin)
        if len(models) == 1 and not own["title"]:  # Several models cannot share one title.
            own["title"] = str(values.get("title") or "")
        job = values | own | overrides
        if len(models) > 1 and not _has_suffix(model.get("model"), ".onnx"):
            job["preprocessing"] = own.get("preprocessing")  # A shared value applies only to ONNX files.
        jobs.append(JobSettings.parse(job, origin))
    return jobs


def _without_models(layer: Section) -> Section:
    return {key: value for key, value in layer.items() if key not in _KEYS_THAT_NAME_MODELS}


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


def _own_values(model: Section, origin: object) -> Section:
    unknown = [str(key) for key in model if key not in _KEYS_OF_A_MODEL]
    if unknown:
        key = min(unknown)
        raise InputError(
            f"{origin}: unknown key '{key}' in a model's section. {suggestion(key, _KEYS_OF_A_MODEL)}"
        )
    values = dict(model)
    values["title"] = str(values.pop("label", ""))
    return values


def _with_labels(grid: list[list[JobSettings]], origin: object) -> list[list[JobSettings]]:
    """Label each unlabelled model with the shortest end of its path that distinguishes it from the rest."""
    short_names = _short_names({_path_of(job) for jobs in grid for job in jobs})
    labelled = []
    for jobs in grid:
        by_label: dict[str, JobSettings] = {}
        for job in jobs:
            if job.title in by_label:
                raise InputError(f"{origin}: two models have the label '{job.title}'. Rename one of them")
            label = job.title or unused_label(short_names[_path_of(job)], by_label)
            by_label[label] = job.model_copy(update={"title": label})
        labelled.append(list(by_label.values()))
    return labelled


def unused_label(label: str, taken: Collection[str]) -> str:
    """Return the label for the next item of a list. If it is taken, append the item's number."""
    while label in taken:
        label = f"{label}-{len(taken) + 1}"
    return label


def _path_of(job: JobSettings) -> Path:
    path = job.model or job.embeddings
    assert path is not None
    return path


def _short_names(paths: Collection[Path]) -> dict[Path, str]:
    parts = {path: _without_file_details(path).parts for path in paths}
    if len(set(parts.values())) < len(paths):  # For example, a.npz and a.onnx.
        parts = {path: path.parts for path in paths}
    depth = 1
    while len({own[-depth:] for own in parts.values()}) < len(paths):
        depth += 1
    return {path: "/".join(own[-depth:]) for path, own in parts.items()}


def _without_file_details(path: Path) -> Path:
    if path.name == _FILE_OF_A_RUN:
        return path.parent
    return path.with_suffix("") if path.is_file() else path


def warn_of_idle_options(jobs: Sequence[JobSettings]) -> None:
    """Warn about an option that has no effect on any of the jobs."""
    if all(job.model is None for job in jobs):
        for key in _KEYS_FOR_IMAGES:
            if any(getattr(job, key) != JobSettings.model_fields[key].default for job in jobs):
                logger.warning(
                    f"'{key}' has no effect on an embeddings file, because no images are processed"
                )
    may_have_videos = any(job.benchmark == "ytf" or not READERS.is_built_in(job.benchmark) for job in jobs)
    if not may_have_videos and any(job.frames is not None for job in jobs):
        logger.warning("'frames' has no effect here. It only limits the number of frames per YTF video")


def _has_suffix(path: object, suffix: str) -> bool:
    return str(path).lower().endswith(suffix)
