"""IJB-A (Klare et al., 2015): 1:1 and 1:N over ten splits of templates."""

from pathlib import Path

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Numbering, Pairs, Search, require_both_classes
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.lists import cells, fields, read_rows


class _Templates:
    """Gathers the metadata files. A template's number means something only within its own file."""

    def __init__(self) -> None:
        self.faces: dict[str, tuple[int, Face]] = {}
        self.rows: list[tuple[int, int, int]] = []  # template, face, media
        self.subjects: list[int] = []

    def read(self, path: Path) -> dict[int, int]:
        """Add a file's templates, and map its numbers for them to ours."""
        numbers: dict[int, int] = {}
        media: Numbering[str] = Numbering()
        for template, subject, face, medium in read_rows(path, self._parse, "IJB-A's metadata columns"):
            if template not in numbers:
                numbers[template] = len(self.subjects)
                self.subjects.append(subject)
            self.rows.append((numbers[template], face, media[medium]))
        return numbers

    def _parse(self, line: str) -> tuple[int, int, int, str]:
        template, subject, file, medium, sighting, _, *numbers = cells(line)
        name = f"{file}#{sighting}".replace("\\", "/")
        ids = int(template), int(subject)
        if name not in self.faces:
            x, y, width, height = map(float, numbers[:4])
            # The subject's right eye, left eye and nose: our first three points.
            points = np.full(10, np.nan)
            points[:6] = [float(value or "nan") for value in numbers[4:10]]
            face = Face(name, box=(x, y, x + width, y + height), landmarks=points.reshape(5, 2))
            self.faces[name] = len(self.faces), face
        return *ids, self.faces[name][0], medium


def _splits(location: Location, sets: str, subset: str) -> list[tuple[Path, str]]:
    if location.subset not in (None, subset):
        return []
    folder = location.find(sets, f"IJB-A/{sets}")
    splits = (
        [(path, path.name.removeprefix("split")) for path in folder.glob("split[0-9]*")] if folder else []
    )
    return sorted(splits, key=lambda split: split[1].zfill(3))


def read(location: Location) -> Benchmark:
    templates = _Templates()
    trials = [_read_trial(templates, *split) for split in _splits(location, "IJB-A_11_sets", "verification")]
    searches = [
        Search(
            *(
                np.array([*templates.read(folder / f"search_{side}_{n}.csv").values()])
                for side in ("gallery", "probe")
            )
        )
        for folder, n in _splits(location, "IJB-A_1N_sets", "identification")
    ]
    if not trials and not searches:
        raise InputError(
            f"found no splits of IJB-A_11_sets or IJB-A_1N_sets in or beside "
            f"{location.protocol or location.root}: name the folder that holds them with --protocol"
        )
    faces = [face for _, face in templates.faces.values()]
    files = [face.name.rpartition("#")[0] for face in faces]
    owners, members, media = np.array(templates.rows).T
    return Benchmark(
        "IJB-A",
        faces,
        location.image_root(files[0], "images", "IJB-A/images"),
        files,
        owners,
        members,
        media,
        np.array(templates.subjects),
        trials=trials,
        searches=searches,
        operating_far=0.01,
        known_by=("tar@0.01", "tar@0.001", "rank1", "rank5"),
        paper={"tar@0.01": 0.897, "tar@0.001": 0.850},
    )


def _read_trial(templates: _Templates, folder: Path, split: str) -> Pairs:
    numbers, path = (
        templates.read(folder / f"verify_metadata_{split}.csv"),
        folder / f"verify_comparisons_{split}.csv",
    )

    def parse(line: str) -> tuple[int, int]:
        one, other = map(int, fields(line))
        return numbers[one], numbers[other]

    left, right = np.array(list(read_rows(path, parse, "two templates of the metadata file"))).T
    subjects = np.array(templates.subjects)
    return require_both_classes(Pairs(left, right, subjects[left] == subjects[right]), str(path))
