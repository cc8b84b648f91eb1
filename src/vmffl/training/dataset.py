"""Loading the faces that the `data` section names, and dividing them into training and held-out sets."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from vmffl.align import CropSettings, Status, refuse_aligned_crops
from vmffl.calibration.samples import few_of_each
from vmffl.data.crops import STATUSES, CachedCrops, Crops, DecodedCrops
from vmffl.data.datasets import open_dataset
from vmffl.data.exclusions import is_findings, without_findings
from vmffl.data.loading import seed_host
from vmffl.data.sources import UNLABELLED, LabelledFaces, open_source
from vmffl.errors import InputError
from vmffl.files.reading import find_list
from vmffl.images.identities import draw_for, person_key, read_people
from vmffl.model import FaceModel
from vmffl.model.trained_on import TrainedOn
from vmffl.training.config import DataSettings

logger = logging.getLogger(__name__)

# A small fraction of a small set may select no identity, so sets of _SMALLEST_SET or more hold out this many.
_FEWEST_HELD_OUT = 3
_SMALLEST_SET = 4 * _FEWEST_HELD_OUT
_MOST_UNSEEN_FACES = 10_000  # All their pairs are scored at each validation.
_MOST_UNSEEN_PER_CLASS = 1000
_NAMED_EXAMPLES = 3  # A warning about unusable images names this many of them.


@dataclass(frozen=True)
class Split:
    """Some of the faces, with their labels."""

    indices: np.ndarray  # Into the crops.
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def has_both_kinds_of_pair(self) -> bool:
        """Whether these faces give at least one genuine pair and one impostor pair."""
        return 1 < len(np.unique(self.labels)) < len(self)

    def where(self, kept: np.ndarray | slice) -> "Split":
        """Return the faces that a mask, an array of rows or a slice selects."""
        return Split(self.indices[kept], self.labels[kept])


@dataclass(frozen=True)
class TrainingData:
    """A run's crops, divided into those that it trains on and those that it holds out."""

    crops: Crops
    faces: LabelledFaces  # The image of each crop.
    people: list[str]  # The names of the training identities. If the run uses labels, they index this list.
    train: Split
    held_out: Split  # Other images of the training identities.
    unseen: Split  # Images of other identities, with labels of their own.
    unseen_people: dict[int, str]  # The names of those identities, by label.
    left_out: np.ndarray  # The indices of the images that could not be used.
    targets: np.ndarray | None = None  # A teacher's embedding of each crop.
    uses_labels: bool = True
    classes: str = "identities"  # What messages call them.

    @property
    def summary(self) -> str:
        """The size of the training set, in words."""
        if not self.uses_labels:
            return f"{len(self.train):,} images without labels"
        return f"{len(self.train):,} images of {len(self.people):,} {self.classes}"

    def fingerprint(self) -> str:
        """Return a hash of the training identities and the order of their faces. It ignores file paths."""
        return hashlib.sha256(ascii(self.people).encode() + self.train.labels.tobytes()).hexdigest()


def with_lists_found(settings: DataSettings) -> DataSettings:
    """Return the settings with each list as an absolute path.

    A list may be relative to the working directory, to the data's root, or to the root's parent.
    """
    folders = [Path.cwd()]
    if settings.root is not None:
        folders += [settings.root, settings.root.parent]
    lists = {"list": settings.list, "include": settings.include, "exclude": settings.exclude}
    found = {}
    for key, path in lists.items():
        if path is None:
            continue
        found[key] = find_list([str(path.expanduser())], folders)
        if found[key] is None:
            elsewhere = f", in {settings.root} or in its parent folder" if settings.root else ""
            raise InputError(f"data.{key}: there is no file '{path}' in the current folder{elsewhere}")
    return settings.model_copy(update=found)


