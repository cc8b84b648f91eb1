"""From a data section to the faces that are trained on and those that are held out."""

import hashlib
import logging
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from vmffl.align import CropSettings, Status, refuse_aligned_crops
from vmffl.data.crops import STATUSES, CachedCrops, Crops, DecodedCrops
from vmffl.data.datasets import open_dataset
from vmffl.data.findings import is_findings, without_findings
from vmffl.data.sources import LabelledFaces, open_source
from vmffl.errors import InputError
from vmffl.images.people import draw_for, person_key, read_people, shared_people
from vmffl.lists import find_list
from vmffl.training.config import DataSettings

logger = logging.getLogger(__name__)
_FEWEST_UNSEEN_PEOPLE = 3
_MOST_UNSEEN_FACES = 10_000  # all their pairs are scored at each validation


@dataclass(frozen=True)
class Split:
    indices: np.ndarray  # into the crops
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def has_both_kinds_of_pair(self) -> bool:
        return 1 < len(np.unique(self.labels)) < len(self)

    def where(self, kept: np.ndarray | slice) -> "Split":
        return Split(self.indices[kept], self.labels[kept])


@dataclass(frozen=True)
class TrainingData:
    crops: Crops
    people: list[str]  # by label
    train: Split
    held_out: Split  # other images of the same people
    unseen: Split  # images of other people, with labels of their own
    left_out: np.ndarray  # indices of the pictures that could not be used

    def fingerprint(self) -> str:
        """Who is trained on, with how many faces in which order. It survives moving the files."""
        return hashlib.sha256(ascii(self.people).encode() + self.train.labels.tobytes()).hexdigest()


def with_lists_found(settings: DataSettings) -> DataSettings:
    """Each list as an absolute path: it may be given from here, from the root, or from beside the root."""
    found = {}
    folders = [Path.cwd(), *([settings.root, settings.root.parent] if settings.root else [])]
    for key in ("list", "include", "exclude"):
        if (path := getattr(settings, key)) is not None:
            found[key] = find_list([str(path.expanduser())], folders)
            if found[key] is None:
                elsewhere = f", in {settings.root} or beside it" if settings.root else ""
                raise InputError(f"data.{key}: no file '{path}' here{elsewhere}")
    return settings.model_copy(update=found)


def load_data(
    settings: DataSettings,
    crop: CropSettings,
    device: str,
    seen: Sequence[str] | None = None,
    dataset: Any = None,
    resumed: Mapping[str, Any] | None = None,
) -> TrainingData:
    """If `seen` names a frozen model's people and leaves out some here, those are the held-out people.

    `resumed` is a checkpoint's progress: what that run left out stays out, even if it could now be used.
    """
    if settings.root is None:
        source = open_dataset(dataset, settings.aligned, settings.workers or 0)
    else:
        source = open_source(settings.root, settings.list, settings.aligned)
    faces = _selected(source, settings)
    crops = _crops(faces, settings, crop, device)
    usable = _usable(faces, crops)
    if resumed is not None and "left_out" in resumed:
        usable[[index for index in resumed["left_out"] if index < len(faces)]] = False
    elif resumed is not None and isinstance(crops, CachedCrops):  # before format 3: one look, and no HEIC
        usable &= ~crops.needed_second_look
        usable &= [not faces[index].name.lower().endswith((".heic", ".heif")) for index in range(len(faces))]
    everything = Split(np.arange(len(faces), dtype=np.int32), faces.labels).where(usable)
    counts = np.bincount(everything.labels, minlength=len(faces.people))
    enough = counts >= settings.min_images
    withheld = _withheld(faces.people, enough, settings.held_out_people, seen)
    trained = enough & ~withheld
    if seen and (memorised := shared_people(seen, compress(faces.people, enough & withheld))):
        logger.warning(
            f"κ will be calibrated on people whom the network was trained on, such as {memorised[0]}, and so "
            "overrates new people: add two or more people whom it has not seen to the data"
        )
    if trained.sum() < 2:
        raise InputError(
            f"{settings.origin}: training needs two people with at least "
            f"data.min_images={settings.min_images} usable photographs each, and found {trained.sum()}"
        )
    known = everything.where(trained[everything.labels])
    known = Split(known.indices, (np.cumsum(trained, dtype=np.int32) - 1)[known.labels])
    is_held = _held_out_images(known.labels, settings.held_out)
    return TrainingData(
        crops,
        [name for name, kept in zip(faces.people, trained, strict=True) if kept],
        known.where(~is_held),
        known.where(is_held),
        everything.where((enough & withheld)[everything.labels]).where(slice(_MOST_UNSEEN_FACES)),
        np.flatnonzero(~usable),
    )


