"""The classifier's scikit-learn interface, and the checks of its inputs."""

import warnings
from collections.abc import Callable, Mapping, Sequence, Sized
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from vmffl.vmf.classifier.examples import Examples, unit_blocks
from vmffl.vmf.classifier.fitted import Fitted, Layer, rows_per_block
from vmffl.vmf.normalizer import from_torch

Rows = ArrayLike | torch.Tensor
ClassPrior = Literal["uniform", "empirical"] | Mapping[Any, float] | ArrayLike | torch.Tensor


class VMFClassifier(ClassifierMixin, BaseEstimator):
    """A calibrated open-set classifier for embeddings, with the scikit-learn interface.

    It fits one von Mises-Fisher (vMF) distribution to each class, and works with embeddings of any kind, such
    as those of text, images or faces. `predict_proba` gives calibrated probabilities, and `is_unknown`
    detects inputs that belong to none of the classes (out-of-distribution detection). Both are calibrated by
    leave-one-out scoring of the training examples, so it needs no validation set and no examples of unknown
    inputs. `partial_fit` adds examples and classes later.

    Calibration assumes that the examples are independent, and that later inputs resemble them.
    Near-duplicates make the probabilities too confident. Each class should be one cluster. If every class has
    only one example, calibration is impossible, and the probabilities and `is_unknown` come with a warning.

    `X` is an (N, d) array, data frame or PyTorch tensor on any device, and only the direction of each row is
    used. The computation runs on the CPU, and the results are NumPy arrays. Probabilities and densities are
    float32 if `X` is float32, and otherwise float64. A row that is all zeros, is not finite or has the wrong
    dimension raises a `ValueError` that names the row. Using the classifier before it is fitted raises
    scikit-learn's `NotFittedError`.

    The classifier stores a count and a sum for each class, and up to 5,000 of the examples themselves for
    calibration. A saved classifier therefore contains embeddings, which may be personal data.

    Args:
        shared_kappa: Use the same concentration κ for all classes. Otherwise each class has its own κ, which
            is shrunk towards the pooled value of all classes.
        class_prior: How frequent the classes will be among the inputs. "uniform" makes them equally frequent,
            and "empirical" uses their frequencies among the training examples. You can also give a positive
            number for each class, as a dict by label or as an array in the order of `classes_`.
        unknown_rate: The expected fraction of inputs from the known classes that `is_unknown` wrongly flags,
            at least 0 and below 1. A higher value detects more unknown inputs, and 0 flags nothing. The
            fraction holds on average over the classes, and is imprecise with fewer than a few hundred
            examples.

    Attributes:
        classes_: The sorted labels of the C classes, (C,).
        class_count_: The number of training examples of each class, (C,).
        class_prior_: The prior probability of each class, (C,).
        n_features_in_: The embedding dimension d.

    Example:
        >>> import numpy as np
        >>> from vmffl.vmf import VMFClassifier
        >>> axes = np.eye(32)  # Each class lies around one axis.
        >>> noise = 0.1 * np.random.default_rng(0).standard_normal((100, 32))
        >>> embeddings = np.repeat(axes[:2], 50, axis=0) + noise
        >>> classifier = VMFClassifier().fit(embeddings, ["cat"] * 50 + ["dog"] * 50)
        >>> classifier.predict(axes[:2]).tolist()
        ['cat', 'dog']
        >>> classifier.is_unknown(axes[:3]).tolist()
        [False, False, True]
        >>> classifier.partial_fit(axes[2] + noise[:5], ["fox"] * 5).classes_.tolist()
        ['cat', 'dog', 'fox']
        >>> classifier.is_unknown(axes[:3]).tolist()
        [False, False, False]
    """

    _fitted: Fitted

    def __init__(
        self, shared_kappa: bool = False, class_prior: ClassPrior = "uniform", unknown_rate: float = 0.05
    ) -> None:
        self.shared_kappa = shared_kappa
        self.class_prior = class_prior
        self.unknown_rate = unknown_rate

    def fit(self, X: Rows, y: Rows) -> Self:
        """Fit and calibrate the classifier. Any earlier examples are discarded.

        Args:
            X: The embeddings, (N, d), with d ≥ 2.
            y: The label of each row, (N,). The labels must be all integers or all strings.

        Returns:
            The fitted classifier itself.

        Raises:
            ValueError: A row of `X` or a label is not valid, `X` and `y` differ in length, or a parameter of
                the classifier is not valid.
        """
        self._add_examples(X, y, earlier=None, announced=None)
        _ = self._fitted.logits  # Calibrate now, so that the first prediction does not have to.
        return self

    def partial_fit(self, X: Rows, y: Rows, classes: Rows | None = None) -> Self:
        """Add examples, which may belong to new classes.

        The result is the same as that of `fit` on all examples so far, in the same order. Calibration is
        repeated at the next prediction. If an error is raised, the classifier is unchanged.

        Args:
            X: The new embeddings, (N, d), with the same d as the earlier ones.
            y: The label of each row, (N,). The labels of all calls must be all integers or all strings.
            classes: Labels to add to `classes_` before they have examples. Their probability is 0 until they
                do. Unlike in other scikit-learn classifiers, it is not required in the first call.

        Returns:
            The updated classifier itself.

        Raises:
            ValueError: A row of `X` or a label is not valid, `X` and `y` differ in length, or `class_prior`
                does not have a number for each class.
        """
        earlier = self._fitted.examples if hasattr(self, "_fitted") else None
        self._add_examples(X, y, earlier, announced=classes)
        return self

    def predict(self, X: Rows) -> np.ndarray:
        """Predict the class of each embedding.

        Every row gets one of the known labels. Use `is_unknown` to find the rows that belong to no class.

        Args:
            X: The embeddings, (N, d).

        Returns:
            The most probable label of each row, (N,).
        """
        best = self._scored(X, self._model().logits, lambda logits: logits.argmax(axis=1))
        return self.classes_[best]

    def predict_proba(self, X: Rows) -> np.ndarray:
        """Compute the calibrated probability of each class.

        The probabilities assume that each row belongs to one of the known classes.

        Args:
            X: The embeddings, (N, d).

        Returns:
            The probabilities, (N, C), with the columns in the order of `classes_`. Each row sums to 1.
        """
        self._warn_if_uncalibrated()
        return self._scored(X, self._model().logits, _softmax)

    def predict_log_proba(self, X: Rows) -> np.ndarray:
        """Compute the logarithm of `predict_proba`, without underflow for very small probabilities.

        Args:
            X: The embeddings, (N, d).

        Returns:
            The log probabilities, (N, C), with the columns in the order of `classes_`.
        """
        self._warn_if_uncalibrated()
        return self._scored(X, self._model().logits, _log_softmax)

    def score_samples(self, X: Rows) -> np.ndarray:
        """Compute the log density of each embedding under the mixture of all classes.

        Args:
            X: The embeddings, (N, d).

        Returns:
            The log density of each row's direction, (N,). A low value suggests an unknown input.
        """
        return self._scored(X, self._model().log_joint, _logsumexp)

    def is_unknown(self, X: Rows) -> np.ndarray:
        """Detect the embeddings that appear to belong to none of the classes.

        Args:
            X: The embeddings, (N, d).

        Returns:
            A boolean array, (N,), which is True where `score_samples` is below `threshold_`.
        """
        self._warn_if_uncalibrated()
        return self.score_samples(X) < self.threshold_

    def score(self, X: Rows, y: Rows, sample_weight: Rows | None = None) -> float:
        """Compute the accuracy of `predict`.

        Args:
            X: The embeddings, (N, d).
            y: The true label of each row, (N,).
            sample_weight: The weight of each row, (N,). None weights all rows equally.

        Returns:
            The weighted fraction of the rows that are predicted correctly, from 0 to 1.
        """
        weights = None if sample_weight is None else from_torch(sample_weight)
        return super().score(X, from_torch(y), weights)

    @property
    def means_(self) -> np.ndarray:
        """The mean direction of each class, (C, d)."""
        return self._model().means

    @property
    def kappas_(self) -> np.ndarray:
        """The concentration κ of each class, (C,)."""
        return self._model().kappas

    @property
    def temperature_(self) -> float:
        """The temperature by which `predict_proba` divides the log densities."""
        return self._model().calibration.temperature

    @property
    def threshold_(self) -> float:
        """The value of `score_samples` below which `is_unknown` flags an input."""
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
        rows = _as_rows(X, dim=None if is_first else self.n_features_in_)
        labels = _as_labels(y, len(rows))

        known = np.empty(0) if earlier is None else earlier.classes
        further = np.empty(0) if announced is None else _as_labels(announced, None)
        classes = _union(labels, known, further)

        if earlier is None:
            earlier = Examples.none(classes, dim=rows.shape[1])
        examples = earlier.extended(rows, labels, classes)
        prior = _prior_probabilities(self.class_prior, classes, examples.counts)

        # Nothing has changed until here, so bad input leaves the classifier as it was.
        validate_data(self, X, skip_check_array=True, reset=is_first)  # This handles column names.
        self._fitted = Fitted(examples, prior, self.shared_kappa, self.unknown_rate)
        self.classes_ = classes
        self.class_count_ = examples.counts
        self.class_prior_ = prior

    def _scored(self, X: Rows, layer: Layer, finish: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return `finish(scores)` for the rows of `X`, which are scored one block at a time."""
        rows = _as_rows(X, self.n_features_in_)
        validate_data(self, X, skip_check_array=True, reset=False)
        dtype = np.float32 if rows.dtype == np.float32 else np.float64
        results = np.empty(0)
        for place, directions in unit_blocks(rows, rows_per_block(len(self.classes_)), dtype):
            block = finish(layer(directions))
            if place.start == 0:
                results = np.empty((len(rows), *block.shape[1:]), block.dtype)
            results[place] = block
        return results

    def _warn_if_uncalibrated(self) -> None:
        if not self._model().can_calibrate:
            warnings.warn(
                "VMFClassifier is not calibrated, because its classes have only one example each. Its "
                "probabilities are unreliable, and is_unknown flags no input. Add more examples to some of "
                "the classes.",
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


def _as_rows(X: Rows, dim: int | None) -> np.ndarray:
    """Return `X` as an (N, d) array, without copying one. `dim` is the d of the earlier examples, if any."""
    if isinstance(X, list | tuple):
        _check_equal_lengths(X, dim)
    # A direction needs two dimensions. After the first examples, the check below has the better message.
    fewest_features = 2 if dim is None else 1
    rows = check_array(from_torch(X), ensure_all_finite=False, ensure_min_features=fewest_features)
    if dim is not None and rows.shape[1] != dim:
        raise ValueError(
            f"X has {rows.shape[1]} features, but VMFClassifier is expecting {dim} features as input: "
            "every row, from row 0, has the wrong dimension"
        )
    return rows


def _check_equal_lengths(rows: Sequence[object], dim: int | None) -> None:
    for index, row in enumerate(rows):
        if not isinstance(row, Sized) or isinstance(row, str):
            return  # This is not a list of vectors, which `check_array` reports.
        if dim is None:
            dim = len(row)
        if len(row) != dim:
            raise ValueError(f"row {index} of X has {len(row)} features, but {dim} were expected")


def _as_labels(y: Rows, row_count: int | None) -> np.ndarray:
    """Return `y` as an array with one label for each row."""
    if isinstance(y, list | tuple):
        _check_each_label(y)  # In an array, a number or a NaN among strings would have become a string.
        y = _exactly(y)
    labels = column_or_1d(from_torch(y), warn=True)
    if row_count not in (None, len(labels)):
        raise ValueError(f"X has {row_count} rows, but y has {len(labels)} labels")
    if labels.dtype.kind in "fO":
        _check_each_label(labels.tolist())
    return labels


def _exactly(labels: Sequence[Any]) -> np.ndarray:
    """NumPy makes floats of integers that have no common type, such as 2⁶³ and 1, which merges large ones."""
    array = np.asarray(labels)
    if array.dtype.kind == "f" and array.ndim == 1 and np.abs(array).max(initial=0) >= 2**53:
        integers = [int(label) for label in labels]
        fits_uint64 = min(integers) >= 0 and 2**63 <= max(integers) < 2**64
        fits_int64 = min(integers) >= -(2**63) and max(integers) < 2**63
        return np.array(integers, np.int64 if fits_int64 else np.uint64 if fits_uint64 else object)
    return array


def _union(*label_arrays: np.ndarray) -> np.ndarray:
    """Return the sorted labels of all these arrays."""
    distinct = [np.unique(array) for array in label_arrays if len(array)]
    if len({isinstance(array[0], str) for array in distinct}) > 1:  # NumPy would make all of them strings.
        raise ValueError("the labels must be all strings or all numbers, in every call of partial_fit")
    union = np.concatenate(distinct)
    if union.dtype.kind == "f" and len(distinct) > 1:
        union = _exactly([label for array in distinct for label in array.tolist()])
    return np.unique(union)


def _check_each_label(labels: Sequence[object]) -> None:
    for index, label in enumerate(labels):
        if label is None or (isinstance(label, float) and not label.is_integer()):
            raise ValueError(
                f"Unknown label type: row {index} of y is {label}, but a label must be an integer or a "
                "string, and not continuous"
            )
        if isinstance(label, str) != isinstance(labels[0], str):
            raise ValueError(f"row {index} of y is {label!r}, but labels must be all strings or all numbers")


def _prior_probabilities(class_prior: ClassPrior, classes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the probability of each of `classes`. It is 0 for a class that has no example yet."""
    if not isinstance(class_prior, str):
        weights = _given_weights(class_prior, classes)
    elif class_prior == "uniform":
        weights = np.ones(len(classes))
    elif class_prior == "empirical":
        weights = counts
    else:
        raise ValueError(
            f"class_prior must be 'uniform', 'empirical', an array or a dict, not {class_prior!r}"
        )
    weights = weights * (counts > 0)
    return weights / weights.sum()


def _given_weights(class_prior: Mapping[Any, float] | Rows, classes: np.ndarray) -> np.ndarray:
    labels = classes.tolist()
    if isinstance(class_prior, Mapping):
        missing = [label for label in labels if label not in class_prior]
        if missing:
            raise ValueError(f"class_prior has no number for the class {missing[0]!r}")
        class_prior = [class_prior[label] for label in labels]
    weights = np.asarray(from_torch(class_prior), dtype=np.float64)
    if weights.shape != classes.shape:
        raise ValueError(
            f"class_prior must have one number for each of the {len(classes)} classes, in sorted order, but "
            f"has shape {weights.shape}. If partial_fit adds new classes, give a dict by label."
        )
    invalid = np.flatnonzero(~np.isfinite(weights) | (weights <= 0))
    if len(invalid):
        raise ValueError(
            f"class_prior must be positive and finite, but is {weights[invalid[0]]:g} "
            f"for the class {labels[invalid[0]]!r}"
        )
    return weights
