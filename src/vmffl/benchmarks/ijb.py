"""IJB-B and IJB-C as InsightFace packages them: loose crops, five landmarks for each, and `meta/`."""

from pathlib import Path

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Numbering, Pairs, Search, require_both_classes
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.files.lists import read_integers, read_rows

_UNKNOWN_SUBJECT = -1


def read_ijbb(location: Location) -> Benchmark:
    """Read IJB-B as InsightFace distributes it: 1:1 verification and 1:N identification of templates.

    The lists and landmarks are in `meta/`, and the images are in `loose_crop/`. The default pooling is
    `media`.

    Args:
        location: `subset` is `verification` or `identification`. The default is both, or only verification if
            `ijbb_1N_probe_mixed.csv` is missing.

    Returns:
        A benchmark with one trial for verification and two searches, one per gallery, for identification.

    Raises:
        InputError: A list is missing or malformed.
    """
    return _read(location, "ijbb", "IJB-B", galleries=("S1", "S2"))


def read_ijbc(location: Location) -> Benchmark:
    """Read IJB-C as InsightFace distributes it: 1:1 verification and 1:N identification of templates.

    The lists and landmarks are in `meta/`, and the images are in `loose_crop/`. The default pooling is
    `media`.

    Args:
        location: `subset` is `verification` or `identification`. The default is both, or only verification if
            `ijbc_1N_probe_mixed.csv` is missing.

    Returns:
        A benchmark with one trial for verification and two searches, one per gallery, for identification.

    Raises:
        InputError: A list is missing or malformed.
    """
    return _read(location, "ijbc", "IJB-C", galleries=("G1", "G2"))


class _Templates:
    """The templates of the membership list, numbered in the order of their ids.

    `owners`, `members`, `media` and `subjects` are as in `Benchmark`.
    """

    def __init__(self, path: Path) -> None:
        self._list_name = path.name
        self.face_names: Numbering[str] = Numbering()
        listed = read_rows(path, _parse_membership, "'image template media'")
        rows = np.array([(self.face_names[name], template, media) for name, template, media in listed])
        self.members, template_ids, self.media = rows.T
        self._ids, self.owners = np.unique(template_ids, return_inverse=True)
        self.subjects = np.full(len(self._ids), _UNKNOWN_SUBJECT)  # Only the 1:N lists give subjects.

    def read_pairs(self, path: Path) -> Pairs:
        """Read the comparisons of the 1:1 protocol."""
        left_ids, right_ids, labels = read_integers(path, 3, "'template template same'").T
        if labels.min() < 0 or labels.max() > 1:
            raise InputError(f"{path}: the third column must be 1 or 0")
        pairs = Pairs(self._numbers(left_ids, path), self._numbers(right_ids, path), labels == 1)
        return require_both_classes(pairs, str(path))

    def read_search_list(self, path: Path) -> np.ndarray:
        """Return the templates of a gallery or of the probes, and record their subjects."""
        subject_of_id = dict(read_rows(path, _parse_subject, "'template,subject'"))
        templates = self._numbers(np.array(list(subject_of_id)), path)
        self.subjects[templates] = np.array(list(subject_of_id.values()))
        return templates

    def _numbers(self, ids: np.ndarray, path: Path) -> np.ndarray:
        numbers = np.searchsorted(self._ids, ids).clip(max=len(self._ids) - 1).astype(np.int32)
        is_missing = self._ids[numbers] != ids
        if is_missing.any():
            raise InputError(f"{path}: template {ids[is_missing][0]} is not in {self._list_name}")
        return numbers


def _read(location: Location, prefix: str, title: str, galleries: tuple[str, ...]) -> Benchmark:
    list_folders = ("", "meta/", f"{prefix.upper()}/meta/")
    membership_list = location.need(*(f"{folder}{prefix}_face_tid_mid.txt" for folder in list_folders))
    meta = membership_list.parent
    pair_lists = [] if location.subset == "identification" else [meta / f"{prefix}_template_pair_label.txt"]
    probe_list = meta / f"{prefix}_1N_probe_mixed.csv"
    search_lists = []
    if location.subset == "identification" or (location.subset is None and probe_list.exists()):
        search_lists = [probe_list, *(meta / f"{prefix}_1N_gallery_{name}.csv" for name in galleries)]
    location.check_used([*pair_lists, *search_lists, membership_list])

    templates = _Templates(membership_list)
    trials = [templates.read_pairs(path) for path in pair_lists]
    sides = [templates.read_search_list(path) for path in search_lists]
    searches = [Search(gallery, probes=sides[0]) for gallery in sides[1:]]

    landmarks: dict[str, np.ndarray] = {}
    if not location.names:  # With an embeddings file, nothing is cropped.
        landmark_list = meta / f"{prefix}_name_5pts_score.txt"
        landmarks = dict(read_rows(landmark_list, _parse_landmarks, "'image x1 y1 … x5 y5 score'"))
    faces = [Face(name, landmarks=landmarks.get(name)) for name in templates.face_names]
    return Benchmark(
        title,
        faces,
        location.image_root(faces[0].name, "loose_crop", f"{prefix.upper()}/loose_crop"),
        owners=templates.owners,
        members=templates.members,
        media=templates.media,
        subjects=templates.subjects,
        trials=trials,
        searches=searches,
        operating_far=0.0001,
        known_by=("tar@0.0001", "tar@0.00001", "rank1", "rank5"),
        pools_by_media=True,
    )


def _parse_membership(cells: list[str]) -> tuple[str, int, int]:
    name, template, media = cells
    return name, int(template), int(media)


def _parse_landmarks(cells: list[str]) -> tuple[str, np.ndarray]:
    name, *numbers = cells
    return name, np.array(numbers[:10], np.float32).reshape(5, 2)


def _parse_subject(cells: list[str]) -> tuple[int, int]:
    template, subject = cells[:2]
    return int(template), int(subject)
