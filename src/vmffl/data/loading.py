"""Loading batches with torch's DataLoader. Each is a function of the seed and the step alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from vmffl.data.augment import random_draws
from vmffl.data.crops import Crops
from vmffl.data.sampler import BatchSampler
from vmffl.data.workers import start_worker, starting_workers
from vmffl.errors import InputError

_NETWORK_STREAM = -1  # This keeps a network's and a loss's random numbers independent of a dataset's.


@contextmanager
def keeping_random_state(devices: list[int] | None = None) -> Iterator[None]:
    """Restore the global generators of Python, NumPy, torch and these GPUs when the block ends."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices or []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_host(*keys: int) -> None:
    """Seed the CPU generators that a user's transforms draw from."""
    seed = hash(keys) % 2**32  # NumPy accepts no larger seed.
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    """Seed every global generator that a network or a loss may draw from, on the CPU and on the GPUs."""
    seed_host(seed, _NETWORK_STREAM)
    torch.manual_seed(seed)


@dataclass(frozen=True)
class StepBatches(Dataset):
    """A dataset whose item `step` is this process's part of that step's batch.

    An item is a list of the crops (N, H, W, C), their labels (N,), their random numbers for `augment`
    and, with a teacher, its embeddings of them (N, d).
    """

    crops: Crops
    indices: np.ndarray  # For each face that the sampler draws from, its index in `crops`.
    labels: np.ndarray  # Of the same faces.
    sampler: BatchSampler
    positions: np.ndarray  # The part of the whole batch that this process takes.
    seed: int
    targets: np.ndarray | None = None  # A teacher's embedding of each of `crops`.

    def __getitem__(self, step: int) -> list[Tensor] | InputError:
        faces = self.sampler.batch(step)[self.positions]
        draws = random_draws(self.seed, step, self.sampler.batch_size)[self.positions]
        seed_host(self.seed, step, int(self.positions[0]))
        try:
            pixels = self.crops.take(self.indices[faces])
        except InputError as error:
            return error  # If a worker raised it, it would reach the user inside a traceback.
        labels = self.labels[faces].astype(np.int64)
        arrays = [pixels, labels, draws]
        if self.targets is not None:
            arrays.append(self.targets[self.indices[faces]])
        return [torch.from_numpy(array) for array in arrays]

    def load(self, steps: range, workers: int, device: torch.device) -> Iterator[list[Tensor]]:
        """Yield the items of these steps on the device, loaded by this many worker processes."""
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=start_worker,
        )
        with starting_workers():
            batches = iter(loader)
        for batch in batches:
            if isinstance(batch, InputError):
                raise batch
            yield [tensor.to(device, non_blocking=True) for tensor in batch]
