"""The one path from images to embeddings: image → crop → network → `Embeddings`."""

import hashlib
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TypeVar, get_args

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from vmffl.align import Aligner, Crop, CropSettings, Face, ImageSource, Status, refuse_aligned_crops
from vmffl.align.crop_folder import detector_of
from vmffl.align.faces import Box, FaceChoice, Faces
from vmffl.data.crops import STATUSES, CachedCrops, Crops
from vmffl.devices.cuda import NO_AUTOTUNING
from vmffl.devices.hardware import is_out_of_memory
from vmffl.devices.processes import in_blocks
from vmffl.devices.threads import one_ahead
from vmffl.embeddings import Cropping, Embeddings
from vmffl.errors import InputError, RunStopped
from vmffl.files.cache import PASSING, RecordCache
from vmffl.files.reading import existing_file
from vmffl.images.folders import list_images
from vmffl.images.identities import people_of, refuse_splits
from vmffl.images.reading import as_source, image_size
from vmffl.model.card import ModelCard
from vmffl.model.encoder import is_described
from vmffl.model.network import Encoded, Network, noise_pixels, run_in_torch
from vmffl.plugins import fingerprint_of_code

logger = logging.getLogger(__name__)

ImageInput = str | os.PathLike[str] | ImageSource
Images = ImageInput | Iterable[ImageInput]

Batch = TypeVar("Batch")

_KEY_DECIMALS = 3  # The rounding errors of different machines seldom show in so few.


