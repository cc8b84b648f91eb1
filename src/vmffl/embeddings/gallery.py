"""1:N search among enrolled identities, with a threshold that the gallery sets for itself."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from vmffl.devices import choose_device
from vmffl.embeddings import non_mated
from vmffl.embeddings.arrays import row_lengths
from vmffl.embeddings.cohort import FEWEST_IDENTITIES, Cohort
from vmffl.embeddings.cropping import Cropping, warn_if_cropped_differently
from vmffl.embeddings.decisions import Identification, Match, identify
from vmffl.embeddings.enrolled import EnrolledFaces, copy_of
from vmffl.embeddings.enrolment import warn_of_group_images, warn_of_one_folder, warn_of_reused_names
from vmffl.embeddings.file import Embeddings, warn_of_zeros, write_embeddings
from vmffl.embeddings.index import Candidates, TemplateIndex
from vmffl.embeddings.match_ratios import log10_lr_of_matches
from vmffl.embeddings.mixed import are_teacher_and_student, mixed_rule
from vmffl.embeddings.overwriting import SeenFiles
from vmffl.embeddings.scoring import Pooling, Rule, Score
from vmffl.embeddings.stored_samples import ARRAY_NAME, StoredSamples
from vmffl.embeddings.templates import require_kappa
from vmffl.errors import InputError, suggestion
from vmffl.files import existing_file, file_stamp

logger = logging.getLogger(__name__)
_LARGE_GALLERY = 500  # With this many identities, a gallery sets its own threshold by default.
_DEFAULT_FPIR = 0.01
_FEWEST_FALSE_POSITIVES = 5  # A threshold that rests on fewer of the sampled scores is reported as rough.
_PAIRS_NAMED = 3  # A message names this many of the pairs of identities that share an image.


class Gallery:
    """Enrolled faces, their identities, and one template for each identity.

    A face's identity comes from `embeddings.people`, or else from its name. Searches run on `device`.
    A small gallery needs a `threshold` or an `fpir` to decide; `FaceModel.identify` brings the model's.
    The gallery copies the faces that it is given. With `copy=False` it uses the arrays of `embeddings`
    themselves, which saves their memory, but nothing may change them afterwards.
    """

    def __init__(
        self, embeddings: Embeddings | None = None, device: str | torch.device = "auto", *, copy: bool = True
    ) -> None:
        self._device = choose_device(device)
        self._faces = EnrolledFaces()
        self._cropping: Cropping | None = None
        self._labels: dict[str, int] = {}  # The label of each enrolled identity.
        self._identities: list[str] = []  # The identity of each label. A label is never used again.
        self._templates: dict[Pooling, TemplateIndex] = {}
        self._non_mated = StoredSamples()
        self._cohort: Cohort | None = None  # It is made when first needed, and again after any change.
        self._files = SeenFiles()
        if embeddings is not None:
            self._add(embeddings, person=None, copy=copy)

    @property
    def people(self) -> list[str]:
        """The names of the identities, in the order in which they were enrolled."""
        return list(self._labels)

    @property
    def cropping(self) -> Cropping | None:
        """The detector and the crop settings of the faces that were enrolled first, if they are known."""
        return self._cropping

    def __len__(self) -> int:
        """Return the number of identities."""
        return len(self._labels)

    def add(self, embeddings: Embeddings, person: str | None = None) -> None:
        """Enrol these faces, all as `person` if that is given.

        Only the identities that gain a face are pooled again.
        """
        if person is not None and not person:
            raise InputError("a person needs a name")
        self._add(embeddings, person, copy=True)

    def remove(self, person: str) -> None:
        """Remove an identity and all its faces."""
        if person not in self._labels:
            hint = suggestion(person, self._labels, " ")
            raise InputError(f"the gallery has no '{person}'. {hint}".strip())
        label = self._labels.pop(person)
        self._faces.remove(label)
        self._cohort = None
        self._non_mated.count_changes(1, len(self))
        for templates in self._templates.values():
            templates.remove(np.array([label]))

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
        """Return each probe's `top` matches, and a decision if there is a threshold.

        `probes` may also be a (d,) or (N, d) array. `fpir` is the share of non-mated probes that may be
        accepted. It is 0.01 from 500 identities on, unless a `threshold` is given instead. `score` is
        "cosine" by default. A model's `rule()` takes the place of `threshold` and `score`, and brings its
        likelihood ratio. The probes may also come from a student or the teacher of the gallery's model.
        """
        if top < 1:
            raise InputError(f"top must be at least 1, not {top}")
        if not len(self):
            raise InputError("the gallery is empty")
        if not isinstance(probes, Embeddings):
            vectors = np.atleast_2d(probes)
            probes = Embeddings([f"probe {number}" for number in range(len(vectors))], vectors)
        if rule is None:
            rule = Rule.of(stored=None, unsure_below=None, score=score, threshold=threshold)
        assert self._faces.reference is not None
        is_mixed = are_teacher_and_student(self._faces.reference, probes)
        if is_mixed:
            rule = mixed_rule(rule, probes, self._faces.reference)
        else:
            self._check_model(probes)
            warn_if_cropped_differently(self._cropping, probes.cropping, ("the gallery", "the probes"))
        require_kappa(probes.kappa is not None and self._faces.has_kappa, rule.score, rule.pooling)
        warn_of_zeros(probes.names, row_lengths(probes.embeddings))
        self._check_fpir(rule, fpir)
        if fpir is None and not rule.is_given and len(self) >= _LARGE_GALLERY:
            fpir = _DEFAULT_FPIR
        thresholds = None
        if fpir is None:
            rule = self._with_pair_threshold(rule)
        elif is_mixed:
            rule, thresholds = self._mixed_thresholds_at(rule, fpir, probes)
        else:
            rule = self._with_threshold_at(rule, fpir)

        best = self._best(probes, min(top, len(self)), rule)
        log10_lr = log10_lr_of_matches(probes, best.labels, self._faces, rule)
        matches = [self._matches_of(row, best, log10_lr) for row in range(len(probes))]
        return identify(probes, matches, rule, len(self), thresholds)

    def save(self, path: str | Path) -> None:
        """Write an embeddings file, with any non-mated scores. It holds nothing of a removed identity.

        If the file has changed since this gallery loaded or saved it, an `InputError` is raised instead.
        """
        if not len(self):
            raise InputError(f"{path} was not written: the gallery is empty")
        assert self._faces.reference is not None
        path = Path(path)
        batches = self._faces.for_saving(self._identities)
        with self._files.overwriting(path):
            write_embeddings(
                path,
                (replace(batch, cropping=self._cropping) for batch in batches),
                self._faces.reference.signature,
                {ARRAY_NAME: np.array(self._non_mated.as_json())},
                self._faces.reference.teacher_signature,
            )

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "auto") -> "Gallery":
        """Read any embeddings file as a gallery.

        Non-mated scores that the file lacks are kept in the cache, so that the file stays as it is.
        """
        path = existing_file(Path(path))
        # The file is recorded before it is read, so that a change in between counts as a change.
        files = SeenFiles()
        files.remember(path)
        stamp = file_stamp(path)
        gallery = cls(Embeddings.load(path), device, copy=False)
        gallery._files = files
        gallery._non_mated = StoredSamples.of_file(path, stamp)
        return gallery

    def _add(self, faces: Embeddings, person: str | None, copy: bool) -> None:
        if not len(faces):
            return
        if person is None:
            identities = faces.owners()
            warn_of_one_folder(faces, identities, is_whole_gallery=not len(self))
            if len(self):
                warn_of_reused_names(faces, identities, self._labels)
        else:
            identities = [person] * len(faces)
        self._enrol(copy_of(faces) if copy else faces, identities)

    def _enrol(self, faces: Embeddings, identities: list[str]) -> None:
        """Enrol these faces without copying them."""
        self._check_model(faces)
        if not len(self):
            self._cropping = faces.cropping
        warn_if_cropped_differently(self._cropping, faces.cropping, ("the gallery", "the added faces"))
        faces = replace(faces, cropping=None)  # Otherwise each search that joins batches would warn again.
        warn_of_group_images(faces, identities)
        first_new_label = len(self._identities)
        labels = np.array([self._label_of(identity) for identity in identities])
        rows = self._faces.add(faces, labels)
        self._cohort = None

        if (labels < first_new_label).any():
            # Some identities have a template already, which is made again from all their faces.
            rows = self._faces.rows_of(labels)
            for templates in self._templates.values():
                templates.remove(labels)
        self._non_mated.count_changes(_new_shares(labels, self._faces.labels[rows]), len(self))
        for templates in self._templates.values():
            templates.add(rows)
        self._templates_for("mean")  # The usual templates are made now, so that the first search is fast.

    def _label_of(self, identity: str) -> int:
        """Return the identity's label, giving it the next one if it is not enrolled yet."""
        if identity not in self._labels:
            self._labels[identity] = len(self._identities)
            self._identities.append(identity)
        return self._labels[identity]

    def _check_model(self, faces: Embeddings) -> None:
        reference = self._faces.reference
        if reference is None or reference.is_comparable_with(faces):
            return
        if are_teacher_and_student(reference, faces):
            raise InputError(
                "a teacher and its student can search each other's galleries, but all the faces of one "
                "gallery must be enrolled by the same model"
            )
        raise InputError("the gallery's embeddings are not this model's: make them again with `vmffl embed`")

    def _templates_for(self, pooling: Pooling) -> TemplateIndex:
        if pooling not in self._templates:
            self._templates[pooling] = TemplateIndex(self._faces, pooling)
        return self._templates[pooling]

    def _best(self, probes: Embeddings, top: int, rule: Rule) -> Candidates:
        return self._templates_for(_pooling_of(rule)).search(probes, top, rule.score, self._device)

    def _matches_of(self, row: int, best: Candidates, log10_lr: np.ndarray | None) -> list[Match]:
        """Return one probe's matches, the best first, and equal ones in the order of their names."""
        labels = best.labels[row]
        ratios = [None] * len(labels) if log10_lr is None else log10_lr[row].tolist()
        matches = [
            Match(self._identities[label], score, ratio)
            for label, score, ratio in zip(labels, best.scores[row].tolist(), ratios, strict=True)
        ]
        return sorted(matches, key=lambda match: (-match.score, match.person))

    def _check_fpir(self, rule: Rule, fpir: float | None) -> None:
        if fpir is not None and rule.is_given:
            raise InputError("give one of fpir and threshold")
        if fpir is not None and not 0 < fpir < 1:
            raise InputError(f"fpir is a share of strangers, such as 0.01, not {fpir}")
        if len(self) == 1:
            problem = f"the gallery has one person, {self.people[0]}; give each person a folder"
            if fpir is not None:
                raise InputError(f"{problem}: fpir is measured against other people")
            logger.warning(problem)

    def _with_pair_threshold(self, rule: Rule) -> Rule:
        """Return the rule with a model's threshold marked as one that promises no FPIR."""
        if rule.is_given or rule.threshold is None:
            return rule
        promise = f"it is for one pair, and a stranger has {len(self)} chances of passing it: see --fpir"
        return replace(rule, origin=f"{rule.origin}; {promise}")

    def _mixed_thresholds_at(
        self, rule: Rule, fpir: float, probes: Embeddings
    ) -> tuple[Rule, np.ndarray | None]:
        """Return the rule, and a threshold for each probe of a mixed search."""
        if len(self) < FEWEST_IDENTITIES:
            logger.warning(
                f"the FPIR may be far from {100 * fpir:g}%: with fewer than {FEWEST_IDENTITIES} identities, "
                "the threshold cannot be corrected for another model's probes"
            )
            return self._with_threshold_at(rule, fpir), None
        if self._cohort is None:
            self._cohort = Cohort(self._faces)
        standardised = self._with_threshold_at(rule, fpir, self._cohort)
        assert standardised.threshold is not None
        origin = f"{standardised.origin}; adjusted for each probe, because another model enrolled the gallery"
        return replace(rule, origin=origin), self._cohort.thresholds(probes, standardised.threshold)

    def _with_threshold_at(self, rule: Rule, fpir: float, cohort: Cohort | None = None) -> Rule:
        """Return the rule with the threshold for this FPIR. Its origin says what it promises."""
        sample = self._non_mated_sample(rule, cohort)
        lowest_fpir = 1 / sample.effective_size
        promise = f"FPIR {100 * fpir:g}%"
        if fpir < lowest_fpir:
            promise = f"FPIR {100 * lowest_fpir:.2g}%, the lowest that can be measured"
            logger.warning(
                f"this gallery cannot measure an FPIR of {100 * fpir:g}%: its threshold is for {promise}"
            )
        origin = f"{promise}, from {len(sample.scores):,} of the gallery's faces against its other people"
        if len(self) < _LARGE_GALLERY or fpir * sample.effective_size < _FEWEST_FALSE_POSITIVES:
            origin += "; with so few, several times as many strangers may pass"
        return replace(rule, threshold=sample.threshold_at(fpir), origin=origin)

    def _non_mated_sample(self, rule: Rule, cohort: Cohort | None) -> non_mated.Sample:
        """Return the best scores of a sample of the faces against other identities."""
        key = f"{rule.score}, {_pooling_of(rule)}"
        if cohort is not None:
            key += ", standardised"
        sample = self._non_mated.get(key)
        if sample is None:
            sample = self._measure_non_mated(rule, cohort)
            self._non_mated.put(key, sample)
        return sample

    def _measure_non_mated(self, rule: Rule, cohort: Cohort | None) -> non_mated.Sample:
        sample, sharing = non_mated.measure(self._faces, len(self), partial(self._best, rule=rule), cohort)
        examples = ", ".join(
            f"'{self._identities[first]}' and '{self._identities[second]}'"
            for first, second in sharing[:_PAIRS_NAMED]
        )
        problem = f"the same image is enrolled under several identities, such as {examples}"
        if not sample.scores:
            raise InputError(
                f"{problem}. No non-mated scores are left to measure an FPIR: remove the copies, or give "
                "a threshold"
            )
        if sharing:
            logger.warning(f"{problem}. Their scores with each other do not count towards the FPIR")
        return sample


def _new_shares(new_labels: np.ndarray, all_labels: np.ndarray) -> float:
    """Return the share of each identity's faces that is new, summed over the identities that gained any."""
    _, new_counts = np.unique(new_labels, return_counts=True)
    _, all_counts = np.unique(all_labels, return_counts=True)
    return float((new_counts / all_counts).sum())


def _pooling_of(rule: Rule) -> Pooling:
    """Return the pooling for a gallery, which knows of no media and so pools them as `mean` does."""
    return "kappa" if rule.pooling == "kappa" else "mean"
