"""Measuring a run as it goes: on held-out images, on held-out people, and on benchmarks."""

import logging

import numpy as np
import torch

from vmffl.benchmarks import Benchmark, all_pairs_of
from vmffl.data.crops import Crops
from vmffl.evaluation import BenchmarkSettings, evaluate, open_benchmark
from vmffl.evaluation.faces import crops_of, overlap_note
from vmffl.losses.sharded import share
from vmffl.model import Embeddings, FaceModel
from vmffl.model.encoder import to_input
from vmffl.model.spec import Pooling, Score
from vmffl.model.templates import require_kappa
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.training.objective import Objective
from vmffl.training.world import World

logger = logging.getLogger(__name__)
Figures = dict[str, float | None]


def open_benchmarks(config: TrainConfig) -> list[tuple[BenchmarkSettings, Benchmark]]:
    """Read every list and find every file. A benchmark without a root takes the training data's."""
    opened = []
    for settings in config.validation.benchmarks:
        require_kappa(config.stage == "confidence", settings.score, settings.pool)
        if settings.root is None and settings.benchmark != "bin":
            settings = settings.model_copy(update={"root": config.data.root, "aligned": config.data.aligned})
        opened.append((settings, open_benchmark(settings)))
    return opened


class Validator:
    def __init__(
        self,
        config: TrainConfig,
        benchmarks: list[tuple[BenchmarkSettings, Benchmark]],
        model: FaceModel,
        data: TrainingData,
        world: World,
    ) -> None:
        self._model, self._data, self._world = model, data, world
        self._batch_size = max(config.optim.batch_size // config.optim.accumulate, world.size)
        self.warnings = [note for _, b in benchmarks if (note := overlap_note(model, b))]
        for warning in self.warnings:
            logger.warning(warning)
        self._tests: dict[str, tuple[Benchmark, Crops, np.ndarray, Score, Pooling | None]] = {}
        for settings, benchmark in benchmarks if world.is_first else []:
            crops, label = crops_of(benchmark, model), settings.label
            label += f"-{len(self._tests) + 1}" if label in self._tests else ""
            indices = np.arange(len(benchmark.faces))
            self._tests[label] = benchmark, crops, indices, settings.score, settings.pool
        if world.is_first and data.unseen.has_both_kinds_of_pair:
            unseen = all_pairs_of("held-out people", data.unseen.labels)
            self._tests["held_out_people"] = unseen, data.crops, data.unseen.indices, "cosine", None

    def __call__(self, objective: Objective) -> Figures:
        """Every process must call this. Only the first one's figures are complete."""
        figures = self._held_out_figures(objective) | self.verification_figures()
        shown = [f"{key} {value:.4f}" for key, value in figures.items() if value is not None]
        if shown:
            logger.info(", ".join(shown))
        return figures

    def verification_figures(self) -> Figures:
        figures: Figures = {}
        for label, (benchmark, crops, indices, score, pooling) in self._tests.items():
            faces = Embeddings.join(self._model.embed_stored(crops, indices))
            figures |= {
                f"{label}/{k}": v for k, v in evaluate(benchmark, faces, score, pooling).headline().items()
            }
        return figures

    @torch.no_grad()
    def _held_out_figures(self, objective: Objective) -> Figures:
        held_out, world = self._data.held_out, self._world
        if len(held_out) < world.size:
            return {}
        objective.eval()
        predict = (
            getattr(objective.loss, "predict", None) if hasattr(objective.first_loss, "predict") else None
        )
        totals = torch.zeros(2, device=world.device)
        batches = max(len(held_out) // self._batch_size, 1)
        for index in range(batches):
            batch = held_out.where(share(len(held_out), index, batches))
            mine = batch.where(share(len(batch), world.rank, world.size))
            features = objective.network(
                to_input(torch.from_numpy(self._data.crops.take(mine.indices)).to(world.device))
            )
            labels = torch.from_numpy(mine.labels).to(world.device).long()
            totals[0] += objective.loss(features, labels) * len(mine)
            totals[1] += (predict(features) == labels).sum() if predict else 0
        loss, accuracy = (world.sum(totals) / len(held_out)).tolist()
        return {"held_out/loss": loss, "held_out/accuracy": accuracy} if predict else {"held_out/loss": loss}
