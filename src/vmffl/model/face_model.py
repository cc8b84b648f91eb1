import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from vmffl.align import Aligner, Crop, Face, ImageSource, Status, refuse_aligned_crops
from vmffl.align.folders import list_images, people_root
from vmffl.data.crops import CachedCrops, Crops
from vmffl.devices import choose_device
from vmffl.errors import InputError
from vmffl.files import cache_folder, existing_file
from vmffl.model import decisions
from vmffl.model.embeddings import Embeddings, write_embeddings
from vmffl.model.encoder import Encoder
from vmffl.model.runners import Runner, TorchRunner, trial_pixels
from vmffl.model.spec import ModelCard, Score
from vmffl.model.templates import require_kappa
from vmffl.model.tensor_file import read_tensors, write_tensors

logger = logging.getLogger(__name__)

Picture = str | os.PathLike[str] | ImageSource
Pictures = Picture | Iterable[Picture]
_PEOPLE = "trained_on"
_SIGNATURE_TOLERANCE = 2e-3


class FaceModel:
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
        self.card, self.runner, self.trained_on = card, runner, list(trained_on)
        self.device = choose_device(device)
        self._aligner = Aligner(card.model.crop, self.device)
        self._batch_size = 32 if self.device.type == "cpu" else 256

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str | torch.device = "auto",
        preprocessing: str | None = None,
    ) -> "FaceModel":
        """Open a `.safetensors` model, a run folder or an `.onnx` file.

        Another project's ONNX file needs its `preprocessing` stated: "arcface", or YAML text or a file.
        """
        path, device = Path(path), choose_device(device)
        if path.suffix.lower() == ".onnx":
            from vmffl.model.onnx import open_onnx

            return cls(*open_onnx(path, device, preprocessing), device=device)
        if preprocessing is not None:
            raise InputError(f"{path} carries its own preprocessing: state one only for an ONNX file")
        path = path / "model.safetensors" if path.is_dir() else path
        tensors, contents = read_tensors(path, "model")
        card = ModelCard.parse(contents, path)
        with torch.device("meta"):  # nothing is allocated on the header's word alone
            encoder = Encoder(card.model, card.has_head)
        try:
            people = json.loads(tensors.pop(_PEOPLE).numpy().tobytes())
            encoder.load_state_dict({name: tensor.clone() for name, tensor in tensors.items()}, assign=True)
        except (KeyError, ValueError, RuntimeError):
            raise InputError(
                f"{path}: damaged; its weights do not fit the network that it describes"
            ) from None
        encoder.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        return cls(card, TorchRunner(encoder), people, device)

    @property
    def encoder(self) -> Encoder:
        """The torch module: (N, C, H, W) in [-1, 1] to embeddings, norms and, with a head, κ."""
        if not isinstance(self.runner, TorchRunner):
            raise InputError("this needs a .safetensors model: an ONNX file can only be run")
        return self.runner.encoder

    def save(self, path: str | os.PathLike[str]) -> None:
        # The names are a tensor because the header is limited in size.
        people = torch.frombuffer(bytearray(json.dumps(self.trained_on).encode()), dtype=torch.uint8)
        write_tensors(
            Path(path), "model", {**self.encoder.state_dict(), _PEOPLE: people}, self.card.model_dump()
        )

    def export(self, path: str | os.PathLike[str]) -> float:
        """Write ONNX, and return the largest difference between its embeddings and torch's on a trial."""
        from vmffl.model.onnx import export_onnx

        return export_onnx(self.encoder, self.card, Path(path))

    def embed(self, pictures: Pictures, aligned: bool | None = None) -> Embeddings:
        """One row a picture, in order. A picture with no usable face is an error that names it."""
        return replace(self._embed(_as_faces(pictures, aligned), _refuse), signature=self.signature())

    def verify(
        self,
        first: Pictures,
        second: Pictures,
        aligned: bool | None = None,
        score: Score | None = None,
        threshold: float | None = None,
    ) -> decisions.Verification:
        """Whether two pictures, or two sets that each show one person, are of the same person."""
        require_kappa(self.card.has_head, score or "cosine")
        sides = [self._embed_usable(side, aligned) for side in (first, second)]
        return decisions.verify(self.card, sides[0], sides[1], score, threshold)

    def identify(
        self,
        pictures: Pictures,
        gallery: str | os.PathLike[str] | Embeddings,
        top: int = 3,
        aligned: bool | None = None,
        score: Score | None = None,
        threshold: float | None = None,
    ) -> list[decisions.Identification]:
        """Each picture's best matches in a gallery: a folder of people, or this model's embeddings of one."""
        require_kappa(self.card.has_head, score or "cosine")
        if top < 1:
            raise InputError(f"top must be at least 1, not {top}")
        probes = self._embed_usable(pictures, aligned)
        if not isinstance(gallery, Embeddings):
            path = Path(gallery)
            gallery = (
                Embeddings.load(path) if path.is_file() else self._embed_usable(people_root(path), aligned)
            )
        fits = gallery.embeddings.shape[1] == probes.embeddings.shape[1] and gallery.norms is not None
        if fits and gallery.signature is not None:
            fits = np.allclose(gallery.signature, self.signature(), atol=_SIGNATURE_TOLERANCE)
        if not fits or (gallery.kappa is None) != (probes.kappa is None):
            raise InputError(
                "the gallery's embeddings are not this model's: make them again with `vmffl embed`"
            )
        return decisions.identify(self.card, probes, gallery, top, score, threshold)

    def signature(self) -> np.ndarray:
        """The embedding of a fixed picture: it tells models apart, and is alike on any device or in ONNX."""
        return self.embed_crops(trial_pixels(1, self.card.model.crop)).embeddings[0]

    def embed_faces(self, faces: Iterable[Face], unusable: Callable[[Crop], None]) -> Iterator[Embeddings]:
        """Embed in batches, in bounded memory, handing each picture without a usable face to `unusable`."""
        crops = self._aligner.crops(faces)
        while batch := list(islice(crops, self._batch_size)):
            for crop in batch:
                if crop.problem:
                    unusable(crop)
            usable = {
                i: crop.pixels for i, crop in enumerate(batch) if crop.pixels is not None and not crop.problem
            }
            if usable:
                yield self.embed_crops(np.stack(list(usable.values())), [batch[i].face.name for i in usable])

    def embed_crops(self, pixels: np.ndarray, names: Sequence[str] | None = None) -> Embeddings:
        """Embed one batch of finished crops: (N, height, width, channels) uint8."""
        vectors, norms, *kappa = self.runner(pixels)
        if not np.isfinite(vectors).all():
            raise InputError(
                "the model gives embeddings that are not finite: its weights are damaged or diverged"
            )
        return Embeddings(names or [""] * len(pixels), vectors, kappa[0] if kappa else None, norms)

    def embed_stored(self, crops: Crops, indices: np.ndarray) -> Iterator[Embeddings]:
        starts = range(0, len(indices), self._batch_size)
        for start in tqdm(starts, "Embedding", unit="batch", disable=None, leave=False, delay=2):
            yield self.embed_crops(crops.take(indices[start : start + self._batch_size]))

    def embed_cached(self, crops: CachedCrops) -> Embeddings:
        """The embeddings of all these crops, computed once for each model."""
        key = f"{self.runner.fingerprint()}:{self.card.model}:{self.device.type}:{crops.key}"
        path = cache_folder("embeddings") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"
        if not path.exists():
            write_embeddings(path, self.embed_stored(crops, np.arange(len(crops.statuses))))
        return Embeddings.load(path)

    def _embed(self, faces: list[Face], unusable: Callable[[Crop], None]) -> Embeddings:
        batches = list(self.embed_faces(faces, unusable))
        if not batches:
            raise InputError(f"no usable face in any of {len(faces)} pictures, such as {_place(faces[0])}")
        return Embeddings.join(batches)

    def _embed_usable(self, pictures: Pictures, aligned: bool | None) -> Embeddings:
        faces = _as_faces(pictures, aligned)
        return self._embed(faces, _refuse if len(faces) == 1 else _warn)


