"""Error rates within and between the user's groups, at one shared threshold."""

from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vmffl.benchmarks import AllPairs, Benchmark, Pairs
from vmffl.benchmarks.description import sample_trial, whole_trial
from vmffl.errors import InputError, setting
from vmffl.evaluation.intervals import Bootstrap, ErrorCount, Errors, identities_of_templates
from vmffl.evaluation.result import ErrorRate, Evidence, Figures, GroupFigures, Measurement
from vmffl.evaluation.scorer import Scorer
from vmffl.files.cells import is_missing_value, label_key
from vmffl.files.lists import Table, read_table
from vmffl.images.identities import IdentityIndex, person_key
from vmffl.images.names import NameIndex, is_image_name, without_shared_folders
from vmffl.metrics import cllr
from vmffl.metrics.bootstrap import rate_interval

NO_GROUP = ""
# A group with fewer identities, or fewer pairs of either kind, is marked as too small to judge.
_FEWEST_IDENTITIES = 30
_FEWEST_PAIRS = 100
_MOST_GROUPS_TO_CROSS = 20  # The table between groups grows with the square of their number.


@dataclass(frozen=True)
class Groups:
    """Each template's group, and notes on what the file left out."""

    of_templates: np.ndarray
    notes: list[str]


def measure_groups(
    scorer: Scorer, bootstrap: Bootstrap, groups: Groups | None, threshold: float, evidence: Evidence | None
) -> Measurement:
    """Measure each group's error rates in `whole_trial` and its Cllr, and the rates between the groups.

    With None, the groups are those of the benchmark's folds, between which there are no pairs.
    """
    of_templates = _groups_of_folds(scorer.benchmark) if groups is None else groups.of_templates
    members = {name: of_templates == name for name in sorted(set(of_templates.tolist()) - {NO_GROUP})}
    figures = {}
    for name, is_member in members.items():
        figures[name] = _within_group(scorer, bootstrap, is_member, threshold)
        if evidence is not None:
            figures[name]["cllr"] = _cllr_within(evidence, is_member)

    notes = [] if groups is None else list(groups.notes)
    if groups is not None and len(members) > _MOST_GROUPS_TO_CROSS:
        notes.append(
            "False match rates between groups are omitted, because there are more than "
            f"{_MOST_GROUPS_TO_CROSS} groups."
        )
    elif groups is not None and len(members) > 1:
        rates, notes_on_rates = _between_groups(scorer, bootstrap, members, threshold)
        notes += notes_on_rates
        for name in members:
            figures[name]["false_match_with"] = rates[name]
    return Measurement(notes=notes, figures=Figures(groups=figures))


def _groups_of_folds(benchmark: Benchmark) -> np.ndarray:
    of_templates = np.full(len(benchmark.first_faces()), NO_GROUP, object)
    for fold, group in zip(benchmark.folds, benchmark.fold_groups, strict=True):
        of_templates[fold.left] = group
        of_templates[fold.right] = group
    return of_templates


def _within_group(
    scorer: Scorer, bootstrap: Bootstrap, is_member: np.ndarray, threshold: float
) -> GroupFigures:
    """Count the errors among the pairs whose templates are both in a group."""
    trial = whole_trial(scorer.benchmark)
    if isinstance(trial, Pairs):
        pairs = trial.where(is_member[trial.left] & is_member[trial.right])
        members = np.concatenate([pairs.left, pairs.right])
        errors = bootstrap.errors_of_pairs(pairs, scorer.pairs(pairs) - threshold)
    else:
        members = trial.templates[is_member[trial.templates]]
        errors = _errors_of_all_pairs(scorer, bootstrap, members, threshold)
    identities = len(np.unique(bootstrap.identities[members]))
    pair_count = min(errors.false_accepts.pairs, errors.false_rejects.pairs)
    return GroupFigures(
        people=identities,
        false_match=_error_rate(errors.false_accepts),
        false_non_match=_error_rate(errors.false_rejects),
        too_small=identities < _FEWEST_IDENTITIES or pair_count < _FEWEST_PAIRS,
    )


def _errors_of_all_pairs(
    scorer: Scorer, bootstrap: Bootstrap, members: np.ndarray, threshold: float
) -> Errors:
    if len(np.unique(bootstrap.identities[members])) > 1:
        trial = AllPairs(members)
        return bootstrap.resample_trial(scorer, trial, scorer.trial(trial), [], threshold).errors()
    # One identity has no impostor pairs, and so no ROC.
    left, right = np.triu_indices(len(members), 1)
    pairs = Pairs(members[left], members[right], np.ones(len(left), bool))
    return bootstrap.errors_of_pairs(pairs, scorer.pairs(pairs) - threshold)


def _cllr_within(evidence: Evidence, is_member: np.ndarray) -> float | None:
    pairs = evidence.sample.pairs
    is_within = is_member[pairs.left] & is_member[pairs.right]
    same = pairs.same[is_within]
    has_both_kinds = same.any() and not same.all()
    return cllr(evidence.log10_lr[is_within], same) if has_both_kinds else None


