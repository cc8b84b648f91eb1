"""`Embeddings`: faces' embeddings with their names, identities and κ, and their `.npz` file.

An `Embeddings` is checked when it is made, so code that is given one does not check it again.
"""

import json
import logging
import shutil
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Literal

import numpy as np
import numpy.typing as npt
import torch

from vmffl.embeddings.arrays import blocks
from vmffl.embeddings.signatures import same_signature
from vmffl.errors import InputError
from vmffl.files.reading import VERSIONS, check_version, existing_file
from vmffl.files.writing import replacing
from vmffl.images.identities import file_stem, people_of
from vmffl.settings import Settings

logger = logging.getLogger(__name__)

DetectorName = Literal["mtcnn", "yunet"]

_TEXT_COLUMNS = ("names", "people")
_NUMBER_COLUMNS = ("embeddings", "kappa", "norms", "boxes")
_SIGNATURES = ("signature", "teacher_signature")
_CHECKED_AT_A_TIME = 1 << 18  # Numbers are checked in blocks, so that no temporary array is large.
_ZEROS_NAMED = 3  # A warning names this many of the embeddings that are all zeros.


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


@dataclass(frozen=True)
class Embeddings:
    """The embeddings of N faces, with each face's name and other details.

    `FaceModel.embed` returns this class, and `Gallery`, `vmffl.cluster` and `vmffl.audit` take it. To use
    embeddings from another source, construct it from `names` and `embeddings`. Every other field is
    optional, and is None if it is unknown.

    The constructor checks its arguments. Lists and tensors of numbers become NumPy arrays, and an array is
    not copied. Names and identities become lists of strings in the Unicode form NFC, so that two spellings of
    an accent are equal, and the identity `7` is `"7"`.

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

    Raises:
        InputError: A per-face field has the wrong shape, a number is NaN or infinite, or a κ or a norm is
            negative.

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

    def __post_init__(self) -> None:
        fields = vars(self)  # The class is frozen, so its attributes cannot be assigned.
        for key in *_TEXT_COLUMNS, *_NUMBER_COLUMNS, *_SIGNATURES:
            if fields[key] is not None or key in ("names", "embeddings"):
                convert = _as_texts if key in _TEXT_COLUMNS else as_numbers
                fields[key] = convert(fields[key], key)
        for key, width in ("embeddings", 0), ("boxes", 4):
            if fields[key] is not None and fields[key].shape == (0,):  # An empty list has no second axis.
                fields[key] = fields[key].reshape(0, width)
        self._check_shapes()
        for key, values in self.arrays().items():
            self._check_values(key, values)

    def _check_shapes(self) -> None:
        shape = self.embeddings.shape
        if len(shape) != 2 or (shape[0] and not shape[1]):
            raise InputError(
                f"'embeddings' must have the shape (N, d), with a row for each face, not {shape}"
            )
        count = shape[0]
        if len(self.names) != count:
            raise InputError(
                f"expected N names and N × d embeddings, not {len(self.names):,} names and {shape}"
            )
        if self.people is not None and len(self.people) != count:
            raise InputError(f"'people' has {len(self.people):,} entries for {count:,} faces")
        for key, wanted in ("kappa", (count,)), ("norms", (count,)), ("boxes", (count, 4)):
            values = getattr(self, key)
            if values is not None and values.shape != wanted:
                raise InputError(
                    f"'{key}' must have the shape {wanted} for {count:,} faces, not {values.shape}"
                )

    def _check_values(self, key: str, values: np.ndarray) -> None:
        is_magnitude = key in ("kappa", "norms")
        for rows in blocks(len(values), _CHECKED_AT_A_TIME // max(values[:1].size, 1)):
            is_valid = np.isfinite(values[rows])
            if is_magnitude:
                is_valid &= values[rows] >= 0
            if not is_valid.all():
                row = rows.start + np.argwhere(~is_valid)[0, 0]
                problem = "NaN, infinite or negative" if is_magnitude else "NaN or infinite"
                if self.names[row]:
                    raise InputError(f"'{key}' of {self.names[row]} is {problem} (row {row})")
                raise InputError(f"'{key}' of row {row} is {problem}")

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
        return {key: values for key in _NUMBER_COLUMNS if (values := getattr(self, key)) is not None}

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
        if all(people):
            return list(people)
        defaults = [file_stem(name) for name in self.names]
        if self.boxes is not None:
            face_counts = Counter(self.names)
            numbers: Counter[str] = Counter()
            for row, name in enumerate(self.names):
                if face_counts[name] > 1:
                    numbers[defaults[row]] += 1
                    defaults[row] += f", face {numbers[defaults[row]]}"
        return [person or default for person, default in zip(people, defaults, strict=True)]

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
        return replace_unchecked(
            self,
            names=[self.names[row] for row in rows.tolist()],
            people=None if self.people is None else [self.people[row] for row in rows.tolist()],
            **{key: values[rows] for key, values in self.arrays().items()},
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
        arrays = {}
        for key in _NUMBER_COLUMNS:
            columns = [getattr(part, key) for part in parts]
            arrays[key] = None if any(column is None for column in columns) else np.concatenate(columns)
        names = [name for part in parts for name in part.names]
        return replace_unchecked(reference, names=names, people=people, cropping=parts[0].cropping, **arrays)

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
        """Read an `.npz` embeddings file.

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
        path = Path(path)
        arrays = read_arrays(path, ("version", "cropping", *_SIGNATURES, *_TEXT_COLUMNS, *_NUMBER_COLUMNS))
        check_version(path, "embeddings", arrays.pop("version", np.array(1)).tolist())
        for key in "names", "embeddings":
            if key not in arrays:
                raise InputError(f"{path}: the file has no '{key}' array")
        if "cropping" in arrays:
            arrays["cropping"] = Cropping.from_json(str(arrays["cropping"]), path)
        try:
            faces = Embeddings(**arrays)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        if not len(faces):
            raise InputError(f"{path}: the file has no faces")
        return faces


