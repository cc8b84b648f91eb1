"""From images or crops to embeddings: `Embedder._stream` embeds batches, and `collect` joins them."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from numbers import Integral
from typing import get_args

import numpy as np
import torch
from tqdm import tqdm

from vmffl.align import Aligner, Crop, Face
from vmffl.align.crop_folder import detector_of
from vmffl.align.faces import FaceChoice, Faces
from vmffl.data.crops import CachedCrops, Crops
from vmffl.devices.hardware import Precision, choose_device, choose_dtype, is_out_of_memory
from vmffl.devices.threads import one_ahead
from vmffl.embeddings.arrays import blocks
from vmffl.embeddings.embeddings import Cropping, Embeddings
from vmffl.errors import InputError, RunStopped
from vmffl.model.batches import Batch, batches_of_new_crops, batches_of_stored_crops
from vmffl.model.card import ModelCard
from vmffl.model.embedding_cache import cached_results
from vmffl.model.runners import Encoded, Runner, TorchRunner, noise_pixels

logger = logging.getLogger(__name__)

_BATCH_SIZES = {"cpu": 8, "cuda": 256}  # A larger batch does not fit in a CPU's cache.
_BATCHES_IN_A_BLOCK = 16


class Embedder:
    """A network with its face detector and its preprocessing.

    Attributes:
        aligner: Detects faces and makes the crops that the network takes.
        dtype: The floating-point type that the network computes in.
        block_size: The number of images in one block, when work is divided between processes or stored.
    """

    def __init__(self, card: ModelCard, runner: Runner, device: str | torch.device = "cpu") -> None:
        self.card = card
        self.runner = runner
        self.device = choose_device(device)
        self.aligner = Aligner(card.model.crop, self.device)
        self.dtype = torch.float32
        self._signature: np.ndarray | None = None
        self._batch_size = _BATCH_SIZES[self.device.type]
        self._largest_batch: int | None = None  # It is known once a batch has run out of memory.
        self.block_size = _BATCHES_IN_A_BLOCK * self._batch_size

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
        self._batch_size = int(batch_size)
        self._largest_batch = None
        self.block_size = max(self.block_size, self._batch_size)

    def use_precision(self, precision: Precision) -> None:
        """Set the floating-point precision that the network computes in.

        The 16-bit types are faster on a GPU. They change a cosine by about 0.001 (fp16) or 0.01 (bf16). The
        embeddings are always returned as float32.

        Args:
            precision: "fp32", "fp16", "bf16" or "auto". "auto" chooses a 16-bit type if the hardware supports
                one, and otherwise fp32. For a model that runs in onnxruntime, it always chooses fp32.

        Raises:
            InputError: The precision is unknown, or "fp16" or "bf16" is given for a model that runs in
                onnxruntime.
        """
        can_use_16_bits = isinstance(self.runner, TorchRunner)
        if precision == "auto" and not can_use_16_bits:
            precision = "fp32"
        dtype = choose_dtype(precision, self.device)
        if dtype != torch.float32 and not can_use_16_bits:
            raise InputError(
                "the precision of an ONNX file cannot be changed. Use fp32, or convert the file with `vmffl "
                "import`"
            )
        self.dtype = dtype

    def signature(self) -> np.ndarray:
        """Return the model's signature, which is its embedding of a fixed image of noise.

        Embeddings carry this signature, so that those of different models are not mixed by mistake. Apart
        from rounding, it is the same on every device and after an export to ONNX.

        Returns:
            A (dim,) array of unit length.
        """
        if self._signature is None or not self.runner.is_fixed:
            self._signature = self.runner(noise_pixels(1, self.card.model.crop)).embeddings[0]
        return self._signature

    def teacher_signature(self) -> np.ndarray | None:
        """Return the signature of the teacher that this model was distilled from.

        Returns:
            The teacher's (dim,) signature, or None if the model was not distilled.
        """
        teacher = self.card.teacher
        return None if teacher is None else np.array(teacher.signature, np.float32)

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

    def cropping_of(self, example: Face, face: Faces | None = None) -> Cropping:
        """Describe how this model crops an image.

        Args:
            example: One of the images. It shows whether they need a detector or are already aligned.
            face: Which face is used in an image that has several. None means the model's own setting.

        Returns:
            The crop settings and the detector, as `Embeddings.cropping` records them.
        """
        crop = self.card.model.crop
        return Cropping(
            template=crop.template,
            size=crop.shape[:2],
            color=crop.color,
            face=face or crop.face,
            detector=detector_of(example, crop),
        )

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
            The embeddings of one batch, without the model's signature.

        Raises:
            InputError: `face` is invalid.
        """
        if face not in (None, "all", *get_args(FaceChoice)):
            raise InputError(f"face '{face}': expected all, {', '.join(get_args(FaceChoice))}")
        faces = iter(faces)
        first = next(faces, None)
        if first is None:
            return
        crops = self.aligner.noted(self.aligner.crops(chain([first], faces), face), face)
        yield from self.embed_new_crops(crops, self.cropping_of(first, face), unusable)

    def embed_new_crops(
        self, crops: Iterator[Crop], cropping: Cropping, unusable: Callable[[Crop], None] = lambda crop: None
    ) -> Iterator[Embeddings]:
        """Embed the crops that an `Aligner` produces, one batch at a time.

        Args:
            crops: The crops, as `Aligner.crops` yields them.
            cropping: How the crops were made, as `cropping_of` returns it. It is recorded in each batch.
            unusable: A function that is called with each crop whose image cannot be read or shows no face.
                Those crops are skipped.

        Yields:
            The embeddings of one batch, without the model's signature.
        """
        batches = batches_of_new_crops(crops, self._batch_size, with_boxes=cropping.face == "all")
        for batch in self._stream(batches, unusable):
            yield replace(batch, cropping=cropping)

    def embed_stored(self, crops: Crops, indices: np.ndarray) -> Iterator[Embeddings]:
        """Embed selected crops of a data set, one batch at a time.

        Args:
            crops: The stored crops of the data set.
            indices: The (N,) positions of the crops to embed.

        Yields:
            The embeddings of one batch, in the order of `indices`. They have empty names and no signature.
        """
        stream = self._stream(batches_of_stored_crops(crops, indices, self._batch_size))
        count = math.ceil(len(indices) / self._batch_size)
        yield from tqdm(stream, "Embedding", count, unit="batch", disable=None, leave=False, delay=2)

    def embed_cached(self, crops: Crops) -> Embeddings:
        """Embed all the crops of a data set, using the embedding cache where possible.

        If the crops are in the cache, their embeddings are computed once and then cached too. Embeddings are
        not cached if the weights can change between calls, as they can after `from_module` or a read of
        `encoder`.

        Args:
            crops: The stored crops of the data set.

        Returns:
            One row per crop, with empty names and no signature. The row of an unreadable image has no
            meaning.

        Raises:
            InputError: A cached crop is damaged, and its image can no longer be read.
        """
        if not (self.runner.is_fixed and isinstance(crops, CachedCrops)):
            return Embeddings.join(self.embed_stored(crops, np.arange(len(crops.statuses))))
        results = cached_results(
            crops,
            embed=lambda indices: self.embed_stored(crops, indices),
            model_key=f"{self.runner.fingerprint()}:{self.card.model}:{self.device.type}:{self.dtype}",
            dim=len(self.signature()),
            has_head=self.card.has_head,
            block_size=self.block_size,
        )
        return self._as_embeddings(results)

    def embed_crops(self, pixels: np.ndarray, names: Sequence[str] | None = None) -> Embeddings:
        """Embed one batch of aligned crops, with no detection or alignment.

        Args:
            pixels: A uint8 array (N, height, width, channels), in RGB or grey. Each crop must have the shape
                `card.model.crop.shape`. N may be 0.
            names: A name for each crop. None gives empty names.

        Returns:
            One row per crop, without the model's signature.

        Raises:
            InputError: The network gives NaN or infinity.
            RunStopped: The device does not have enough free memory for even one image.

        Example:
            >>> import numpy as np
            >>> from vmffl import FaceModel
            >>> model = FaceModel.load("model.safetensors")
            >>> pixels = np.zeros((5, *model.card.model.crop.shape), np.uint8)
            >>> model.embed_crops(pixels).embeddings.shape
            (5, 16)
        """
        if not len(pixels):  # Not every network takes an empty batch.
            one_face = self.embed_crops(noise_pixels(1, self.card.model.crop))
            return one_face.take(np.arange(0))
        results = self._run_within_memory(pixels)
        if not np.isfinite(results.embeddings).all():
            raise InputError(
                "the model gives embeddings that are not finite. Its weights are damaged, or its training "
                "diverged"
            )
        return self._as_embeddings(results, names)

    def _run_within_memory(self, pixels: np.ndarray) -> Encoded:
        """Run the network on the crops, in smaller parts if the device's memory cannot hold them at once."""
        while True:
            size = min(len(pixels), self._largest_batch or len(pixels))
            try:
                parts = [self.runner(pixels[rows], self.dtype) for rows in blocks(len(pixels), size)]
                return Encoded.join(parts)
            except Exception as error:  # The errors of torch and onnxruntime share no narrower base class.
                if not is_out_of_memory(error):
                    raise
            if size == 1:
                raise RunStopped(f"{self.device} has too little free memory to embed even one image")
            self._largest_batch = size // 2
            logger.warning(
                f"a batch of {size} images ran out of memory, so the batch size is reduced to {size // 2}"
            )

    def _stream(
        self, batches: Iterator[Batch], unusable: Callable[[Crop], None] = lambda crop: None
    ) -> Iterator[Embeddings]:
        if self.device.type == "cuda":  # The CPU prepares the next batch while the GPU works.
            batches = one_ahead(batches)
        for batch in batches:
            for crop in batch.unusable:
                unusable(crop)
            if len(batch.pixels):
                embedded = self.embed_crops(batch.pixels, batch.names)
                yield replace(embedded, people=batch.identities, boxes=batch.boxes)

    def _as_embeddings(self, results: Encoded, names: Sequence[str] | None = None) -> Embeddings:
        kappa = results.kappa
        if self.card.length_kappa is not None:
            kappa = self.card.length_kappa(results.norms)
        return Embeddings(names or [""] * len(results.embeddings), results.embeddings, kappa, results.norms)


def collect(batches: Sequence[Embeddings], model: Embedder) -> Embeddings:
    """Join a model's batches and add its signature, so that they cannot be mixed with another model's."""
    # Joining would copy a lone batch, which may hold a whole folder.
    joined = batches[0] if len(batches) == 1 else Embeddings.join(batches)
    return replace(joined, signature=model.signature(), teacher_signature=model.teacher_signature())