@dataclass(frozen=True)
class Embedder:
    """A model as it is at the start of one call or job. `FaceModel.snapshot` makes it.

    Attributes:
        card: The model card, with only what is valid for the network's present weights.
        is_as_loaded: Whether those weights are the ones that were read from the model's file. Only then
            does the file's ONNX graph run, and are results kept for later calls.
    """

    card: ModelCard
    network: Network
    aligner: Aligner
    is_as_loaded: bool

    def embed(self, pixels: np.ndarray) -> Embeddings:
        """Embed (N, height, width, channels) uint8 crops. The result has empty names and no signature."""
        parts: list[Encoded] = []
        done = 0
        while done < len(pixels):
            batch = pixels[done : done + self.network.batch_size]
            try:
                parts.append(self._run(batch, self.network.dtype))
                done += len(batch)
                continue
            except Exception as error:  # The errors of torch and onnxruntime share no narrower base class.
                if not is_out_of_memory(error):
                    raise
            if len(batch) == 1:
                raise RunStopped(f"{self.network.device} has too little free memory to embed even one image")
            self.network.batch_size = len(batch) // 2
            logger.warning(
                f"a batch of {len(batch)} images ran out of memory, so the batch size is reduced to "
                f"{self.network.batch_size}"
            )
        columns = [np.concatenate(column) for column in zip(*parts, strict=True) if column[0] is not None]
        if not all(np.isfinite(column).all() for column in columns):
            raise InputError(
                "the model gives embeddings that are not finite. Its weights are damaged, or its training "
                "diverged"
            )
        return self._with_kappa(Encoded(*columns))

    def stream(self, crops: Iterable[Crop], choice: Faces | None) -> Iterator[Embeddings]:
        """Embed an aligner's usable crops in batches, with all that is known about each face."""
        crops = iter(crops)
        first = next(crops, None)
        if first is None:
            return
        cropping = self.cropping(first.face, choice)
        for batch in self._ahead(in_blocks(chain([first], crops), self.network.batch_size)):
            yield replace(
                self.embed(np.array([crop.pixels for crop in batch], np.uint8)),
                names=[crop.face.name for crop in batch],
                people=[crop.face.person for crop in batch],
                boxes=np.array([_box(crop) for crop in batch], np.float32) if choice == "all" else None,
                cropping=cropping,
                signature=self.signature,
                teacher_signature=self.teacher_signature,
                calibration=self.card.calibration,
            )

    def collect(self, crops: Iterable[Crop], choice: Faces | None) -> tuple[Embeddings | None, list[Crop]]:
        """Return the embeddings of the usable crops, if there are any, and all crops without their pixels."""
        seen = []

        def usable_crops() -> Iterator[Crop]:
            """Crops are made as they are needed, so a GPU can embed one batch while the next is cropped."""
            for crop in crops:
                seen.append(replace(crop, pixels=None))
                if not crop.problem:
                    yield crop

        batches = list(self.stream(usable_crops(), choice))
        return Embeddings.join(batches) if batches else None, seen

    def crops(self, faces: Iterable[Face], choice: Faces | None) -> Iterator[Crop]:
        """Crop these images, and log the aligner's warnings after the last one."""
        if choice not in (None, "all", *get_args(FaceChoice)):
            raise InputError(f"face '{choice}': expected all, {', '.join(get_args(FaceChoice))}")
        return self.aligner.noted(self.aligner.crops(faces, choice), choice)

    def embed_usable(
        self, images: Images, aligned: bool | None, choice: Faces | None = None, has_identities: bool = False
    ) -> Embeddings:
        """Embed a caller's images. Among several, one without a usable face is left out with a warning."""
        faces = as_faces(images, aligned, self.card.model.crop, has_identities)
        embeddings, crops = self.collect(self.crops(faces, choice), choice)
        report_unusable(crops)
        assert embeddings is not None
        return embeddings

    def stored(self, crops: Crops, indices: np.ndarray) -> Iterator[Embeddings]:
        """Embed a data set's crops at these (N,) indices in batches, as `embed` does."""
        size = self.network.batch_size
        batches = self._ahead(crops.take(indices[at : at + size]) for at in range(0, len(indices), size))
        count = math.ceil(len(indices) / size)
        for batch in tqdm(batches, "Embedding", count, unit="batch", disable=None, leave=False, delay=2):
            yield self.embed(batch)

    def cached(self, crops: Crops) -> Embeddings:
        """Embed all of a data set's crops, through the cache if they are cached and the model is as loaded.

        The row of an unreadable image has no meaning.
        """
        every_index = np.arange(len(crops.statuses))
        if not (self.is_as_loaded and isinstance(crops, CachedCrops)):
            return Embeddings.join(self.stored(crops, every_index))
        # An unreadable file may be readable next time, so its record is not kept.
        tags = np.where(crops.statuses == STATUSES.index(Status.UNREADABLE), PASSING, 0)
        # A record is float32: the embedding, its norm and, if a head gave it, κ.
        dim = len(self.signature)
        fields = ["embeddings", "norms", "kappa"] if self.card.has_head else ["embeddings", "norms"]
        record_size = (dim + len(fields) - 1) * np.dtype(np.float32).itemsize

        def records(indices: np.ndarray) -> Iterator[tuple[int, bytes]]:
            batches = self.stored(crops, indices)
            tables = (np.column_stack([getattr(batch, field) for field in fields]) for batch in batches)
            for tag, row in zip(tags[indices].tolist(), chain.from_iterable(tables), strict=True):
                yield tag, row.astype(np.float32).tobytes()

        fingerprint = f"{self.key}:{crops.key}"
        cache = RecordCache("embeddings", fingerprint, crops.keys, record_size, records, crops.file_of)
        cache.fill("Embedding", self.network.block_size)
        table = cache.take(every_index).view(np.float32)
        return self._with_kappa(Encoded(table[:, :dim], *table[:, dim:].T))

    def cropping(self, example: Face, choice: Faces | None = None) -> Cropping:
        """Describe how this model crops images. `example` shows whether they need a detector."""
        crop = self.card.model.crop
        return Cropping(
            template=crop.template,
            size=crop.shape[:2],
            color=crop.color,
            face=choice or crop.face,
            detector=detector_of(example, crop),
        )

    @cached_property
    def signature(self) -> np.ndarray:
        """The embedding of a fixed image, by which embeddings of different models are told apart."""
        if self.is_as_loaded and self.network.loaded_signature is not None:
            return self.network.loaded_signature
        signature = self._response_to_noise().embeddings[0]
        if self.is_as_loaded:
            self.network.loaded_signature = signature
        return signature

    @property
    def teacher_signature(self) -> np.ndarray | None:
        """The signature of the teacher that the model was distilled from, if there is one."""
        return None if self.card.teacher is None else np.array(self.card.teacher.signature, np.float32)

    @cached_property
    def key(self) -> str:
        """Text that changes whenever a crop's embedding could. Every store of embeddings is keyed by it."""
        network = self.network
        how = network.device.type, network.dtype, self._runs_graph(network.dtype)
        digest = hashlib.sha256(f"{network.weights()}:{self.card.model}:{how}".encode())
        # A plugin's code may change while its weights do not, and so may a setting that its code reads.
        if network.encoder is not None and not is_described(self.card.model):
            digest.update(fingerprint_of_code(network.encoder.modules()))
        response = self._response_to_noise()
        sizes = [np.log1p(values) for values in response[1:] if values is not None]
        rounded = np.concatenate([response.embeddings[0], *sizes]).round(_KEY_DECIMALS)
        digest.update(rounded + 0.0)  # The addition turns −0 into 0.
        return digest.hexdigest()

    def _response_to_noise(self) -> Encoded:
        with NO_AUTOTUNING:  # Every process must get the same numbers.
            return self._run(noise_pixels(1, self.card.model.crop), torch.float32)

    def _runs_graph(self, dtype: torch.dtype) -> bool:
        return self.network.graph is not None and self.is_as_loaded and dtype == torch.float32

    def _run(self, pixels: np.ndarray, dtype: torch.dtype) -> Encoded:
        if self._runs_graph(dtype):
            assert self.network.graph is not None
            return self.network.graph(pixels)
        assert self.network.encoder is not None
        return run_in_torch(self.network.encoder, pixels, dtype)

    def _ahead(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The CPU prepares the next batch while a GPU works. On a CPU, each stage uses every thread."""
        return batches if self.network.device.type == "cpu" else one_ahead(batches)

    def _with_kappa(self, results: Encoded) -> Embeddings:
        kappa = results.kappa if self.card.has_head else None
        if self.card.length_kappa is not None:
            kappa = self.card.length_kappa(results.norms)
        return Embeddings([""] * len(results.embeddings), results.embeddings, kappa, results.norms)


def report_unusable(crops: Sequence[Crop]) -> None:
    """Warn of each image that gave no face, or raise an `InputError` if none gave one."""
    problems = [f"{crop.face.place}: {crop.problem}" for crop in crops if crop.problem]
    if len(problems) == len(crops) == 1:
        raise InputError(problems[0])
    if len(problems) == len(crops):
        raise InputError(f"no usable face in any of the {len(crops):,} images, such as {problems[0]}")
    for problem in problems:
        logger.warning(f"left out {problem}")


def _box(crop: Crop) -> np.ndarray | Box:
    """Return the detected face's box or, if no detector ran, the whole image."""
    if crop.box is not None:
        return crop.box
    assert crop.face.source is not None
    height, width = image_size(crop.face.source)
    return 0, 0, width, height


def as_faces(
    images: Images, aligned: bool | None, crop: CropSettings, has_identities: bool = False
) -> list[Face]:
    """Return a face for each image that a caller gives, with the identity that its folder gives it.

    With `has_identities`, the caller relies on those, so a folder of splits is refused.
    """
    if isinstance(images, np.ndarray | torch.Tensor):
        is_one_item = images.ndim != 4
    else:
        is_one_item = isinstance(images, str | os.PathLike | bytes | Image.Image) or hasattr(images, "read")

    items: list[object] = [images] if is_one_item else list(images)  # type: ignore[arg-type]
    named: list[tuple[str, ImageSource]] = []
    is_one_folder = False
    for number, item in enumerate(items):
        source = as_source(item, f"picture {number}")
        if not isinstance(source, Path):
            named.append((f"picture {number}", source))
        elif os.path.isdir(source):  # noqa: PTH112 - a Path raises an error for a name that is too long
            is_one_folder = len(items) == 1
            files = [(name, source / name) for name in list_images(source)]
            named += files if is_one_folder else [(file.as_posix(), file) for _, file in files]
        else:
            named.append((source.as_posix(), existing_file(source)))
    if not named:
        raise InputError("no images were given")

    if is_one_folder:  # It is the root of its identities.
        identities = people_of([name for name, _ in named])
    else:  # Links are not resolved: each belongs to its own folder.
        paths = [os.path.abspath(source) if isinstance(source, Path) else name for name, source in named]  # noqa: PTH100
        identities = people_of(paths)
        if len(set(identities) - {""}) == 1:  # A folder that all the files share may hold one person or many.
            identities = [""] * len(named)
    if has_identities:
        origin = items[0] if is_one_folder else "the images"
        refuse_splits(origin, identities, zip((name for name, _ in named), identities, strict=True))
    status = Status.ALIGNED if aligned else None
    faces = [
        Face(name, source, aligned_as=status, person=identity)
        for (name, source), identity in zip(named, identities, strict=True)
    ]
    if aligned is None:
        refuse_aligned_crops(faces, crop)
    return faces