def _between_groups(
    scorer: Scorer, bootstrap: Bootstrap, members: dict[str, np.ndarray], threshold: float
) -> tuple[dict[str, dict[str, ErrorRate]], list[str]]:
    """Return the false match rate of the pairs that have one template in each of two groups, and notes."""
    sample = sample_trial(scorer.benchmark, whole_trial(scorer.benchmark))
    impostors = sample.pairs.where(~sample.pairs.same)
    notes = []
    if len(impostors) < sample.impostor_count:
        notes.append(
            "False match rates between groups are estimated from a uniform sample of "
            f"{len(impostors):,} impostor pairs."
        )
    is_accepted = scorer.pairs(impostors) >= threshold
    touches = {name: flags[impostors.left] | flags[impostors.right] for name, flags in members.items()}
    rates: dict[str, dict[str, ErrorRate]] = {name: {} for name in members}
    for first, second in combinations(members, 2):
        rows = np.flatnonzero(touches[first] & touches[second])
        rate = _error_rate(bootstrap.false_accepts_of(impostors.where(rows), is_accepted[rows]))
        rates[first][second] = rates[second][first] = rate
    return rates, notes


def _error_rate(errors: ErrorCount) -> ErrorRate:
    low, high = rate_interval(errors.rates, errors.count, errors.pairs) or (None, None)
    rate = errors.count / errors.pairs if errors.pairs else None
    return ErrorRate(rate=rate, low=low, high=high, errors=errors.count, pairs=errors.pairs)


class _Member(NamedTuple):
    """What a line puts into a group. An identity and an image may have the same name, such as `7`."""

    name: str
    is_image: bool


class _Members:
    """The identities and the images of a benchmark's templates."""

    def __init__(self, benchmark: Benchmark) -> None:
        self._identities = [person_key(identity) for identity in identities_of_templates(benchmark)]
        self._images = without_shared_folders(
            [benchmark.faces[face].name for face in benchmark.first_faces()]
        )
        self._identity_index = IdentityIndex(self._identities)
        self._image_index = NameIndex(self._images)

    def find(self, cell: str, origin: str) -> _Member | None:
        """Return the identity that a cell names, or else the image."""
        if not cell:
            return None
        if identity := self._identity_index.key_of(cell, origin):
            return _Member(identity, is_image=False)
        # A cell without an extension that fits several images is probably not meant as an image.
        if not is_image_name(cell) and len(self._image_index.matches(cell, any_start=True)) != 1:
            return None
        image = self._image_index.find(cell, origin, any_start=True)
        return None if image is None else _Member(image, is_image=True)

    def knows(self, cell: str) -> bool:
        """Return whether a cell names any identity or image, even if it is ambiguous."""
        try:
            return self.find(cell, "") is not None
        except InputError:
            return True

    def groups_of_templates(self, groups: dict[_Member, str]) -> np.ndarray:
        """Return the group of each template's image, or else that of its identity."""
        of_templates = []
        for identity, image in zip(self._identities, self._images, strict=True):
            of_identity = groups.get(_Member(identity, is_image=False), NO_GROUP)
            of_templates.append(groups.get(_Member(image, is_image=True), of_identity))
        return np.array(of_templates)


def read_groups(path: Path, benchmark: Benchmark) -> Groups:
    """Read lines that each have an identity or an image, and its group."""
    if not (benchmark.folds or benchmark.trials):
        raise InputError(
            f"{benchmark.title}: {setting('groups')} needs verification pairs, but this benchmark has none"
        )
    members = _Members(benchmark)
    table = read_table(path, lambda cells: any(map(members.knows, cells)), ["name", "group"])
    # Numbered identities look like row numbers, so those are passed over only if enough columns remain.
    name_column = table.holding(members.knows, table.others() if len(table.others()) > 1 else ())
    rows = [(row, members.find(row.cell(name_column), table.origin(row))) for row in table.rows]
    if not any(member for _, member in rows):
        raise InputError(
            f"{path}: no line matches an identity or an image of {benchmark.title}. The benchmark's image "
            f"names look like {benchmark.faces[0].name}"
        )

    group_column = table.remaining(["group"], name_column)
    has_group_na = _has_group_na(table, group_column)
    groups: dict[_Member, str] = {}
    first_spellings: dict[str, str] = {}
    for row, member in rows:
        table.check_width(row)
        cell = row.cell(group_column)
        if member is None or (is_missing_value(cell) and not (cell == "NA" and has_group_na)):
            continue
        group = first_spellings.setdefault(label_key(cell).casefold(), cell)
        if groups.setdefault(member, group) != group:
            raise InputError(
                f"{table.origin(row)}: {row.cell(name_column)} is already in the group '{groups[member]}'. "
                "Give it only one group"
            )
    if not groups:
        raise InputError(f"{path}: no matching line has a group. Write a name and its group on each line")

    # A misspelt name at the top looks like a title. Only the first such line can be the header.
    unmatched = [row for row in table.titles if row.cell(name_column) and row.cell(group_column)]
    if unmatched and label_key(unmatched[0].cell(group_column)).casefold() not in first_spellings:
        del unmatched[0]
    unmatched += [row for row, member in rows if member is None]
    of_templates = members.groups_of_templates(groups)
    notes = []
    if unmatched:
        notes.append(
            f"{len(unmatched):,} lines of {path.name} match no identity or image of this benchmark, such as "
            f"{unmatched[0].text.strip()!r:.60}."
        )
    if ungrouped := (of_templates == NO_GROUP).sum():
        notes.append(f"{ungrouped:,} of {len(of_templates):,} faces have no group.")
    return Groups(of_templates, notes)


def _has_group_na(table: Table, column: int | None) -> bool:
    """NA may be North America, but it is R's missing value if the other groups are numbers or are quoted."""
    if any('"NA"' in row.text for row in table.sample):
        return True
    words = [row for row in table.sample if row.cell(column) != "NA" and not row.cell(column)[:1].isdigit()]
    return any(row.cell(column) and f'"{row.cell(column)}"' not in row.text for row in words)
