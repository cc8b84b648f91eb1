"""This process's part of each step's batch, read ahead and augmented on the device."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vmffl.data.augment import augment, random_draws
from vmffl.data.sampler import BatchSampler
from vmffl.losses.sharded import share
from vmffl.model.encoder import to_input
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.training.world import World

_STEPS_AHEAD = 4


@dataclass(frozen=True)
class Part:
    """One forward pass on one process."""

    images: Tensor
    labels: Tensor
    sizes: list[int]  # of every process's part in this pass


def part_sizes(total: int, ranks: int) -> list[int]:
    return [len(range(total)[share(total, rank, ranks)]) for rank in range(ranks)]


class Batches:
    def __init__(self, data: TrainingData, config: TrainConfig, world: World) -> None:
        self.sampler = BatchSampler(
            data.train.labels,
            config.optim.batch_size,
            config.seed,
            config.data.balance,
            config.data.per_person,
        )
        self._data, self._config, self._world = data, config, world
        positions, passes = np.arange(self.sampler.batch_size), config.optim.accumulate
        wholes = [positions[share(len(positions), index, passes)] for index in range(passes)]
        self._mine = np.concatenate([whole[share(len(whole), world.rank, world.size)] for whole in wholes])
        self._sizes = [part_sizes(len(whole), world.size) for whole in wholes]
        self.smallest_part = min(map(min, self._sizes))

    def steps(self, first: int, stop: int) -> Iterator[list[Part]]:
        with ThreadPoolExecutor(_STEPS_AHEAD) as readers:
            pending: deque[Future[list[Tensor]]] = deque()
            for step in range(first, stop):
                for ahead in range(step + len(pending), min(step + _STEPS_AHEAD, stop)):
                    pending.append(readers.submit(self._read, ahead, self.sampler.batch(ahead)))
                yield self._on_device(pending.popleft().result())

    def _read(self, step: int, batch: np.ndarray) -> list[Tensor]:
        mine = self._data.train.where(batch[self._mine])
        draws = random_draws(self._config.seed, step, len(batch))[self._mine]
        tensors = map(
            torch.from_numpy, (self._data.crops.take(mine.indices), mine.labels.astype(np.int64), draws)
        )
        if self._world.device.type != "cuda":
            return list(tensors)
        with torch.cuda.device(self._world.device):  # a new thread starts on the first GPU
            return [tensor.pin_memory() for tensor in tensors]

    def _on_device(self, tensors: list[Tensor]) -> list[Part]:
        pixels, labels, draws = (tensor.to(self._world.device, non_blocking=True) for tensor in tensors)
        images = augment(to_input(pixels), draws, self._config.augment)
        counts = [sizes[self._world.rank] for sizes in self._sizes]
        return [
            Part(*part) for part in zip(images.split(counts), labels.split(counts), self._sizes, strict=True)
        ]
