"""From faces or finished crops to embeddings, in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, get_args

import numpy as np
import torch
from tqdm import tqdm

from vmffl.align import Aligner, Crop, Face, Status
from vmffl.align.description import FaceChoice, Faces
from vmffl.data.cache import PASSING, RecordCache
from vmffl.data.crops import STATUSES, CachedCrops, Crops
from vmffl.devices import Precision, choose_device, choose_dtype, one_ahead
from vmffl.devices.threads import Item
from vmffl.embeddings.file import Embeddings
from vmffl.errors import InputError
from vmffl.images.reading import image_size
from vmffl.model.runners import Runner, TorchRunner, trial_pixels
from vmffl.model.spec import ModelCard


class Embedder:
    def __init__(self, card: ModelCard, runner: Runner, device: str | torch.device = "cpu") -> None:
        self.card, self.runner, self.device = card, runner, choose_device(device)
        self._aligner = Aligner(card.model.crop, self.device)
        self._dtype = torch.float32
        self._signature: np.ndarray | None = None
        # On a CPU, larger batches fall out of its cache.
        self._batch_size = 8 if self.device.type == "cpu" else 256

    def use_precision(self, precision: Precision) -> None:
        """16 bits are faster on a GPU, and move a cosine by about 0.001 (fp16) to 0.01 (bf16)."""
        dtype = choose_dtype(precision, self.device)
        if dtype != torch.float32 and not isinstance(self.runner, TorchRunner):
            raise InputError(
                "an ONNX file runs in its own precision: convert it with `vmffl import` to choose one"
            )
        self._dtype = dtype

    def signature(self) -> np.ndarray:
        """The embedding of a fixed picture: it tells models apart, and is alike on any device or in ONNX."""
        if self._signature is None or not getattr(self.runner, "is_fixed", False):
            self._signature = self.runner(trial_pixels(1, self.card.model.crop))[0][0]
        return self._signature

    def embed_faces(
        self, faces: Iterable[Face], unusable: Callable[[Crop], None], face: Faces | None = None
    ) -> Iterator[Embeddings]:
        """Embed in batches, in bounded memory, handing each picture without a usable face to `unusable`."""
        if face not in (None, "all", *get_args(FaceChoice)):
            raise InputError(f"face '{face}': expected all, {', '.join(get_args(FaceChoice))}")
        crops = self._aligner.noted(self._aligner.crops(faces, face), face)
        for batch in self._read_ahead(iter(lambda: list(islice(crops, self._batch_size)), [])):
            for crop in batch:
                if crop.problem:
                    unusable(crop)
            if usable := [crop for crop in batch if not crop.problem]:
                pixels = np.stack([crop.pixels for crop in usable if crop.pixels is not None])
                embedded = self.embed_crops(pixels, [crop.face.name for crop in usable])
                boxes = np.array([_box(crop) for crop in usable], np.float32) if face == "all" else None
                yield replace(embedded, people=[crop.face.person for crop in usable], boxes=boxes)

    def embed_crops(self, pixels: np.ndarray, names: Sequence[str] | None = None) -> Embeddings:
        """Embed one batch of finished crops: (N, height, width, channels) uint8."""
        if not len(pixels):  # which not every network takes
            return self.embed_crops(trial_pixels(1, self.card.model.crop)).take(np.arange(0))
        lowered = [] if self._dtype == torch.float32 else [self._dtype]
        vectors, norms, *kappa = self.runner(pixels, *lowered)
        if not np.isfinite(vectors).all():
            raise InputError(
                "the model gives embeddings that are not finite: its weights are damaged or diverged"
            )
        return self._with_kappa(
            Embeddings(names or [""] * len(pixels), vectors, kappa[0] if kappa else None, norms)
        )

    def _with_kappa(self, faces: Embeddings) -> Embeddings:
        rule = self.card.length_kappa
        return faces if rule is None or faces.norms is None else replace(faces, kappa=rule(faces.norms))

    def embed_stored(self, crops: Crops, indices: np.ndarray) -> Iterator[Embeddings]:
        starts = range(0, len(indices), self._batch_size)
        batches = self._read_ahead(crops.take(indices[start : start + self._batch_size]) for start in starts)
        for pixels in tqdm(
            batches, "Embedding", len(starts), unit="batch", disable=None, leave=False, delay=2
        ):
            yield self.embed_crops(pixels)

    def _read_ahead(self, batches: Iterator[Item]) -> Iterator[Item]:
        return one_ahead(batches) if self.device.type == "cuda" else batches

    def embed_cached(self, crops: CachedCrops) -> Embeddings:
        """The embeddings of all these crops, computed once for each model."""
        dim, extras = len(self.signature()), 1 + self.card.has_head

        def produce(indices: np.ndarray) -> Iterator[tuple[int, bytes]]:
            tags = iter(
                np.where(crops.statuses[indices] == STATUSES.index(Status.UNREADABLE), PASSING, 0).tolist()
            )
            for batch in self.embed_stored(crops, indices):
                columns: list[Any] = [batch.embeddings, batch.norms, batch.kappa][: 1 + extras]
                yield from (
                    (next(tags), row.tobytes()) for row in np.column_stack(columns).astype(np.float32)
                )

        recipe = (
            f"{self.runner.fingerprint()}:{self.card.model}:{self.device.type}:{self._dtype}:{crops.recipe}"
        )
        cache = RecordCache("embeddings", recipe, crops.keys, 4 * (dim + extras), produce)
        cache.fill("Embedding", block=16 * self._batch_size)
        table = cache.take(np.arange(len(crops.keys))).view(np.float32)
        kappa = table[:, -1] if self.card.has_head else None
        return self._with_kappa(Embeddings([""] * len(table), table[:, :dim], kappa, table[:, dim]))


def _box(crop: Crop) -> Any:
    """The detected face's, or else the whole picture."""
    if crop.box is not None or crop.face.source is None:
        return crop.box
    height, width = image_size(crop.face.source)
    return 0, 0, width, height
