"""Error rates by the user's own groups, at one shared threshold."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vmffl.benchmarks import AllPairs, Benchmark, Pairs
from vmffl.errors import InputError
from vmffl.evaluation.comparisons import Scorer
from vmffl.evaluation.figures import GroupFigures, Rate
from vmffl.evaluation.intervals import Bootstrap, Errors, people_of_templates
from vmffl.images.folders import is_image_name, loose
from vmffl.images.people import person_key
from vmffl.lists import cells, from_cell, read_lines
from vmffl.metrics.bootstrap import rate_interval

FEWEST_PEOPLE, FEWEST_PAIRS = 30, 100


def read_groups(path: Path, benchmark: Benchmark) -> tuple[np.ndarray, list[str]]:
    """Each template's group, "" if it has none; and notes.

    A line is a person or a picture, and then a group.
    """
    if not (benchmark.folds or benchmark.trials):
        raise InputError(f"{benchmark.title}: groups need verification pairs, and this has none")
    pictures = [loose(benchmark.faces[face].name) for face in benchmark.first_faces()]
    people = [person_key(person) for person in people_of_templates(benchmark)]
    # A picture may be named with more or fewer of its folders, as long as that leaves one.
    tails = Counter(tail for picture in set(pictures) for tail in _tails(picture))
    known = {*people, *(tail for tail, count in tails.items() if count == 1)} - {""}
    given: dict[str, str] = {}
    spellings: dict[str, str] = {}
    unmatched = []
    for number, line in read_lines(path):
        row = [from_cell(cell) for cell in cells(line[:10_000]) if cell]
        keys = [
            [person_key(cell), *(_tails(loose(cell)) if is_image_name(cell) else [loose(cell)])]
            for cell in row
        ]
        found = next(((place, key) for place, own in enumerate(keys) for key in own if key in known), None)
        if found is None:
            unmatched += [line] if given else []  # before the first match it is a heading
            continue
        if len(row) != 2:
            raise InputError(f"{path}, line {number}: expected a name and one group, found {line!r:.120}")
        group = spellings.setdefault(row[1 - found[0]].casefold(), row[1 - found[0]])
        if given.setdefault(found[1], group) != group:
            raise InputError(f"{path}, line {number}: {row[found[0]]} is in '{given[found[1]]}' already")
    if not given:
        raise InputError(
            f"{path}: names nobody in {benchmark.title}, whose pictures are named like "
            f"{benchmark.faces[0].name}"
        )
    groups = np.array(
        [
            next((given[key] for key in (*_tails(picture), person) if key in given), "")
            for picture, person in zip(pictures, people, strict=True)
        ]
    )
    notes = [
        f"{len(unmatched):,} lines of {path.name} match nobody here, such as {line!r:.60}."
        for line in unmatched[:1]
    ]
    notes += (
        [f"{(groups == '').sum():,} of {len(groups):,} faces have no group."] if (groups == "").any() else []
    )
    return groups, notes


def _tails(name: str) -> Iterator[str]:
    parts = name.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


def group_figures(
    scorer: Scorer, bootstrap: Bootstrap, groups: np.ndarray, threshold: float
) -> dict[str, GroupFigures]:
    """Over the pairs whose faces are both of a group: all that are listed, or BLUFR's first trial."""
    parts = [*scorer.benchmark.folds, *scorer.benchmark.trials]
    listed = [part for part in parts if isinstance(part, Pairs)]
    trial, figures = Pairs.join(listed) if listed else parts[0], {}
    margins = scorer.pairs(trial) - threshold if isinstance(trial, Pairs) else None
    for group in sorted(set(groups.tolist()) - {""}):
        is_in = groups == group
        if isinstance(trial, Pairs) and margins is not None:
            kept = is_in[trial.left] & is_in[trial.right]
            members = np.concatenate([trial.left[kept], trial.right[kept]])
            accepts, rejects = bootstrap.at_thresholds(trial.where(kept), margins[kept])
        else:
            assert isinstance(trial, AllPairs)
            members = trial.templates[is_in[trial.templates]]
            accepts, rejects = _among(scorer, bootstrap, members, threshold)
        people = len(np.unique(bootstrap.people[members]))
        is_small = people < FEWEST_PEOPLE or min(accepts.pairs, rejects.pairs) < FEWEST_PAIRS
        figures[group] = GroupFigures(
            people=people, false_match=_rate(accepts), false_non_match=_rate(rejects), too_small=is_small
        )
    return figures


def _among(
    scorer: Scorer, bootstrap: Bootstrap, members: np.ndarray, threshold: float
) -> tuple[Errors, Errors]:
    people = bootstrap.people[members]
    if len(np.unique(people)) > 1:
        errors = bootstrap.of_trial(
            scorer, AllPairs(members), scorer.trial(AllPairs(members)), [], threshold
        )[1]
        assert errors is not None
        return errors
    left, right = (members[side] for side in np.triu_indices(len(members), 1))
    pairs = Pairs(left, right, np.ones(len(left), bool))
    return bootstrap.at_thresholds(pairs, scorer.pairs(pairs) - threshold)


def _rate(errors: Errors) -> Rate:
    low, high = rate_interval(errors.rates, errors.count, errors.pairs) or (None, None)
    rate = errors.count / errors.pairs if errors.pairs else None
    return Rate(rate=rate, low=low, high=high, errors=errors.count, pairs=errors.pairs)
