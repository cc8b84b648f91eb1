"""The names that tables give to the models of an evaluation."""

from collections.abc import Collection
from pathlib import Path

from vmffl.errors import InputError
from vmffl.evaluation.config import JobSettings

_FILE_OF_A_RUN = "model.safetensors"


def with_labels(grid: list[list[JobSettings]], origin: object) -> list[list[JobSettings]]:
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
