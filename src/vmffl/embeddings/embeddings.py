"""`Embeddings`: faces' embeddings with their names, identities and κ, and their `.npz` file.

An `Embeddings` is checked when it is made, so code that is given one does not check it again.
"""

import json
import logging
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from vmffl.embeddings.arrays import blocks
from vmffl.embeddings.calibration import Calibration, shared_calibration
from vmffl.embeddings.npz import (
    BY_GALLERY,
    NUMBER_COLUMNS,
    RECORDS,
    SIGNATURES,
    TEXT_COLUMNS,
    read_arrays,
    write_embeddings,
)
from vmffl.embeddings.signatures import same_signature
from vmffl.errors import InputError, setting
from vmffl.files.reading import check_version
from vmffl.images.identities import file_stem, people_of
from vmffl.settings import Settings
from vmffl.vmf.normalizer import from_torch

logger = logging.getLogger(__name__)

DetectorName = Literal["mtcnn", "yunet"]

Record = TypeVar("Record", bound=Settings)

_LARGEST = np.finfo(np.float32).max  # Files hold float32.
_CHECKED_AT_A_TIME = 1 << 18  # Numbers are checked in blocks, so that no temporary array is large.
_ZEROS_NAMED = 3  # A warning names this many of the embeddings that are all zeros.


class Cropping(Settings):
    """The face detector and the crop settings that some embeddings were made with.

    Faces that were cropped differently match less accurately. So a gallery refuses faces from another
    detector, and an audit warns if its inputs differ in any of these fields except `face`.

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
            them with `face="all"`. In a gallery, a κ, a norm or a box of zeros means that the face has none.
        cropping: The face detector and the crop settings that were used for these faces.
        teacher_signature: The (dim,) signature of the model's teacher, if the model was distilled.
        calibration: What the model says about its κ and its non-mated scores. With it, a `Gallery` sets its
            threshold without the model, and a κ from an earlier calibration is recognised.

    Raises:
        InputError: A per-face field has the wrong shape, a number is NaN or too large for float32, or a κ or
            a norm is negative.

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
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        fields = vars(self)  # The class is frozen, so its attributes cannot be assigned.
        for key in *TEXT_COLUMNS, *NUMBER_COLUMNS, *SIGNATURES:
            if fields[key] is not None or key in ("names", "embeddings"):
                convert = _as_texts if key in TEXT_COLUMNS else as_numbers
                fields[key] = convert(fields[key], key)
        for key, width in ("embeddings", 0), ("boxes", 4):
            if fields[key] is not None and fields[key].shape == (0,):  # An empty list has no second axis.
                fields[key] = fields[key].reshape(0, width)
        self.check()

    def check(self) -> None:
        """Raise an `InputError` if the fields are not valid, as they were when this object was made.

        A caller may have changed the arrays since then, so whatever takes a caller's embeddings calls this.

        :meta private:
        """
        self._check_shapes()
        for key, values in self.arrays().items():
            self._check_values(key, values)
        for key, kind in ("cropping", Cropping), ("calibration", Calibration):
            if not isinstance(getattr(self, key), kind | None):
                raise InputError(f"'{key}' must be a {kind.__name__} or None")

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
            if values.dtype == np.float64:
                is_valid &= np.abs(values[rows]) <= _LARGEST
            if is_magnitude:
                is_valid &= values[rows] >= 0
            if not is_valid.all():
                row = rows.start + np.argwhere(~is_valid)[0, 0]
                problem = "NaN, infinite or negative" if is_magnitude else "NaN or infinite"
                if _LARGEST < np.abs(values[row]).max() < np.inf:
                    problem = "too large for float32"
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
        return {key: values for key in NUMBER_COLUMNS if (values := getattr(self, key)) is not None}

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

    def take(self, rows: npt.ArrayLike) -> "Embeddings":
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
        for key in NUMBER_COLUMNS:
            columns = [getattr(part, key) for part in parts]
            arrays[key] = None if any(column is None for column in columns) else np.concatenate(columns)
        names = [name for part in parts for name in part.names]
        calibration = shared_calibration([part.calibration for part in parts])
        return replace_unchecked(
            reference,
            names=names,
            people=people,
            cropping=parts[0].cropping,
            calibration=calibration,
            **arrays,
        )

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the embeddings to an `.npz` file, which `load` and `numpy.load` can read.

        Each field that is not None is stored as an array of the same name. The per-face numbers are stored in
        float32.

        Args:
            path: The file to write. An existing file is replaced only once the new one is complete.
            overwrite: Whether to replace a file from `Gallery.save` even if it has other identities.

        Raises:
            InputError: There are no faces, or a gallery's file would lose identities.
        """
        path = Path(path)
        if not len(self):
            raise InputError(f"{path} was not written: there are no faces")
        stored = None if overwrite else about_to_be_replaced(path)
        if stored is not None and stored.writer == BY_GALLERY:
            refuse_to_drop(path, set(stored.faces.owners()).difference(self.owners()))
        write_embeddings(path, [self])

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
        faces = read_faces(Path(path)).faces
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
    values = from_torch(values)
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


