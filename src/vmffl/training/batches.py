"""This process's share of each step's batch, divided into forward passes."""

from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vmffl.data.loading import StepBatches
from vmffl.data.sampler import BatchSampler
from vmffl.losses.sharded import share
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.training.world import World


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass on one process."""

    pixels: Tensor  # (N, H, W, C) uint8
    labels: Tensor
    draws: Tensor  # for augmentation
    sizes: list[int]  # every process's N in this pass


class Batches:
    def __init__(self, data: TrainingData, config: TrainConfig, world: World) -> None:
        faces, passes = data.train, config.optim.accumulate
        self.sampler = BatchSampler(
            faces.labels, config.optim.batch_size, config.seed, config.data.balance, config.data.per_person
        )
        positions = np.arange(self.sampler.batch_size)
        wholes = [positions[share(len(positions), index, passes)] for index in range(passes)]
        shares = [
            [whole[share(len(whole), rank, world.size)] for rank in range(world.size)] for whole in wholes
        ]
        self._sizes = [[len(part) for part in parts] for parts in shares]
        self.smallest_pass = min(map(min, self._sizes))
        mine = np.concatenate([parts[world.rank] for parts in shares])
        self._source = StepBatches(data.crops, faces.indices, faces.labels, self.sampler, mine, config.seed)
        self._world, self._workers = world, config.data.workers_on(world.device)

    def steps(self, first: int, stop: int) -> Generator[list[MicroBatch], None, None]:
        counts = [sizes[self._world.rank] for sizes in self._sizes]
        for batch in self._source.load(range(first, stop), self._workers, self._world.device):
            pixels, labels, draws = (tensor.split(counts) for tensor in batch)
            yield list(map(MicroBatch, pixels, labels, draws, self._sizes))
