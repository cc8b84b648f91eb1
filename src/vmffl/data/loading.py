"""Each step's batch through torch's DataLoader, as a function of the seed and the step alone."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vmffl.data.augment import random_draws
from vmffl.data.crops import Crops
from vmffl.data.sampler import BatchSampler
from vmffl.errors import InputError


@contextmanager
def keeping_random_state(devices: list[int] | None = None) -> Iterator[None]:
    """Python's, NumPy's and torch's global generators are afterwards as they were, with these GPUs'."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices or []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_host(*keys: int) -> None:
    """Seed the generators that a user's transforms draw from."""
    seed = hash(keys) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@dataclass(frozen=True)
class StepBatches(Dataset):
    """Item `step` is that step's crops (N, H, W, C), labels (N,) and augmentation draws, at `positions`."""

    crops: Crops
    indices: np.ndarray  # into the crops, of each face that the sampler draws from
    labels: np.ndarray
    sampler: BatchSampler
    positions: np.ndarray  # in the whole batch
    seed: int

    def __getitem__(self, step: int) -> list[Tensor] | InputError:
        faces = self.sampler.batch(step)[self.positions]
        draws = random_draws(self.seed, step, self.sampler.batch_size)[self.positions]
        seed_host(self.seed, step, int(self.positions[0]))
        try:
            pixels = self.crops.take(self.indices[faces])
        except InputError as error:
            return error  # raised in a worker, it would reach the user inside a traceback
        return [torch.from_numpy(array) for array in (pixels, self.labels[faces].astype(np.int64), draws)]

    def load(self, steps: range, workers: int, device: torch.device) -> Iterator[list[Tensor]]:
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=_start_worker,
        )
        for batch in loader:
            if isinstance(batch, InputError):
                raise batch
            yield [tensor.to(device, non_blocking=True) for tensor in batch]


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # or Ctrl-C would end it before the trainer has saved a checkpoint