def refuse_other_detector(gallery: Cropping | None, detector: DetectorName | None, faces: str) -> None:
    """Refuse faces that are known to come from another detector than a gallery's. `faces` describes them."""
    if gallery is not None and gallery.detector and detector and detector != gallery.detector:
        raise InputError(
            f"the detector is {gallery.detector} for the gallery and {detector} for {faces}, so they would "
            f"match less accurately. Load the model with {setting('detector', gallery.detector)}, or embed "
            f"the gallery again with {detector}"
        )


def with_current_kappa(faces: Embeddings, calibration: Calibration) -> Embeddings:
    """Return the faces with the κ that a model with this calibration gives them, or without κ if unknown."""
    # Embeddings that record nothing about their model come straight from the caller.
    is_unrecorded = faces.signature is None and faces.calibration is None
    if calibration.length_kappa is not None and faces.norms is not None:
        kappa = np.where(faces.norms > 0, calibration.length_kappa(faces.norms), 0)
    elif not calibration.has_head and calibration.length_kappa is None:
        kappa = None
    else:
        kappa = faces.kappa if is_unrecorded or calibration.has_kappa_of(faces.calibration) else None
    return replace_unchecked(faces, kappa=kappa, calibration=calibration)


class StoredFaces(NamedTuple):
    """The contents of an embeddings file, which may have no faces."""

    faces: Embeddings
    version: int
    writer: str | None  # `BY_EMBED`, `BY_GALLERY` or neither.


def read_faces(path: Path, only_identities: bool = False) -> StoredFaces:
    """Read an embeddings file. With `only_identities`, the faces have only what `Embeddings.owners` needs."""
    keys = ["boxes"] if only_identities else [*RECORDS.values(), *SIGNATURES, *NUMBER_COLUMNS]
    arrays = read_arrays(path, ["version", "writer", *TEXT_COLUMNS, *keys])
    version = arrays.pop("version", np.array(1)).tolist()
    check_version(path, "embeddings", version)
    writer = str(arrays.pop("writer")) if "writer" in arrays else None
    if only_identities and "names" in arrays:
        arrays["embeddings"] = np.zeros((arrays["names"].size, 1), np.float32)
    for key in "names", "embeddings":
        if key not in arrays:
            raise InputError(f"{path}: the file has no '{key}' array")
    for field, kind in ("cropping", Cropping), ("calibration", Calibration):
        if (key := RECORDS[field]) in arrays:
            arrays[field] = _parse_record(kind, str(arrays.pop(key)), f"{path}: '{key}'")
    try:
        return StoredFaces(Embeddings(**arrays), version, writer)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse_record(kind: type[Record], text: str, origin: str) -> Record:
    try:
        values = json.loads(text)
    except ValueError:
        raise InputError(f"{origin} is not valid JSON") from None
    return kind.parse(values, origin)


def about_to_be_replaced(path: Path) -> StoredFaces | None:
    """Return the identities in a file that is to be written, or None if there is no such archive."""
    if not path.is_file() or not zipfile.is_zipfile(path):
        return None
    try:
        return read_faces(path, only_identities=True)
    except InputError as error:
        raise InputError(f"{error}. To replace the file anyway, pass {setting('overwrite', True)}") from None


def refuse_to_drop(path: Path, identities: Iterable[str]) -> None:
    """Raise an `InputError` if there are any of these identities, which writing the file would lose."""
    lost = sorted(set(identities))
    if lost:
        raise InputError(
            f"{path} was not written: it has {len(lost):,} other identities that would be lost, such as "
            f"'{lost[0]}'. Load the file and change it, choose another file, or pass "
            f"{setting('overwrite', True)}"
        )
