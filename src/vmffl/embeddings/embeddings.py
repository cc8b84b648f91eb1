"""`Embeddings`: faces' embeddings with their names, identities and κ, and their `.npz` file."""

import json
import logging
import shutil
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Literal

import numpy as np
import numpy.typing as npt

from vmffl.errors import InputError
from vmffl.files.reading import VERSIONS, check_version, existing_file
from vmffl.files.writing import replacing
from vmffl.images.identities import file_stem, people_of
from vmffl.settings import Settings

logger = logging.getLogger(__name__)

DetectorName = Literal["mtcnn", "yunet"]

# The choice among an image's faces is left out, because it does not change any one face's embedding.
_COMPARED = ("detector", "template", "size", "color")


class Cropping(Settings):
    """The face detector and the crop settings that some embeddings were made with.

    Faces that were cropped differently match less accurately, so galleries and audits warn if their inputs
    differ in any of these fields except `face`.

    Attributes:
        template: The landmark template that the faces were aligned to, or "resize" if whole images were
            resized.
        size: The height and the width of a crop, in pixels.
        color: The colour mode of the crops: "grey" or "rgb".
        face: Which face was used in an image with several: "central", "largest", "confident" or "all".
        detector: The face detector: "mtcnn" or "yunet". It is None if no detector was needed, or if the
            crops were aligned by another program.
    """

    template: str
    size: tuple[int, int]
    color: str
    face: str
    detector: DetectorName | None

    @classmethod
    def from_json(cls, text: str, path: Path) -> "Cropping":
        """Parse the `cropping` entry of an embeddings file.

        Args:
            text: The entry's JSON text.
            path: The embeddings file. It is used only in error messages.

        Returns:
            The settings in the text.

        Raises:
            InputError: The text is not JSON, or does not hold valid settings.
        """
        try:
            values = json.loads(text)
        except ValueError:
            raise InputError(f"{path}: 'cropping' is not valid JSON") from None
        return cls.parse(values, f"{path}: 'cropping'")


def warn_if_cropped_differently(
    first: Cropping | None, second: Cropping | None, names: tuple[str, str]
) -> None:
    """Warn if two sets of faces, which `names` describes, are known to have been cropped differently."""
    if first is None or second is None:
        return
    differences = []
    for key in _COMPARED:
        values = getattr(first, key), getattr(second, key)
        if None not in values and values[0] != values[1]:
            differences.append(f"the {key} is {values[0]} for {names[0]} and {values[1]} for {names[1]}")
    if differences:
        logger.warning(
            f"{'; '.join(differences)}. Faces that are cropped differently match less accurately, so embed "
            "them all with the same settings"
        )


# The arrays of a file that have a row for each face.
_NUMBER_KEYS = ("embeddings", "kappa", "norms", "boxes")
_TEXT_KEYS = ("names", "people")
_MODEL_KEYS = ("signature", "teacher_signature", "cropping")  # These say how all the faces were embedded.


def read_fields(path: Path) -> dict[str, Any]:
    """Read and validate a file, and return the fields of its `Embeddings` by name."""
    arrays = read_arrays(path, (*_MODEL_KEYS, "version", *_TEXT_KEYS, *_NUMBER_KEYS))
    version = arrays["version"].tolist() if "version" in arrays else 1
    check_version(path, "embeddings", version)
    _check_layout(path, arrays)
    names = _as_text(arrays["names"])
    for key in _NUMBER_KEYS:
        if key in arrays:
            _check_numbers(path, key, arrays[key], names)
    return {
        "names": names,
        "embeddings": arrays["embeddings"],
        "kappa": arrays.get("kappa"),
        "norms": arrays.get("norms"),
        "signature": arrays.get("signature"),
        "people": _as_text(arrays["people"]) if "people" in arrays else None,
        "boxes": arrays.get("boxes"),
        "cropping": _cropping_in(path, arrays),
        "teacher_signature": arrays.get("teacher_signature"),
    }


def read_cropping(path: Path) -> Cropping | None:
    """Return how the faces in an `.npz` file were cropped, or None if it does not say."""
    return _cropping_in(path, read_arrays(path, ["cropping"]))


