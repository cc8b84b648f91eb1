"""1:N identification among enrolled identities, with a threshold that the gallery can estimate itself."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from vmffl.devices.hardware import choose_device
from vmffl.embeddings.arrays import row_lengths
from vmffl.embeddings.decisions import Identification, Match, Rule, identify
from vmffl.embeddings.embeddings import (
    Cropping,
    Embeddings,
    warn_if_cropped_differently,
    warn_of_zeros,
    write_embeddings,
)
from vmffl.embeddings.scores import Pooling, Score, require_kappa
from vmffl.errors import InputError, suggestion
from vmffl.files.reading import existing_file, file_stamp
from vmffl.gallery import threshold as non_mated
from vmffl.gallery.enrolled import (
    EnrolledFaces,
    copy_of,
    warn_of_group_images,
    warn_of_one_folder,
    warn_of_reused_names,
)
from vmffl.gallery.search import (
    Candidates,
    TemplateIndex,
    are_teacher_and_student,
    log10_lr_of_matches,
    mixed_rule,
)
from vmffl.gallery.storage import ARRAY_NAME, SeenFiles, StoredSamples
from vmffl.gallery.threshold import FEWEST_IDENTITIES, Cohort

logger = logging.getLogger(__name__)
_LARGE_GALLERY = 500  # With this many identities, a gallery sets its own threshold by default.
_DEFAULT_FPIR = 0.01
_FEWEST_FALSE_POSITIVES = 5  # A threshold that rests on fewer of the sampled scores is reported as rough.
_PAIRS_NAMED = 3  # A message names this many of the pairs of identities that share an image.


class Gallery:
    """A set of enrolled identities to search, for open-set 1:N identification.

    The gallery keeps every enrolled face, and one template for each identity, which is the normalised mean of
    its unit embeddings. `search` compares each probe with every template, so the search is exact. Identities
    can be added and removed at any time, and `len(gallery)` is their number.

    A gallery holds no model, so it has no 1:1 threshold. For decisions as well as matches, give `search` an
    `fpir`, a `threshold` or a model's `rule`, or call `FaceModel.identify`. With 500 or more identities, the
    gallery sets a threshold by default.

    Args:
        embeddings: The faces to enrol, or None for an empty gallery. Each face's identity comes from
            `embeddings.people`, or else from its name. See `Embeddings.owners`.
        device: The device that searches run on: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
        copy: Whether to copy the arrays of `embeddings`. False saves memory, but you must not change those
            arrays afterwards.

    Raises:
        InputError: The device is not supported or not available.

    Example:
        Enrol a folder that has one subfolder per identity, add one more identity, and search:

        >>> from vmffl import FaceModel, Gallery
        >>> model = FaceModel.load("model.safetensors")
        >>> gallery = Gallery(model.embed("photos"))
        >>> gallery.people
        ['s31', 's32', 's33', 's34']
        >>> gallery.remove("s31")
        >>> gallery.add(model.embed("a.jpg"), "Ada")
        >>> [result] = gallery.search(model.embed("a.jpg"), threshold=0.5)
        >>> result.decision, result.person
        ('known', 'Ada')

        Save the gallery and load it again:

        >>> gallery.save("gallery.npz")
        >>> Gallery.load("gallery.npz").people
        ['s32', 's33', 's34', 'Ada']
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
        """The detector and the crop settings of the first enrolled faces, or None if they are unknown."""
        return self._cropping

    def __len__(self) -> int:
        """Return the number of identities."""
        return len(self._labels)

    def add(self, embeddings: Embeddings, person: str | None = None) -> None:
        """Enrol faces, as new identities or as more faces of enrolled ones.

        The faces are copied. Only the templates of identities that gain a face are computed again. A warning
        is logged if the faces were cropped differently from the gallery's, or if different people seem to be
        enrolled as one identity.

        Args:
            embeddings: The faces to enrol. They must come from the same model as the gallery's faces.
            person: The identity of all these faces. If None, each face's identity comes from
                `embeddings.people`, or else from its name. See `Embeddings.owners`.

        Raises:
            InputError: `person` is empty, or the embeddings come from another model.
        """
        if person is not None and not person:
            raise InputError("person must not be empty. Give the identity's name, or None")
        self._add(embeddings, person, copy=True)

    def remove(self, person: str) -> None:
        """Remove an identity and all its faces.

        A file is not changed until you call `save`.

        Args:
            person: The identity's name, as in `people`.

        Raises:
            InputError: The gallery has no such identity.
        """
        if person not in self._labels:
            hint = suggestion(person, self._labels, " ")
            raise InputError(f"the gallery has no identity '{person}'. {hint}".strip())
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
        """Find the best matches of each probe, and decide whether it is an enrolled identity.

        A probe is accepted if its best score is at least the threshold. The threshold is the first of these
        that applies:

        - The `threshold` that you give, here or to `FaceModel.rule`.
        - The threshold for the `fpir` that you give.
        - The threshold for an FPIR of 0.01, if the gallery has 500 or more identities.
        - The model's 1:1 threshold in `rule`. It does not limit the FPIR, because every identity is another
          chance of a false match.

        If none applies, the results have matches but no decision.

        The gallery estimates the threshold for an FPIR by scoring up to 5,000 of its own faces against the
        other identities. It keeps these non-mated scores until more than 5% of the identities have changed.
        The estimate holds for probes that are photographed like the gallery, and is rough with fewer than 500
        identities. If `fpir` is too low to measure, a warning is logged and the lowest measurable FPIR is
        used.

        Args:
            probes: The faces to search for, as `Embeddings` or as a (dim,) or (N, dim) array. They must come
                from the gallery's model, or from its teacher or its student. With a teacher or a student, the
                score is always the cosine, and there are no likelihood ratios.
            top: The number of matches for each probe. A gallery with fewer identities gives all of them.
            fpir: The target false-positive identification rate, above 0 and below 1. It is the fraction of
                non-mated probes (people who are not enrolled) that are wrongly accepted.
            threshold: The lowest score that is accepted. It cannot be combined with `fpir`.
            score: "cosine", or "mls" for the mutual likelihood score, which needs the κ of every probe and
                enrolled face. None means "cosine".
            rule: A model's decision rule, from `FaceModel.rule`. It supplies the model's score, threshold and
                likelihood ratio, and the κ below which a decision can be "unsure". With a rule, the arguments
                `threshold` and `score` are ignored.

        Returns:
            One `Identification` for each probe, in order.

        Raises:
            InputError: The gallery is empty, the probes come from an unrelated model, or the score needs a κ
                that is missing. Or `top` or `fpir` is out of range, `fpir` is combined with a threshold, or
                the gallery has no two distinct identities to measure an FPIR with.

        Example:
            >>> import numpy as np
            >>> from vmffl.embeddings import Embeddings, Gallery
            >>> gallery = Gallery(Embeddings(["Ada/1.jpg", "Grace/1.jpg"], np.eye(2, 3)))
            >>> probes = np.array([[0.8, 0.6, 0.0], [0.0, 0.28, 0.96]])
            >>> for result in gallery.search(probes, threshold=0.5):
            ...     best = result.matches[0]
            ...     print(result.decision, result.person, best.person, round(best.score, 2))
            known Ada Ada 0.8
            unknown None Grace 0.28
        """
        if top < 1:
            raise InputError(f"top must be at least 1, not {top}")
        if not len(self):
            raise InputError("the gallery is empty. Enrol faces with `Gallery.add` before searching")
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
        """Write the gallery to an `.npz` embeddings file.

        The file holds every enrolled face with its identity, and any non-mated scores that were measured for
        an FPIR. It holds no name or embedding of a removed identity. If only some faces have κ, norms or
        boxes, that array is left out with a warning.

        Processes that save to the same file take turns, by means of an empty lock file beside it.

        Args:
            path: The file to write.

        Raises:
            InputError: The gallery is empty, or the file has changed since this gallery loaded or saved it.
                In the second case, load the file again and repeat your changes.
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
        """Read a gallery from an `.npz` embeddings file.

        The file may come from `save`, `Embeddings.save` or `vmffl embed`. Searching never changes it. If a
        search measures non-mated scores that the file lacks, they are kept in vmffl's cache.

        Args:
            path: The file to read.
            device: The device that searches run on, as in the constructor.

        Returns:
            A gallery with all the faces in the file.

        Raises:
            InputError: The file is missing or invalid, or the device is not supported or not available.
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
        raise InputError(
            "the gallery's embeddings are not this model's. Use the model that made them, or make them again "
            "with `vmffl embed`"
        )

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
            raise InputError("give only one of fpir and threshold")
        if fpir is not None and not 0 < fpir < 1:
            raise InputError(f"fpir must be a fraction above 0 and below 1, such as 0.01, not {fpir}")
        if len(self) == 1:
            problem = (
                f"the gallery has only one identity, {self.people[0]}. A gallery folder needs one "
                "subfolder per identity"
            )
            if fpir is not None:
                raise InputError(f"{problem}. An FPIR can be measured only with two or more identities")
            logger.warning(problem)

    def _with_pair_threshold(self, rule: Rule) -> Rule:
        """Return the rule with a model's threshold marked as one that does not limit the FPIR."""
        if rule.is_given or rule.threshold is None:
            return rule
        promise = (
            f"this is a 1:1 threshold, and a non-mated probe has {len(self)} chances of passing it, "
            "so consider --fpir"
        )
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
        """Return the rule with the threshold for this FPIR. Its origin says how reliable it is."""
        sample = self._non_mated_sample(rule, cohort)
        lowest_fpir = 1 / sample.effective_size
        promise = f"FPIR {100 * fpir:g}%"
        if fpir < lowest_fpir:
            promise = f"FPIR {100 * lowest_fpir:.2g}%, the lowest that can be measured"
            logger.warning(
                f"this gallery cannot measure an FPIR of {100 * fpir:g}%. The threshold is set for {promise}"
            )
        origin = f"{promise}, estimated from the non-mated scores of {len(sample.scores):,} enrolled faces"
        if len(self) < _LARGE_GALLERY or fpir * sample.effective_size < _FEWEST_FALSE_POSITIVES:
            origin += "; with so little data, the true FPIR may be several times as high"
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
    """Return the pooling for a gallery, which has no media labels and so treats `media` as `mean`."""
    return "kappa" if rule.pooling == "kappa" else "mean"
