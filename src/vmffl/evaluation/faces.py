"""Getting a benchmark's faces: their files and crops, or their rows in an embeddings file."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vmffl.align import Aligner, CropSettings, Face, Status, refuse_aligned_crops
from vmffl.benchmarks import READERS, Benchmark, Location
from vmffl.data.crops import STATUSES, CachedCrops
from vmffl.data.sources import file_face
from vmffl.embeddings import Embeddings
from vmffl.errors import InputError
from vmffl.evaluation.config import BenchmarkSettings
from vmffl.images.folders import Locator, loose
from vmffl.images.people import shared_people
from vmffl.lists import find_list
from vmffl.model import FaceModel


def open_benchmark(
    settings: BenchmarkSettings,
    names: Sequence[str] | None = None,
    *,
    people: Sequence[str] | None = None,
    crop: CropSettings | None = None,
) -> Benchmark:
    """Read its lists and, unless the `names` of an embeddings file stand in, find every picture."""
    root, protocol = settings.root, settings.protocol and settings.protocol.expanduser()
    if protocol and root:
        protocol = find_list([str(protocol)], [Path(), root, root.parent]) or protocol
    location = Location(root, protocol, settings.subset, settings.frames, names, people)
    benchmark = READERS.create(settings.benchmark, location, **settings.options())
    if not isinstance(benchmark, Benchmark):
        raise InputError(
            f"the benchmark '{settings.benchmark}' gave a {type(benchmark).__name__}, not a Benchmark"
        )
    if names is not None or not benchmark.faces:
        return benchmark
    faces = locate(benchmark, range(len(benchmark.faces)), settings.aligned)
    missing = [index for index, face in enumerate(faces) if face.source is None]
    if missing:
        others = f" (nor {len(missing) - 1} more of {len(faces)} pictures)" if len(missing) > 1 else ""
        raise InputError(f"{(benchmark.root or Path()) / _file(benchmark, missing[0])}: no such file{others}")
    if settings.aligned is None:
        refuse_aligned_crops(faces, crop)
    return replace(benchmark, faces=faces)


def _file(benchmark: Benchmark, index: int) -> str:
    return benchmark.files[index] if benchmark.files else benchmark.faces[index].name


def locate(benchmark: Benchmark, indices: Sequence[int], aligned: bool | None) -> list[Face]:
    """These faces, with their files where those exist."""
    locator = Locator(benchmark.root) if benchmark.root else None
    faces = []
    for index in indices:
        face = benchmark.faces[index]
        if locator and face.source is None and (path := locator.find(_file(benchmark, index))):
            face = file_face(face.name, path, aligned, face.person) if aligned else replace(face, source=path)
        faces.append(face)
    return faces


def crops_of(benchmark: Benchmark, model: FaceModel) -> CachedCrops:
    """No face is dropped, so a picture that cannot be read is an error."""
    settings = model.card.model.crop
    crops = CachedCrops(benchmark.faces, settings, str(model.device))
    unreadable = np.flatnonzero(crops.statuses == STATUSES.index(Status.UNREADABLE))
    if len(unreadable):
        face = benchmark.faces[unreadable[0]]
        problem = next(Aligner(settings, "cpu").crops([face])).problem
        where = face.source if isinstance(face.source, Path) else f"{benchmark.title}, picture {face.name}"
        raise InputError(
            f"{where}: {problem} ({len(unreadable)} of {len(benchmark.faces)} pictures cannot be read)"
        )
    return crops


def overlap_note(
    model: FaceModel, benchmark: Benchmark, effect: str = "its figures are too good"
) -> str | None:
    shared = shared_people(model.trained_on, benchmark.people)
    if not shared:
        return None
    return (
        f"Training and {benchmark.title} share {len(shared):,} of its {len(benchmark.people):,} people, "
        f"such as {shared[0]}: {effect} for people that the model has not seen."
    )


def rows_for(benchmark: Benchmark, stored: Embeddings, origin: object) -> Embeddings:
    """The benchmark's faces, in its order. Names may differ by extension, case and one leading folder."""
    exact: dict[str, int] = {}
    for row, name in enumerate(stored.names):
        earlier = exact.setdefault(name, row)
        if earlier != row and (stored.embeddings[earlier] != stored.embeddings[row]).any():
            raise InputError(f"{origin}: '{name}' has two different embeddings")
    wanted = [(face.name, _file(benchmark, index)) for index, face in enumerate(benchmark.faces)]
    rows = np.array([exact.get(name, exact.get(file, -1)) for name, file in wanted])
    if rows.min() < 0:
        _match_loosely(rows, wanted, exact)
    if rows.min() < 0:
        raise InputError(
            f"{origin}: has no embedding for {wanted[rows.argmin()][1]} ({(rows < 0).sum():,} of "
            f"{len(rows):,} are missing); its names look like {stored.names[0]}"
        )
    return stored.take(rows)


def in_order_of(first: Benchmark, other: Benchmark, labels: str) -> tuple[Benchmark, np.ndarray]:
    """Another model's copy of a benchmark in the first's order, and the rows that its faces had."""
    if first.folds or not all(face.person for face in first.faces):  # a list fixes the pairs and their order
        return other, np.arange(len(other.faces))
    ours, theirs = (
        [f"{face.person}/{loose(f'/{face.name}'.split(f'/{face.person}/', 1)[-1])}" for face in b.faces]
        for b in (first, other)
    )
    if sorted(ours) != sorted(theirs):
        example = min(set(ours) ^ set(theirs), default=ours[0])
        raise InputError(
            f"{labels} cover different faces, {len(ours):,} and {len(theirs):,}: only one has {example}"
        )
    rows = np.empty(len(ours), int)
    rows[np.argsort(ours, kind="stable")] = np.argsort(theirs, kind="stable")
    return replace(first, faces=[other.faces[row] for row in rows], root=other.root), rows


def _match_loosely(rows: np.ndarray, wanted: list[tuple[str, str]], exact: dict[str, int]) -> None:
    similar = defaultdict(list)
    for name, row in exact.items():
        similar[loose(name)].append(row)
    missing = np.flatnonzero(rows < 0)
    tails = [f"/{loose(spelling)}" for spelling in wanted[missing[0]]]
    prefixes = [name[: 1 - len(tail)] for tail in tails for name in similar if f"/{name}".endswith(tail)]
    prefix = min(prefixes, key=len, default="")
    for index in missing:
        for spelling in wanted[index]:
            if len(matches := similar.get(prefix + loose(spelling), [])) == 1:
                rows[index] = matches[0]
                break
