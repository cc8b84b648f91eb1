"""Loading an evaluation's models once, and embedding a benchmark's faces on all processes of a team."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vmffl.align import Face
from vmffl.align.description import DetectorName
from vmffl.align.pipeline import report_several_faces
from vmffl.benchmarks import Benchmark
from vmffl.data.crops import CachedCrops
from vmffl.devices import Precision
from vmffl.devices.team import ALONE, Team, in_blocks
from vmffl.embeddings import Embeddings
from vmffl.evaluation.config import JobSettings
from vmffl.evaluation.faces import refuse_unreadable
from vmffl.model import FaceModel


class ModelChoice(NamedTuple):
    """The settings of a job that determine how its model is loaded."""

    path: Path
    device: str
    preprocessing: str | None
    detector: DetectorName | None
    precision: Precision

    @classmethod
    def of(cls, job: JobSettings) -> "ModelChoice":
        """Return the choice of a job that has a model."""
        assert job.model is not None
        return cls(job.model, job.device, job.preprocessing, job.detector, job.precision)


class EmbeddedFaces(NamedTuple):
    """A model's embeddings of some faces, and each crop's position in `STATUSES`."""

    faces: Embeddings
    statuses: np.ndarray


class Models:
    """The models that one process has loaded."""

    def __init__(self, team: Team = ALONE, batch_size: int | None = None) -> None:
        self.team = team
        self._batch_size = batch_size
        self._loaded: dict[ModelChoice, FaceModel] = {}

    def open(self, choice: ModelChoice) -> FaceModel:
        """Return a model, which is loaded only the first time."""
        if choice not in self._loaded:
            on_own_device = choice._replace(device=self.team.device(choice.device))
            self._loaded[choice] = FaceModel.load(*on_own_device, batch_size=self._batch_size)
        return self._loaded[choice]

    def embed_as_team(self, choice: ModelChoice, benchmark: Benchmark) -> EmbeddedFaces:
        """Give each process one share of the faces, and join the results. Only rank 0 calls this."""
        model = self.open(choice)
        # With shares of whole blocks, every face is in the same batch as it would be on one process.
        share_size = model.block_size * math.ceil(len(benchmark.faces) / model.block_size / self.team.size)
        shares = ((choice, faces) for faces in in_blocks(benchmark.faces, share_size))
        parts, flags = zip(*self.team.map(self.embed_share, shares), strict=True)

        crop = model.card.model.crop
        several = np.flatnonzero(np.concatenate(flags))
        if len(several):
            report_several_faces(len(several), benchmark.faces[several[0]].place, crop.face)
        statuses = np.concatenate([part.statuses for part in parts])
        refuse_unreadable(benchmark, statuses, crop)
        return EmbeddedFaces(Embeddings.join(part.faces for part in parts), statuses)

    def embed_share(self, share: tuple[ModelChoice, list[Face]]) -> tuple[EmbeddedFaces, np.ndarray]:
        """Embed faces through this process's cache. Also return whether each image had several faces."""
        choice, faces = share
        model = self.open(choice)
        crops = CachedCrops(faces, model.card.model.crop, str(model.device), reports_several_faces=False)
        return EmbeddedFaces(model.embed_cached(crops), crops.statuses), crops.has_several_faces
