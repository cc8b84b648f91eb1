"""`FaceModel.log10_lr`: the likelihood ratios of embeddings that the caller pairs row by row."""

import numpy as np

from vmffl.embeddings import Embeddings
from vmffl.embeddings.arrays import unit_rows
from vmffl.embeddings.embeddings import finite_rows
from vmffl.embeddings.scores import LikelihoodRatio
from vmffl.errors import InputError
from vmffl.model.embedder import Embedder


def log10_lr_by_row(
    model: Embedder, ratio: LikelihoodRatio, first: Embeddings, second: Embeddings
) -> np.ndarray:
    """Check the two sets, and return the ratio of each row of the first with that row of the second."""
    _check_faces(model, first, "first")
    _check_faces(model, second, "second")
    if len(first) != len(second):
        raise InputError(
            f"the faces are compared row by row, but `first` has {len(first):,} rows and `second` has "
            f"{len(second):,}"
        )
    cosines = np.einsum("nd,nd->n", unit_rows(first.embeddings), unit_rows(second.embeddings), dtype=float)
    if not ratio.uses_kappa:
        return ratio(cosines, None)
    return ratio(cosines, np.stack([_kappa_of(model, first, "first"), _kappa_of(model, second, "second")]))


def _check_faces(model: Embedder, faces: Embeddings, argument: str) -> None:
    if not isinstance(faces, Embeddings):
        raise InputError(
            f"`{argument}` must be an Embeddings object, as `embed` returns, not {type(faces).__name__}"
        )
    if not model.has_made(faces):
        raise InputError(
            f"`{argument}`: these embeddings were made by another model. Embed the images with this model"
        )
    is_finite = finite_rows(faces.embeddings)
    if not is_finite.all():
        raise InputError(f"`{argument}`: row {is_finite.argmin()} holds NaN or infinity")


def _kappa_of(model: Embedder, faces: Embeddings, argument: str) -> np.ndarray:
    """Faces that were embedded before the model had a κ can still get one from their norms."""
    kappa = model.card.with_current_kappa(faces).kappa if faces.kappa is None else np.asarray(faces.kappa)
    if kappa is None or kappa.shape != (len(faces),):
        raise InputError(f"`{argument}` needs a κ for each face: embed the images with this model")
    if np.isnan(kappa).any():
        raise InputError(f"`{argument}`: the κ of row {np.isnan(kappa).argmax()} is NaN")
    return kappa
