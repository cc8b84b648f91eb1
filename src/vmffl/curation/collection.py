"""`vmffl.cluster` and `vmffl.audit`, which the commands of the same names call.

This module checks the arguments and applies a model's defaults. The work is in `vmffl.embeddings`.
"""

import math
import os
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
import torch

from vmffl.curation import clustering as clusters
from vmffl.devices.hardware import choose_device
from vmffl.embeddings import Embeddings, Finding
from vmffl.embeddings import audit as auditing
from vmffl.embeddings.arrays import row_lengths
from vmffl.embeddings.decisions import below_kappa
from vmffl.embeddings.embeddings import finite_rows, warn_of_zeros
from vmffl.errors import InputError

if TYPE_CHECKING:
    from vmffl.model import FaceModel


def cluster(
    embeddings: Embeddings | npt.ArrayLike | torch.Tensor,
    threshold: float | None = None,
    *,
    model: "FaceModel | None" = None,
    unsure_below: float | None = None,
    device: str | torch.device | None = None,
) -> np.ndarray:
    """Cluster unlabelled faces by identity.

    The method is exact agglomerative clustering, with average linkage on cosine similarities. You do not need
    to know the number of clusters.

    Args:
        embeddings: An `Embeddings`, or an (N, dim) array or tensor. The rows need not have unit length.
        threshold: Two clusters merge if the mean cosine between their faces is at least this value, from -1
            to 1. None means the model's clustering threshold, which is stricter than its 1:1 threshold.
        model: The model that made the embeddings. It supplies the defaults of `threshold`, `unsure_below`
            and `device`.
        unsure_below: A face whose κ is below this value gets a cluster of its own. None means the model's
            limit, if there is one, and 0 means no limit.
        device: The device that computes the cosines. None means the model's device, or "auto" without a
            model.

    Returns:
        An (N,) integer array with each face's cluster. The clusters are numbered from 0, with the largest
        first. A face that matches no other has a label of its own, never -1.

    Raises:
        InputError: There is no threshold, or an argument is out of range. Or the embeddings have the wrong
            shape, hold NaN or infinity, come from a model other than `model`, or lack the κ that
            `unsure_below` needs.

    Example:
        >>> import vmffl
        >>> vectors = [[1.0, 0.0], [0.0, 1.0], [0.9, 0.1], [-1.0, 0.0]]
        >>> vmffl.cluster(vectors, threshold=0.5).tolist()
        [0, 1, 0, 2]
    """
    threshold = choose_threshold(threshold, model)
    device = _chosen_device(device, model)
    if not isinstance(embeddings, Embeddings):
        vectors = _as_matrix(embeddings, "embeddings")
        embeddings = Embeddings([""] * len(vectors), vectors)
    faces = _checked_faces(embeddings, "embeddings", model)
    is_unsure = unsure_faces(faces, model, unsure_below)
    return clusters.cluster(faces.embeddings, threshold, is_unsure, device)


def audit(
    embeddings: Embeddings,
    threshold: float | None = None,
    against: Embeddings | None = None,
    *,
    model: "FaceModel | None" = None,
    device: str | torch.device | None = None,
) -> list[Finding]:
    """Find label noise, duplicates and leaks in a labelled dataset.

    The audit finds images with a wrong label, duplicate images, and people who appear under two identities.
    With `against`, it also finds identities that are in a second dataset. The findings are suspicions, so
    review them before you exclude anything.

    Args:
        embeddings: The labelled faces. Each face's identity comes from `people`, or else from the folder in
            its name. Faces without an identity are ignored, and κ is not used.
        threshold: Faces count as one identity if their mean cosine is at least this value, from -1 to 1. Two
            images are duplicates if their cosine is at least nine tenths of the way from this value to 1.
            None means the model's clustering threshold.
        against: A second labelled dataset, such as a test set, in which to look for the same people. If None,
            there are no `leak` findings.
        model: The model that made the embeddings. It supplies the defaults of `threshold` and `device`.
        device: The device that computes the cosines. None means the model's device, or "auto" without a
            model.

    Returns:
        The findings, in the order `wrong_label`, `duplicate`, `same_person` and `leak`. Within each kind, the
        most certain comes first. See `vmffl.embeddings.Finding`.

    Raises:
        InputError: The threshold is missing or out of range, or the embeddings are invalid or come from
            different models. Or a dataset has faces but no identities, or there is only one identity and no
            second dataset.

    Example:
        >>> import numpy as np
        >>> import vmffl
        >>> from vmffl.embeddings import Embeddings
        >>> names = ["Ada/1.jpg", "Ada/2.jpg", "Ada/3.jpg", "Grace/1.jpg"]
        >>> vectors = np.array([[1.0, 0.0, 0.0], [0.8, 0.6, 0.0], [0.0, 0.6, 0.8], [0.0, 0.0, 1.0]])
        >>> for finding in vmffl.audit(Embeddings(names, vectors), threshold=0.35):
        ...     print(finding.kind, finding.name, finding.other)
        wrong_label Ada/3.jpg Grace
    """
    threshold = choose_threshold(threshold, model)
    device = _chosen_device(device, model)
    second_set = None if against is None else _labelled_set(against, "against", model)
    people = _labelled_set(embeddings, "embeddings", model)
    if people is None:
        return []
    return auditing.audit(people, threshold, second_set, device)


