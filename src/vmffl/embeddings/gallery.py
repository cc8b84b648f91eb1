"""Searching among known people, with a threshold that the gallery sets for itself."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from vmffl.devices import choose_device
from vmffl.embeddings.decisions import Identification, Match
from vmffl.embeddings.file import Embeddings, read_arrays, warn_of_zeros, write_embeddings
from vmffl.embeddings.index import Rows, index_of
from vmffl.embeddings.nearest import lengths, unit_rows
from vmffl.embeddings.scoring import Rule, Score
from vmffl.embeddings.templates import require_kappa
from vmffl.errors import InputError, suggestion
from vmffl.files import cache_folder, file_stamp, write_text

logger = logging.getLogger(__name__)
LARGE, USUAL_FPIR = 500, 0.01  # people, from which a gallery sets its own threshold unasked
_SAMPLE = 5000
_STALE_SHARE = 0.05  # of the faces, added or removed, past which the sample is taken again


@dataclass
class _Calibration:
    scores: list[float]  # the best that sampled faces get against other people, descending. They name nobody
    changes: int = 0  # faces added and removed since


def _are_worth_joining(last: list[np.ndarray]) -> bool:
    """Joining small pieces of like size keeps their number low, when people are added one by one."""
    return len(last) == 2 and len(last[0]) <= min(2 * len(last[1]), _SAMPLE) and len(last[1]) <= _SAMPLE


class Gallery:
    """People and their faces. Who each face is comes from `embeddings.people`, or else from its name.

    A small gallery needs a `threshold` or an `fpir` to decide; `FaceModel.identify` brings the model's.
    """

    def __init__(self, embeddings: Embeddings | None = None, device: str | torch.device = "auto") -> None:
        self._device = choose_device(device)
        self._parts: list[tuple[Embeddings, np.ndarray]] = []  # with each face's person; -1 once removed
        self._numbers: dict[str, int] = {}
        self._names: list[str] = []
        self._indices: dict[bool, list[Rows]] = {}  # by whether they are pooled by κ
        self._calibrations: dict[str, _Calibration] = {}
        self._memo: Path | None = None  # where the calibration of an unchanged file is kept
        if embeddings is not None:
            self.add(embeddings)

    @property
    def people(self) -> list[str]:
        return list(self._numbers)

    def __len__(self) -> int:
        """The number of people."""
        return len(self._numbers)

    def add(self, embeddings: Embeddings, person: str | None = None) -> None:
        """These faces, as `person`'s if that is given. Only the people who gain a face are pooled again."""
        if person is not None and not person:
            raise InputError("a person needs a name")
        if not len(embeddings):
            return
        self._check(embeddings)
        warn_of_zeros(embeddings.names, lengths(embeddings.embeddings))
        known = len(self._names)
        people = np.array(
            [self._number(name) for name in ([person] * len(embeddings) if person else embeddings.owners())]
        )
        earlier = self._faces_of(people) if (people < known).any() else []
        self._parts.append((embeddings, people))
        self._forget(people, len(people))
        faces = Embeddings.join([*(part for part, _ in earlier), embeddings]) if earlier else embeddings
        people = np.concatenate([*(owners for _, owners in earlier), people])
        self._indices.setdefault(False, [])
        for by_kappa, index in self._indices.items():
            index += index_of(faces, people, by_kappa)
            while _are_worth_joining([rows.people for rows in index[-2:]]):
                if (index[-2].kappa is None) != (index[-1].kappa is None):
                    break
                index[-2:] = [index[-2].joined(index[-1])]
        while _are_worth_joining([owners for _, owners in self._parts[-2:]]):
            (first, its_people), (second, more) = self._parts[-2:]
            if first.arrays().keys() != second.arrays().keys():
                break
            self._parts[-2:] = [(Embeddings.join([first, second]), np.concatenate([its_people, more]))]

    def remove(self, person: str) -> None:
        if person not in self._numbers:
            raise InputError(
                f"the gallery has no '{person}'. {suggestion(person, self._numbers, ' ')}".strip()
            )
        number, count = self._numbers.pop(person), 0
        for _, people in self._parts:
            count += int((people == number).sum())
            people[people == number] = -1
        self._forget(np.array([number]), count)

    def search(
        self,
        probes: Embeddings,
        top: int = 3,
        fpir: float | None = None,
        *,
        threshold: float | None = None,
        score: Score | None = None,
        rule: Rule | None = None,
    ) -> list[Identification]:
        """Each probe's best matches. `fpir` is the share of strangers who may be accepted."""
        if top < 1:
            raise InputError(f"top must be at least 1, not {top}")
        if not len(self):
            raise InputError("the gallery is empty")
        if not isinstance(probes, Embeddings):
            vectors = np.atleast_2d(probes)
            probes = Embeddings([f"probe {number}" for number in range(len(vectors))], vectors)
        self._check(probes)
        rule = rule or Rule.of(None, None, score, threshold)
        has_kappa = all(part.kappa is not None for part in (probes, *(part for part, _ in self._parts)))
        require_kappa(has_kappa, rule.score, rule.pooling)
        warn_of_zeros(probes.names, lengths(probes.embeddings))
        rule = self._deciding(rule, fpir)
        scores, people = self._best(probes, min(top, len(self)), rule)
        unsure, results = rule.is_unsure(probes.kappa, len(probes)), []
        for row, name in enumerate(probes.names):
            found = [Match(self._names[n], s) for n, s in zip(people[row], scores[row].tolist(), strict=True)]
            matches = sorted(found, key=lambda match: (-match.score, match.person))
            decision: Literal["known", "unknown", "unsure"] | None = None
            if rule.threshold is not None:
                decision = "known" if matches[0].score >= rule.threshold else "unknown"
                decision = "unsure" if unsure[row] else decision
            person = matches[0].person if decision == "known" else None
            kappa = None if probes.kappa is None else float(probes.kappa[row])
            box = None if probes.boxes is None else probes.boxes[row].tolist()
            results.append(
                Identification(
                    name, decision, person, matches, rule.score, rule.threshold, kappa, rule.origin, box
                )
            )
        return results

    def save(self, path: str | Path) -> None:
        """An embeddings file, with any calibration. It holds nothing of anyone who was removed."""
        if not len(self):
            raise InputError(f"{path} was not written: the gallery is empty")
        # What one part lacks, such as boxes, goes for all.
        keys = [set(part.arrays()) for part, people in self._parts if (people >= 0).any()]
        lacking: dict[str, Any] = dict.fromkeys(set.union(*keys) - set.intersection(*keys))
        batches = (
            replace(part.take(rows), people=[self._names[n] for n in people[rows]], **lacking)
            for part, people in self._parts
            for rows in np.array_split(np.flatnonzero(people >= 0), len(people) // _SAMPLE + 1)
            if len(rows)
        )
        write_embeddings(
            Path(path), batches, self._reference().signature, {"calibration": np.array(self._as_json())}
        )

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "auto") -> "Gallery":
        """Any embeddings file.

        Its calibration is in it, or else goes in the cache, so that it stays as it is.
        """
        path = Path(path)
        gallery = cls(Embeddings.load(path), device)
        gallery._memo = (
            cache_folder("galleries") / f"{hashlib.sha256(file_stamp(path).encode()).hexdigest()[:32]}.json"
        )
        texts = [str(text) for text in read_arrays(path, ["calibration"]).values()]
        with suppress(OSError, ValueError, TypeError):  # then the sample is taken again
            for text in texts + ([gallery._memo.read_text()] if gallery._memo.exists() else []):
                gallery._calibrations |= {key: _Calibration(**kept) for key, kept in json.loads(text).items()}
        return gallery

    def _as_json(self) -> str:
        return json.dumps({key: vars(calibration) for key, calibration in self._calibrations.items()})

    def _number(self, name: str) -> int:
        number = self._numbers.setdefault(name, len(self._names))
        if number == len(self._names):
            self._names.append(name)
        return number

    def _reference(self) -> Embeddings:
        return next((part for part, _ in self._parts if part.signature is not None), self._parts[0][0])

    def _check(self, faces: Embeddings) -> None:
        if self._parts and not self._reference().is_comparable_with(faces):
            raise InputError(
                "the gallery's embeddings are not this model's: make them again with `vmffl embed`"
            )

    def _faces_of(self, wanted: np.ndarray) -> list[tuple[Embeddings, np.ndarray]]:
        found = [(part, people, np.flatnonzero(np.isin(people, wanted))) for part, people in self._parts]
        return [(part.take(rows), people[rows]) for part, people, rows in found if len(rows)]

    def _forget(self, people: np.ndarray, changed_faces: int) -> None:
        """Drop what was made of these people's faces."""
        for rows in (rows for index in self._indices.values() for rows in index):
            rows.people[np.isin(rows.people, people)] = -1
        self._memo, total = None, sum(len(owners) for _, owners in self._parts)
        for key, calibration in list(self._calibrations.items()):
            calibration.changes += changed_faces
            if calibration.changes > _STALE_SHARE * total:
                del self._calibrations[key]

    def _best(self, probes: Embeddings, top: int, rule: Rule) -> tuple[np.ndarray, np.ndarray]:
        by_kappa = rule.pooling == "kappa"
        if by_kappa not in self._indices:
            faces = (
                Embeddings.join(part for part, _ in self._parts)
                if len(self._parts) > 1
                else self._parts[0][0]
            )
            self._indices[by_kappa] = index_of(
                faces, np.concatenate([people for _, people in self._parts]), by_kappa
            )
        units = unit_rows(probes.embeddings)
        found = [
            rows.search(units, probes.kappa, top, rule.score, self._device)
            for rows in self._indices[by_kappa]
        ]
        scores, people = (np.concatenate(side, axis=1) for side in zip(*found, strict=True))
        best = np.argsort(-scores, axis=1, kind="stable")[:, :top]
        return np.take_along_axis(scores, best, 1), np.take_along_axis(people, best, 1)

    def _deciding(self, rule: Rule, fpir: float | None) -> Rule:
        """The rule with the threshold that suits this gallery, and what that promises as its origin."""
        if fpir is not None and rule.is_given:
            raise InputError("give one of fpir and threshold")
        if fpir is not None and not 0 < fpir < 1:
            raise InputError(f"fpir is a share of strangers, such as 0.01, not {fpir}")
        if len(self) == 1:
            problem = f"the gallery has one person, {self.people[0]}; give each person a folder"
            if fpir is not None:
                raise InputError(f"{problem}: fpir is measured against other people")
            logger.warning(problem)
        if fpir is None and (rule.is_given or len(self) < LARGE):
            if rule.is_given or rule.threshold is None:
                return rule
            promise = f"it is for one pair, and a stranger has {len(self)} chances of passing it: see --fpir"
            return replace(rule, origin=f"{rule.origin}; {promise}")
        fpir, scores = fpir or USUAL_FPIR, self._stranger_scores(rule)
        allowed = int(fpir * len(scores))
        origin = f"FPIR {100 * fpir:g}%, from {len(scores):,} of the gallery's faces against its other people"
        if len(self) < LARGE or allowed < 5:
            origin += "; with so few, several times as many strangers may pass"
        return replace(
            rule, threshold=float(np.nextafter(scores[max(allowed - 1, 0)], np.inf)), origin=origin
        )

    def _stranger_scores(self, rule: Rule) -> list[float]:
        """A face's best score against other people is what a stranger would get."""
        key = f"{rule.score}, {'kappa' if rule.pooling == 'kappa' else 'mean'}"
        if key not in self._calibrations:
            people = np.concatenate([owners for _, owners in self._parts])
            is_drawn = np.zeros(len(people), bool)
            is_drawn[np.random.default_rng(0).permutation(np.flatnonzero(people >= 0))[:_SAMPLE]] = True
            by_part = np.split(is_drawn, np.cumsum([len(part) for part, _ in self._parts])[:-1])
            sample = Embeddings.join(
                part.take(rows) for (part, _), rows in zip(self._parts, by_part, strict=True)
            )
            scores, found = self._best(sample, 2, rule)
            best_other = np.where(found[:, 0] == people[is_drawn], scores[:, 1], scores[:, 0])
            self._calibrations[key] = _Calibration(np.sort(best_other)[::-1].tolist())
            if self._memo is not None:
                write_text(self._memo, self._as_json())
        return self._calibrations[key].scores
