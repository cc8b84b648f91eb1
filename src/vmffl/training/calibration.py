"""Calibrating a run's model on the identities that it held out: a new head's κ, and the likelihood ratio."""

import numpy as np

from vmffl.confidence.head import calibrate_head
from vmffl.confidence.ratio import fit_ratio
from vmffl.confidence.ratio_pairs import pairs_of_crops, shortage_of_identities
from vmffl.confidence.selection import few_of_each
from vmffl.images.people import shared_people
from vmffl.model import FaceModel
from vmffl.training.dataset import TrainingData


def calibrate(model: FaceModel, data: TrainingData) -> None:
    """Calibrate a new head on the held-out identities, or on the training faces if those are too few."""
    has_enough_unseen = data.unseen.has_both_kinds_of_pair
    faces = data.unseen if has_enough_unseen else data.train
    faces = faces.where(few_of_each(faces.labels))
    can_scale = has_enough_unseen and faces.has_both_kinds_of_pair
    calibrate_head(model, data.crops, faces.indices, faces.labels, can_scale)


def add_ratio(model: FaceModel, data: TrainingData) -> bool:
    """Fit a likelihood ratio if the model has none and enough identities were held out.

    Return whether a ratio was fitted.
    """
    # The model that the run started from may have been trained on some of them.
    known = set(shared_people(model.trained_on, data.unseen_people.values()))
    new_labels = [label for label, name in data.unseen_people.items() if name not in known]
    faces = data.unseen.where(np.isin(data.unseen.labels, new_labels))
    if model.card.likelihood_ratio is not None or shortage_of_identities(faces.labels):
        return False
    pairs = pairs_of_crops(model, data.crops, faces.indices, faces.labels)
    model.use_ratio(fit_ratio(pairs, fitted_on="the identities that its training held out"))
    return True
