"""The front that programs use. The work is in `file`, `pictures`, `embedder` and `vmffl.embeddings`."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vmffl.align import Crop, Face
from vmffl.align.description import DetectorName, Faces
from vmffl.backbones.base import traits_of
from vmffl.devices import Precision
from vmffl.embeddings import Embeddings, Gallery, decisions
from vmffl.embeddings.scoring import Score
from vmffl.embeddings.templates import require_kappa
from vmffl.errors import InputError
from vmffl.model.embedder import Embedder
from vmffl.model.encoder import Encoder
from vmffl.model.file import write_model
from vmffl.model.onnx_export import export_onnx
from vmffl.model.opening import card_file, open_model, write_card
from vmffl.model.pictures import Pictures, as_faces
from vmffl.model.preprocessing import Preprocessing, stated
from vmffl.model.runners import Runner, TorchRunner
from vmffl.model.spec import EXTERNAL, ModelCard, ModelSettings

logger = logging.getLogger(__name__)


class FaceModel(Embedder):
    """A trained model, ready for photographs.

    Wherever pictures are taken, one may be a path, a PIL image, encoded bytes or an RGB array, and
    several may be a list of those or a folder. `aligned=True` says that they are crops already.
    """

    def __init__(
        self,
        card: ModelCard,
        runner: Runner,
        trained_on: Sequence[str] = (),
        device: str | torch.device = "cpu",
    ) -> None:
        super().__init__(card, runner, device)
        self.trained_on = list(trained_on)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str | torch.device = "auto",
        preprocessing: str | None = None,
        detector: DetectorName | None = None,
        precision: Precision = "fp32",
    ) -> "FaceModel":
        """Open `sface`, a `.safetensors` model, a run folder or an `.onnx` file.

        Another project's ONNX file needs its `preprocessing` stated: "arcface", or YAML text or a file.
        `detector` replaces the model's own.
        """
        card, runner, people, device = open_model(Path(path), device, preprocessing)
        if detector is not None:
            card = card.model_copy(update={"model": card.model.with_crop(detector=detector)})
        model = cls(card, runner, people, device)
        model.use_precision(precision)
        return model

    @classmethod
    def from_module(
        cls,
        module: nn.Module,
        preprocessing: str | dict[str, Any] | Preprocessing = "arcface",
        backbone: str | dict[str, Any] | None = None,
    ) -> "FaceModel":
        """Wrap a module from (N, C, H, W) to (N, dim). It is not copied or moved, and keeps its mode.

        To `save` it, give the name or the config section of a registered `backbone` that builds it.
        """
        steps = stated(preprocessing)
        settings = ModelSettings.without_backbone(steps)
        if backbone is not None:
            section = {"name": backbone} if isinstance(backbone, str) else backbone
            settings = ModelSettings.parse({**dict(steps), "backbone": section}, "from_module")
        encoder = Encoder(
            settings, built=(module, traits_of(module, steps.input_shape, type(module).__name__))
        )
        encoder.training = encoder.normalise.training = False
        return cls(ModelCard(model=settings), TorchRunner(encoder), device=encoder.device)

    @property
    def encoder(self) -> Encoder:
        """The torch module: (N, C, H, W) in [-1, 1] to embeddings, norms and, with a head, κ."""
        if not isinstance(self.runner, TorchRunner):
            raise InputError("this needs a .safetensors model: make one of the ONNX file with `vmffl import`")
        return self.runner.encoder

    def save(self, path: str | os.PathLike[str]) -> None:
        encoder = self.encoder
        if self.card.model.backbone.name == EXTERNAL:
            raise InputError(
                "saving needs a registered backbone, to build the network again: use "
                "`vmffl.register_backbone`, and name it in `from_module(..., backbone=NAME)`. "
                "Or `export` to ONNX, which needs none"
            )
        write_model(Path(path), self.card, encoder, self.trained_on)

    def store_card(self, path: str | os.PathLike[str]) -> None:
        """Keep a new threshold or calibration with the model that was loaded from `path`."""
        if Path(path).suffix.lower() == ".onnx":
            write_card(Path(path), self.card)
        else:
            self.save(card_file(Path(path)))

    def export(self, path: str | os.PathLike[str]) -> float:
        """Write ONNX, and return the largest difference between its embeddings and torch's on a trial."""
        return export_onnx(self.encoder, self.card, Path(path))

    def embed(self, pictures: Pictures, aligned: bool | None = None, face: Faces | None = None) -> Embeddings:
        """One row a picture, in order; with `face="all"`, one a face, with its box.

        A picture with no usable face is an error that names it.
        """
        return self._embed(as_faces(pictures, aligned, self.card.model.crop), _refuse, face)

    def verify(
        self,
        first: Pictures,
        second: Pictures,
        aligned: bool | None = None,
        score: Score | None = None,
        threshold: float | None = None,
    ) -> decisions.Verification:
        """Whether two pictures, or two sets that each show one person, are of the same person."""
        require_kappa(self.card.has_kappa, score or "cosine")
        sides = [self._embed_usable(side, aligned) for side in (first, second)]
        return decisions.verify(sides[0], sides[1], self.card.rule(score, threshold))

    def identify(
        self,
        pictures: Pictures,
        gallery: str | os.PathLike[str] | Embeddings | Gallery,
        top: int = 3,
        aligned: bool | None = None,
        score: Score | None = None,
        threshold: float | None = None,
        fpir: float | None = None,
        face: Faces | None = None,
    ) -> list[decisions.Identification]:
        """Each picture's best matches in a gallery: a folder of people, or this model's embeddings of one.

        `fpir` is the share of strangers who may be accepted: by default 1% from 500 people on.
        """
        require_kappa(self.card.has_kappa, score or "cosine")
        probes = self._embed_usable(pictures, aligned, face)
        if isinstance(gallery, str | os.PathLike):
            gallery = (
                Gallery.load(Path(gallery), self.device)
                if Path(gallery).is_file()
                else self._embed_usable(gallery, aligned)
            )
        gallery = Gallery(gallery, self.device) if isinstance(gallery, Embeddings) else gallery
        return gallery.search(probes, top, fpir, rule=self.card.rule(score, threshold))

    def _embed(self, faces: list[Face], unusable: Callable[[Crop], None], face: Faces | None) -> Embeddings:
        batches = list(self.embed_faces(faces, unusable, face))
        if not batches:
            raise InputError(f"no usable face in any of {len(faces)} pictures, such as {faces[0].place}")
        return replace(Embeddings.join(batches), signature=self.signature())

    def _embed_usable(
        self, pictures: Pictures, aligned: bool | None, face: Faces | None = None
    ) -> Embeddings:
        faces = as_faces(pictures, aligned, self.card.model.crop)
        return self._embed(faces, _refuse if len(faces) == 1 else _warn, face)


def _refuse(crop: Crop) -> None:
    raise InputError(f"{crop.face.place}: {crop.problem}")


def _warn(crop: Crop) -> None:
    logger.warning(f"left out {crop.face.place}: {crop.problem}")
