"""IJB-A (Klare et al., 2015): 1:1 verification and 1:N identification, over ten splits of templates."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Numbering, Pairs, Search, require_both_classes
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError, setting
from vmffl.files.lists import read_rows


class _Row(NamedTuple):
    """A line of a metadata file."""

    template_id: int
    subject: int
    name: str
    geometry: list[float]  # The box, and up to three landmarks.
    media_id: str


class _Templates:
    """The templates of all the metadata files. A template's ID is valid only within its own file.

    `faces`, `owners`, `members`, `media` and `subjects` are as in `Benchmark`.
    """

    def __init__(self) -> None:
        self.faces: list[Face] = []
        self.owners: list[int] = []
        self.members: list[int] = []
        self.media: list[int] = []
        self.subjects: list[int] = []
        self._face_numbers: dict[str, int] = {}

    def read(self, path: Path) -> dict[int, int]:
        """Add a file's templates, and return their numbers by their ids in that file."""
        numbers: dict[int, int] = {}
        media: Numbering[str] = Numbering()
        for row in read_rows(path, _parse_metadata, "IJB-A's metadata columns"):
            if row.template_id not in numbers:
                numbers[row.template_id] = len(self.subjects)
                self.subjects.append(row.subject)
            self.owners.append(numbers[row.template_id])
            if row.name not in self._face_numbers:
                self._face_numbers[row.name] = len(self.faces)
                self.faces.append(_face(row))
            self.members.append(self._face_numbers[row.name])
            self.media.append(media[row.media_id])
        return numbers


def _parse_metadata(cells: list[str]) -> _Row:
    template, subject, file, media_id, sighting, _frame, *geometry = cells
    box = [float(geometry[column]) for column in range(4)]
    landmarks = [float(cell) if cell else np.nan for cell in geometry[4:10]]
    # A file can show several subjects, so a face is one sighting in a file.
    return _Row(int(template), int(subject), f"{file}#{sighting}", box + landmarks, media_id)


def _face(row: _Row) -> Face:
    x, y, width, height, *given = row.geometry
    # The subject's right eye, left eye and nose are the first three of the five points.
    coordinates = np.full(10, np.nan)
    coordinates[: len(given)] = given
    return Face(row.name, box=(x, y, x + width, y + height), landmarks=coordinates.reshape(5, 2))


def read(location: Location) -> Benchmark:
    """Read IJB-A: 1:1 verification and 1:N identification of templates, in ten splits.

    The lists are in `IJB-A_11_sets/` and `IJB-A_1N_sets/`, and the images are in `img/` and `frame/`. The
    results are means over the splits.

    Args:
        location: `subset` is `verification` or `identification`. The default is both, or the one whose lists
            are found.

    Returns:
        A benchmark with one trial per verification split and one search per identification split.

    Raises:
        InputError: A list is missing or malformed.
    """
    verification = [] if location.subset == "identification" else _split_folders(location, "IJB-A_11_sets")
    identification = [] if location.subset == "verification" else _split_folders(location, "IJB-A_1N_sets")
    if not verification and not identification:
        raise InputError(
            "found no splits of IJB-A_11_sets or IJB-A_1N_sets in or next to "
            f"{location.protocol or location.root}. Give the folder that contains them "
            f"with {setting('protocol')}."
        )
    location.check_used(folder.parent for folder in verification + identification)
    templates = _Templates()
    trials = [_read_trial(templates, folder) for folder in verification]
    searches = [_read_search(templates, folder) for folder in identification]
    files = [face.name.rpartition("#")[0] for face in templates.faces]
    return Benchmark(
        "IJB-A",
        templates.faces,
        location.image_root(files[0], "images", "IJB-A/images"),
        files=files,
        owners=np.array(templates.owners),
        members=np.array(templates.members),
        media=np.array(templates.media),
        subjects=np.array(templates.subjects),
        trials=trials,
        searches=searches,
        operating_far=0.01,
        known_by=("tar@0.01", "tar@0.001", "rank1", "rank5"),
        paper={"tar@0.01": 0.897, "tar@0.001": 0.850},
    )


def _split_folders(location: Location, sets: str) -> list[Path]:
    """Return the folders split1, split2 and so on, in numerical order."""
    parent = location.find(sets, f"IJB-A/{sets}")
    if parent is None:
        return []
    return sorted(parent.glob("split[0-9]*"), key=lambda folder: _split_number(folder).zfill(3))


def _split_number(folder: Path) -> str:
    return folder.name.removeprefix("split")


def _read_trial(templates: _Templates, folder: Path) -> Pairs:
    split = _split_number(folder)
    numbers = templates.read(folder / f"verify_metadata_{split}.csv")
    path = folder / f"verify_comparisons_{split}.csv"

    def parse(cells: list[str]) -> tuple[int, int]:
        first_id, second_id = map(int, cells)
        return numbers[first_id], numbers[second_id]

    left, right = np.array(list(read_rows(path, parse, "two templates of the metadata file"))).T
    subjects = np.array(templates.subjects)
    return require_both_classes(Pairs(left, right, subjects[left] == subjects[right]), str(path))


def _read_search(templates: _Templates, folder: Path) -> Search:
    split = _split_number(folder)
    gallery = templates.read(folder / f"search_gallery_{split}.csv")
    probes = templates.read(folder / f"search_probe_{split}.csv")
    return Search(np.array(list(gallery.values())), np.array(list(probes.values())))
