"""`Gallery`: enrolling identities, searching among them, and the gallery's file."""

from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from vmffl.devices.hardware import choose_device
from vmffl.embeddings.arrays import row_lengths
from vmffl.embeddings.decisions import Identification, Match, Rule, identify
from vmffl.embeddings.embeddings import (
    Cropping,
    Embeddings,
    as_text,
    warn_if_cropped_differently,
    warn_of_zeros,
    write_embeddings,
)
from vmffl.embeddings.scores import Pooling, Score, require_kappa
from vmffl.errors import InputError, suggestion
from vmffl.files.reading import existing_file, file_stamp
from vmffl.gallery.enrolled import (
    EnrolledFaces,
    warn_of_group_images,
    warn_of_one_folder,
    warn_of_reused_names,
)
from vmffl.gallery.search import TemplateIndex, are_teacher_and_student, log10_lr_of_matches, mixed_rule
from vmffl.gallery.threshold import Thresholds

_LOCK_MODE = 0o666  # The processes that share a gallery may belong to different users.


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
        self._indexes: dict[Pooling, TemplateIndex] = {}
        self._thresholds = Thresholds(self._faces)
        self._seen_files: dict[Path, tuple[int, int, int]] = {}  # Each as it was when it was loaded or saved.
        if embeddings is not None:
            self._enrol(embeddings, person=None, copy=copy)

    @property
    def people(self) -> list[str]:
        """The names of the identities, in the order in which they were enrolled."""
        return list(self._faces.label_of)

    @property
    def cropping(self) -> Cropping | None:
        """The detector and the crop settings of the first enrolled faces, or None if they are unknown."""
        return self._faces.cropping

    def __len__(self) -> int:
        """Return the number of identities."""
        return len(self._faces.label_of)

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
        if person == "":
            raise InputError("person must not be empty. Give the identity's name, or None")
        self._enrol(embeddings, person, copy=True)

    def remove(self, person: str) -> None:
        """Remove an identity and all its faces.

        A file is not changed until you call `save`.

        Args:
            person: The identity's name, as in `people`.

        Raises:
            InputError: The gallery has no such identity.
        """
        person = as_text(person)
        if person not in self._faces.label_of:
            hint = suggestion(person, self._faces.label_of, " ")
            raise InputError(f"the gallery has no identity '{person}'. {hint}".strip())
        label = self._faces.remove(person)
        for index in self._indexes.values():
            index.remove(np.array([label]))
        self._thresholds.count_changes(1)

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
        if rule is None:
            rule = Rule.of(stored=None, unsure_below=None, score=score, threshold=threshold)
        assert self._faces.reference is not None
        is_mixed = are_teacher_and_student(self._faces.reference, probes)
        if is_mixed:
            rule = mixed_rule(rule, probes, self._faces.reference)
        else:
            self._check_model(probes)
            warn_if_cropped_differently(self.cropping, probes.cropping, ("the gallery", "the probes"))
        require_kappa(probes.kappa is not None and self._faces.has_kappa, rule.score, rule.pooling)
        warn_of_zeros(probes.names, row_lengths(probes.embeddings))

        index = self._index_for("kappa" if rule.pooling == "kappa" else "mean")  # A gallery has no media.
        rule, thresholds = self._thresholds.choose(rule, fpir, index, probes if is_mixed else None)
        scores, labels = index.search(probes, min(top, len(self)), rule.score)
        log10_lr = log10_lr_of_matches(probes, labels, self._faces, rule)
        matches = []
        for row in range(len(probes)):
            people = [self._faces.identities[label] for label in labels[row]]
            ratios = [None] * len(people) if log10_lr is None else log10_lr[row].tolist()
            found = map(Match, people, scores[row].tolist(), ratios)
            matches.append(sorted(found, key=lambda match: (-match.score, match.person)))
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
        model = self._faces.reference
        assert model is not None
        path = Path(path)
        target = path.resolve()
        with FileLock(target.parent / f".{target.name}.lock", mode=_LOCK_MODE):
            if (
                target in self._seen_files
                and target.exists()
                and _state_of(target) != self._seen_files[target]
            ):
                raise InputError(
                    f"{path} was not written: it has changed since this gallery loaded or saved it, and "
                    "those changes would be lost. Load it again and repeat your changes, or save to another "
                    "file"
                )
            extras = self._thresholds.for_saving()
            write_embeddings(path, self._faces.for_saving(), model.signature, extras, model.teacher_signature)
            self._seen_files[target] = _state_of(target)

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
        seen = {path.resolve(): _state_of(path)}
        stamp = file_stamp(path)
        gallery = cls(Embeddings.load(path), device, copy=False)
        gallery._seen_files = seen
        gallery._thresholds.read(path, stamp)
        return gallery

    def _enrol(self, faces: Embeddings, person: str | None, copy: bool) -> None:
        if not len(faces):
            return
        self._check_model(faces)
        if person is None:
            identities = faces.owners()
            warn_of_one_folder(faces, identities, is_whole_gallery=not len(self))
        else:
            identities = [as_text(person)] * len(faces)
        if len(self):
            if person is None:
                warn_of_reused_names(faces, identities, self._faces.label_of)
            warn_if_cropped_differently(self.cropping, faces.cropping, ("the gallery", "the added faces"))
        warn_of_group_images(faces, identities)

        first_new_label = len(self._faces.identities)
        rows = self._faces.add(faces, identities, copy)
        labels = self._faces.labels[rows]
        if (labels < first_new_label).any():
            # Some identities have a template already, which is made again from all their faces.
            rows = self._faces.rows_of(labels)
            for index in self._indexes.values():
                index.remove(labels)
        for index in self._indexes.values():
            index.add(rows)
        self._index_for("mean")  # The usual templates are made now, so that the first search is fast.

        # An identity counts as changed by the share of its faces that is new.
        _, new_counts = np.unique(labels, return_counts=True)
        _, all_counts = np.unique(self._faces.labels[rows], return_counts=True)
        self._thresholds.count_changes(float((new_counts / all_counts).sum()))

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


def _state_of(path: Path) -> tuple[int, int, int]:
    """Return what changes when a file is written. Unlike `file_stamp`, it ignores new permissions."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
