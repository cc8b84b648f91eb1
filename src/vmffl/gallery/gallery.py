"""`Gallery`: enrolling identities, searching among them, and the gallery's file."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vmffl.devices.hardware import choose_device
from vmffl.embeddings.arrays import row_lengths
from vmffl.embeddings.calibration import Calibration
from vmffl.embeddings.decisions import Identification, Match, Rule, identify
from vmffl.embeddings.embeddings import (
    Cropping,
    Embeddings,
    about_to_be_replaced,
    as_text,
    read_faces,
    refuse_other_detector,
    refuse_to_drop,
    warn_if_cropped_differently,
    warn_of_zeros,
    with_current_kappa,
)
from vmffl.embeddings.finished_work import remove_leftovers
from vmffl.embeddings.npz import BY_GALLERY, lock_of, write_embeddings
from vmffl.embeddings.scores import Pooling, Score, require_kappa
from vmffl.errors import InputError, setting, suggestion
from vmffl.files.reading import existing_file
from vmffl.files.writing import check_writable
from vmffl.gallery.enrolled import EnrolledFaces
from vmffl.gallery.identities import as_identity, identities_for
from vmffl.gallery.search import (
    TemplateIndex,
    are_poorly_enrolled,
    are_teacher_and_student,
    log10_lr_of_matches,
    mixed_rule,
)
from vmffl.gallery.threshold import DEFAULT_FPIR, Thresholds, check_fpir, why_no_threshold

logger = logging.getLogger(__name__)


class Gallery:
    """A set of enrolled identities to search, for open-set 1:N identification.

    The gallery keeps every enrolled face, and one template for each identity, which is the normalised mean of
    its unit embeddings. `search` compares each probe with every template, so the search is exact. Identities
    can be added, renamed and removed at any time, and `len(gallery)` is their number.

    By default, a search accepts 1% of the people who are not enrolled, whatever the size of the gallery.

    Args:
        embeddings: The faces to enrol, or None for an empty gallery. Each face's identity comes from
            `embeddings.people`, or else from its name. See `Embeddings.owners`.
        device: The device that searches run on: "cpu", an accelerator such as "cuda:1" or "mps", or "auto"
            for a CUDA GPU if there is one.
        copy: Whether to copy the arrays of `embeddings`. False saves memory, but you must not change those
            arrays afterwards. They remain yours, so the gallery does not erase removed faces from them.

    Raises:
        InputError: The device is not supported or not available, or `add` would refuse the faces.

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
        self._start_empty()
        self._seen_files: dict[Path, tuple[int, int, int]] = {}  # Each as it was when it was loaded or saved.
        self._removed: set[int] = set()  # Hashes of the names of former identities, which a file may lose.
        if embeddings is not None and len(embeddings):
            identities = identities_for(embeddings, None, enrolled=())
            self._enrol(_copied(embeddings) if copy else embeddings, identities, is_borrowed=not copy)

    @property
    def people(self) -> list[str]:
        """The names of the identities, in the order in which they were enrolled."""
        return list(self._faces.label_of)

    @property
    def cropping(self) -> Cropping | None:
        """The detector and the crop settings of the first enrolled faces, or None if they are unknown."""
        return self._faces.cropping

    @property
    def calibration(self) -> Calibration | None:
        """The calibration that the faces carry, or None if they have none or do not agree."""
        return self._faces.calibration() if len(self) else None

    def __len__(self) -> int:
        """Return the number of identities."""
        return len(self._faces.label_of)

    def faces(self, people: Iterable[str] | None = None) -> Embeddings:
        """Return a copy of the enrolled faces, each with its name and its identity.

        Args:
            people: The identities whose faces are wanted, or None for all.

        Returns:
            The faces, in the order in which they were enrolled.

        Raises:
            InputError: The gallery lacks one of the identities.
        """
        if people is None:
            rows = self._faces.rows()
        else:
            rows = self._faces.rows_of(np.array([self._label_of(person) for person in _listed(people)], int))
        return self._faces.take(rows)

    def add(self, embeddings: Embeddings, person: str | None = None) -> None:
        """Enrol faces, as new identities or as more faces of enrolled ones.

        The faces are copied. Only the templates of identities that gain a face are computed again. Unlike
        `vmffl gallery add`, this method does not compare the faces with the enrolled ones.

        Args:
            embeddings: The faces to enrol. They must come from the same model and the same detector as the
                gallery's faces.
            person: The identity of all these faces. If None, each face's identity comes from
                `embeddings.people`, or else from its name. See `Embeddings.owners`.

        Raises:
            InputError: `person` is empty, or the embeddings come from another model or detector. Or a face
                without an identity would join others because of its file name, or several faces of one image
                would have one identity. Nothing is enrolled then.
        """
        if len(embeddings):
            self.check_can_join(embeddings)
            faces = _copied(embeddings)
            self._enrol(faces, identities_for(faces, person, self._faces.label_of), is_borrowed=False)

    def remove(self, person: str) -> None:
        """Remove an identity and all its faces.

        They are erased from the gallery's memory. A file is not changed until you call `save`.

        Args:
            person: The identity's name, as in `people`.

        Raises:
            InputError: The gallery has no such identity.
        """
        self._remove_rows(self._faces.rows_of(np.array([self._label_of(person)])))

    def remove_faces(self, names: Iterable[str], people: Iterable[str] | None = None) -> None:
        """Remove single faces. An identity that loses its last face is removed too.

        Args:
            names: The names of the faces' images, as in `faces().names`. All the faces of an image are
                removed.
            people: The identities to remove these faces from, or None for any.

        Raises:
            InputError: No face has one of the names. Or `people` is None, and different identities were
                enrolled from different images with the same name. Nothing is removed then.
        """
        names = [as_text(name) for name in _listed(names)]
        rows = self._faces.rows_named(set(names))
        if people is not None:
            labels = [self._label_of(person) for person in _listed(people)]
            rows = rows[np.isin(self._faces.labels[rows], labels)]
        found = self._faces.take(rows)
        for name in names:
            of_image = found.take([found_name == name for found_name in found.names])
            if not len(of_image):
                raise InputError(
                    f"no enrolled face is from '{name}'. `vmffl gallery list --images` names them"
                )
            identities = sorted(set(of_image.whose()))
            is_group_image = of_image.boxes is not None and of_image.boxes.any(axis=1).all()
            if people is None and len(identities) > 1 and not is_group_image:
                raise InputError(
                    f"'{identities[0]}' and '{identities[1]}' each have an image called '{name}'. Give the "
                    "identity too"
                )
        if len(rows):
            self._remove_rows(rows)

    def rename(self, old: str, new: str, force: bool = False) -> None:
        """Give an identity another name.

        Args:
            old: The identity's name, as in `people`.
            new: Its new name.
            force: Whether to merge the two if the gallery has an identity `new` already.

        Raises:
            InputError: The gallery has no identity `old`, `new` is empty, or `new` exists and `force` is not
                set.
        """
        old_label = self._label_of(old)
        old = self._faces.identities[old_label]
        new = as_identity(new)
        if new == old:
            return
        is_merged = new in self._faces.label_of
        if is_merged and not force:
            raise InputError(
                f"the gallery already has an identity '{new}'. To merge '{old}' into it, pass "
                f"{setting('force', True)}"
            )
        self._faces.rename(old, new)
        self._removed.add(hash(old))
        self._thresholds.notice([old, new])
        if is_merged:
            self._renew_templates(np.array([old_label, self._faces.label_of[new]]))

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

        A probe is accepted if its best score is at least the threshold. Unless you give a `threshold`, here
        or to `FaceModel.rule`, it is set for a false-positive identification rate (FPIR). It depends only on
        the model and on who is enrolled now, and it holds for probes that are photographed like the gallery.

        That threshold needs a calibrated model, such as `sface`, or else 20 enrolled identities. Without
        either, the results have matches but no decision.

        Args:
            probes: The faces to search for, as `Embeddings` or as a (dim,) or (N, dim) array. They must come
                from the gallery's model, or from its teacher or its student. With a teacher or a student, the
                score is always the cosine, and there are no likelihood ratios.
            top: The number of matches for each probe. A gallery with fewer identities gives all of them.
            fpir: The target FPIR, above 0 and below 1. It is the fraction of non-mated probes (people who are
                not enrolled) that are wrongly accepted. None means 0.01. Up to that rate, the threshold is
                never below the model's 1:1 threshold.
            threshold: The lowest score that is accepted. It cannot be combined with `fpir`.
            score: "cosine", or "mls" for the mutual likelihood score, which needs the κ of every probe and
                enrolled face. None means the score of the `rule`, or else "cosine".
            rule: A model's decision rule, from `FaceModel.rule`. It adds the likelihood ratios, which can
                decide a probe with a low κ. Without it, the model's calibration is read from the embeddings.

        Returns:
            One `Identification` for each probe, in order.

        Raises:
            InputError: The gallery is empty, the probes come from an unrelated model or another detector, or
                the score needs a κ that is missing. Or `top` or `fpir` is out of range, `fpir` is
                combined with a threshold, or `score` is not that of the `rule`.

        Example:
            >>> import numpy as np
            >>> from vmffl import Gallery
            >>> from vmffl.embeddings import Embeddings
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
        probes.check()
        assert self._faces.reference is not None
        is_mixed = are_teacher_and_student(self._faces.reference, probes)
        rule = self._rule_for(probes, rule, score, threshold, is_mixed)
        if fpir is not None:
            check_fpir(fpir)
            if rule.is_given:
                raise InputError("give only one of fpir and threshold")

        if is_mixed:
            rule = mixed_rule(rule, probes, self._faces.reference)
        else:
            self._check_model(probes)
        self._check_cropping(probes, "the probes", is_mixed)
        if rule.calibration is not None:
            current = with_current_kappa(probes, rule.calibration)
            # The mutual likelihood score needs the probes' κ to be of the same kind as the gallery's.
            if current.kappa is not None and rule.score == "cosine":
                probes = current
        require_kappa(probes.kappa is not None and self._faces.has_kappa, rule.score, rule.pooling)
        warn_of_zeros(probes.names, row_lengths(probes.embeddings))

        thresholds = None
        if not rule.is_given:
            expects_decisions = fpir is not None or rule.threshold is not None
            rule, thresholds = self._thresholds.choose(
                rule, fpir or DEFAULT_FPIR, probes if is_mixed else None
            )
            if expects_decisions and rule.threshold is None and thresholds is None:
                logger.warning(f"there are no decisions, because {why_no_threshold()}")
        index = self._index_for("kappa" if rule.pooling == "kappa" else "mean")  # A gallery has no media.
        scores, labels = index.search(probes, min(top, len(self)), rule.score)
        log10_lr = log10_lr_of_matches(probes, labels, self._faces, rule)
        matches = []
        for row in range(len(probes)):
            people = [self._faces.identities[label] for label in labels[row]]
            ratios = [None] * len(people) if log10_lr is None else log10_lr[row].tolist()
            found = map(Match, people, scores[row].tolist(), ratios)
            matches.append(sorted(found, key=lambda match: (-match.score, match.person)))
        is_match_poor = None
        if not rule.is_given:
            calibration = self.calibration if is_mixed else rule.calibration
            is_match_poor = are_poorly_enrolled(labels[:, 0], self._faces, calibration)
        return identify(probes, matches, rule, len(self), thresholds, is_match_poor)

    def threshold_for(self, fpir: float, rule: Rule) -> float | None:
        """Return the threshold of a search with the gallery's own model, or None if there is none.

        :meta private:
        """
        return self._thresholds.choose(rule, fpir, None)[0].threshold

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the gallery to an `.npz` embeddings file, even if it is empty.

        The file holds every enrolled face with its identity, and nothing of a removed face. Temporary copies
        of the file that a crash has left are deleted. Processes that save to the same file take turns, by
        means of an empty lock file beside it.

        Args:
            path: The file to write.
            overwrite: Whether to replace the file whatever it holds.

        Raises:
            InputError: The file has changed since this gallery loaded or saved it, or it has identities that
                this gallery never had. Load the file again and repeat your changes.
        """
        path = Path(path)
        target = path.resolve()
        check_writable(path)
        with lock_of(path):
            if not overwrite and target.exists():
                self._check_replaceable(path)
            remove_leftovers(path)
            blocks = self._faces.in_blocks() if len(self) else [self.faces()]
            write_embeddings(path, blocks, {"writer": np.array(BY_GALLERY)})
            self._seen_files[target] = _state_of(target)

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "auto") -> "Gallery":
        """Read a gallery from an `.npz` embeddings file.

        The file may come from `save`, `Embeddings.save` or `vmffl embed`. Searching never changes it.

        Args:
            path: The file to read.
            device: The device that searches run on, as in the constructor.

        Returns:
            A gallery with all the faces in the file.

        Raises:
            InputError: The file is missing or invalid, or the device is not supported or not available. Or
                the file is not a gallery's yet, and `add` would refuse its faces.
        """
        path = existing_file(Path(path))
        # The file is recorded before it is read, so that a change in between counts as a change.
        seen = {path.resolve(): _state_of(path)}
        faces, version, writer = read_faces(path)
        gallery = cls(device=device)
        gallery._seen_files = seen
        if len(faces):
            try:
                identities = (
                    faces.owners() if writer == BY_GALLERY else identities_for(faces, None, enrolled=())
                )
            except InputError as error:
                if version > 1:
                    raise InputError(f"{path}: {error}") from None
                logger.warning(f"{path}: {error}")  # An earlier release enrolled it like this.
                identities = faces.owners()
            gallery._enrol(faces, identities, is_borrowed=False)
        return gallery

    def check_can_join(self, faces: Embeddings) -> None:
        """Raise an `InputError` unless the faces come from the gallery's model and detector.

        :meta private:
        """
        self._check_model(faces)
        self._check_cropping(faces, "the added faces")

    def _start_empty(self) -> None:
        self._faces = EnrolledFaces()
        self._indexes: dict[Pooling, TemplateIndex] = {}
        self._thresholds = Thresholds(self._faces)

    def _label_of(self, person: str) -> int:
        person = as_text(person)
        if person not in self._faces.label_of:
            hint = suggestion(person, self._faces.label_of, " ")
            raise InputError(f"the gallery has no identity '{person}'. {hint}".strip())
        return self._faces.label_of[person]

    def _enrol(self, faces: Embeddings, identities: list[str], is_borrowed: bool) -> None:
        first_new_label = len(self._faces.identities)
        rows = self._faces.add(faces, identities, is_borrowed)
        labels = self._faces.labels[rows]
        if (labels < first_new_label).any():
            self._renew_templates(np.unique(labels))
        else:
            for index in self._indexes.values():
                index.add(rows)
        self._index_for("mean")  # The usual templates are made now, so that the first search is fast.
        self._thresholds.notice(identities)

    def _remove_rows(self, rows: np.ndarray) -> None:
        labels = np.unique(self._faces.labels[rows])
        identities = [self._faces.identities[label] for label in labels]
        self._faces.remove(rows)
        self._removed.update(hash(name) for name in identities if name not in self._faces.label_of)
        if self._faces.is_mostly_removed:  # Starting again frees their rows.
            remaining = self.faces()
            self._start_empty()
            if len(remaining):
                self._enrol(remaining, list(remaining.whose()), is_borrowed=False)
        else:
            self._renew_templates(labels)
            self._thresholds.notice(identities)

    def _renew_templates(self, labels: np.ndarray) -> None:
        """Make these identities' templates again, from the faces that they have now."""
        rows = self._faces.rows_of(labels)
        for index in self._indexes.values():
            index.remove(labels)
            index.add(rows)

    def _rule_for(
        self,
        probes: Embeddings,
        rule: Rule | None,
        score: Score | None,
        threshold: float | None,
        is_mixed: bool,
    ) -> Rule:
        """Combine the arguments of `search`. Without a rule, the embeddings supply the calibration."""
        if rule is not None and score not in (None, rule.score):
            raise InputError(
                f"the score is {score}, but the rule's is {rule.score}. Give it to `FaceModel.rule`"
            )
        given = Rule.of(None, None, score if rule is None else rule.score, threshold)
        if given.is_given and rule is not None:
            return replace(rule, threshold=given.threshold, origin=given.origin, is_given=True)
        if rule is not None:
            return rule
        calibration = probes.calibration if is_mixed else probes.calibration or self.calibration
        if given.is_given or calibration is None:
            return given
        lowest = calibration.pair_threshold if given.score == "cosine" else None
        return replace(
            given, threshold=lowest, unsure_below=calibration.unsure_below, calibration=calibration
        )

    def _check_replaceable(self, path: Path) -> None:
        target = path.resolve()
        if target not in self._seen_files:
            stored = about_to_be_replaced(path)
            others = set() if stored is None else set(stored.faces.owners()).difference(self._faces.label_of)
            refuse_to_drop(path, (name for name in others if hash(name) not in self._removed))
        elif _state_of(target) != self._seen_files[target]:
            raise InputError(
                f"{path} was not written: it has changed since this gallery loaded or saved it, and those "
                "changes would be lost. Load it again and repeat your changes, save to another file, or pass "
                f"{setting('overwrite', True)}"
            )

    def _check_cropping(self, faces: Embeddings, description: str, is_mixed: bool = False) -> None:
        if faces.cropping is not None:
            refuse_other_detector(self.cropping, faces.cropping.detector, description)
        if not is_mixed:
            warn_if_cropped_differently(self.cropping, faces.cropping, ("the gallery", description))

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

    def _index_for(self, pooling: Pooling) -> TemplateIndex:
        if pooling not in self._indexes:
            self._indexes[pooling] = TemplateIndex(self._faces, pooling, self._device)
        return self._indexes[pooling]


def _copied(faces: Embeddings) -> Embeddings:
    """The copy is checked, because the caller may have changed the arrays since they were."""
    arrays: dict[str, Any] = {
        key: value.copy() for key, value in vars(faces).items() if isinstance(value, np.ndarray)
    }
    return replace(faces, names=list(faces.names), **arrays)


def _listed(names: Iterable[str]) -> Iterable[str]:
    return [names] if isinstance(names, str) else names


def _state_of(path: Path) -> tuple[int, int, int]:
    """Return what changes when a file is written. Unlike `file_stamp`, it ignores new permissions."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
