"""A user's map-style dataset of (picture, label), as a source of labelled faces."""

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from vmffl.align import Face, Status
from vmffl.data.sources import LabelledFaces, indexed
from vmffl.errors import InputError
from vmffl.images.reading import as_source

_CHECKED_TARGETS = 32


class _Items:
    def __init__(self, dataset: Any, aligned: bool | None) -> None:
        self._dataset, self._status = dataset, Status.ALIGNED if aligned else None

    def _item(self, row: int) -> tuple[Any, Any]:
        item = self._dataset[row]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"dataset[{row}] must be a pair (picture, label), not {item!r:.80}")
        return item[0], item[1]

    def name(self, row: int) -> str:
        return f"dataset[{row}]"

    def face(self, row: int) -> Face:
        name = self.name(row)
        return Face(name, as_source(self._item(row)[0], name), aligned_as=self._status)

    def stamps(self, rows: np.ndarray) -> Iterable[str]:
        for row in tqdm(rows.tolist(), "Reading", unit="picture", disable=None, leave=False, delay=2):
            yield self.face(row).stamp()

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: int) -> int | str:
        """The label alone, so that loading processes need not send the pictures back."""
        label = self._item(row)[1]
        plain = np.asarray(label).tolist()
        if isinstance(plain, list) and len(plain) == 1:
            plain = plain[0]
        if not isinstance(plain, int | str):
            raise InputError(f"dataset[{row}]: its label must be a whole number or a name, not {label!r:.80}")
        return plain


def open_dataset(dataset: Any, aligned: bool | None = None, workers: int = 0) -> LabelledFaces:
    """People go by the dataset's `classes`, as torchvision's have them, or else by their labels."""
    if isinstance(dataset, IterableDataset) or not (
        isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    ):
        raise InputError(f"dataset: a {type(dataset).__name__} is not map-style; it needs len() and indexing")
    if not len(dataset):
        raise InputError("dataset: it is empty")
    items = _Items(dataset, aligned)
    distinct, labels = np.unique(
        _labels(items, getattr(dataset, "targets", None), workers), return_inverse=True
    )
    classes = getattr(dataset, "classes", ())
    is_named = distinct.dtype.kind == "i" and distinct[0] >= 0 and distinct[-1] < len(classes)
    return indexed(items, labels, [str(classes[label] if is_named else label) for label in distinct.tolist()])


def _labels(items: _Items, targets: Any, workers: int) -> np.ndarray:
    """`targets` spares reading every picture, unless a transform makes the labels differ from it."""
    sample = np.linspace(0, len(items) - 1, _CHECKED_TARGETS).astype(int).tolist()
    sampled = [items[row] for row in sample]
    if isinstance(targets, Sized) and len(targets) == len(items):
        targets = np.asarray(targets)
        if targets[sample].tolist() == sampled:
            return targets
    loader: DataLoader = DataLoader(items, 256, num_workers=workers, collate_fn=list)  # type: ignore[arg-type]
    return np.array(
        [
            label
            for batch in tqdm(loader, "Reading labels", disable=None, leave=False, delay=2)
            for label in batch
        ]
    )
