"""A calibrated classifier with one vMF distribution for each class.

A pickled classifier names the classes of all four modules, so none of them may move.
"""

from vmffl.vmf.classifier.estimator import VMFClassifier

__all__ = ["VMFClassifier"]