def _crops(faces: LabelledFaces, settings: DataSettings, crop: CropSettings, device: str) -> Crops:
    if settings.aligned is None:
        refuse_aligned_crops(faces, crop)
    needs_detector = crop.has_faces and not faces[0].aligned_as
    if needs_detector and not settings.cache:
        raise InputError(
            "data.cache: false needs aligned crops, or every epoch would detect every face again"
        )
    is_dataset = settings.root is None  # read at each step, so that its transforms stay random
    if needs_detector or (settings.cache and not is_dataset):
        return CachedCrops(faces, crop, device)
    if not is_dataset:
        deque(faces.stamps(), 0)  # finds missing files before training does
    return DecodedCrops(faces, crop)


def _selected(faces: LabelledFaces, settings: DataSettings) -> LabelledFaces:
    exclude = settings.exclude
    if exclude is not None and is_findings(exclude):
        faces, exclude = without_findings(faces, exclude), None
    counts = np.bincount(faces.labels, minlength=len(faces.people))
    wanted = np.ones(len(counts), bool)
    for path, keep in (settings.include, True), (exclude, False):
        if path is not None:
            named = read_people(path, faces.people)
            if not named and keep:
                raise InputError(
                    f"{path}: names none of the people in {settings.origin}, such as {faces.people[0]}"
                )
            wanted &= np.array([person_key(name) in named for name in faces.people]) == keep
    if not (wanted & (counts >= settings.min_images)).any():
        most = counts[wanted].max(initial=0)
        raise InputError(
            f"data.min_images={settings.min_images} leaves nobody: the most that anyone has is {most}"
        )
    return faces.of_people(wanted & (counts >= settings.min_images))


def _usable(faces: LabelledFaces, crops: Crops) -> np.ndarray:
    usable = np.ones(len(faces), bool)
    for status, reason in (Status.NO_FACE, "show no face"), (Status.UNREADABLE, "cannot be read"):
        failed = np.flatnonzero(crops.statuses == STATUSES.index(status))
        if len(failed):
            examples = ", ".join(faces[index].name for index in failed[:3])
            logger.warning(
                f"left out {len(failed)} of {len(faces)} photographs that {reason}, such as {examples}"
            )
            usable[failed] = False
    return usable


def _withheld(people: list[str], present: np.ndarray, share: float, seen: Sequence[str] | None) -> np.ndarray:
    if seen is not None:
        keys = {person_key(name) for name in seen}
        new = np.array([person_key(name) not in keys for name in people])
        if (new & present).sum() >= 2 and (~new & present).sum() >= 2:
            return new
    if not share:
        return np.zeros(len(people), bool)
    draws = np.array([draw_for(name) for name in people])
    if present.sum() >= 4 * _FEWEST_UNSEEN_PEOPLE:  # a small share of a small set may draw nobody
        share = max(share, np.sort(draws[present])[_FEWEST_UNSEEN_PEOPLE])
    return draws < share


def _held_out_images(labels: np.ndarray, share: float) -> np.ndarray:
    """A fixed random `share` of the images, never a person's last one."""
    is_held = np.zeros(len(labels), bool)
    if share:
        order = np.random.default_rng(0).permutation(len(labels))
        spare = np.delete(order, np.unique(labels[order], return_index=True)[1])
        is_held[spare[: round(share * len(labels))]] = True
    return is_held
