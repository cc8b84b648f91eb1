"""Validation during training, on held-out images and identities and on benchmarks, and its best value."""

import logging
import math
import zlib
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from vmffl.benchmarks import Benchmark, Metric, all_pairs_of
from vmffl.data.crops import Crops
from vmffl.data.loading import seed_all
from vmffl.devices.processes import StopRequests, Team, share
from vmffl.embeddings.scores import require_kappa
from vmffl.errors import InputError, suggestion
from vmffl.evaluation import BenchmarkSettings, Result, open_benchmark
from vmffl.evaluation.config import unused_label
from vmffl.evaluation.faces import crops_of, overlap_note
from vmffl.evaluation.intervals import Bootstrap
from vmffl.evaluation.metrics import headline_metrics
from vmffl.evaluation.result import HEADLINE_KEYS
from vmffl.evaluation.run import Evaluation
from vmffl.losses.teacher import agreement
from vmffl.model import FaceModel
from vmffl.model.preprocessing import to_input
from vmffl.training.config import TrainConfig
from vmffl.training.dataset import TrainingData
from vmffl.training.objective import Objective

logger = logging.getLogger(__name__)
MetricValues = dict[str, float | None]  # By the key in the run's log, such as `lfw/accuracy`.

HELD_OUT_LOSS = Metric("held_out/loss", "loss", higher_is_better=False)
HELD_OUT_ACCURACY = Metric("held_out/accuracy", "accuracy")
HELD_OUT_AGREEMENT = Metric("held_out/agreement", "agreement")  # The mean cosine with the teacher.
_DECIMALS_OF_DRAWS = 5
_SAME_VALUE = 1e-5  # Two measurements of one model may differ by this fraction, through rounding.
_SEED = 0  # A dataset's transforms, the network and the loss get the same seed at every validation.


class StoredDraws(TypedDict):
    """One metric's entry in a run's bootstrap.json."""

    people: int  # A checksum that tells whether two runs resampled the same identities.
    draws: list[float]  # The metric in each bootstrap sample.


@dataclass
class Best:
    """A metric's best value so far, or None before the first measurement, and the step of that value."""

    metric: Metric
    value: float | None = None
    step: int = 0

    def is_beaten_by(self, value: float | None) -> bool:
        """Return whether this value was measured, and is the best so far."""
        if value is None or not math.isfinite(value):
            return False
        return self.value is None or self.metric.is_better(value, than=self.value)


def is_fraction(key: str) -> bool:
    """Return whether a logged metric is a fraction. The loss is not, and a benchmark's own need not be."""
    return key.rpartition("/")[2] in HEADLINE_KEYS


def open_benchmarks(config: TrainConfig) -> list[tuple[BenchmarkSettings, Benchmark]]:
    """Read every list and find every image. A benchmark without a root takes that of the training data."""
    opened = []
    for settings in config.validation.benchmarks:
        require_kappa(config.stage == "confidence", settings.score, settings.pool)
        if settings.root is None and settings.benchmark != "bin" and config.data.root is not None:
            settings = settings.model_copy(update={"root": config.data.root, "aligned": config.data.aligned})
        try:
            opened.append((settings, open_benchmark(settings, crop=config.model.crop)))
        except InputError as error:
            raise InputError(f"validation.benchmarks, {settings.label}: {error}") from None
    return opened


