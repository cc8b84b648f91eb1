"""A calibrated classifier with one vMF distribution for each class."""

from vmffl.vmf.classifier.estimator import VMFClassifier

__all__ = ["VMFClassifier"]
