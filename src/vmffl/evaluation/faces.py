"""Opening a benchmark, and getting the embeddings of its faces from a model or from a file."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vmffl.align import Aligner, CropSettings, Face, Status, refuse_aligned_crops
from vmffl.align.aligner import report_several_faces
from vmffl.align.faces import DetectorName
from vmffl.benchmarks import READERS, Benchmark, Location
from vmffl.benchmarks.description import file_of
from vmffl.data.crops import STATUSES, CachedCrops, Crops
from vmffl.data.sources import file_face
from vmffl.devices.hardware import Precision
from vmffl.devices.processes import ALONE, Team, in_blocks
from vmffl.embeddings import Embeddings
from vmffl.errors import InputError
from vmffl.evaluation.config import BenchmarkSettings
from vmffl.evaluation.metrics import check_own_metrics
from vmffl.files.reading import find_list
from vmffl.images.folders import Locator
from vmffl.images.names import NameIndex
from vmffl.model import FaceModel
from vmffl.plugins import load_plugins

_MISSING = -1


def open_benchmark(
    settings: BenchmarkSettings,
    names: Sequence[str] | None = None,
    *,
    people: Sequence[str] | None = None,
    crop: CropSettings | None = None,
) -> Benchmark:
    """Read a benchmark's list files, and find all of its images.

    Args:
        settings: The benchmark and the location of its files.
        names: The names of the faces in an embeddings file. If they are given, no images are needed.
        people: The identity of each of those names. With None, identities are taken from the folders in the
            names.
        crop: The model's crop settings. If they resize whole images, the images are not checked for the size
            of aligned crops. With None, they are checked.

    Returns:
        The benchmark. Unless `names` is given, each of its faces has its image as `source`.

    Raises:
        InputError: If a list file is missing or invalid, if an image is missing, if one of the benchmark's
            own metrics is invalid, or if the images have the size of aligned crops and `settings.aligned` is
            None.

    Example:
        >>> from vmffl.evaluation import BenchmarkSettings, open_benchmark
        >>> benchmark = open_benchmark(BenchmarkSettings(benchmark="folder", root="photos"))
        >>> len(benchmark.faces), benchmark.people
        (12, ['s31', 's32', 's33', 's34'])
    """
    protocol = None if settings.protocol is None else settings.protocol.expanduser()
    if protocol is not None and settings.root is not None:
        protocol = find_list([str(protocol)], [Path(), settings.root, settings.root.parent]) or protocol
    location = Location(settings.root, protocol, settings.subset, settings.frames, names, people)
    load_plugins()  # A plugin that takes a built-in name must be refused, and not passed over.
    benchmark = READERS.create(settings.benchmark, location, **settings.options())
    if not isinstance(benchmark, Benchmark):
        raise InputError(
            f"the benchmark '{settings.benchmark}' returned a {type(benchmark).__name__}, not a Benchmark"
        )
    check_own_metrics(benchmark)
    if names is not None or not benchmark.faces:
        return benchmark
    faces = locate(benchmark, range(len(benchmark.faces)), settings.aligned)
    missing = [index for index, face in enumerate(faces) if face.source is None]
    if missing:
        path = (benchmark.root or Path()) / file_of(benchmark, missing[0])
        others = f" ({len(missing)} of {len(faces)} images are missing)" if len(missing) > 1 else ""
        raise InputError(f"{path}: no such file{others}")
    if settings.aligned is None:
        refuse_aligned_crops(faces, crop)
    return replace(benchmark, faces=faces)


def locate(benchmark: Benchmark, indices: Iterable[int], aligned: bool | None) -> list[Face]:
    """Return the faces with these indices, each with its file if that exists."""
    if benchmark.root is None:
        return [benchmark.faces[index] for index in indices]
    locator = Locator(benchmark.root)
    faces = []
    for index in indices:
        face = benchmark.faces[index]
        path = locator.find(file_of(benchmark, index)) if face.source is None else None
        if path is None:
            faces.append(face)
        elif aligned:
            faces.append(file_face(face.name, path, aligned, face.person))
        else:
            faces.append(replace(face, source=path))
    return faces


def overlap_note(model: FaceModel, benchmark: Benchmark) -> str | None:
    """Return a warning if the model was trained on some of the benchmark's identities."""
    shared = model.trained_on.among(benchmark.people)
    if not shared:
        return None
    _, classes = model.card.model.crop.class_nouns
    return (
        f"The training data includes {len(shared):,} of the {len(benchmark.people):,} {classes} of "
        f"{benchmark.title}. The results overestimate the accuracy on unseen {classes}."
    )


def rows_for(benchmark: Benchmark, stored: Embeddings, origin: object) -> Embeddings:
    """Return the stored embeddings of the benchmark's faces, in its order.

    A face is stored under its name or its file. The stored names may all start with the same extra folders.
    """
    row_of: dict[str, int] = {}
    for row, name in enumerate(stored.names):
        earlier = row_of.setdefault(name, row)
        if earlier != row and (stored.embeddings[earlier] != stored.embeddings[row]).any():
            raise InputError(f"{origin}: '{name}' has two different embeddings")

    spellings = [(face.name, file_of(benchmark, index)) for index, face in enumerate(benchmark.faces)]
    rows = np.array([row_of.get(name, row_of.get(file, _MISSING)) for name, file in spellings])
    inexact = np.flatnonzero(rows == _MISSING)
    if len(inexact):
        index = NameIndex(row_of)
        folders = (index.folder_before(spelling, origin) for spelling in spellings[inexact[0]])
        folder = next((folder for folder in folders if folder is not None), "")
        for position in inexact:
            name, file = spellings[position]
            match = index.find(folder + name, origin) or index.find(folder + file, origin)
            rows[position] = _MISSING if match is None else row_of[match]
    missing = np.flatnonzero(rows == _MISSING)
    if len(missing):
        raise InputError(
            f"{origin}: has no embedding for {file_of(benchmark, missing[0])} ({len(missing):,} of "
            f"{len(rows):,} are missing). Its names look like {stored.names[0]}"
        )
    return stored.take(rows)


