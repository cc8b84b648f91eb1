"""Choosing and loading the images of each batch. A batch is a function of the seed and the step alone."""

import multiprocessing
import os
import random
import signal
import threading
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
from vmffl.devices.hardware import CPU
from vmffl.errors import InputError

_RANDOM_STREAM = 0  # This keeps the order independent of the augmentation, which has the same seed.
_NETWORK_STREAM = -1  # This keeps a network's and a loss's random numbers independent of a dataset's.
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_KNOWS_SENDERS = hasattr(signal, "sigwaitinfo")  # Linux does; macOS and Windows do not.


class BatchSampler:
    """Computes a step's batch from the seed and the step alone, so resuming and splitting need no state.

    An epoch is a shuffle of all the images, without the last incomplete batch.

    Args:
        labels: Each image's identity, as a number.
        batch_size: The number of images in a batch, or all the images if there are fewer.
        seed: The seed of the order.
        balance: Above 0, images are drawn with weight n^-balance instead, where n is the number of images
            of their identity. At 1, all identities are drawn equally often.
        per_person: Above 1, an identity's images come in runs of up to this many.
    """

    def __init__(
        self, labels: np.ndarray, batch_size: int, seed: int, balance: float = 0, per_person: int = 1
    ) -> None:
        self.batch_size = min(batch_size, len(labels))
        self.steps_per_epoch = len(labels) // self.batch_size
        self._labels = labels
        self._seed = seed
        self._run_length = per_person
        self._cumulative_weights: np.ndarray | None = None
        if balance:
            identity_sizes = np.bincount(labels)[labels]
            self._cumulative_weights = np.cumsum(identity_sizes ** -float(balance))
        self._epoch: int | None = None  # The epoch whose order is kept.
        self._order = np.empty(0)

    def batch(self, step: int) -> np.ndarray:
        """Return the indices of this step's images."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._order = self._shuffle(epoch)
            self._epoch = epoch
        start = position * self.batch_size
        return self._order[start : start + self.batch_size]

    def _shuffle(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self._seed, _RANDOM_STREAM, epoch])
        order = random.permutation(len(self._labels))
        if self._cumulative_weights is not None:
            # With evenly spaced draws, every image comes up as often as its weight says, to within one.
            spacing = self._cumulative_weights[-1] / len(order)
            order = np.searchsorted(self._cumulative_weights, (order + random.random()) * spacing)
        if self._run_length > 1:
            order = self._in_runs(order, random)
        return order

    def _in_runs(self, order: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Sort by identity, cut each identity into runs, and shuffle the runs."""
        order = order[np.argsort(self._labels[order], kind="stable")]
        labels = self._labels[order]
        positions = np.arange(len(order))
        position_in_run = (positions - np.searchsorted(labels, labels)) % self._run_length
        # Each image takes the random key of the first image of its run, so that the run stays together.
        sort_keys = random.random(len(order))[positions - position_in_run]
        return order[np.argsort(sort_keys, kind="stable")]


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
            pin_memory=device.type != "cpu",
            worker_init_fn=_start_worker,
        )
        with _starting_workers():
            batches = iter(loader)
        for batch in batches:
            if isinstance(batch, InputError):
                raise batch
            yield [tensor.to(device, non_blocking=True) for tensor in batch]


@contextmanager
def keeping_random_state(device: torch.device = CPU) -> Iterator[None]:
    """Restore the global generators of Python, NumPy, torch and this device when the block ends."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        indices = [] if device.type == "cpu" else [device.index]
        with torch.random.fork_rng(indices, device_type=device.type):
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


@contextmanager
def _starting_workers() -> Iterator[None]:
    """Block the stop signals in this thread. A new worker inherits that, so it is safe from its start."""
    if not _KNOWS_SENDERS:
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _start_worker(_: int) -> None:
    """Prepare a worker process. This is a DataLoader's `worker_init_fn`."""
    cv2.setNumThreads(0)
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # A terminal sends Ctrl-C to its whole process group.
    if _KNOWS_SENDERS:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        threading.Thread(target=_obey_only_the_trainer, daemon=True).start()


def _obey_only_the_trainer() -> None:
    """The DataLoader ends a worker with SIGTERM, so that signal cannot simply be ignored."""
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    while signal.sigwaitinfo(_STOP_SIGNALS).si_pid != trainer.pid:
        pass
    os._exit(0)