def load_data(
    settings: DataSettings,
    crop: CropSettings,
    device: str,
    seen: TrainedOn | None = None,
    dataset: object = None,
    resumed: Mapping[str, Any] | None = None,
    *,
    teacher: FaceModel | None = None,
    uses_labels: bool = True,
    wants_unseen: bool = False,
) -> TrainingData:
    """Open, crop and divide a run's faces.

    `seen` names the identities that a frozen model was trained on; any others here are then held out.
    `dataset` is a map-style dataset, which is read if the settings have no root.
    `resumed` is a checkpoint's header: what that run left out stays out, even if it could now be used.
    `teacher` embeds its own crop of each image. Without `uses_labels`, the images need no identities.
    With `wants_unseen`, even a small set holds out two identities if it can spare them.
    """
    one_class, classes = crop.class_nouns
    if settings.root is None:
        has_faces = crop.has_faces or (teacher is not None and teacher.card.model.crop.has_faces)
        needs_detector = has_faces and not settings.aligned
        source = open_dataset(dataset, settings.aligned, settings.workers or 0, needs_detector, uses_labels)
    else:
        source = open_source(settings.root, settings.list, settings.aligned, uses_labels, one_class)
    faces = _select_identities(source, settings, crop)
    crops = _open_crops(faces, settings, crop, device)
    statuses = [crops.statuses]
    targets = None
    if teacher is not None:
        teachers_crops = crops
        if teacher.card.model.crop != crop:
            teachers_crops = _open_crops(
                faces, settings, teacher.card.model.crop, device, reports_several_faces=False
            )
        statuses.append(teachers_crops.statuses)
        seed_host(0)  # A dataset's transforms then show the teacher the same images after a resume.
        targets = teacher.snapshot().cached(teachers_crops).embeddings
    is_usable = _find_usable(faces, statuses)
    if resumed is not None:
        is_usable &= ~_left_out_earlier(resumed, faces, crops)
    usable = Split(np.arange(len(faces), dtype=np.int32), faces.labels).where(is_usable)

    is_trained, is_unseen = _divide_identities(faces.people, usable.labels, settings, seen, wants_unseen)
    known = usable.where(is_trained[usable.labels])
    if not uses_labels and len(known) < 2:
        raise InputError(
            f"{settings.origin}: training needs at least two usable images, but found {len(known)}"
        )
    if uses_labels and is_trained.sum() < 2:
        raise InputError(
            f"{settings.origin}: training needs at least two {classes} that each have "
            f"data.min_images={settings.min_images} or more usable images, but found {is_trained.sum()}"
        )
    new_labels = np.cumsum(is_trained, dtype=np.int32) - 1  # The loss needs labels without gaps.
    known = Split(known.indices, new_labels[known.labels])
    is_held_out = _held_out_images(known.labels, settings.held_out)
    unseen = usable.where(is_unseen[usable.labels])
    if len(unseen) > _MOST_UNSEEN_FACES:  # A few large classes must not take all the places.
        unseen = unseen.where(np.sort(few_of_each(unseen.labels, _MOST_UNSEEN_PER_CLASS, in_all=None)))
    return TrainingData(
        crops=crops,
        faces=faces,
        people=[name for name in compress(faces.people, is_trained) if name != UNLABELLED],
        train=known.where(~is_held_out),
        held_out=known.where(is_held_out),
        unseen=unseen.where(slice(_MOST_UNSEEN_FACES)),
        unseen_people={label: faces.people[label] for label in np.flatnonzero(is_unseen).tolist()},
        left_out=np.flatnonzero(~is_usable),
        targets=targets,
        uses_labels=uses_labels,
        classes=classes,
    )


def _select_identities(faces: LabelledFaces, settings: DataSettings, crop: CropSettings) -> LabelledFaces:
    """Apply `data.include`, `data.exclude` and `data.min_images`."""
    one_class, classes = crop.class_nouns
    excluded_people = settings.exclude
    if settings.exclude is not None and is_findings(settings.exclude):  # An audit's findings.
        faces = without_findings(faces, settings.exclude)
        excluded_people = None

    is_wanted = np.ones(len(faces.people), bool)
    if settings.include is not None:
        included = read_people(settings.include, faces.people)
        if not included:
            named = [name for name in faces.people if name != UNLABELLED]
            example = f"They have names such as {named[0]}" if named else "Its images have no labels"
            raise InputError(
                f"{settings.include}: this file lists none of the {classes} in {settings.origin}. {example}"
            )
        is_wanted &= np.array([person_key(name) in included for name in faces.people], bool)
    if excluded_people is not None:
        excluded = read_people(excluded_people, faces.people)
        is_wanted &= np.array([person_key(name) not in excluded for name in faces.people], bool)

    image_counts = np.bincount(faces.labels, minlength=len(faces.people))
    is_selected = is_wanted & (image_counts >= settings.min_images)
    if not is_selected.any():
        most = image_counts[is_wanted].max(initial=0)
        raise InputError(
            f"data.min_images={settings.min_images} leaves no {one_class} to train on. "
            f"The largest number of images per {one_class} is {most}"
        )
    return faces.of_people(is_selected)


def _open_crops(
    faces: LabelledFaces,
    settings: DataSettings,
    crop: CropSettings,
    device: str,
    reports_several_faces: bool = True,
) -> Crops:
    if settings.aligned is None:
        refuse_aligned_crops(faces, crop)
    needs_detector = crop.has_faces and not faces[0].aligned_as
    if needs_detector:
        if not settings.cache:
            raise InputError(
                "data.cache=false needs aligned crops, because otherwise every face would be detected again "
                "in every epoch. Set data.cache=true, or train on crops with data.aligned=true"
            )
        return CachedCrops(faces, crop, device, reports_several_faces)
    if settings.root is None:  # A dataset is read at each step, so that its transforms stay random.
        return DecodedCrops(faces, crop)
    if settings.cache:
        return CachedCrops(faces, crop, device)
    for _ in faces.stamps():  # Reading each file's stamp finds a missing file before training does.
        pass
    return DecodedCrops(faces, crop)