def in_order_of(first: Benchmark, other: Benchmark, labels: str) -> tuple[Benchmark, np.ndarray]:
    """Return another model's copy of a benchmark in the first's order, and the indices that its faces had.

    The copies can differ when the faces are whatever a folder or an embeddings file holds.
    """
    is_fixed_by_list = bool(first.folds) or not all(face.person for face in first.faces)
    if is_fixed_by_list:
        return other, np.arange(len(other.faces))
    unused: dict[str, deque[int]] = {}  # Several faces may have one name.
    for row, face in enumerate(other.faces):
        unused.setdefault(_name_from_identity(face), deque()).append(row)
    index = NameIndex(unused)

    rows = []
    only_in_one = []
    for name in map(_name_from_identity, first.faces):
        match = index.find(name, labels)
        if match is not None and unused[match]:
            rows.append(unused[match].popleft())
        else:
            only_in_one.append(name)
    only_in_one += [name for name, rest in unused.items() if rest]
    if only_in_one:
        raise InputError(
            f"{labels} cover different faces ({len(first.faces):,} and {len(other.faces):,}). "
            f"Only one of them has {min(only_in_one)}. Compare models on the same images"
        )
    return replace(first, faces=[other.faces[row] for row in rows], root=other.root), np.array(rows)


def _name_from_identity(face: Face) -> str:
    """Return a face's name from its identity's folder on, whatever folders come before that."""
    _, folder, inside = f"/{face.name}".partition(f"/{face.person}/")
    return f"{face.person}/{inside if folder else face.name}"


class ModelChoice(NamedTuple):
    """The settings of a job that determine how its model is loaded."""

    path: Path
    device: str
    preprocessing: str | None
    detector: DetectorName | None
    precision: Precision


class Models:
    """Loads each model once, and embeds a benchmark's faces, with the other processes of a team if any."""

    def __init__(self, team: Team = ALONE, batch_size: int | None = None) -> None:
        self._team = team
        self._batch_size = batch_size
        self._loaded: dict[ModelChoice, FaceModel] = {}

    def open(self, choice: ModelChoice) -> FaceModel:
        """Return a model, which is loaded only the first time."""
        if choice not in self._loaded:
            on_own_device = choice._replace(device=self._team.device(choice.device))
            self._loaded[choice] = FaceModel.load(*on_own_device, batch_size=self._batch_size)
        return self._loaded[choice]

    def embed(
        self, model: FaceModel, benchmark: Benchmark, crops: Crops | None = None
    ) -> tuple[Embeddings, np.ndarray]:
        """Return the embeddings of a benchmark's faces, and each crop's position in `STATUSES`.

        In a team, the model must come from `open`, and the other processes must `serve` `embed_share`.
        """
        if self._team.size == 1 or not benchmark.faces:
            crops = crops or crops_of(benchmark, model)
            return model.snapshot().cached(crops), crops.statuses

        choice = next(choice for choice, loaded in self._loaded.items() if loaded is model)
        # With shares of whole blocks, every face is in the same batch as it would be on one process.
        block_size = model.snapshot().network.block_size
        share_size = block_size * math.ceil(len(benchmark.faces) / block_size / self._team.size)
        shares = ((choice, faces) for faces in in_blocks(benchmark.faces, share_size))
        parts, own_statuses, flags = zip(*self._team.map(self.embed_share, shares), strict=True)

        crop = model.card.model.crop
        several = np.flatnonzero(np.concatenate(flags))
        if len(several):
            report_several_faces(len(several), benchmark.faces[several[0]].place, crop.face)
        statuses = np.concatenate(own_statuses)
        _refuse_unreadable(benchmark, statuses, crop)
        return Embeddings.join(parts), statuses

    def embed_share(self, share: tuple[ModelChoice, list[Face]]) -> tuple[Embeddings, np.ndarray, np.ndarray]:
        """Do what `embed` does for some faces. Also return whether each image had several faces."""
        choice, faces = share
        model = self.open(choice)
        crops = CachedCrops(faces, model.card.model.crop, str(model.device), reports_several_faces=False)
        return model.snapshot().cached(crops), crops.statuses, crops.has_several_faces


def crops_of(benchmark: Benchmark, model: FaceModel) -> CachedCrops:
    """Crop every face. A benchmark drops no face, so an image that cannot be read is an error."""
    settings = model.card.model.crop
    crops = CachedCrops(benchmark.faces, settings, str(model.device))
    _refuse_unreadable(benchmark, crops.statuses, settings)
    return crops


def _refuse_unreadable(benchmark: Benchmark, statuses: np.ndarray, settings: CropSettings) -> None:
    """Raise an `InputError` if the status of any of the benchmark's crops says that it could not be read."""
    unreadable = np.flatnonzero(statuses == STATUSES.index(Status.UNREADABLE))
    if len(unreadable):
        face = benchmark.faces[unreadable[0]]
        problem = next(Aligner(settings, "cpu").crops([face])).problem
        where = face.source if isinstance(face.source, Path) else f"{benchmark.title}, image {face.name}"
        raise InputError(
            f"{where}: {problem} ({len(unreadable)} of {len(benchmark.faces)} images cannot be read)"
        )
