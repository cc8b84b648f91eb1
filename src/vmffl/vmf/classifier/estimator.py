"""The classifier's scikit-learn interface."""

import warnings
from collections.abc import Callable
from numbers import Real
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from vmffl.vmf.classifier.examples import Examples
from vmffl.vmf.classifier.fitted import Fitted, Layer
from vmffl.vmf.classifier.inputs import (
    ClassPrior,
    Rows,
    all_classes,
    as_labels,
    as_rows,
    from_torch,
    prior_probabilities,
    unit_blocks,
)

_BLOCK_ROWS = 1024  # A smaller block would make the matrix product slower.


class VMFClassifier(ClassifierMixin, BaseEstimator):
    """A calibrated classifier for embeddings, with one von Mises-Fisher distribution for each class.

    Only the direction of each row counts. `X` is an (N, d) array, data frame or torch tensor, and `y` has N
    integers or strings. Results are NumPy arrays, in float32 if `X` is and otherwise in float64. A row that
    is all zeros, is not finite or has the wrong dimension raises a ValueError that names it.

    The model keeps each class's count and sum, and a sample of at most 5,000 of the examples themselves, on
    which it calibrates. Treat a saved model as you treat those embeddings.

    Args:
        shared_kappa: give all classes the same κ. Otherwise each has its own, shrunk towards the others'.
        class_prior: how frequent the classes will be among the inputs: "uniform", "empirical" (as among the
            examples), or a positive number for each class, as a dict by label or in the order of `classes_`.
        unknown_rate: the share of inputs from the known classes that `is_unknown` may reject.

    Attributes:
        classes_: (C,), the sorted labels.
        class_count_: (C,), the number of examples of each class.
        class_prior_: (C,), the prior probabilities.
        means_: (C, d), the mean directions.
        kappas_: (C,), the concentrations.
        temperature_: what `predict_proba` divides the log densities by.
        threshold_: the value of `score_samples` below which an input is unknown.

    >>> classifier = VMFClassifier().fit([[1, 0.1], [1, 0.2], [0.1, 1], [0.3, 1]], ["a", "a", "b", "b"])
    >>> classifier.predict([[5, 1]]).tolist(), classifier.is_unknown([[-1, -1]]).tolist()
    (['a'], [True])
    """

    _fitted: Fitted

    def __init__(
        self, shared_kappa: bool = False, class_prior: ClassPrior = "uniform", unknown_rate: float = 0.05
    ) -> None:
        self.shared_kappa = shared_kappa
        self.class_prior = class_prior
        self.unknown_rate = unknown_rate

    def fit(self, X: Rows, y: Rows) -> Self:
        """Fit and calibrate the classifier on the embeddings `X` (N, d) with the labels `y` (N,)."""
        self._add_examples(X, y, earlier=None, announced=None)
        _ = self._fitted.logits  # Calibrate now, so that the first prediction does not have to.
        return self

    def partial_fit(self, X: Rows, y: Rows, classes: Rows | None = None) -> Self:
        """Add examples, which may be of new classes. The result is that of `fit` on all examples so far.

        The classifier is calibrated again at the next prediction. An error leaves it as it was.
        The optional `classes` puts labels into `classes_` early. Their probability is 0 until they have
        examples.
        """
        earlier = self._fitted.examples if hasattr(self, "_fitted") else None
        self._add_examples(X, y, earlier, announced=classes)
        return self

    def predict(self, X: Rows) -> np.ndarray:
        """Return the most probable label of each row, (N,), even for a row that `is_unknown`."""
        best = self._scored(X, self._model().logits, lambda logits: logits.argmax(axis=1))
        return self.classes_[best]

    def predict_proba(self, X: Rows) -> np.ndarray:
        """Return the calibrated probability of each of `classes_`, (N, C), given that the row is of one."""
        self._warn_if_uncalibrated()
        return self._scored(X, self._model().logits, _softmax)

    def predict_log_proba(self, X: Rows) -> np.ndarray:
        """Return the logarithm of `predict_proba`, (N, C), without its underflow."""
        self._warn_if_uncalibrated()
        return self._scored(X, self._model().logits, _log_softmax)

    def score_samples(self, X: Rows) -> np.ndarray:
        """Return the log density of each row's direction, (N,), under the mixture of all classes."""
        return self._scored(X, self._model().log_joint, _logsumexp)

    def is_unknown(self, X: Rows) -> np.ndarray:
        """Return whether each row seems to be of none of the classes, (N,): its density is too low."""
        self._warn_if_uncalibrated()
        return self.score_samples(X) < self.threshold_

    def score(self, X: Rows, y: Rows, sample_weight: Rows | None = None) -> float:
        """Return the accuracy of `predict` on the labels `y` (N,), with an optional weight for each row."""
        weights = None if sample_weight is None else from_torch(sample_weight)
        return super().score(X, from_torch(y), weights)

    @property
    def means_(self) -> np.ndarray:
        """The mean direction of each class, (C, d)."""
        return self._model().means

    @property
    def kappas_(self) -> np.ndarray:
        """The concentration of each class, (C,)."""
        return self._model().kappas

    @property
    def temperature_(self) -> float:
        """What `predict_proba` divides the log densities by."""
        return self._model().calibration.temperature

    @property
    def threshold_(self) -> float:
        """The value of `score_samples` below which an input is unknown."""
        return self._model().calibration.threshold

    def _model(self) -> Fitted:
        check_is_fitted(self)
        return self._fitted

    def _add_examples(self, X: Rows, y: Rows, earlier: Examples | None, announced: Rows | None) -> None:
        check_scalar(self.shared_kappa, "shared_kappa", (bool, np.bool_))
        check_scalar(self.unknown_rate, "unknown_rate", Real)
        if not 0 <= self.unknown_rate < 1:
            raise ValueError(f"unknown_rate must be at least 0 and below 1, not {self.unknown_rate}")
        is_first = earlier is None
        rows = as_rows(X, dim=None if is_first else self.n_features_in_)
        labels = as_labels(y, len(rows))

        label_arrays = [labels]
        if earlier is not None:
            label_arrays.append(earlier.classes)
        if announced is not None:
            label_arrays.append(np.asarray(from_torch(announced)))
        classes = all_classes(*label_arrays)
        if earlier is None:
            earlier = Examples.none(classes, dim=rows.shape[1])
        examples = earlier.extended(rows, labels, classes)
        prior = prior_probabilities(self.class_prior, classes, examples.counts)

        # Nothing has changed until here, so bad input leaves the classifier as it was.
        validate_data(self, X, skip_check_array=True, reset=is_first)  # This handles column names.
        self._fitted = Fitted(examples, prior, self.shared_kappa, self.unknown_rate)
        self.classes_ = classes
        self.class_count_ = examples.counts
        self.class_prior_ = prior

    def _scored(self, X: Rows, layer: Layer, finish: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return `finish(scores)` for the rows of `X`, which are scored one block at a time."""
        rows = as_rows(X, self.n_features_in_)
        validate_data(self, X, skip_check_array=True, reset=False)
        dtype = np.float32 if rows.dtype == np.float32 else np.float64
        results = np.empty(0)
        for place, directions in unit_blocks(rows, _BLOCK_ROWS, dtype):
            block = finish(layer(directions))
            if place.start == 0:
                results = np.empty((len(rows), *block.shape[1:]), block.dtype)
            results[place] = block
        return results

    def _warn_if_uncalibrated(self) -> None:
        if not self._model().can_calibrate:
            warnings.warn(
                "VMFClassifier is not calibrated, because its classes have only one example each. Its "
                "probabilities are unreliable and no input is unknown, until some classes have more",
                stacklevel=3,
            )


def _softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of each row, overwriting `logits`. SciPy's makes copies, which take longer."""
    logits -= logits.max(axis=1, keepdims=True)
    np.exp(logits, out=logits)
    logits /= logits.sum(axis=1, keepdims=True)
    return logits


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    logits -= logits.max(axis=1, keepdims=True)
    return logits - _logsumexp(logits)[:, None]


def _logsumexp(scores: np.ndarray) -> np.ndarray:
    largest = scores.max(axis=1)
    shifted = scores - largest[:, None]
    return largest + np.log(np.exp(shifted, out=shifted).sum(axis=1))
