"""IJB-B and IJB-C as InsightFace packages them: loose crops, five landmarks each, and `meta/`."""

from pathlib import Path

import numpy as np

from vmffl.align import Face
from vmffl.benchmarks.description import Benchmark, Numbering, Pairs, Search, require_both_classes
from vmffl.benchmarks.location import Location
from vmffl.errors import InputError
from vmffl.lists import cells, fields, read_integers, read_rows


def read_ijbb(location: Location) -> Benchmark:
    return _read(location, "ijbb", "IJB-B", ("S1", "S2"))


def read_ijbc(location: Location) -> Benchmark:
    return _read(location, "ijbc", "IJB-C", ("G1", "G2"))


def _parse_membership(line: str) -> tuple[str, int, int]:
    name, template, media = fields(line)
    return name, int(template), int(media)


def _parse_landmarks(line: str) -> tuple[str, np.ndarray]:
    name, *numbers = fields(line)
    return name, np.array(numbers[:10], np.float32).reshape(5, 2)


def _parse_subject(line: str) -> tuple[int, int]:
    template, subject = cells(line)[:2]
    return int(template), int(subject)


def _read(location: Location, prefix: str, title: str, galleries: tuple[str, ...]) -> Benchmark:
    listed = location.need(
        *(f"{top}{prefix}_face_tid_mid.txt" for top in ("", "meta/", f"{prefix.upper()}/meta/"))
    )
    meta = listed.parent
    names: Numbering[str] = Numbering()
    rows = read_rows(listed, _parse_membership, "'image template media'")
    members, template_ids, media = np.array(
        [(names[name], template, medium) for name, template, medium in rows]
    ).T
    known, owners = np.unique(template_ids, return_inverse=True)

    def numbered(ids: np.ndarray, path: Path) -> np.ndarray:
        places = np.searchsorted(known, ids).clip(max=len(known) - 1).astype(np.int32)
        if (missing := known[places] != ids).any():
            raise InputError(f"{path}: template {ids[missing][0]} is not in {listed.name}")
        return places

    trials = []
    if location.subset != "identification":
        path = meta / f"{prefix}_template_pair_label.txt"
        left, right, label = read_integers(path, 3, "'template template same'").T
        if label.min() < 0 or label.max() > 1:
            raise InputError(f"{path}: the third column must be 1 or 0")
        trials = [
            require_both_classes(Pairs(numbered(left, path), numbered(right, path), label == 1), str(path))
        ]

    subjects, searches = np.full(len(known), -1), []

    def read_side(name: str) -> np.ndarray:
        path = meta / f"{prefix}_1N_{name}.csv"
        ids, people = np.array(list(dict(read_rows(path, _parse_subject, "'template,subject'")).items())).T
        subjects[templates := numbered(ids, path)] = people
        return templates

    has_search = location.subset is None and (meta / f"{prefix}_1N_probe_mixed.csv").exists()
    if has_search or location.subset == "identification":
        probes = read_side("probe_mixed")
        searches = [Search(read_side(f"gallery_{name}"), probes) for name in galleries]

    points = meta / f"{prefix}_name_5pts_score.txt"
    landmarks = (
        {} if location.names else dict(read_rows(points, _parse_landmarks, "'image x1 y1 … x5 y5 score'"))
    )
    return Benchmark(
        title,
        [Face(name, landmarks=landmarks.get(name)) for name in names],
        location.image_root(next(iter(names)), "loose_crop", f"{prefix.upper()}/loose_crop"),
        owners=owners,
        members=members,
        media=media,
        subjects=subjects,
        trials=trials,
        searches=searches,
        operating_far=0.0001,
        known_by=("tar@0.0001", "tar@0.00001", "rank1", "rank5"),
        pools_by_media=True,
    )