def unsure_faces(
    faces: Embeddings, model: "FaceModel | None", unsure_below: float | None = None
) -> np.ndarray:
    """Return whether each face's κ is below `unsure_below`, or else below the model's limit."""
    if unsure_below is None:
        limit = None if model is None else model.card.unsure_below
        return below_kappa(faces.kappa, limit, len(faces))
    if not _is_between(unsure_below, 0, math.inf):
        raise InputError(f"unsure_below must be a κ of 0 or more, not {unsure_below!r}")
    if faces.kappa is None and unsure_below > 0:
        raise InputError("unsure_below needs each face's κ. Give an Embeddings that has `kappa`")
    return below_kappa(faces.kappa, unsure_below, len(faces))


def choose_threshold(threshold: float | None, model: "FaceModel | None") -> float:
    """Return the given threshold after checking it, or else the model's threshold for clusters."""
    if isinstance(model, str | os.PathLike):
        raise InputError(f"model must be a FaceModel, not a name or a path. Use FaceModel.load('{model}')")
    if threshold is None and model is not None:
        threshold = model.card.group_threshold()
    if threshold is None:
        raise InputError(
            "there is no threshold. Give `threshold` (--threshold), a cosine somewhat higher than the 1:1 "
            "threshold, or use a model that has one from `vmffl eval ... --store-threshold`"
        )
    if not _is_between(threshold, -1, 1):
        raise InputError(f"threshold must be a cosine from -1 to 1, not {threshold!r}")
    return float(threshold)


def _is_between(value: object, low: float, high: float) -> bool:
    """Return whether the value is a number from `low` to `high`. NaN is not."""
    return isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high


def _chosen_device(device: str | torch.device | None, model: "FaceModel | None") -> torch.device:
    if device is not None:
        return choose_device(device)
    if model is not None:
        return model.device
    return choose_device("auto")


def _labelled_set(faces: Embeddings, argument: str, model: "FaceModel | None") -> auditing.People | None:
    """Return the faces by identity, or None if there are no faces."""
    _refuse_path(faces, argument)
    if not isinstance(faces, Embeddings):
        raise InputError(
            f"{argument} must be an Embeddings, not {type(faces).__name__}, because an audit needs each "
            "face's name and identity. Use Embeddings(names, vectors, people=identities)"
        )
    faces = _checked_faces(faces, argument, model)
    if not len(faces):
        return None
    if not any(identity != "" for identity in faces.whose()):
        raise InputError(
            f"{argument}: no face has an identity. Set `people`, or use names with one subfolder per "
            f"identity, such as 'Ada/1.jpg' rather than '{faces.names[0]}'"
        )
    return auditing.People(faces)


def _checked_faces(faces: Embeddings, argument: str, model: "FaceModel | None") -> Embeddings:
    """Return the faces with NumPy arrays, after checking them as `Embeddings.load` checks a file."""
    vectors = _as_matrix(faces.embeddings, argument)
    kappa = None if faces.kappa is None else _as_numbers(faces.kappa, f"{argument}.kappa")
    count = len(vectors)
    if len(faces.names) != count:
        raise InputError(f"{argument}: there are {len(faces.names):,} names for {count:,} faces")
    if faces.people is not None and len(faces.people) != count:
        raise InputError(f"{argument}: `people` has {len(faces.people):,} entries for {count:,} faces")
    if kappa is not None and kappa.shape != (count,):
        raise InputError(f"{argument}: `kappa` must have the shape ({count},), not {kappa.shape}")
    faces = replace(faces, embeddings=vectors, kappa=kappa)
    if not count:
        return faces

    _refuse_rows(faces, ~finite_rows(vectors), argument, "holds NaN or infinity")
    if kappa is not None:
        _refuse_rows(faces, ~np.isfinite(kappa), argument, "has a κ that is NaN or infinite")
    if model is not None and not model.has_made(faces):
        raise InputError(
            f"{argument}: these embeddings are not this model's. Use the model that made them, or embed the "
            "images again"
        )
    warn_of_zeros(faces.names, row_lengths(vectors))
    return faces


def _refuse_rows(faces: Embeddings, is_wrong: np.ndarray, argument: str, problem: str) -> None:
    rows = np.flatnonzero(is_wrong)
    if not len(rows):
        return
    message = f"{argument}: row {rows[0]}"
    if faces.names[rows[0]]:
        message += f" ({faces.names[rows[0]]})"
    message += f" {problem}"
    if len(rows) > 1:
        message += f". In all, {len(rows):,} rows have this problem"
    raise InputError(message)


def _refuse_path(value: object, argument: str) -> None:
    if isinstance(value, str | os.PathLike):
        raise InputError(
            f"{argument} is a path, '{value}'. Read an .npz file with Embeddings.load(path), or embed "
            "images with model.embed(path)"
        )


def _as_matrix(values: npt.ArrayLike | torch.Tensor, argument: str) -> np.ndarray:
    _refuse_path(values, argument)
    matrix = _as_numbers(values, argument)
    if matrix.shape == (0,):  # An empty list.
        return matrix.reshape(0, 1)
    if matrix.ndim != 2 or matrix.shape[1] == 0:
        raise InputError(
            f"{argument} must have the shape (N, d), with a row for each face, not {matrix.shape}"
        )
    return matrix


def _as_numbers(values: npt.ArrayLike | torch.Tensor, argument: str) -> np.ndarray:
    """Return a floating-point array that torch can read, without a copy if it is one already."""
    if isinstance(values, torch.Tensor):
        if values.dtype == torch.bfloat16:  # NumPy has no such type.
            values = values.float()
        values = values.numpy(force=True)
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{argument} must be one array of numbers: {error}") from None
    if array.dtype.kind not in "fiu":
        raise InputError(f"{argument} must hold real numbers, not {array.dtype}")
    if array.dtype not in (np.float16, np.float32, np.float64):
        return array.astype(np.float32)
    return array