def _find_usable(faces: LabelledFaces, statuses: list[np.ndarray]) -> np.ndarray:
    """Return a flag for each image: whether it gave a crop in every set of crops. Warn about the others."""
    is_usable = np.ones(len(faces), bool)
    reasons = {Status.NO_FACE: "show no face", Status.UNREADABLE: "cannot be read"}
    for status, reason in reasons.items():
        failed = np.flatnonzero(np.any(np.equal(statuses, STATUSES.index(status)), axis=0))
        if len(failed):
            examples = ", ".join(faces[index].name for index in failed[:_NAMED_EXAMPLES])
            logger.warning(f"left out {len(failed)} of {len(faces)} images that {reason}, such as {examples}")
            is_usable[failed] = False
    return is_usable


def _left_out_earlier(resumed: Mapping[str, Any], faces: LabelledFaces, crops: Crops) -> np.ndarray:
    """Return a flag for each image: whether the run that is being resumed left it out."""
    was_left_out = np.zeros(len(faces), bool)
    if "left_out" in resumed:
        indices = [index for index in resumed["left_out"] if index < len(faces)]
        was_left_out[indices] = True
    elif isinstance(crops, CachedCrops):
        # A checkpoint from before format 3 has no list. Its run tried detection once, and skipped HEIC.
        was_left_out |= crops.needed_second_look
        was_left_out |= [
            faces[index].name.lower().endswith((".heic", ".heif")) for index in range(len(faces))
        ]
    return was_left_out


def _divide_identities(
    people: list[str],
    usable_labels: np.ndarray,
    settings: DataSettings,
    seen: TrainedOn | None,
    wants_unseen: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return two flags for each identity: whether it is trained on, and whether it is held out."""
    has_enough_images = np.bincount(usable_labels, minlength=len(people)) >= settings.min_images
    is_identity = np.array([name != UNLABELLED for name in people])
    share = max(settings.held_out_people, settings.held_out_classes)
    is_drawn = is_identity & _held_out_identities(people, has_enough_images, share, seen)
    # In a small set, the draw may leave too few identities on either side. Two are then held out, or none.
    eligible = np.flatnonzero(has_enough_images & is_identity)
    drawn_count = np.count_nonzero(is_drawn[eligible])
    needs_unseen = settings.held_out_classes > 0 or (wants_unseen and settings.held_out_people > 0)
    lacks_unseen = needs_unseen and drawn_count < 2
    lacks_trained = drawn_count > 0 and len(eligible) - drawn_count < 2
    if lacks_unseen or lacks_trained:
        is_drawn[:] = False
        if len(eligible) >= 4:
            is_drawn[sorted(eligible, key=lambda label: draw_for(people[label]))[:2]] = True

    is_trained = has_enough_images & ~is_drawn
    is_unseen = has_enough_images & is_drawn
    if seen and (memorised := seen.among(compress(people, is_unseen))):
        logger.warning(
            f"κ will be calibrated on identities that the network was trained on, such as {memorised[0]}, "
            "so it may not suit new identities. Add at least two identities that the network was not trained "
            "on to the data"
        )
    return is_trained, is_unseen


def _held_out_identities(
    people: list[str], is_eligible: np.ndarray, share: float, seen: TrainedOn | None
) -> np.ndarray:
    """Return a flag for each identity: whether it is held out.

    `is_eligible` flags the identities that have enough images. If `seen` names the identities that a frozen
    model was trained on, the others are held out, provided that each side has at least two. Otherwise about
    `share` of the identities are selected by a hash of their names.
    """
    if seen is not None:
        known = set(seen.among(people))
        is_new = np.array([name not in known for name in people])
        new_count = np.count_nonzero(is_new & is_eligible)
        seen_count = np.count_nonzero(~is_new & is_eligible)
        if new_count >= 2 and seen_count >= 2:
            return is_new
    if share == 0:
        return np.zeros(len(people), bool)
    draws = np.array([draw_for(name) for name in people])
    if np.count_nonzero(is_eligible) >= _SMALLEST_SET:
        least_share = np.sort(draws[is_eligible])[_FEWEST_HELD_OUT]
        share = max(share, least_share)
    return draws < share


def _held_out_images(labels: np.ndarray, share: float) -> np.ndarray:
    """Return a flag for each image, set for a fixed random `share`. Every identity keeps at least one."""
    is_held_out = np.zeros(len(labels), bool)
    if share == 0:
        return is_held_out
    shuffled = np.random.default_rng(0).permutation(len(labels))
    _, first_of_each_identity = np.unique(labels[shuffled], return_index=True)
    spare = np.delete(shuffled, first_of_each_identity)
    count = round(share * len(labels))
    is_held_out[spare[:count]] = True
    return is_held_out
