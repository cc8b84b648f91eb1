"""A set of faces' embeddings, with their names, identities and κ."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import numpy.typing as npt

from vmffl.embeddings.cropping import Cropping, warn_if_cropped_differently
from vmffl.embeddings.npz import read_arrays as read_arrays  # Programs may import it from here too.
from vmffl.embeddings.npz import read_fields, write_embeddings
from vmffl.errors import InputError
from vmffl.images.people import file_stem, people_of

logger = logging.getLogger(__name__)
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