def replace_unchecked(faces: Embeddings, **changes: Any) -> Embeddings:
    """Do what `dataclasses.replace` does without the check, for values that come from valid `Embeddings`."""
    changed = object.__new__(type(faces))
    vars(changed).update(vars(faces), **changes)
    return changed


def as_numbers(values: Any, key: str) -> np.ndarray:
    """Return the field `key` as an array of real numbers that torch can read, with no copy if it is one."""
    if isinstance(values, torch.Tensor):
        if values.dtype == torch.bfloat16:  # NumPy has no such type.
            values = values.float()
        values = values.numpy(force=True)
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"'{key}' must be one array of numbers: {error}") from None
    if array.dtype.kind not in "fiu":
        raise InputError(f"'{key}' must hold real numbers, not {array.dtype}")
    if not array.dtype.isnative or array.dtype == np.longdouble:
        return array.astype(np.float32)
    return array


def as_text(value: object) -> str:
    """Return a name or an identity in the form in which `Embeddings` holds it. None becomes ""."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return "" if value is None else unicodedata.normalize("NFC", str(value))


def _as_texts(values: Any, key: str) -> list[str]:
    is_column = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    if not is_column or getattr(values, "ndim", 1) != 1:
        raise InputError(f"'{key}' must be a list or a one-dimensional array, with an entry for each face")
    if not isinstance(values, list):
        values = values.tolist() if hasattr(values, "tolist") else list(values)
    with suppress(TypeError):  # It is raised for an entry that is not a string.
        if all(map(partial(unicodedata.is_normalized, "NFC"), values)):
            return values
    return [as_text(value) for value in values]


def warn_of_zeros(names: Sequence[str], lengths: np.ndarray) -> None:
    """Log a warning if any embedding has the length 0."""
    zeros = np.flatnonzero(lengths == 0)
    if len(zeros):
        examples = ", ".join(names[row] or f"row {row}" for row in zeros[:_ZEROS_NAMED])
        logger.warning(f"{len(zeros):,} embeddings are all zeros, and so match nothing: {examples}")


def warn_if_cropped_differently(
    first: Cropping | None, second: Cropping | None, names: tuple[str, str]
) -> None:
    """Warn if two sets of faces, which `names` describes, are known to have been cropped differently."""
    if first is None or second is None:
        return
    differences = []
    for key in "detector", "template", "size", "color":  # `face` does not change any one face's embedding.
        values = getattr(first, key), getattr(second, key)
        if None not in values and values[0] != values[1]:
            differences.append(f"the {key} is {values[0]} for {names[0]} and {values[1]} for {names[1]}")
    if differences:
        logger.warning(
            f"{'; '.join(differences)}. Faces that are cropped differently match less accurately, so embed "
            "them all with the same settings"
        )


def read_arrays(path: Path, keys: Iterable[str]) -> dict[str, Any]:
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
    batches: Iterable[Embeddings],
    signature: np.ndarray | None = None,
    extras: Mapping[str, np.ndarray] | None = None,
    teacher_signature: np.ndarray | None = None,
) -> int:
    """Write any number of batches as one file, holding only one at a time, and return the number of rows.

    The file gets the first batch's `cropping`. `extras` are further arrays to store as they are.
    """
    with replacing(path) as unfinished, ExitStack() as stack:
        # An array's header needs its final shape, so the rows of each wait in a temporary file.
        keys = (*_TEXT_COLUMNS, *_NUMBER_COLUMNS)
        spools = {key: stack.enter_context(TemporaryFile(dir=path.parent)) for key in keys}
        longest_text: dict[str, int] = {}
        row_shapes: dict[str, tuple[int, ...]] = {}
        cropping = None
        count = 0
        for batch in batches:
            if not count and batch.cropping is not None:
                cropping = np.array(batch.cropping.model_dump_json())
            count += len(batch)
            for key in _TEXT_COLUMNS:
                if (texts := getattr(batch, key)) is not None:
                    spools[key].write(json.dumps(texts).encode() + b"\n")
                    longest_text[key] = max(max(map(len, texts), default=0), longest_text.get(key, 1))
            for key, values in batch.arrays().items():
                spools[key].write(values.astype("<f4").tobytes())
                row_shapes[key] = values.shape[1:]
        if not count:
            raise InputError(f"{path} was not written: no image could be used")

        archive = stack.enter_context(zipfile.ZipFile(unfinished, "w"))
        with _open_array(archive, "version", "<i8", ()) as member:
            member.write(VERSIONS["embeddings"].to_bytes(8, "little"))
        for key, length in longest_text.items():
            spools[key].seek(0)
            with _open_array(archive, key, f"<U{length}", (count,)) as member:
                for line in spools[key]:
                    member.write(np.array(json.loads(line), f"<U{length}").tobytes())
        of_model = {"signature": signature, "teacher_signature": teacher_signature, "cropping": cropping}
        for key, array in {**of_model, **(extras or {})}.items():
            if array is not None:
                with archive.open(f"{key}.npy", "w") as member:
                    np.save(member, array)
        for key, row_shape in row_shapes.items():
            spools[key].seek(0)
            with _open_array(archive, key, "<f4", (count, *row_shape)) as member:
                shutil.copyfileobj(spools[key], member)
    return count


def _open_array(archive: zipfile.ZipFile, key: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    """Start an `.npy` member of the archive. The caller writes its data and closes it."""
    member = archive.open(f"{key}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member
