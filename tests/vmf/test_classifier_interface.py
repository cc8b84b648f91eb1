"""The classifier among scikit-learn's tools, with the inputs that people pass, good and bad."""

import doctest
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from vmffl.vmf import VMFClassifier
from vmffl.vmf.classifier import estimator

CANNOT_APPLY = {"check_estimators_dtypes": "Its rounded data has a row of zeros, which has no direction."}
LABELS = np.arange(90) % 3
ROWS = 8 * np.eye(6)[LABELS] + np.random.default_rng(0).integers(-3, 4, (90, 6))


@pytest.mark.filterwarnings("ignore")
def test_it_passes_the_checks_of_scikit_learn():
    results = check_estimator(VMFClassifier(), on_fail=None)
    failures = {
        result["check_name"]: result["exception"] for result in results if result["status"] == "failed"
    }
    assert failures.keys() == CANNOT_APPLY.keys()
    assert all("is all zeros" in str(error) for error in failures.values())


def test_the_example_in_its_docstring_is_right():
    failed, attempted = doctest.testmod(estimator)
    assert attempted > 0
    assert failed == 0


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_classifier_that_an_earlier_release_pickled_predicts_the_same():
    """Release 067134b fitted it on `ROWS` and `LABELS`, and stored its results beside it."""
    stored = Path(__file__).with_name("classifier_067134b.pickle")
    classifier, probabilities, densities = pickle.loads(stored.read_bytes())
    np.testing.assert_allclose(classifier.predict_proba(ROWS[:5]), probabilities, rtol=1e-9)
    np.testing.assert_allclose(classifier.score_samples(ROWS[:5]), densities, rtol=1e-9)
    assert classifier.partial_fit(-ROWS[:1], [3]).predict(-ROWS[:1]).tolist() == [3]


def test_it_works_in_a_pipeline_and_a_grid_search():
    names = np.array(["cat", "ant", "bee"], dtype=object)[LABELS]
    grid = {
        "vmfclassifier__shared_kappa": [False, True],
        "vmfclassifier__class_prior": ["empirical", [1, 2, 3]],
    }
    pipeline = make_pipeline(PCA(3), VMFClassifier())
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=3, error_score="raise").fit(ROWS, names)
    assert np.mean(search.predict(ROWS) == names) > 0.95


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda rows: rows.astype(np.int8),
        lambda rows: rows.astype(np.float16),
        lambda rows: (rows * 1e30).astype(np.float32),
        lambda rows: (rows * 1e-30).astype(np.float32),
        lambda rows: rows * np.geomspace(1e-300, 1e300, 90)[:, None],
    ],
)
def test_only_the_directions_count(convert):
    wanted = VMFClassifier().fit(ROWS, LABELS).predict_proba(ROWS)
    found = VMFClassifier().fit(convert(ROWS), LABELS).predict_proba(convert(ROWS))
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_takes_tensors_that_have_gradients(dtype, device):
    rows = torch.tensor(ROWS, dtype=dtype, device=device, requires_grad=True)
    prior = torch.tensor([1, 2, 3], device=device)
    labels = torch.tensor(LABELS, device=device)
    with torch.autocast(device, torch.bfloat16):
        classifier = VMFClassifier(class_prior=prior).fit(rows, labels)
    reference = VMFClassifier(class_prior=[1, 2, 3]).fit(ROWS, LABELS)
    np.testing.assert_allclose(classifier.predict_proba(rows), reference.predict_proba(ROWS), atol=1e-4)
    assert classifier.score(rows, labels) == reference.score(ROWS, LABELS)


def with_row(index, value):
    rows = np.tile(ROWS, (60, 1))
    rows[index] = value
    return rows


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (with_row(5000, 0), "row 5000 of X is all zeros"),
        (with_row((4100, 2), np.nan), "row 4100 of X contains NaN"),
        (with_row((7, 0), -np.inf), "row 7 of X contains NaN or infinity"),
        ([[1] * 6, [1] * 6, [1] * 5], "row 2 of X has 5 features, but 6"),
        (ROWS[:, :4], "X has 4 features, but .* expecting 6 .* row 0"),
    ],
)
def test_a_bad_row_is_named_and_changes_nothing(rows, message):
    classifier = VMFClassifier().fit(ROWS, LABELS)
    before = classifier.predict_proba(ROWS)
    with pytest.raises(ValueError, match=message):
        classifier.partial_fit(rows, [7] * len(rows))
    with pytest.raises(ValueError, match=message):
        classifier.is_unknown(rows)
    assert classifier.classes_.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(classifier.predict_proba(ROWS), before)


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({}, ["a", None, "b"], "row 1 of y is None"),
        ({}, ["a", "b", np.nan], "row 2 of y is nan"),
        ({}, [0, 1, 0.5], "row 2 of y is 0.5"),
        ({}, ["a", 1, "b"], "all strings or all numbers"),
        ({}, [0, 1], "3 rows, but y has 2"),
        ({"class_prior": "balanced"}, [0, 1, 2], "not 'balanced'"),
        ({"class_prior": [1, 2]}, [0, 1, 2], "each of the 3 classes"),
        ({"class_prior": [1, -2, 1]}, ["a", "b", "c"], "is -2 for the class 'b'"),
        ({"class_prior": {"a": 1}}, ["a", "b", "a"], "no number for the class 'b'"),
        ({"unknown_rate": 5}, [0, 1, 2], "unknown_rate must be"),
    ],
)
def test_bad_labels_and_parameters_are_named(options, labels, message):
    with pytest.raises(ValueError, match=message):
        VMFClassifier(**options).fit(ROWS[:3], labels)


def test_numbers_do_not_become_strings_between_calls():
    with pytest.raises(ValueError, match="all strings or all numbers"):
        VMFClassifier().fit(ROWS, LABELS).partial_fit(ROWS[:1], ["new"])


def test_an_announced_class_has_a_column_but_no_probability_until_it_has_examples():
    classifier = VMFClassifier(class_prior=[1, 1, 2])
    classifier.partial_fit(ROWS[LABELS != 1], LABELS[LABELS != 1], classes=[0, 1, 2])
    assert not classifier.predict_proba(ROWS)[:, 1].any()
    classifier.partial_fit(ROWS[LABELS == 1], LABELS[LABELS == 1])
    assert classifier.score(ROWS, LABELS) > 0.95


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.array([2**60, 2**60 + 1], np.uint64), [5]),
        ([2**63, 2**63 + 1, 5], np.array([7], np.int8)),
        (np.array([2**63, 2**63 + 1], np.uint64), [-1]),
        ([2**60, 2**60 + 1], [5.0]),
    ],
)
def test_large_labels_stay_apart(first, second):
    rows = np.eye(4)
    classifier = VMFClassifier().fit(rows[: len(first)], first).partial_fit(rows[3:], second, classes=[])
    found = classifier.predict(rows[[*range(len(first)), 3]]).tolist()
    assert found == [int(label) for label in [*first, *second]]