class Validator:
    """Measures a model during training.

    Attributes:
        model: The model that is measured, and that the run saves.
        warnings: One for each benchmark that shares identities with the training data.
        best: The best value of the metric that `validation.best` names, if it names one.
        draws: By key, the bootstrap samples of the last validation that resampled.
    """

    def __init__(
        self,
        config: TrainConfig,
        benchmarks: list[tuple[BenchmarkSettings, Benchmark]],
        model: FaceModel,
        data: TrainingData,
        team: Team,
    ) -> None:
        self.model = model
        self._data = data
        self._team = team
        self._batch_size = max(config.optim.batch_size // config.optim.accumulate, team.size)
        self._has_held_out = len(data.held_out) >= team.size  # Every process needs an image.
        self.draws: dict[str, StoredDraws] = {}
        self.warnings = [note for _, benchmark in benchmarks if (note := overlap_note(model, benchmark))]
        for warning in self.warnings:
            logger.warning(warning)

        self._evaluations: dict[str, Evaluation] = {}
        for settings, benchmark in benchmarks:
            label = unused_label(settings.label, self._evaluations)
            self._evaluations[label] = Evaluation(
                settings, model, benchmark, crops=crops_of(benchmark, model)
            )
        if data.unseen.has_both_kinds_of_pair:
            if config.data.held_out_classes:
                label = "held_out_classes"
                unseen = Benchmark("held-out classes", (), subjects=data.unseen.labels, retrieves=True)
            else:
                label = "held_out_people"
                unseen = all_pairs_of("held-out people", data.unseen.labels)
            crops = _SomeCrops(data.crops, data.unseen.indices)
            self._evaluations[label] = Evaluation(
                BenchmarkSettings(benchmark="folder"), model, unseen, crops=crops
            )
        elif config.data.held_out_classes:
            logger.warning("retrieval is not measured, because there are too few classes to hold out two")
        wanted = config.validation.best
        if config.validation.chooses_by_held_out_people and not data.unseen.has_both_kinds_of_pair:
            logger.warning("too few identities are held out to choose a best model, so the last one is used")
            wanted = None
        self.best = Best(_choose_metric(wanted, self._logged_metrics())) if wanted else None

    @property
    def measures_anything(self) -> bool:
        """Whether there are held-out images, held-out identities or benchmarks."""
        return self._has_held_out or bool(self._evaluations)

    def __call__(
        self, objective: Objective, stop: StopRequests, resample: bool = False
    ) -> MetricValues | None:
        """Measure everything, or return None as soon as the run is asked to stop.

        Every process must call this, but only the first gets all of the values.
        """
        values = self._held_out_metrics(objective, stop) if self._has_held_out else {}
        if values is None:
            return None
        if self._team.is_first:
            stop.unless_requested(lambda: values.update(self.benchmark_metrics(resample)))
        if stop.is_agreed():
            return None
        shown = [f"{key} {value:.4f}" for key, value in values.items() if value is not None]
        if shown:
            logger.info(", ".join(shown))
        return values

    def benchmark_metrics(self, resample: bool = False) -> MetricValues:
        """Measure the benchmarks and the held-out identities. With `resample`, also fill `draws`."""
        values: MetricValues = {}
        for label, evaluation in self._evaluations.items():
            seed_all(_SEED)
            bootstrap = Bootstrap(evaluation.benchmark) if resample else None
            result = evaluation.run(bootstrap)
            values |= {f"{label}/{key}": value for key, value in result.headline().items()}
            if bootstrap is not None:
                self._keep_draws(label, result, bootstrap)
        return values

    def reproduces(self, model_file: Path, key: str, value: float) -> bool:
        """Return whether a saved model still gets this value of a metric."""
        if key in (HELD_OUT_LOSS.key, HELD_OUT_ACCURACY.key, HELD_OUT_AGREEMENT.key):
            return True  # These images belong to the training identities, which a resumed run cannot change.
        label, _, metric = key.rpartition("/")
        model = FaceModel.load(model_file, str(self.model.device))
        evaluation = replace(self._evaluations[label], source=model)
        seed_all(_SEED)
        value_now = evaluation.run(bootstrap=None).headline().get(metric)
        return value_now is not None and math.isclose(value_now, value, rel_tol=_SAME_VALUE)

    def _logged_metrics(self) -> list[Metric]:
        metrics = []
        for label, evaluation in self._evaluations.items():
            for metric in headline_metrics(evaluation.benchmark):
                metrics.append(replace(metric, key=f"{label}/{metric.key}"))
        if self._has_held_out:
            metrics.append(HELD_OUT_LOSS)
            if self._data.uses_labels:
                metrics.append(HELD_OUT_ACCURACY)
            if self._data.targets is not None:
                metrics.append(HELD_OUT_AGREEMENT)
        return metrics

    def _keep_draws(self, label: str, result: Result, bootstrap: Bootstrap) -> None:
        for key in result.headline():
            if key in result.draws:
                self.draws[f"{label}/{key}"] = StoredDraws(
                    people=zlib.crc32(bootstrap.identities.tobytes()),
                    draws=result.draws[key].round(_DECIMALS_OF_DRAWS).tolist(),
                )

    @torch.no_grad()
    def _held_out_metrics(self, objective: Objective, stop: StopRequests) -> MetricValues | None:
        """Measure the loss, the accuracy and the agreement with any teacher on the held-out images."""
        held_out = self._data.held_out
        team = self._team
        device = self.model.device
        seed_all(_SEED)
        objective.eval()
        totals: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
        batch_count = max(len(held_out) // self._batch_size, 1)
        for index in range(batch_count):
            if stop.is_agreed():
                return None
            batch = held_out.where(share(len(held_out), index, batch_count))
            own_part = batch.where(share(len(batch), team.rank, team.size))
            pixels = torch.from_numpy(self._data.crops.take(own_part.indices)).to(device)
            labels = torch.from_numpy(own_part.labels).to(device).long()
            targets = None
            if self._data.targets is not None:
                targets = torch.from_numpy(self._data.targets[own_part.indices]).to(device)
            loss, features = objective(to_input(pixels), labels, targets=targets)
            totals[HELD_OUT_LOSS.key] += loss * len(own_part)
            if hasattr(objective.first_loss, "predict"):
                predictions = objective.loss.predict(features)  # type: ignore[operator]
                totals[HELD_OUT_ACCURACY.key] += (predictions == labels).sum()
            if targets is not None:
                totals[HELD_OUT_AGREEMENT.key] += agreement(features, targets).sum()
        return {key: (team.sum(total) / len(held_out)).item() for key, total in totals.items()}


class _SomeCrops:
    """The crops with these indices, numbered from 0."""

    def __init__(self, crops: Crops, indices: np.ndarray) -> None:
        self._crops = crops
        self._indices = indices
        self.statuses = crops.statuses[indices]

    def take(self, indices: np.ndarray) -> np.ndarray:
        return self._crops.take(self._indices[indices])


def _choose_metric(wanted: str, metrics: list[Metric]) -> Metric:
    """Return the metric that `validation.best` names. `eer` is enough if only one key ends in `/eer`."""
    if not metrics:
        raise InputError(
            "validation.best: this run has no validation metrics. Increase data.held_out_people, add a "
            "benchmark to validation.benchmarks, or set validation.best=null"
        )
    matches = [metric for metric in metrics if wanted in (metric.key, metric.key.rpartition("/")[2])]
    if len(matches) == 1:
        return matches[0]
    if matches:
        hint = f"Choose from: {', '.join(metric.key for metric in matches)}."
    else:
        hint = suggestion(wanted, [metric.key for metric in metrics])
    raise InputError(f"validation.best: '{wanted}' does not name exactly one metric of this run. {hint}")
