"""`FaceModel`, the class that programs use."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from vmffl.align import Aligner, Crop, CropSettings, Face
from vmffl.align.faces import DetectorName, Faces
from vmffl.backbones.base import traits_of
from vmffl.devices.hardware import Precision, choose_dtype
from vmffl.devices.threads import fork_safe_lock
from vmffl.embeddings import Embeddings, decisions
from vmffl.embeddings.arrays import unit_rows
from vmffl.embeddings.decisions import Rule
from vmffl.embeddings.embeddings import as_text, refuse_other_detector, with_current_kappa
from vmffl.embeddings.scores import DEFAULT_PRIOR, Score, check_prior, require_kappa
from vmffl.errors import InputError
from vmffl.gallery.gallery import Gallery
from vmffl.model.card import EXTERNAL, ModelCard, ModelSettings
from vmffl.model.embedder import Embedder, Images, as_faces, report_unusable
from vmffl.model.encoder import Encoder
from vmffl.model.files import is_onnx, write_model
from vmffl.model.interchange.onnx_card import write_sidecar
from vmffl.model.interchange.onnx_export import check_export, export_onnx
from vmffl.model.loading import card_file, is_published_sface, open_model, state_of
from vmffl.model.network import Network
from vmffl.model.preprocessing import Preprocessing, stated
from vmffl.model.trained_on import TrainedOn

logger = logging.getLogger(__name__)
# `traits_of` swaps a module's weights for a moment, so two threads must not inspect one module at once.
_INSPECTION_LOCK = fork_safe_lock()
_NO_RATIO = "the model has no likelihood ratio. Fit one with `vmffl calibrate`"


class FaceModel:
    """A trained face model that embeds, verifies and identifies the faces in images.

    Create one with `FaceModel.load`, or wrap your own network with `FaceModel.from_module`. The model detects
    and aligns each face, and then runs its network on the crop. It can be shared by threads, and pickled.

    Wherever a method takes images, you can give one image, a folder, a list of images and folders, or a
    four-dimensional array that holds a batch of images. A folder includes its subfolders. An image is one of:

    - the path of an image file;
    - an open binary file, or the bytes of an encoded image;
    - a PIL image;
    - a NumPy array or a torch tensor. It is (height, width), or has 1, 3 or 4 channels on its first or last
      axis. The channel order is RGB, not OpenCV's BGR. The values run from 0 to 255, from 0 to 1 as floats,
      or over the whole range of uint16.

    Some models also give each face a confidence κ (kappa), which is higher for a face that is easier to
    recognise. A model gets κ from `vmffl calibrate`, or from a trained confidence head.

    Args:
        card: The model card, which holds the settings and the calibration. `load` and `from_module` supply it
            and the other arguments, so you rarely call the constructor yourself.
        network: The weights, on their device.
        trained_on: The names of the identities that the model was trained on.

    Attributes:
        device: The torch device that the model runs on.

    Example:
        >>> from vmffl import FaceModel
        >>> model = FaceModel.load("model.safetensors")
        >>> model.embed(["a.jpg", "b.jpg"]).embeddings.shape
        (2, 16)
        >>> result = model.verify("a.jpg", "b.jpg")
        >>> result.score_kind, -1 <= result.score <= 1
        ('cosine', True)
    """

    def __init__(self, card: ModelCard, network: Network, trained_on: Sequence[str] = ()) -> None:
        self.device = network.device
        self.trained_on = trained_on
        self._network = network
        self._card = card.for_weights(network.weights()) if card.fitted() else card
        self._aligners: dict[CropSettings, Aligner] = {}
        self._last_warning: str | None = None
        self._is_detector_chosen = False  # Until the user chooses one, `identify` takes the gallery's.
        self._detector_of_old_galleries = card.model.crop.detector  # For those that record none.
        self._states: dict[Path, str] = {}  # Of the files that this model has read or written.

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
        """Load a published model, a model file, or the model of a training run.

        Loading runs no code from the file.

        Args:
            path: A `.safetensors` file that vmffl wrote, an `.onnx` file, the folder of a training run, or
                the name "sface". A run's folder stands for its best model, or else for its last. "sface" is
                the published SFace model. It is read from the folder in the environment variable
                `VMFFL_MODELS`, or else downloaded once from Hugging Face. ONNX files and "sface" need the
                `onnx` extra.
            device: "cpu", an accelerator such as "cuda:1", "mps" or "xpu", or "auto" for a CUDA GPU if there
                is one. An ONNX file runs on the CPU or, with onnxruntime-gpu, on CUDA. If it cannot use the
                GPU, "auto" uses the CPU and logs a warning.
            preprocessing: The input that another project's ONNX file expects. "arcface" means the 112×112
                ArcFace crop as RGB in [-1, 1], with the features of the image and of its horizontal flip
                averaged. For any other input, give the keys that differ, as YAML text such as
                `"{color: bgr, mean: 0, std: 1}"` or as the path of a YAML file. The keys are `template`,
                `size`, `face`, `detector`, `color` ("rgb", "bgr" or "grey"), `channel_order`, `mean`, `std`,
                `mirror` and `output`: see `Preprocessing`. None uses the preprocessing that is stored in the
                model or beside the ONNX file.
            detector: The face detector, "mtcnn" or "yunet". None uses the model's own, which is YuNet for
                "sface", except that `identify` then uses the gallery's.
            precision: The precision that the network computes in: "fp32", "fp16", "bf16" or "auto". See
                `use_precision`.
            batch_size: The number of images that are embedded at a time. None means 8 on a CPU and 256 on a
                GPU.

        Returns:
            The model, ready to use.

        Raises:
            InputError: The file is missing, damaged or not a face model, or the download failed. It is also
                raised if the device is not available, if `preprocessing` is missing for another project's
                ONNX file or is given for any other model, or if another argument is invalid.

        Example:
            >>> from vmffl import FaceModel
            >>> model = FaceModel.load("model.safetensors", device="cpu", batch_size=4)
            >>> model.device.type
            'cpu'
            >>> model.card.has_kappa
            False
        """
        state = state_of(Path(path))  # It comes first, so that a change during the reading counts.
        card, network, trained_on = open_model(Path(path), device, preprocessing)
        model = cls(card if detector is None else card.with_detector(detector), network, trained_on)
        model._states = state
        model._is_detector_chosen = detector is not None
        if is_published_sface(Path(path)):
            model._detector_of_old_galleries = "mtcnn"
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
        """Wrap your own PyTorch network as a face model.

        The module is not copied or moved, and it keeps its training or evaluation mode between calls. The
        model runs on the module's device, and always uses its current weights. It has no threshold and no κ.

        Args:
            module: A network that maps images (N, channels, height, width) to features (N, dim). The features
                do not need to have unit length.
            preprocessing: The input that the module expects: a `Preprocessing`, a string as in `load`, or a
                dictionary of the keys that differ from "arcface". "arcface" means the 112×112 ArcFace crop as
                RGB in [-1, 1], with the features of the image and of its horizontal flip averaged.
            backbone: The registered backbone that builds this module: its name, or a dictionary with its
                `name` and its options, like the `model.backbone` section of a config. Only `save` needs it.
                With None, the model cannot be saved, but it can be exported to ONNX.

        Returns:
            A model that runs the module.

        Raises:
            InputError: `preprocessing` or `backbone` is invalid, or the module does not map such images to
                (N, dim) features.

        Example:
            >>> import torch
            >>> from vmffl import FaceModel
            >>> module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 56, stride=56), torch.nn.Flatten())
            >>> model = FaceModel.from_module(module, preprocessing={"color": "bgr", "mean": 0, "std": 255})
            >>> model.embed("a.jpg").embeddings.shape
            (1, 32)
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
        return cls(ModelCard(model=settings), Network(encoder, encoder.device))

    @property
    def card(self) -> ModelCard:
        """The model card, which is an immutable record of the settings and of everything that was fitted.

        `card.model` is the `ModelSettings`, `card.threshold` is the stored `Threshold` or None, and
        `card.has_kappa` says whether the model gives κ. To change the detector or a fitted value, assign a
        changed copy, as in `model.card = model.card.with_detector("yunet")`. No file changes until you call
        `save` or `store_card`. A card with another preprocessing raises an `InputError`.
        """
        return self.snapshot().card

    @card.setter
    def card(self, card: ModelCard) -> None:
        if card.model.as_stated() != self._card.model.as_stated():
            raise InputError(
                f"this model card is for the preprocessing {card.model.as_stated()}, but the network takes "
                f"{self._card.model.as_stated()}"
            )
        if card.model.crop.detector != self._card.model.crop.detector:
            self._is_detector_chosen = True
        self._card = card.for_weights(self._network.weights()) if card.fitted() else card
        self._warn_if_lost(card, self._card)

    @property
    def trained_on(self) -> TrainedOn:
        """A list with one entry for each training identity, as far as those are known.

        `name in model.trained_on` says whether the model was trained on an identity. A model's file holds
        only salted hashes of the names, so those are the entries, unless an earlier release wrote the file.
        Anybody who has the file can still test a guessed name in the same way.
        """
        return self._trained_on

    @trained_on.setter
    def trained_on(self, entries: Iterable[str]) -> None:
        self._trained_on = TrainedOn(entries)

    @property
    def encoder(self) -> Encoder:
        """The network as a torch module, for use in your own training or inference code.

        It takes aligned crops (N, channels, height, width), as RGB or grey in [-1, 1]. It returns a tuple of
        the unit-length embeddings (N, dim), the feature norms (N,) and, if it has a confidence head, κ (N,).

        You can change its weights at any time, and the model uses the new weights at once. It then drops,
        with a warning, what was fitted for the earlier weights: its thresholds, its κ, its likelihood ratio
        and its link to a teacher. A confidence head that you train with the backbone is kept.

        A model from an ONNX file has no torch module, and raises an `InputError`. "sface" has one.
        """
        encoder = self._torch_encoder()
        self._network.share_encoder()
        return encoder

    def snapshot(self) -> Embedder:
        """Return the model as it is now, for one call or job. This is the only check for changed weights.

        :meta private:

        Returns:
            The network, the aligner, and the model card with only what is valid for the present weights.
        """
        card = self._card
        network = self._network
        if network.loaded_weights is None and not card.fitted():
            return Embedder(card, network, self._aligner_for(card), is_as_loaded=False)
        weights = network.weights()
        current = card.for_weights(weights)
        self._warn_if_lost(card, current)
        return Embedder(
            current, network, self._aligner_for(card), is_as_loaded=weights == network.loaded_weights
        )

    def use_batch_size(self, batch_size: int) -> None:
        """Set the number of images that are embedded at a time.

        If a batch does not fit in memory, the batch size is halved until it does, with a warning.

        Args:
            batch_size: The number of images in a batch.

        Raises:
            InputError: `batch_size` is not an integer of at least 1.
        """
        if not isinstance(batch_size, Integral) or batch_size < 1:
            raise InputError(f"batch_size must be a whole number of at least 1, not {batch_size!r}")
        self._network.batch_size = int(batch_size)
        self._network.block_size = max(self._network.block_size, int(batch_size))

    def use_precision(self, precision: Precision) -> None:
        """Set the floating-point precision that the network computes in.

        The 16-bit types are faster on a GPU. They change a cosine by about 0.001 (fp16) or 0.01 (bf16). The
        embeddings are always returned as float32.

        Args:
            precision: "fp32", "fp16", "bf16" or "auto". "auto" chooses a 16-bit type if the hardware supports
                one, and otherwise fp32. For an ONNX file, it always chooses fp32.

        Raises:
            InputError: The precision is unknown, or "fp16" or "bf16" is given for an ONNX file.
        """
        can_use_16_bits = self._network.encoder is not None
        if precision == "auto" and not can_use_16_bits:
            precision = "fp32"
        dtype = choose_dtype(precision, self.device)
        if dtype != torch.float32 and not can_use_16_bits:
            raise InputError(
                "the precision of an ONNX file cannot be changed. Use fp32, or convert the file with `vmffl "
                "import`"
            )
        self._network.dtype = dtype

    def signature(self) -> np.ndarray:
        """Return the model's signature, which is its embedding of a fixed image of noise.

        Embeddings carry this signature, so that those of different models are not mixed by mistake. Apart
        from rounding, it is the same on every device and after an export to ONNX.

        Returns:
            A (dim,) array of unit length.
        """
        return self.snapshot().signature

    def has_made(self, faces: Embeddings) -> bool:
        """Check whether this model made the given embeddings.

        Args:
            faces: The embeddings to check.

        Returns:
            True if their dimension and their signature match the model's. For embeddings without a signature,
            only the dimension is compared.
        """
        signature = self.signature()
        return faces.is_comparable_with(Embeddings([""], signature[None], signature=signature))

    def rule(self, score: Score | None = None, threshold: float | None = None) -> Rule:
        """Return the model's decision rule, to pass to `Gallery.search`.

        Args:
            score: The kind of score, "cosine" or "mls". None uses the score of the stored threshold, or the
                cosine if there is none. The stored threshold applies only to the score that it was chosen
                for.
            threshold: The lowest score that counts as a match. None uses the stored threshold, if there is
                one.

        Returns:
            The score, the pooling, the threshold, the κ below which the model is unsure, and the likelihood
            ratio.

        Raises:
            InputError: `threshold` is not a finite number.
        """
        return self.card.rule(score, threshold)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a `.safetensors` file, which `load` reads.

        The file holds the weights, the model card and salted hashes of the training identities.

        Args:
            path: The file to write. An existing file is replaced.

        Raises:
            InputError: The model is an ONNX file, or it came from `from_module` without a `backbone`.
            OSError: The file cannot be written.

        Example:
            >>> from vmffl import FaceModel
            >>> model = FaceModel.load("model.safetensors")
            >>> model.save("copy.safetensors")
            >>> FaceModel.load("copy.safetensors").card == model.card
            True
        """
        card, encoder = self._to_write()
        if card.model.backbone.name == EXTERNAL:
            raise InputError(
                "saving needs a registered backbone, so that the network can be built again when it is "
                "loaded. Register it with `vmffl.register_backbone`, and pass its name to `from_module(..., "
                "backbone=NAME)`. Or use `export` to write an ONNX file, which needs no registered backbone"
            )
        write_model(Path(path), card, encoder, self.trained_on)
        self._states |= state_of(Path(path))

    def store_card(self, path: str | os.PathLike[str]) -> None:
        """Store the current model card, with its threshold and calibration, where the model was loaded from.

        A `.safetensors` file is written again. An ONNX file is not changed: the model card is written beside
        it, to `FILE.onnx.vmffl.json`, where `load` finds it.

        Args:
            path: The path that was given to `load`.

        Raises:
            InputError: `path` is the name of a published model, such as "sface". Make your own copy of it
                first, with `save` or `vmffl import`. It is also raised if the file cannot be written, or if
                it has changed since this model read it.
        """
        path = Path(path)
        file = card_file(path)
        if any(self._states.get(one, stamp) != stamp for one, stamp in state_of(path).items()):
            raise InputError(
                f"{file} was not written: {path} has changed since the model was loaded, so what was fitted "
                "may not hold for it. Load the model and fit it again"
            )
        if is_onnx(path):
            write_sidecar(path, self.card)
            self._states |= state_of(path)
        else:
            self.save(file)

    def export(self, path: str | os.PathLike[str]) -> float:
        """Export the network to an ONNX file that takes aligned crops.

        The graph's input `images` is float32 (N, channels, height, width), as RGB or grey in [-1, 1]. Its
        outputs are `embedding` (N, dim), `norm` (N,) and, if the model has a confidence head, `kappa` (N,).
        The graph includes the normalisation and the horizontal flip. The file also holds the model card, so
        `load` can read it. Exporting needs the `onnx` extra.

        Args:
            path: The file to write. Its name must end in `.onnx`.

        Returns:
            The largest absolute difference between the embeddings of the ONNX file and of torch, on test
            images.

        Raises:
            InputError: The `onnx` extra is missing, `path` cannot be used, the model is already an ONNX
                file, torch cannot export the network, or the difference is 0.001 or more. No file is
                written.
        """
        card, encoder = self._to_write()
        return export_onnx(encoder, card.without_users_names(), Path(path))

    def export_with_detector(self, path: str | os.PathLike[str]) -> float:
        """Export one ONNX file that detects, aligns and embeds all the faces in a photograph.

        The graph's input `image` is uint8 RGB (height, width, 3). Its optional input `max_faces` limits the
        number of faces. Its outputs have one row per face: `embedding`, `norm`, `kappa` if the model gives κ,
        `box`, `landmarks` and `confidence`. The detector is always YuNet, which is downloaded if necessary.

        The file is for other programs that use onnxruntime. `load` cannot read it, so keep the original
        model. Exporting needs the `onnx` extra.

        Args:
            path: The file to write. Its name must end in `.onnx`.

        Returns:
            The lowest cosine between the embeddings of the ONNX file and of this model with YuNet, on test
            images.

        Raises:
            InputError: The `onnx` extra or YuNet is not available, `path` cannot be used, the model is
                already an ONNX file, its crop template is "resize", torch cannot export the network, or the
                cosine is below 0.99. No file is written.
        """
        check_export(Path(path))
        from vmffl.model.interchange.detector_export import export_with_detector  # It needs the `onnx` extra.

        card, encoder = self._to_write()
        return export_with_detector(encoder, card.without_users_names(), Path(path))

    def embed(self, pictures: Images, aligned: bool | None = None, face: Faces | None = None) -> Embeddings:
        """Detect, align and embed the face in each image.

        In a folder, an image that cannot be read or shows no face is left out with a warning. In a list, it
        raises an error, so that the rows match the list.

        Args:
            pictures: One image, a folder, or a list of images and folders. `FaceModel` lists the accepted
                forms.
            aligned: True if the images are already aligned face crops, so that no detector runs. False
                detects and aligns the faces. None does the same as False, but raises an error if all the
                images have the size of an aligned crop.
            face: Which face to use in an image that has several: "central", "largest", or "confident" for the
                one that the detector is most confident of. "all" uses every face, from left to right. None
                uses the model's own setting.

        Returns:
            One row per image, in the order of the images. With `face="all"`, there is one row per face, and
            `boxes` gives each face's position. The embeddings are (N, dim) and have unit length. `kappa` is
            None if the model gives no κ. An image in memory is named by its position: "picture 0", "picture
            1", etc.

        Raises:
            InputError: No images were given, a listed image cannot be used, or none in the folder can. It
                is also raised if the identities would be the splits of a data set, such as `train`.

        Example:
            >>> from vmffl import FaceModel
            >>> model = FaceModel.load("model.safetensors")
            >>> faces = model.embed(["a.jpg", "b.jpg"])
            >>> list(faces.names), faces.embeddings.shape
            (['a.jpg', 'b.jpg'], (2, 16))

            In a folder with one subfolder per identity, each face also gets its identity:

            >>> faces = model.embed("photos")
            >>> len(faces), faces.names[0], faces.people[0]
            (12, 's31/1.jpg', 's31')
        """
        if isinstance(pictures, str | os.PathLike) and os.path.isdir(pictures):  # noqa: PTH112
            return self.snapshot().embed_usable(pictures, aligned, face, has_identities=True)
        faces = as_faces(pictures, aligned, self._card.model.crop, has_identities=True)
        return Embeddings.join(self.embed_faces(faces, _refuse, face))

    def embed_faces(
        self, faces: Iterable[Face], unusable: Callable[[Crop], None], face: Faces | None = None
    ) -> Iterator[Embeddings]:
        """Detect, align and embed a stream of images, one batch at a time.

        Unlike `embed`, this method can skip unusable images, and needs only a fixed amount of memory.

        Args:
            faces: The images, as `vmffl.align.Face` objects. They are read only when they are needed.
            unusable: A function that is called with the `Crop` of each image that cannot be read or shows no
                face. Unless it raises an error, that image is skipped.
            face: Which face to use in an image that has several: "central", "largest", "confident" or "all".
                None uses the model's own setting.

        Yields:
            The embeddings of one batch.

        Raises:
            InputError: `face` is invalid.
        """
        now = self.snapshot()
        crops = now.crops(faces, face)

        def usable_crops() -> Iterator[Crop]:
            for crop in crops:
                if crop.problem:
                    unusable(crop)
                else:
                    yield crop

        return now.stream(usable_crops(), face)

    def verify(
        self,
        first: Images,
        second: Images,
        aligned: bool | None = None,
        score: Score | None = None,
        threshold: float | None = None,
        prior: float = DEFAULT_PRIOR,
    ) -> decisions.Verification:
        """Decide whether two images show the same person (1:1 verification).

        Each side can also be several images of one person, whose embeddings are pooled into one template.
        Among several images, an image without a usable face is left out with a warning.

        Args:
            first: One image, or a folder or a list of images of one person.
            second: The image or images to compare with `first`.
            aligned: Whether the images are already aligned face crops, as in `embed`.
            score: "cosine", or "mls" for the mutual likelihood score, which needs κ. None uses the score of
                the stored threshold, or the cosine if there is none.
            threshold: The lowest score that counts as the same person. None uses the model's stored
                threshold, if it has one for this kind of score.
            prior: The probability that the two sides are the same person, before the images are seen. It must
                be above 0 and below 1. It changes only the result's `probability`, not the decision.

        Returns:
            The score and the decision. The decision is "same", "different", or "unsure" if a side's κ is too
            low and no strong likelihood ratio supports the answer. It is None if there is no threshold. A
            model with a likelihood ratio also gives `log10_lr`, and the `probability` that the two sides are
            the same person.

        Raises:
            InputError: A file is missing, a side has no usable face, "mls" is used with a model that gives no
                κ, or `prior` or `threshold` is invalid.

        Example:
            >>> from vmffl import FaceModel
            >>> model = FaceModel.load("model.safetensors")
            >>> result = model.verify("a.jpg", "a.jpg", threshold=0.5)
            >>> result.decision, round(result.score, 2)
            ('same', 1.0)

            This model has no stored threshold, so by default it gives a score but no decision:

            >>> print(model.verify("a.jpg", "photos/s32").decision)
            None
        """
        now = self.snapshot()
        require_kappa(now.card.has_kappa, score or "cosine")
        check_prior(prior)
        rule = now.card.rule(score, threshold)
        if rule.ratio is None and prior != DEFAULT_PRIOR:
            logger.warning(f"the prior has no effect: {_NO_RATIO}")
        first_faces = now.embed_usable(first, aligned)
        second_faces = now.embed_usable(second, aligned)
        return decisions.verify(first_faces, second_faces, rule, prior)

    def log10_lr(self, first: Embeddings, second: Embeddings) -> np.ndarray:
        """Return the log₁₀ likelihood ratios of pairs of embeddings.

        Row i of `first` is compared with row i of `second`. The model needs a likelihood ratio, which
        `vmffl calibrate` fits. The published SFace model has one already.

        Args:
            first: N embeddings from this model, as `embed` returns them.
            second: N more embeddings from this model.

        Returns:
            An (N,) array. A positive value is evidence for the same person, and a negative value is evidence
            for different people. For example, 2 means that the pair's score is 100 times more likely for the
            same person than for different people.

        Raises:
            InputError: The model has no likelihood ratio. It is also raised if the two sets differ in length,
                come from another model, or lack the κ that the ratio needs.
        """
        card = self.card
        ratio = card.likelihood_ratio
        if ratio is None:
            raise InputError(_NO_RATIO)
        kappas = []
        for argument, faces in ("first", first), ("second", second):
            if not isinstance(faces, Embeddings):
                raise InputError(
                    f"`{argument}` must be an Embeddings object, as `embed` returns, not "
                    f"{type(faces).__name__}"
                )
            faces.check()
            if not self.has_made(faces):
                raise InputError(
                    f"`{argument}`: these embeddings were made by another model. Embed the images with this "
                    "model"
                )
            kappa = with_current_kappa(faces, card.calibration).kappa
            if kappa is not None and kappa.all():
                kappas.append(kappa)
            elif ratio.uses_kappa:
                raise InputError(
                    f"`{argument}` needs a κ for each face, from the model's present calibration. Embed the "
                    "images with this model"
                )
        if len(first) != len(second):
            raise InputError(
                f"the faces are compared row by row, but `first` has {len(first):,} rows and `second` has "
                f"{len(second):,}"
            )
        cosines = np.einsum(
            "nd,nd->n", unit_rows(first.embeddings), unit_rows(second.embeddings), dtype=float
        )
        return ratio(cosines, np.stack(kappas) if ratio.uses_kappa else None)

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
        keep_unusable: bool = False,
    ) -> list[decisions.Identification]:
        """Search a gallery of enrolled identities for the face in each image (1:N identification).

        Among several images, an image without a usable face is left out with a warning. So use each result's
        `photo`, not its position, to find its image.

        The probes' faces are found by the detector that the gallery records. If it records none, that is the
        model's own, or MTCNN for an earlier release's gallery of "sface".

        Args:
            pictures: The probes: one image, a folder, or a list of images and folders.
            gallery: A folder with one subfolder per identity, the path of an embeddings file, an `Embeddings`
                or a `Gallery`. Embeddings must come from this model, its teacher or its student. A folder is
                embedded again on every call, so pass a `Gallery` if you search more than once.
            top: The number of best matches to return for each probe.
            aligned: Whether the probes, and the images of a gallery folder, are already aligned face crops,
                as in `embed`.
            score: "cosine", or "mls" for the mutual likelihood score, which needs κ. None uses the score of
                the stored threshold, or the cosine if there is none.
            threshold: The lowest score that counts as a match. Give at most one of `threshold` and `fpir`.
            fpir: The target false positive identification rate, which is the fraction of non-mated probes
                (people who are not enrolled) that are wrongly accepted. None means 0.01. See
                `Gallery.search`.
            face: Which face to use in a probe image that has several, as in `embed`. "all" searches for each
                one.
            keep_unusable: Whether an image without a usable face gets a result, whose `status` says why.

        Returns:
            One result per probe face, with its best matches and a decision. The decision is "known",
            "unknown", or "unsure" if the probe's κ is too low and no strong likelihood ratio supports the
            answer. It is None if there is no threshold.

        Raises:
            InputError: A file is missing, no probe has a usable face, the gallery is empty or comes from an
                unrelated model, you chose another detector than the gallery's, "mls" is used without κ, both
                `threshold` and `fpir` are given, or `top`, `threshold` or `fpir` is invalid.

        Example:
            >>> from vmffl import FaceModel
            >>> model = FaceModel.load("model.safetensors")
            >>> (result,) = model.identify("a.jpg", "photos", top=2)
            >>> result.photo, len(result.matches)
            ('a.jpg', 2)

            To search the same gallery several times, embed it once:

            >>> from vmffl import Gallery
            >>> gallery = Gallery(model.embed(["photos/s31/1.jpg", "photos/s32/1.jpg"]))
            >>> (result,) = model.identify("photos/s32/1.jpg", gallery, threshold=0.5)
            >>> result.decision, result.person
            ('known', 's32')
        """
        now = self.snapshot()
        require_kappa(now.card.has_kappa, score or "cosine")
        if isinstance(gallery, str | os.PathLike):
            if Path(gallery).is_file():
                gallery = Gallery.load(Path(gallery), self.device)
            else:
                gallery = now.embed_usable(gallery, aligned, has_identities=True)
        if isinstance(gallery, Embeddings):
            gallery = Gallery(gallery, self.device, copy=False)
        card = now.card.with_detector(self.detector_for(gallery, aligned))
        now = replace(now, card=card, aligner=self._aligner_for(card))

        images = [replace(image, name=image.place) for image in as_faces(pictures, aligned, card.model.crop)]
        probes, crops = now.collect(now.crops(images, face), face)
        if not keep_unusable:
            report_unusable(crops)
        rule = card.rule(score, threshold)
        found = iter(() if probes is None else gallery.search(probes, top, fpir, rule=rule))
        # With `face="all"`, an image has a crop for each of its faces.
        crop_counts = Counter(id(crop.face) for crop in crops)
        results = []
        for crop in crops:
            if not crop.problem:
                results.append(replace(next(found), faces=max(crop.faces_seen, crop_counts[id(crop.face)])))
            elif keep_unusable:
                status: Any = crop.status.value
                name = as_text(crop.face.name)
                results.append(
                    decisions.Identification(
                        name, None, None, [], rule.score, None, None, status=status, faces=0
                    )
                )
        return results

    def detector_for(self, gallery: Gallery, aligned: bool | None) -> DetectorName:
        """Return the detector that found a gallery's faces, and refuse another one that the user chose.

        :meta private:
        """
        own = self._card.model.crop.detector
        if aligned:
            return own
        if self._is_detector_chosen:
            refuse_other_detector(gallery.cropping, own, "the new images")
            return own
        if gallery.cropping is not None and gallery.cropping.detector is not None:
            return gallery.cropping.detector
        is_from_earlier_release = len(gallery) > 0 and None in (gallery.cropping, gallery.calibration)
        return self._detector_of_old_galleries if is_from_earlier_release else own

    def _aligner_for(self, card: ModelCard) -> Aligner:
        """Each is kept, because it loads its detector."""
        if card.model.crop not in self._aligners:
            self._aligners[card.model.crop] = Aligner(card.model.crop, self.device)
        return self._aligners[card.model.crop]

    def _warn_if_lost(self, before: ModelCard, after: ModelCard) -> None:
        warning = after.loss_since(before, "the weights have changed")
        if warning not in (None, self._last_warning):
            logger.warning(warning)
        self._last_warning = warning

    def _torch_encoder(self) -> Encoder:
        if self._network.encoder is None:
            raise InputError(
                "this needs a .safetensors model, not an ONNX file. Convert the ONNX file with `vmffl import`"
            )
        return self._network.encoder

    def _to_write(self) -> tuple[ModelCard, Encoder]:
        """Return the card, and the encoder without any head that the card has dropped."""
        encoder = self._torch_encoder()
        card = self.card
        if encoder.head is not None and not card.has_head:
            encoder = Encoder(card.model, built=(encoder.backbone, encoder.traits))
        return card, encoder


def _refuse(crop: Crop) -> None:
    raise InputError(f"{crop.face.place}: {crop.problem}")
