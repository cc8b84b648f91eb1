"""Choosing the faces on which a run calibrates its confidence head."""

from vmffl.confidence.head import calibrate_head
from vmffl.confidence.selection import few_of_each
from vmffl.model import FaceModel
from vmffl.training.dataset import TrainingData


def calibrate(model: FaceModel, data: TrainingData) -> None:
    """Calibrate a new head on the held-out identities, or on the training faces if those are too few."""
    has_enough_unseen = data.unseen.has_both_kinds_of_pair
    faces = data.unseen if has_enough_unseen else data.train
    faces = faces.where(few_of_each(faces.labels))
    can_scale = has_enough_unseen and faces.has_both_kinds_of_pair
    calibrate_head(model, data.crops, faces.indices, faces.labels, can_scale)
