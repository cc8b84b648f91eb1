"""A user's map-style dataset of (image, label) pairs, as a source of labelled faces."""

from collections.abc import Iterable, Sized
from typing import Protocol, TypeGuard

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm

from vmffl.align import Face, Status
from vmffl.data.loading import keeping_random_state, seed_host
from vmffl.data.sources import UNLABELLED, LabelledFaces, indexed
from vmffl.errors import InputError
from vmffl.images.reading import as_source

_CHECKED_TARGETS = 32  # How many of a dataset's `targets` are compared with the labels that it returns.
_LABELS_PER_BATCH = 256


def open_dataset(
    dataset: object,
    aligned: bool | None = None,
    workers: int = 0,
    is_cached: bool = False,
    needs_labels: bool = True,
) -> LabelledFaces:
    """Index a dataset. Identities are named by its `classes`, as in torchvision, or else by their labels.

    With `is_cached`, random transforms give a row the same image each time it is read. Without
    `needs_labels`, the items may be bare images.
    """
    if not _is_map_style(dataset):
        raise InputError(
            f"dataset: the type {type(dataset).__name__} is not map-style. "
            "Pass a dataset that supports len() and indexing, and is not an IterableDataset."
        )
    if len(dataset) == 0:
        raise InputError("dataset: it is empty")
    if not needs_labels and not isinstance(dataset[0], tuple | list):
        dataset = _WithoutLabels(dataset)
    distinct, labels = np.unique(_read_labels(dataset, workers), return_inverse=True)
    identities = distinct.tolist()
    classes = getattr(dataset, "classes", None)  # In a user's dataset, this may be a count or a set.
    are_indices = distinct.dtype.kind == "i" and distinct[0] >= 0
    if are_indices and _is_map_style(classes) and distinct[-1] < len(classes):
        identities = [classes[label] for label in identities]
    return indexed(_Images(dataset, aligned, is_cached), labels, [str(identity) for identity in identities])


class _MapStyle(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, row: int, /) -> object: ...


def _is_map_style(dataset: object) -> TypeGuard[_MapStyle]:
    if isinstance(dataset, IterableDataset):
        return False
    return isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")


def _image_and_label(dataset: _MapStyle, row: int) -> tuple[object, object]:
    item = dataset[row]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError(f"dataset[{row}] must be a pair (image, label), not {item!r:.80}")
    return item[0], item[1]


class _WithoutLabels:
    """A dataset of bare images, as one of (image, `UNLABELLED`)."""

    def __init__(self, dataset: _MapStyle) -> None:
        self._dataset = dataset
        self.targets = np.full(len(dataset), UNLABELLED)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: int) -> tuple[object, str]:
        return self._dataset[row], UNLABELLED


class _Images:
    """A `Store` of the dataset's images."""

    def __init__(self, dataset: _MapStyle, aligned: bool | None, is_cached: bool) -> None:
        self._dataset = dataset
        self._is_cached = is_cached
        self._status = Status.ALIGNED if aligned else None

    def name(self, row: int) -> str:
        """Return what to call a row in messages."""
        return f"dataset[{row}]"

    def face(self, row: int) -> Face:
        """Return a row's face."""
        name = self.name(row)
        return Face(name, as_source(self._image(row), name), aligned_as=self._status)

    def _image(self, row: int) -> object:
        if not self._is_cached:
            return _image_and_label(self._dataset, row)[0]
        # The cache reads an image for its key and again for its crop, so both need the same random state.
        with keeping_random_state():
            seed_host(row)
            return _image_and_label(self._dataset, row)[0]

    def stamps(self, rows: np.ndarray) -> Iterable[str]:
        """Yield each row's stamp, for which its image has to be read."""
        for row in tqdm(rows.tolist(), "Reading", unit="image", disable=None, leave=False, delay=2):
            yield self.face(row).stamp()


class _Labels(Dataset[int | str]):
    """The dataset's labels alone, so that data-loading workers need not send the images back."""

    def __init__(self, dataset: _MapStyle) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: int) -> int | str:
        _, label = _image_and_label(self._dataset, row)
        plain = np.asarray(label).tolist()  # A tensor or NumPy number becomes a Python one.
        if isinstance(plain, list) and len(plain) == 1:
            plain = plain[0]
        if not isinstance(plain, int | str):
            raise InputError(f"dataset[{row}]: its label must be an integer or a string, not {label!r:.80}")
        return plain


def _read_labels(dataset: _MapStyle, workers: int) -> np.ndarray:
    labels = _Labels(dataset)
    targets = getattr(dataset, "targets", None)
    sample_rows = np.linspace(0, len(labels) - 1, _CHECKED_TARGETS).astype(int).tolist()
    sample = [labels[row] for row in sample_rows]
    # torchvision's `targets` saves reading every image, unless a transform makes the labels differ from it.
    if isinstance(targets, Sized) and len(targets) == len(labels):
        target_array = np.asarray(targets)
        if target_array[sample_rows].tolist() == sample:
            return target_array

    loader = DataLoader(labels, _LABELS_PER_BATCH, num_workers=workers, collate_fn=list)
    batches = tqdm(loader, "Reading labels", disable=None, leave=False, delay=2)
    return np.array([label for batch in batches for label in batch])
