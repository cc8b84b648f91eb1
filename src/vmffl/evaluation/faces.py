"""Opening a benchmark, and finding and cropping its images."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vmffl.align import Aligner, CropSettings, Face, Status, refuse_aligned_crops
from vmffl.benchmarks import READERS, Benchmark, Location
from vmffl.data.crops import STATUSES, CachedCrops
from vmffl.data.sources import file_face
from vmffl.errors import InputError
from vmffl.evaluation.catalogue import check_own_metrics
from vmffl.evaluation.config import BenchmarkSettings
from vmffl.images.folders import Locator
from vmffl.images.people import shared_people
from vmffl.lists import find_list
from vmffl.model import FaceModel


def open_benchmark(
    settings: BenchmarkSettings,
    names: Sequence[str] | None = None,
    *,
    people: Sequence[str] | None = None,
    crop: CropSettings | None = None,
    has_flags: bool = True,
) -> Benchmark:
    """Read a benchmark's list files, and find all of its images.

    Args:
        settings: The benchmark and the location of its files.
        names: The names of the faces in an embeddings file. If they are given, no images are needed.
        people: The identity of each of those names. With None, identities are taken from the folders in the
            names.
        crop: The model's crop settings. If they resize whole images, the images are not checked for the size
            of aligned crops. With None, they are checked.
        has_flags: Whether error messages name flags, such as `--root`, instead of config keys.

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
    protocol = _find_protocol(settings)
    location = Location(settings.root, protocol, settings.subset, settings.frames, names, people, has_flags)
    benchmark = READERS.create(settings.benchmark, location, **settings.options())
    if not isinstance(benchmark, Benchmark):
        raise InputError(
            f"the benchmark '{settings.benchmark}' returned a {type(benchmark).__name__}, not a Benchmark"
        )
    check_own_metrics(benchmark)
    if names is not None or not benchmark.faces:
        return benchmark
    faces = locate(benchmark, range(len(benchmark.faces)), settings.aligned)
    _require_all_files(benchmark, faces)
    if settings.aligned is None:
        refuse_aligned_crops(faces, crop)
    return replace(benchmark, faces=faces)


def file_of(benchmark: Benchmark, index: int) -> str:
    """Return the path of a face's file under the benchmark's root."""
    return benchmark.files[index] if benchmark.files else benchmark.faces[index].name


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


def crops_of(benchmark: Benchmark, model: FaceModel) -> CachedCrops:
    """Crop every face. A benchmark drops no face, so an image that cannot be read is an error."""
    settings = model.card.model.crop
    crops = CachedCrops(benchmark.faces, settings, str(model.device))
    refuse_unreadable(benchmark, crops.statuses, settings)
    return crops


def refuse_unreadable(benchmark: Benchmark, statuses: np.ndarray, settings: CropSettings) -> None:
    """Raise an `InputError` if the status of any of the benchmark's crops says that it could not be read."""
    unreadable = np.flatnonzero(statuses == STATUSES.index(Status.UNREADABLE))
    if len(unreadable):
        face = benchmark.faces[unreadable[0]]
        problem = next(Aligner(settings, "cpu").crops([face])).problem
        where = face.source if isinstance(face.source, Path) else f"{benchmark.title}, image {face.name}"
        raise InputError(
            f"{where}: {problem} ({len(unreadable)} of {len(benchmark.faces)} images cannot be read)"
        )


def overlap_note(model: FaceModel, benchmark: Benchmark) -> str | None:
    """Return a warning if the model was trained on some of the benchmark's identities."""
    shared = shared_people(model.trained_on, benchmark.people)
    if not shared:
        return None
    return (
        f"The training data includes {len(shared):,} of the {len(benchmark.people):,} identities of "
        f"{benchmark.title}, such as {shared[0]}. The results overestimate the accuracy on unseen identities."
    )


def _find_protocol(settings: BenchmarkSettings) -> Path | None:
    """Look for a relative path in the current folder, in the root, and in the root's parent."""
    if settings.protocol is None:
        return None
    protocol = settings.protocol.expanduser()
    if settings.root is None:
        return protocol
    return find_list([str(protocol)], [Path(), settings.root, settings.root.parent]) or protocol


def _require_all_files(benchmark: Benchmark, faces: Sequence[Face]) -> None:
    missing = [index for index, face in enumerate(faces) if face.source is None]
    if missing:
        path = (benchmark.root or Path()) / file_of(benchmark, missing[0])
        others = f" ({len(missing)} of {len(faces)} images are missing)" if len(missing) > 1 else ""
        raise InputError(f"{path}: no such file{others}")
