"""This process's share of each step's batch, divided into micro-batches for gradient accumulation."""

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
    """The input of one forward pass in one process."""

    pixels: Tensor  # (N, H, W, C) uint8
    labels: Tensor  # (N,)
    draws: Tensor  # The random numbers for each image's augmentation.
    sizes: list[int]  # Every process's N in this forward pass, by rank.
    targets: Tensor | None = None  # (N, d): the teacher's embeddings, if the run has a teacher.


class Batches:
    """The micro-batches of every step, for this process.

    A batch is divided first among the gradient accumulation steps, and each part then among the processes.
    """

    def __init__(self, data: TrainingData, config: TrainConfig, world: World) -> None:
        faces = data.train
        self.sampler = BatchSampler(
            faces.labels, config.optim.batch_size, config.seed, config.data.balance, config.data.per_person
        )
        self._world = world
        self._workers = config.data.workers_on(world.device)

        self._sizes: list[list[int]] = []  # By accumulation step, then by rank.
        own_positions = []
        for positions in _divide(np.arange(self.sampler.batch_size), config.optim.accumulate):
            positions_by_rank = _divide(positions, world.size)
            self._sizes.append([len(part) for part in positions_by_rank])
            own_positions.append(positions_by_rank[world.rank])
        self.smallest_micro_batch = min(min(sizes) for sizes in self._sizes)
        self._source = StepBatches(
            data.crops,
            faces.indices,
            faces.labels,
            self.sampler,
            np.concatenate(own_positions),
            config.seed,
            data.targets,
        )

    def steps(self, first: int, stop: int) -> Generator[list[MicroBatch], None, None]:
        """Yield the micro-batches of each step in `range(first, stop)`."""
        own_sizes = [sizes[self._world.rank] for sizes in self._sizes]
        for tensors in self._source.load(range(first, stop), self._workers, self._world.device):
            parts = zip(self._sizes, *(tensor.split(own_sizes) for tensor in tensors), strict=True)
            yield [
                MicroBatch(pixels, labels, draws, sizes, *targets)
                for sizes, pixels, labels, draws, *targets in parts
            ]


def _divide(positions: np.ndarray, parts: int) -> list[np.ndarray]:
    return [positions[share(len(positions), index, parts)] for index in range(parts)]
