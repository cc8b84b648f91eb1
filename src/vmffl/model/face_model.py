"""`FaceModel`, the class that programs use. It delegates to `opening`, `embedder` and `vmffl.embeddings`."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from vmffl.align import Crop, Face
from vmffl.align.description import DetectorName, Faces
from vmffl.backbones.base import traits_of
from vmffl.devices import Precision, fork_safe_lock
from vmffl.embeddings import Embeddings, Gallery, decisions
from vmffl.embeddings.file import same_signature
from vmffl.embeddings.likelihood import DEFAULT_PRIOR, LikelihoodRatio, check_prior
from vmffl.embeddings.scoring import Rule, Score
from vmffl.embeddings.templates import require_kappa
from vmffl.errors import InputError
from vmffl.model.embedder import Embedder, collect
from vmffl.model.encoder import Encoder
from vmffl.model.file import is_onnx, write_model
from vmffl.model.inputs import Images, as_faces
from vmffl.model.onnx_export import check_export, export_onnx
from vmffl.model.opening import card_file, open_model
from vmffl.model.preprocessing import Preprocessing, stated
from vmffl.model.ratio_guard import RatioGuard
from vmffl.model.row_ratios import log10_lr_by_row
from vmffl.model.runners import Runner, TorchRunner
from vmffl.model.sidecar import write_sidecar
from vmffl.model.spec import EXTERNAL, ModelCard, ModelSettings

logger = logging.getLogger(__name__)
# `traits_of` swaps a module's weights for a moment, so two threads must not inspect one module at once.
_INSPECTION_LOCK = fork_safe_lock()
_NO_RATIO = "the model has no likelihood ratio; `vmffl calibrate` fits one"


class FaceModel(Embedder):
    """A trained model that embeds, verifies and identifies the faces in images.

    An image may be a path, a PIL image, encoded bytes or an RGB array. Several images may be a list of those,
    or a folder. `aligned=True` says that the images are aligned crops already.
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
        self._ratio_guard: RatioGuard | None = None
        self._distilled_signature: np.ndarray | None = None  # That of the weights that the teacher is for.
        self._check_weights()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str | torch.device = "auto",
        preprocessing: str | None = None,
        detector: DetectorName | None = None,
        precision: Precision = "fp32",
        batch_size: int | None = None,
    ) -> "FaceModel":
        """Open `sface`, a `.safetensors` model, a run's folder or an `.onnx` file.

        Another project's ONNX file needs its `preprocessing`: "arcface", or YAML as text or a file.
        `detector` replaces the model's own face detector. `batch_size` is 8 on a CPU and 256 on a GPU by
        default.
        """
        opened = open_model(Path(path), device, preprocessing)
        card = opened.card if detector is None else opened.card.with_detector(detector)
        model = cls(card, opened.runner, opened.trained_on, opened.device)
        model.use_precision(precision)
        if batch_size is not None:
            model.use_batch_size(batch_size)
        return model

    @classmethod
    def from_module(
        cls,
        module: nn.Module,
        preprocessing: str | dict[str, Any] | Preprocessing = "arcface",
        backbone: str | dict[str, Any] | None = None,
    ) -> "FaceModel":
        """Wrap a module from (N, C, H, W) to (N, dim). It is not copied or moved, and it keeps its mode.

        To `save` the model later, give the name or the config section of a registered `backbone` that
        builds the module.
        """
        preprocessing = stated(preprocessing)
        if backbone is None:
            settings = ModelSettings.without_backbone(preprocessing)
        else:
            section = {"name": backbone} if isinstance(backbone, str) else backbone
            settings = ModelSettings.parse({**dict(preprocessing), "backbone": section}, "from_module")
        with _INSPECTION_LOCK:
            traits = traits_of(module, preprocessing.input_shape, type(module).__name__)
        encoder = Encoder(settings, built=(module, traits))
        # `eval()` would change the mode of the caller's module too.
        encoder.training = False
        encoder.normalise.training = False
        return cls(ModelCard(model=settings), TorchRunner(encoder), device=encoder.device)

    @property
    def encoder(self) -> Encoder:
        """The torch module, from (N, C, H, W) in [-1, 1] to embeddings, norms and, with a κ head, κ.

        You may change its weights at any time, and the model uses them at once. So after this property has
        been read, the model always runs in torch and caches no embeddings. Changing the weights drops any
        likelihood ratio, and any link to a teacher, with a warning.
        """
        encoder = self._torch_runner().hand_over()
        # The weights are recorded before the caller can change them.
        if self._ratio_guard is None:
            self._check_ratio()
        if self._distilled_signature is None:
            self._check_teacher()
        return encoder

    def rule(self, score: Score | None = None, threshold: float | None = None) -> Rule:
        """Return how the model decides, for `Gallery.search`. `score` and `threshold` replace its own."""
        self._check_weights()
        return self.card.rule(score, threshold)

    def teacher_signature(self) -> np.ndarray | None:
        """Return the signature of the model that these weights were distilled from, if there is one."""
        self._check_teacher()
        return super().teacher_signature()

    def use_ratio(self, ratio: LikelihoodRatio | None) -> None:
        """Replace the likelihood ratio by one that was fitted for the present weights, or by none."""
        self.card = self.card.model_copy(update={"likelihood_ratio": ratio})
        self._ratio_guard = None
        self._check_ratio()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as a `.safetensors` file."""
        encoder = self._torch_runner().read_only_encoder
        if self.card.model.backbone.name == EXTERNAL:
            raise InputError(
                "saving needs a registered backbone, to build the network again: use "
                "`vmffl.register_backbone`, and name it in `from_module(..., backbone=NAME)`. "
                "Or `export` to ONNX, which needs none"
            )
        self._check_weights()
        write_model(Path(path), self.card, encoder, self.trained_on)

    def store_card(self, path: str | os.PathLike[str]) -> None:
        """Store a new threshold or calibration with the model that was loaded from `path`."""
        if is_onnx(Path(path)):
            write_sidecar(Path(path), self.card)
        else:
            self.save(card_file(Path(path)))

    def export(self, path: str | os.PathLike[str]) -> float:
        """Write the model as ONNX. Return the largest difference from torch's embeddings of test images."""
        self._check_weights()
        return export_onnx(self._torch_runner().read_only_encoder, self.card, Path(path))

    def export_with_detector(self, path: str | os.PathLike[str]) -> float:
        """Write one ONNX graph from a photograph to its faces' embeddings, with YuNet as the detector.

        Return the lowest cosine between its embeddings of test images and those of vmffl with YuNet.
        """
        check_export(Path(path))
        from vmffl.model.detector_graph.export import export_with_detector  # It needs the `onnx` extra.

        self._check_weights()
        return export_with_detector(self._torch_runner().read_only_encoder, self.card, Path(path))

    def embed(self, pictures: Images, aligned: bool | None = None, face: Faces | None = None) -> Embeddings:
        """Return one row for each image, in order. With `face="all"`, each face has a row and a box.

        An image with no usable face raises an `InputError` that names it.
        """
        faces = as_faces(pictures, aligned, self.card.model.crop)
        return self._embed(faces, _refuse, face)

    def verify(
        self,
        first: Images,
        second: Images,
        aligned: bool | None = None,
        score: Score | None = None,
        threshold: float | None = None,
        prior: float = DEFAULT_PRIOR,
    ) -> decisions.Verification:
        """Decide whether two images, or two sets of images of one person each, show the same identity.

        `score` and `threshold` replace the model's own. A calibrated model also gives the likelihood ratio,
        and the probability of one identity if that probability was `prior` before the images were seen.
        """
        require_kappa(self.card.has_kappa, score or "cosine")
        check_prior(prior)
        rule = self.rule(score, threshold)
        if rule.ratio is None and prior != DEFAULT_PRIOR:
            logger.warning(f"the prior has no effect: {_NO_RATIO}")
        first_faces = self._embed_usable(first, aligned)
        second_faces = self._embed_usable(second, aligned)
        return decisions.verify(first_faces, second_faces, rule, prior)

    def log10_lr(self, first: Embeddings, second: Embeddings) -> np.ndarray:
        """Return the (N,) log₁₀ likelihood ratios of two sets of N of this model's embeddings, row by row.

        A model that is not calibrated raises an `InputError`.
        """
        self._check_weights()
        if self.card.likelihood_ratio is None:
            raise InputError(_NO_RATIO)
        return log10_lr_by_row(self, self.card.likelihood_ratio, first, second)

    def identify(
        self,
        pictures: Images,
        gallery: str | os.PathLike[str] | Embeddings | Gallery,
        top: int = 3,
        aligned: bool | None = None,
        score: Score | None = None,
        threshold: float | None = None,
        fpir: float | None = None,
        face: Faces | None = None,
    ) -> list[decisions.Identification]:
        """Return each image's `top` matches in a gallery, and a decision.

        The gallery is a folder with one subfolder per identity, or embeddings of one by this model, its
        teacher or its student. `fpir` is the share of non-mated probes that may be accepted. It is 1% by
        default from 500 identities on.
        """
        require_kappa(self.card.has_kappa, score or "cosine")
        probes = self._embed_usable(pictures, aligned, face)
        gallery = self._as_gallery(gallery, aligned)
        return gallery.search(probes, top, fpir, rule=self.rule(score, threshold))

    def _check_weights(self) -> None:
        """Drop whatever the model card says of earlier weights."""
        self._check_ratio()
        self._check_teacher()

    def _check_teacher(self) -> None:
        """Once the weights may change, record them, and drop the link to the teacher if they do."""
        if self.card.teacher is None or self.runner.is_fixed:
            return
        signature = self.signature()
        if self._distilled_signature is None:
            self._distilled_signature = signature
        elif not same_signature(signature, self._distilled_signature):
            logger.warning(
                f"the weights have changed, so the link to the teacher {self.card.teacher.name} is dropped"
            )
            self.card = self.card.model_copy(update={"teacher": None})

    def _check_ratio(self) -> None:
        """Once the weights may change, record them when a ratio is first seen, and drop it if they do."""
        ratio = self.card.likelihood_ratio
        if ratio is None or self.runner.is_fixed:
            return
        crop = self.card.model.crop
        if self._ratio_guard is None or self._ratio_guard.ratio != ratio:
            self._ratio_guard = RatioGuard.of(ratio, self.runner, crop)
        elif not self._ratio_guard.still_holds(self.runner, crop):
            logger.warning("the weights have changed, so the likelihood ratio is dropped: calibrate again")
            self.use_ratio(None)

    def _torch_runner(self) -> TorchRunner:
        if not isinstance(self.runner, TorchRunner):
            raise InputError("this needs a .safetensors model: make one of the ONNX file with `vmffl import`")
        return self.runner

    def _as_gallery(
        self, gallery: str | os.PathLike[str] | Embeddings | Gallery, aligned: bool | None
    ) -> Gallery:
        if isinstance(gallery, Embeddings):
            return Gallery(gallery, self.device, copy=False)
        if not isinstance(gallery, str | os.PathLike):
            return gallery
        if Path(gallery).is_file():
            return Gallery.load(Path(gallery), self.device)
        return Gallery(self._embed_usable(gallery, aligned), self.device, copy=False)

    def _embed_usable(self, images: Images, aligned: bool | None, face: Faces | None = None) -> Embeddings:
        """Among several images, one without a usable face is left out with a warning."""
        faces = as_faces(images, aligned, self.card.model.crop)
        return self._embed(faces, _refuse if len(faces) == 1 else _warn, face)

    def _embed(self, faces: list[Face], unusable: Callable[[Crop], None], face: Faces | None) -> Embeddings:
        batches = list(self.embed_faces(faces, unusable, face))
        if not batches:
            raise InputError(f"no usable face in any of {len(faces)} images, such as {faces[0].place}")
        return collect(batches, self)


def _refuse(crop: Crop) -> None:
    raise InputError(f"{crop.face.place}: {crop.problem}")


def _warn(crop: Crop) -> None:
    logger.warning(f"left out {crop.face.place}: {crop.problem}")