def _place(face: Face) -> str:
    return str(face.source) if isinstance(face.source, Path) else face.name


def _refuse(crop: Crop) -> None:
    raise InputError(f"{_place(crop.face)}: {crop.problem}")


def _warn(crop: Crop) -> None:
    logger.warning(f"left out {_place(crop.face)}: {crop.problem}")


def _as_faces(pictures: Pictures, aligned: bool | None) -> list[Face]:
    is_array = isinstance(pictures, np.ndarray | torch.Tensor) and pictures.ndim != 4
    one = is_array or isinstance(pictures, str | os.PathLike | bytes | Image.Image)
    named: list[tuple[str, ImageSource]] = []
    for number, picture in enumerate([pictures] if one else pictures):  # type: ignore[arg-type]
        if isinstance(picture, str | os.PathLike):
            path = Path(picture)
            inside = [(name, path / name) for name in list_images(path)] if path.is_dir() else None
            named += inside or [(path.as_posix(), existing_file(path))]
        elif isinstance(picture, torch.Tensor | np.ndarray | bytes | Image.Image):
            named.append(
                (f"picture {number}", picture.numpy(force=True) if torch.is_tensor(picture) else picture)
            )
        else:
            raise InputError(
                f"picture {number} is a {type(picture).__name__}, not a path, PIL image or array"
            )
    if not named:
        raise InputError("no pictures were given")
    faces = [Face(name, source, aligned_as=Status.ALIGNED if aligned else None) for name, source in named]
    if aligned is None:
        refuse_aligned_crops(faces)
    return faces