def _cropping_in(path: Path, arrays: Mapping[str, np.ndarray]) -> Cropping | None:
    return Cropping.from_json(str(arrays["cropping"]), path) if "cropping" in arrays else None


def finite_rows(values: np.ndarray) -> np.ndarray:
    """Return whether each row of a matrix is free of NaN and infinity, with no temporary of its size."""
    return np.isfinite(values.min(axis=1)) & np.isfinite(values.max(axis=1))


def _check_layout(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    for key in ("names", "embeddings"):
        if key not in arrays:
            raise InputError(f"{path}: the file has no '{key}' array")
    names = arrays["names"]
    vectors = arrays["embeddings"]
    if names.ndim != 1 or vectors.ndim != 2 or len(names) != len(vectors) or not vectors.size:
        raise InputError(
            f"{path}: expected N names and N × d embeddings, not {names.shape} and {vectors.shape}"
        )
    if "people" in arrays and arrays["people"].shape != names.shape:
        raise InputError(f"{path}: 'people' must have one identity for each of the {len(names)} names")


def _check_numbers(path: Path, key: str, values: np.ndarray, names: list[str]) -> None:
    count = len(names)
    # The shape of the embeddings was checked with the layout.
    shapes = {"embeddings": values.shape, "kappa": (count,), "norms": (count,), "boxes": (count, 4)}
    if values.dtype.kind not in "fiu" or values.shape != shapes[key]:
        raise InputError(f"{path}: '{key}' must hold numbers for each of the {count} names")
    is_wrong = ~finite_rows(values.reshape(count, -1))
    if key in ("kappa", "norms"):
        is_wrong |= values < 0
    if is_wrong.any():
        raise InputError(f"{path}: '{key}' of {names[is_wrong.argmax()]} is NaN, infinite or out of range")


def _as_text(array: np.ndarray) -> list[str]:
    if array.dtype.kind == "S":  # Bytes.
        array = np.char.decode(array, "utf-8", "replace")
    return array.astype(str).tolist()


def read_arrays(path: Path, keys: Iterable[str]) -> dict[str, np.ndarray]:
    """Return those of these arrays that an `.npz` file has. Nothing is unpickled."""
    try:
        with existing_file(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return {key: archive[key] for key in keys if key in archive}
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "Object arrays" in str(error):  # NumPy has no exception class of its own for this.
            raise InputError(
                f"{path}: the file holds Python objects, which are not safe to load. Save the names as "
                "np.array(names, dtype=str)"
            ) from None
        raise InputError(f"{path}: the file is truncated, or is not an .npz file") from None


def write_embeddings(
    path: Path,
    batches: Iterable["Embeddings"],
    signature: np.ndarray | None = None,
    extras: Mapping[str, np.ndarray] | None = None,
    teacher_signature: np.ndarray | None = None,
) -> int:
    """Write any number of batches as one file, holding only one at a time, and return the number of rows.

    The file gets the first batch's `cropping`. `extras` are further arrays to store as they are.
    """
    with replacing(path) as partial, ExitStack() as stack:
        keys = (*_TEXT_KEYS, *_NUMBER_KEYS)
        spool = _Spool({key: stack.enter_context(TemporaryFile(dir=path.parent)) for key in keys})
        for batch in batches:
            spool.add(batch)
        if not spool.count:
            raise InputError(f"{path} was not written: no image could be used")
        with zipfile.ZipFile(partial, "w") as archive:
            with _open_array(archive, "version", "<i8", ()) as member:
                member.write(VERSIONS["embeddings"].to_bytes(8, "little"))
            spool.write_texts(archive)
            cropping = None if spool.cropping is None else np.array(spool.cropping.model_dump_json())
            of_model = {"signature": signature, "teacher_signature": teacher_signature, "cropping": cropping}
            for key, array in {**of_model, **(extras or {})}.items():
                if array is not None:
                    with archive.open(f"{key}.npy", "w") as member:
                        np.save(member, array)
            spool.write_numbers(archive)
    return spool.count


class _Spool:
    """Keeps each array's rows in a temporary file, because an array's header needs its final shape."""

    def __init__(self, files: Mapping[str, IO[bytes]]) -> None:
        self.count = 0
        self.cropping: Cropping | None = None
        self._files = files
        self._longest_text: dict[str, int] = {}
        self._row_shapes: dict[str, tuple[int, ...]] = {}

    def add(self, batch: "Embeddings") -> None:
        """Append a batch's rows. Its texts take one line of JSON."""
        if not self.count:
            self.cropping = batch.cropping
        self.count += len(batch)
        for key, column in {"names": batch.names, "people": batch.people}.items():
            if column is None:
                continue
            texts = list(map(str, column))  # Identities may be numbers.
            self._files[key].write(json.dumps(texts).encode() + b"\n")
            longest = max(map(len, texts), default=0)
            self._longest_text[key] = max(longest, self._longest_text.get(key, 1))
        for key, values in batch.arrays().items():
            self._files[key].write(values.astype("<f4").tobytes())
            self._row_shapes[key] = values.shape[1:]

    def write_texts(self, archive: zipfile.ZipFile) -> None:
        """Copy the texts into the archive as arrays of Unicode strings."""
        for key, length in self._longest_text.items():
            dtype = f"<U{length}"
            self._files[key].seek(0)
            with _open_array(archive, key, dtype, (self.count,)) as member:
                for line in self._files[key]:
                    member.write(np.array(json.loads(line), dtype).tobytes())

    def write_numbers(self, archive: zipfile.ZipFile) -> None:
        """Copy the numbers into the archive as float32 arrays."""
        for key, row_shape in self._row_shapes.items():
            self._files[key].seek(0)
            with _open_array(archive, key, "<f4", (self.count, *row_shape)) as member:
                shutil.copyfileobj(self._files[key], member)


def _open_array(archive: zipfile.ZipFile, key: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    """Start an `.npy` member of the archive. The caller writes its data and closes it."""
    member = archive.open(f"{key}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member


_SIGNATURE_TOLERANCE = 2e-3  # Signatures whose numbers differ by no more than this match.
_NO_IDENTITY = ("", None)  # The number 0 is an identity.
_ZEROS_NAMED = 3  # A warning names this many of the embeddings that are all zeros.


@dataclass(frozen=True)
class Embeddings:
    """The embeddings of N faces, with each face's name and other details.

    `FaceModel.embed` returns this class, and `Gallery`, `vmffl.cluster` and `vmffl.audit` take it. To use
    embeddings from another source, construct it from `names` and `embeddings`. Every other field is
    optional, and is None if it is unknown. The constructor neither copies nor checks its arguments.

    Row i of every per-face field describes face i. `len(faces)` is N, and `numpy.asarray(faces)` is the
    (N, dim) array. The fields are read-only, so use `dataclasses.replace` to change one.

    Attributes:
        names: The name of each face's image, usually a path such as `Ada/1.jpg`. Faces from the same image
            have the same name.
        embeddings: The (N, dim) embeddings. Those from a `FaceModel` have unit length, but any length is
            accepted.
        kappa: The (N,) confidence κ of each face. A low κ means a poor image. It is None if the model gives
            no κ.
        norms: The (N,) lengths of the feature vectors before they were normalised.
        signature: The model's (dim,) embedding of a fixed test image. It identifies the model, so that
            embeddings from different models are not compared by mistake.
        people: The identity of each face, or "" for a face that has none. If this is None, the identities
            come from the folders in `names`. See `whose`.
        boxes: The (N, 4) bounding boxes, as left, top, right and bottom in pixels. `FaceModel.embed` gives
            them with `face="all"`.
        cropping: The face detector and the crop settings that were used for these faces.
        teacher_signature: The (dim,) signature of the model's teacher, if the model was distilled.

    Example:
        Embed a folder that has one subfolder per identity, and save the result:

        >>> from vmffl import FaceModel
        >>> from vmffl.embeddings import Embeddings
        >>> faces = FaceModel.load("model.safetensors").embed("photos")
        >>> faces.embeddings.shape
        (12, 16)
        >>> faces.names[0], faces.people[0]
        ('s31/1.jpg', 's31')
        >>> faces.save("faces.npz")
        >>> len(Embeddings.load("faces.npz"))
        12

        Wrap embeddings from another source:

        >>> import numpy as np
        >>> own = Embeddings(["1.jpg", "2.jpg", "3.jpg"], np.eye(3), people=["Ada", "Ada", "Grace"])
        >>> own.take([0, 2]).people
        ['Ada', 'Grace']
    """

    names: Sequence[str]
    embeddings: np.ndarray
    kappa: np.ndarray | None = None
    norms: np.ndarray | None = None
    signature: np.ndarray | None = None
    people: Sequence[str] | None = None
    boxes: np.ndarray | None = None
    cropping: Cropping | None = None
    teacher_signature: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.embeddings)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.embeddings, dtype) if copy else np.asarray(self.embeddings, dtype)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the per-face numeric arrays by name.

        Returns:
            A dict with those of `embeddings`, `kappa`, `norms` and `boxes` that are not None. The arrays are
            not copied.
        """
        arrays = {
            "embeddings": self.embeddings,
            "kappa": self.kappa,
            "norms": self.norms,
            "boxes": self.boxes,
        }
        return {key: values for key, values in arrays.items() if values is not None}

    def whose(self) -> Sequence[str]:
        """Return the identity of each face.

        This is `people` if that is set. Otherwise, a face's identity is the first folder in its name. Outer
        folders that contain all the identities are skipped, so the names `data/Ada/1.jpg` and
        `data/Grace/1.jpg` give `Ada` and `Grace`.

        Returns:
            N identities, with "" for a face that has none.
        """
        return people_of(self.names) if self.people is None else self.people

    def owners(self) -> list[str]:
        """Return the identity under which a `Gallery` enrols each face.

        This is the same as `whose`, except that a face without an identity gets its file name without the
        extension. If `boxes` is set, several such faces in one image get different identities:
        `party, face 1`, `party, face 2`, etc.

        Returns:
            N identities.
        """
        people = self.whose()
        if all(person not in _NO_IDENTITY for person in people):
            return list(people)
        return [
            default if person in _NO_IDENTITY else person
            for person, default in zip(people, self._default_identities(), strict=True)
        ]

    def _default_identities(self) -> list[str]:
        """Return each face's file name, with the face's number if the image has several boxes."""
        identities = [file_stem(name) for name in self.names]
        if self.boxes is None:
            return identities
        face_counts = Counter(self.names)
        numbers: Counter[str] = Counter()
        for row, name in enumerate(self.names):
            if face_counts[name] > 1:
                numbers[identities[row]] += 1
                identities[row] += f", face {numbers[identities[row]]}"
        return identities

    def is_comparable_with(self, other: "Embeddings") -> bool:
        """Check whether these embeddings and `other` can come from the same model.

        Args:
            other: The embeddings to compare with.

        Returns:
            False if the dimensions or the signatures differ, and True otherwise. If either signature is
            None, only the dimensions are compared.
        """
        if self.embeddings.shape[1] != other.embeddings.shape[1]:
            return False
        if self.signature is None or other.signature is None:
            return True
        return same_signature(self.signature, other.signature)

    def is_from_student_of(self, other: "Embeddings") -> bool:
        """Check whether these embeddings come from a student of the model that made `other`.

        Args:
            other: The embeddings of the possible teacher.

        Returns:
            Whether `teacher_signature` matches `other.signature`. It is False if either is None.
        """
        if self.teacher_signature is None or other.signature is None:
            return False
        return same_signature(self.teacher_signature, other.signature)

    def take(self, rows: np.ndarray) -> "Embeddings":
        """Select some of the faces.

        Args:
            rows: An array or list of row numbers, which may repeat or be negative, or an (N,) boolean mask.

        Returns:
            The selected faces with all their fields, in the order of `rows`. If `rows` selects every face in
            its present order, the result is this object itself and not a copy.
        """
        is_mask = np.asarray(rows).dtype == bool
        rows = np.flatnonzero(rows) if is_mask else np.asarray(rows, int)
        if len(rows) == len(self) and (rows == np.arange(len(self))).all():
            return self
        return replace(
            self,
            embeddings=self.embeddings[rows],
            kappa=None if self.kappa is None else self.kappa[rows],
            norms=None if self.norms is None else self.norms[rows],
            boxes=None if self.boxes is None else self.boxes[rows],
            names=[self.names[row] for row in rows.tolist()],
            people=None if self.people is None else [self.people[row] for row in rows.tolist()],
        )

    @staticmethod
    def join(parts: Iterable["Embeddings"]) -> "Embeddings":
        """Concatenate several sets of embeddings from the same model.

        `kappa`, `norms` and `boxes` are each kept only if every part has them. A warning is logged if κ is
        lost in this way, or if the parts were cropped differently.

        Args:
            parts: One or more sets of embeddings.

        Returns:
            The faces of all the parts in order, with the first part's `cropping`.

        Raises:
            InputError: There are no parts, or the parts have different dimensions or signatures.
        """
        parts = list(parts)
        if not parts:
            raise InputError("there are no embeddings to join. Give at least one set of embeddings")
        reference = next((part for part in parts if part.signature is not None), parts[0])
        if not all(part.is_comparable_with(reference) for part in parts):
            raise InputError("these embeddings were made by different models, so they cannot be joined")
        if len({part.kappa is None for part in parts}) > 1:
            logger.warning("the joined embeddings have no κ, because some of the parts have none")
        for cropping in dict.fromkeys(part.cropping for part in parts):
            warn_if_cropped_differently(parts[0].cropping, cropping, ("the first faces", "others"))
        people = None
        if any(part.people is not None for part in parts):
            people = [person for part in parts for person in part.whose()]
        return Embeddings(
            names=[name for part in parts for name in part.names],
            embeddings=np.concatenate([part.embeddings for part in parts]),
            kappa=_concatenate_if_complete([part.kappa for part in parts]),
            norms=_concatenate_if_complete([part.norms for part in parts]),
            signature=reference.signature,
            people=people,
            boxes=_concatenate_if_complete([part.boxes for part in parts]),
            cropping=parts[0].cropping,
            teacher_signature=reference.teacher_signature,
        )

    def save(self, path: str | Path) -> None:
        """Write the embeddings to an `.npz` file, which `load` and `numpy.load` can read.

        Each field that is not None is stored as an array of the same name. The per-face numbers are stored in
        float32.

        Args:
            path: The file to write. An existing file is replaced only once the new one is complete.

        Raises:
            InputError: There are no faces.
        """
        write_embeddings(Path(path), [self], self.signature, teacher_signature=self.teacher_signature)

    @staticmethod
    def load(path: str | Path) -> "Embeddings":
        """Read and validate an `.npz` embeddings file.

        The file may come from `save`, `Gallery.save`, `vmffl embed` or your own call to `numpy.savez`. Only
        the arrays `names` and `embeddings` are required. Nothing is unpickled, so loading runs no code.

        Args:
            path: The file to read.

        Returns:
            The faces in the file.

        Raises:
            InputError: The file is missing, damaged or from a newer version of vmffl. Or a required array is
                missing, or a per-face array has the wrong shape or an invalid value such as NaN.
        """
        return Embeddings(**read_fields(Path(path)))


def same_signature(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two signatures come from the same model, even on different devices."""
    return first.shape == second.shape and np.allclose(first, second, atol=_SIGNATURE_TOLERANCE)


def warn_of_zeros(names: Sequence[str], lengths: np.ndarray) -> None:
    """Log a warning if any embedding has the length 0."""
    zeros = np.flatnonzero(lengths == 0)
    if len(zeros):
        examples = ", ".join(names[row] or f"row {row}" for row in zeros[:_ZEROS_NAMED])
        logger.warning(f"{len(zeros):,} embeddings are all zeros, and so match nothing: {examples}")


def _concatenate_if_complete(arrays: list[np.ndarray | None]) -> np.ndarray | None:
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if len(present) == len(arrays) else None
