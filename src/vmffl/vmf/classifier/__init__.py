"""A classifier with one vMF distribution for each class. docs/classifier.md gives the method."""

from vmffl.vmf.classifier.estimator import VMFClassifier

__all__ = ["VMFClassifier"]
