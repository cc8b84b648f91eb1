"""Measuring a run as it goes: on held-out images, on held-out people, and on benchmarks."""

import logging
import re
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch

from vmffl.benchmarks import Benchmark, all_pairs_of
from vmffl.data.crops import Crops
from vmffl.data.loading import seed_host
from vmffl.embeddings import Embeddings
from vmffl.embeddings.scoring import Pooling, Score
from vmffl.embeddings.templates import require_kappa
from vmffl.errors import InputError
from vmffl.evaluation import BenchmarkSettings, evaluate, open_benchmark
from vmffl.evaluation.faces import crops_of, overlap_note
from vmffl.evaluation.intervals import Bootstrap
from vmffl.evaluation.result import headline_keys
from vmffl.losses.sharded import share
from vmffl.model import FaceModel
from vmffl.model.preprocessing import to_input
from vmffl.training.best import best_key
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
        if settings.root is None and settings.benchmark != "bin" and config.data.root is not None:
            settings = settings.model_copy(update={"root": config.data.root, "aligned": config.data.aligned})
        try:
            opened.append((settings, open_benchmark(settings, crop=config.model.crop)))
        except InputError as error:  # here `vmffl eval`'s flags are keys
            message = re.sub(r"--(root|protocol)\b", r"the key '\1'", str(error))
            raise InputError(f"validation.benchmarks, {settings.label}: {message}") from None
    return opened


class _Test(NamedTuple):
    benchmark: Benchmark
    crops: Crops
    indices: np.ndarray
    score: Score = "cosine"
    pooling: Pooling | None = None


class Validator:
    def __init__(
        self,
        config: TrainConfig,
        benchmarks: list[tuple[BenchmarkSettings, Benchmark]],
        model: FaceModel,
        data: TrainingData,
        world: World,
    ) -> None:
        self.model, self._data, self._world = model, data, world
        self._batch_size = max(config.optim.batch_size // config.optim.accumulate, world.size)
        self.warnings = [note for _, b in benchmarks if (note := overlap_note(model, b))]
        for warning in self.warnings:
            logger.warning(warning)
        self.draws: dict[str, dict[str, Any]] = {}
        self._tests: dict[str, _Test] = {}
        for settings, benchmark in benchmarks:
            label = settings.label
            label += f"-{len(self._tests) + 1}" if label in self._tests else ""
            crops, indices = crops_of(benchmark, model), np.arange(len(benchmark.faces))
            self._tests[label] = _Test(benchmark, crops, indices, settings.score, settings.pool)
        if data.unseen.has_both_kinds_of_pair:
            unseen = all_pairs_of("held-out people", data.unseen.labels)
            self._tests["held_out_people"] = _Test(unseen, data.crops, data.unseen.indices)
        keys = [
            f"{label}/{key}" for label, test in self._tests.items() for key in headline_keys(test.benchmark)
        ]
        keys += ["held_out/loss", "held_out/accuracy"] if len(data.held_out) >= world.size else []
        self.best_key = config.validation.best and best_key(config.validation.best, keys)

    def __call__(self, objective: Objective, resample: bool = False) -> Figures:
        """Every process must call this. Only the first one's figures are complete."""
        figures = self._held_out_figures(objective) | (
            self.verification_figures(resample) if self._world.is_first else {}
        )
        shown = [f"{key} {value:.4f}" for key, value in figures.items() if value is not None]
        if shown:
            logger.info(", ".join(shown))
        return figures

    def verification_figures(self, resample: bool = False) -> Figures:
        """With `resample`, the figures in each draw of the bootstrap are left in `draws`."""
        figures: Figures = {}
        for label, test in self._tests.items():
            seed_host(0)  # a dataset's random transforms are the same at every validation
            faces = Embeddings.join(self.model.embed_stored(test.crops, test.indices))
            bootstrap = Bootstrap(test.benchmark) if resample else None
            result = evaluate(test.benchmark, faces, test.score, test.pooling, bootstrap=bootstrap)
            figures |= {f"{label}/{key}": value for key, value in result.headline().items()}
            for key in result.draws.keys() & result.headline().keys() if bootstrap else ():
                assert bootstrap is not None
                self.draws[f"{label}/{key}"] = {
                    "people": zlib.crc32(bootstrap.people.tobytes()),
                    "draws": result.draws[key].round(5).tolist(),
                }
        return figures

    @torch.no_grad()
    def _held_out_figures(self, objective: Objective) -> Figures:
        held_out, world = self._data.held_out, self._world
        if len(held_out) < world.size:
            return {}
        objective.eval()
        predict: Any = objective.loss.predict if hasattr(objective.first_loss, "predict") else None
        totals = torch.zeros(2, device=world.device)
        batches = max(len(held_out) // self._batch_size, 1)
        for index in range(batches):
            batch = held_out.where(share(len(held_out), index, batches))
            mine = batch.where(share(len(batch), world.rank, world.size))
            pixels = torch.from_numpy(self._data.crops.take(mine.indices)).to(world.device)
            labels = torch.from_numpy(mine.labels).to(world.device).long()
            loss, features = objective(to_input(pixels), labels)
            totals[0] += loss * len(mine)
            totals[1] += (predict(features) == labels).sum() if predict else 0
        mean_loss, accuracy = (world.sum(totals) / len(held_out)).tolist()
        return {"held_out/loss": mean_loss} | ({"held_out/accuracy": accuracy} if predict else {})
