"""From faces or finished crops to embeddings, in batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from tqdm import tqdm

from vmffl.align import Aligner, Crop, Face
from vmffl.data.cache import RecordCache
from vmffl.data.crops import CachedCrops, Crops
from vmffl.devices import choose_device
from vmffl.embeddings.file import Embeddings
from vmffl.errors import InputError
from vmffl.model.runners import Runner, trial_pixels
from vmffl.model.spec import ModelCard


class Embedder:
    def __init__(self, card: ModelCard, runner: Runner, device: str | torch.device = "cpu") -> None:
        self.card, self.runner, self.device = card, runner, choose_device(device)
        self._aligner = Aligner(card.model.crop, self.device)
        self._batch_size = 32 if self.device.type == "cpu" else 256

    def signature(self) -> np.ndarray:
        """The embedding of a fixed picture: it tells models apart, and is alike on any device or in ONNX."""
        return self.embed_crops(trial_pixels(1, self.card.model.crop)).embeddings[0]

    def embed_faces(self, faces: Iterable[Face], unusable: Callable[[Crop], None]) -> Iterator[Embeddings]:
        """Embed in batches, in bounded memory, handing each picture without a usable face to `unusable`."""
        crops = self._aligner.noted(self._aligner.crops(faces))
        while batch := list(islice(crops, self._batch_size)):
            for crop in batch:
                if crop.problem:
                    unusable(crop)
            if usable := [crop for crop in batch if not crop.problem]:
                pixels = np.stack([crop.pixels for crop in usable if crop.pixels is not None])
                embedded = self.embed_crops(pixels, [crop.face.name for crop in usable])
                yield replace(embedded, people=[crop.face.person for crop in usable])

    def embed_crops(self, pixels: np.ndarray, names: Sequence[str] | None = None) -> Embeddings:
        """Embed one batch of finished crops: (N, height, width, channels) uint8."""
        if not len(pixels):  # which not every network takes
            return self.embed_crops(trial_pixels(1, self.card.model.crop)).take(np.arange(0))
        vectors, norms, *kappa = self.runner(pixels)
        if not np.isfinite(vectors).all():
            raise InputError(
                "the model gives embeddings that are not finite: its weights are damaged or diverged"
            )
        return Embeddings(names or [""] * len(pixels), vectors, kappa[0] if kappa else None, norms)

    def embed_stored(self, crops: Crops, indices: np.ndarray) -> Iterator[Embeddings]:
        starts = range(0, len(indices), self._batch_size)
        for start in tqdm(starts, "Embedding", unit="batch", disable=None, leave=False, delay=2):
            yield self.embed_crops(crops.take(indices[start : start + self._batch_size]))

    def embed_cached(self, crops: CachedCrops) -> Embeddings:
        """The embeddings of all these crops, computed once for each model."""
        trial = self.runner(trial_pixels(1, self.card.model.crop))
        dim, extras = trial[0].shape[1], len(trial) - 1

        def produce(indices: np.ndarray) -> Iterator[tuple[int, bytes]]:
            for batch in self.embed_stored(crops, indices):
                columns = [
                    values for values in (batch.embeddings, batch.norms, batch.kappa) if values is not None
                ]
                yield from ((0, row.tobytes()) for row in np.column_stack(columns).astype(np.float32))

        recipe = f"{self.runner.fingerprint()}:{self.card.model}:{self.device.type}:{crops.recipe}"
        cache = RecordCache("embeddings", recipe, crops.keys, 4 * (dim + extras), produce)
        cache.fill("Embedding")
        table = cache.take(np.arange(len(crops.keys))).view(np.float32)
        return Embeddings(
            [""] * len(table), table[:, :dim], table[:, -1] if extras > 1 else None, table[:, dim]
        )
