"""`vmffl calibrate`: fitting a model's κ, likelihood ratio and non-mated scores to images or embeddings."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vmffl.calibration.kappa import ConstantLength, calibrate_length
from vmffl.calibration.non_mated import non_mated_of_crops, non_mated_of_embeddings
from vmffl.calibration.ratio import (
    CrossValidation,
    LabelledPairs,
    cross_validate,
    fit_ratio,
    pairs_of_crops,
    pairs_of_embeddings,
    shortage_of_identities,
)
from vmffl.data.crops import CachedCrops
from vmffl.embeddings import Embeddings
from vmffl.embeddings.calibration import NonMatedScores
from vmffl.embeddings.embeddings import with_current_kappa
from vmffl.errors import InputError
from vmffl.evaluation import BenchmarkSettings, open_benchmark
from vmffl.images.identities import person_key, read_people
from vmffl.model import FaceModel
from vmffl.model.trained_on import left_out_as_seen

logger = logging.getLogger(__name__)


def calibrate_on_folder(
    model: FaceModel, folder: BenchmarkSettings, assume_unseen: bool = False
) -> CrossValidation | None:
    """Fit κ unless the model has a head, and then the ratio. Return None if the set is too small for that."""
    benchmark = open_benchmark(folder, crop=model.card.model.crop)
    assert benchmark.subjects is not None and folder.root is not None
    is_new = _are_new(model, benchmark.people, benchmark.subjects, assume_unseen)
    crops = CachedCrops(benchmark.faces, model.card.model.crop, str(model.device))
    indices = np.flatnonzero(crops.usable & is_new)
    labels = benchmark.subjects[indices]
    shortage = shortage_of_identities(labels)

    if model.card.has_head and shortage:
        raise InputError(
            f"{folder.root}: {shortage}. The model already has a κ head, so there is nothing else to fit"
        )
    if not model.card.has_head:
        try:
            calibrate_length(model, crops, indices, labels)
        except ConstantLength as problem:
            if shortage:
                raise InputError(f"{problem}. Also, {shortage}") from None
            logger.warning(f"{problem}. The likelihood ratio uses the cosine alone")
    if shortage:
        logger.warning(f"only κ is fitted, because {shortage}")
        return None
    pairs = pairs_of_crops(model, crops, indices, labels)
    return _store_fits(model, pairs, non_mated_of_crops(model, crops, indices, labels), folder.protocol)


def calibrate_on_embeddings(
    model: FaceModel, path: Path, protocol: Path | None, assume_unseen: bool = False
) -> CrossValidation:
    """Fit the ratio to the model's own embeddings, or to those of the identities that `protocol` lists.

    The model's κ stays as it is, since fitting it needs degraded images.
    """
    faces = Embeddings.load(path)
    if not model.has_made(faces):
        raise InputError(f"{path}: these embeddings were not computed by this model")
    faces = with_current_kappa(faces, model.card.calibration)
    if faces.kappa is None:
        logger.warning(
            f"the faces in {path} have no κ from this model, so the likelihood ratio uses the cosine alone. "
            "It is valid only for images of the same quality as these. To use κ, calibrate on the folder of "
            "images instead"
        )
    identities, labels = np.unique(np.array(faces.whose(), str), return_inverse=True)
    is_wanted = identities != ""
    if protocol is not None:
        listed = read_people(protocol, identities[is_wanted].tolist())
        is_wanted &= [person_key(identity) in listed for identity in identities]
    is_kept = is_wanted[labels]
    is_kept[is_kept] = _are_new(model, identities.tolist(), labels[is_kept], assume_unseen)
    if shortage := shortage_of_identities(labels[is_kept]):
        raise InputError(f"{path}: {shortage}")
    faces = faces.take(is_kept)
    labels = labels[is_kept]
    pairs = pairs_of_embeddings(model, faces, labels)
    return _store_fits(model, pairs, non_mated_of_embeddings(model, faces, labels), protocol)


def _store_fits(
    model: FaceModel, pairs: LabelledPairs, non_mated: NonMatedScores, protocol: Path | None
) -> CrossValidation:
    ratio = fit_ratio(pairs, fitted_on="" if protocol is None else protocol.stem)
    fitted = {"likelihood_ratio": ratio, "non_mated": non_mated}
    model.card = model.card.model_copy(update=fitted).without_users_names()
    return cross_validate(pairs)


def _are_new(
    model: FaceModel, identities: Sequence[str], labels: np.ndarray, assume_unseen: bool
) -> np.ndarray:
    """Return which faces are of identities that the model was not trained on. Refuse if those are too few."""
    names = np.array(identities)
    seen = [] if assume_unseen else model.trained_on.among(names[np.unique(labels)].tolist())
    is_new = ~np.isin(names, seen)[labels]
    if seen and (shortage := shortage_of_identities(labels[is_new])):
        raise InputError(f"{shortage}. {left_out_as_seen(seen)}")
    if seen:
        logger.warning(left_out_as_seen(seen))
    return is_new
