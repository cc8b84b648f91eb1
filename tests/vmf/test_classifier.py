"""The classifier's statistics, against SciPy's vMF, the exact predictive density and naive refitting."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax
from scipy.stats import vonmises_fisher
from sklearn.preprocessing import normalize

from vmffl.vmf import VMFClassifier, VonMisesFisher, log_normalizer
from vmffl.vmf.classifier import examples, fitted


class Population:
    """Classes that really are vMFs. Their directions share a component, as those of embeddings do."""

    def __init__(self, kappas, dim):
        self.kappas = np.asarray(kappas, float)
        self.means = normalize(torch.randn(len(self.kappas), dim).double().numpy() + 1)

    def draw(self, counts):
        labels = np.repeat(np.arange(len(self.means)), counts)
        distributions = VonMisesFisher(torch.tensor(self.means[labels]), torch.tensor(self.kappas[labels]))
        return distributions.sample().numpy(), labels

    def posterior(self, points, prior):
        pairs = zip(self.means, self.kappas, strict=True)
        log_densities = [vonmises_fisher(mean, kappa).logpdf(points) for mean, kappa in pairs]
        return softmax(np.transpose(log_densities) + np.log(prior), axis=1)


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(examples, "_LARGEST_SAMPLE", 40)
    monkeypatch.setattr(examples, "_SMALLEST_SAMPLE", 20)
    monkeypatch.setattr(examples, "_MOST_SCORES", 120)
    monkeypatch.setattr(examples, "_BLOCK_ROWS", 16)


@pytest.mark.parametrize(
    ("class_prior", "prior"),
    [
        ("uniform", [1, 1, 1]),
        ("empirical", [4, 2, 1]),
        ([1, 5, 20], [1, 5, 20]),
        ({2: 1, 0: 9, 1: 3}, [9, 3, 1]),
    ],
)
def test_with_many_examples_it_finds_the_true_mixture_and_its_posterior(class_prior, prior):
    population = Population([5, 10, 20], dim=6)
    classifier = VMFClassifier(class_prior=class_prior).fit(*population.draw([8000, 4000, 2000]))
    np.testing.assert_allclose(classifier.kappas_, population.kappas, rtol=0.05)
    np.testing.assert_allclose(classifier.means_, population.means, atol=0.02)
    points, _ = population.draw(300)
    assert np.abs(classifier.predict_proba(points) - population.posterior(points, prior)).mean() < 0.01


def test_a_shared_kappa_has_no_bias_even_with_two_examples_a_class():
    classifier = VMFClassifier(shared_kappa=True).fit(*Population([100] * 1000, dim=64).draw(2))
    assert len(set(classifier.kappas_)) == 1
    assert classifier.kappas_[0] == pytest.approx(100, rel=0.03)


def test_a_small_class_takes_its_kappa_mostly_from_the_others():
    points, labels = Population([50, 50, 5000, 5000], dim=16).draw([500, 500, 2, 1])
    kappas = VMFClassifier().fit(points, labels).kappas_
    assert kappas[3] == pytest.approx(50, rel=0.1)
    assert kappas[3] < kappas[2] < 1.5 * kappas[3]


@pytest.mark.parametrize("count", [1, 2, 20])
def test_the_density_is_close_to_the_exact_predictive_one(count):
    population = Population([150, 150], dim=128)
    points, labels = population.draw([count, 200])
    classifier = VMFClassifier(class_prior=[1, 1e-300]).fit(points, labels)
    new, _ = population.draw([500, 0])
    kappa = classifier.kappas_[0]
    total = points[labels == 0].sum(0)

    def log_constant(values):
        return log_normalizer(torch.tensor(values), 128).numpy()

    exact = (
        log_constant(kappa)
        + log_constant(kappa * np.linalg.norm(total))
        - log_constant(kappa * np.linalg.norm(total + new, axis=1))
    )
    assert np.abs(classifier.score_samples(new) - exact).mean() < 0.1


def test_the_density_integrates_to_one():
    classifier = VMFClassifier(class_prior="empirical").fit(*Population([3, 30, 9], dim=2).draw([1, 2, 40]))
    angles = np.linspace(0, 2 * np.pi, 1000, endpoint=False)
    densities = np.exp(classifier.score_samples(np.column_stack([np.cos(angles), np.sin(angles)])))
    assert 2 * np.pi * densities.mean() == pytest.approx(1, rel=1e-9)


@pytest.mark.parametrize(
    "counts",
    [[2] * 1200, [5] * 1000, [1, 20] * 150, np.geomspace(300, 1, 300).round().astype(int)],
    ids=["two", "five", "half have one", "long tail, sampled"],
)
def test_it_is_calibrated_and_rejects_the_share_asked_for(counts):
    population = Population([130] * len(counts), dim=128)
    points, labels = population.draw(counts)
    new, new_labels = population.draw(6000 // len(counts))
    # Copies of each coordinate add no information, but make a plain vMF posterior far too confident.
    classifier = VMFClassifier(unknown_rate=0.1).fit(np.tile(points, 4), labels)
    new = np.tile(new, 4)
    accuracy = classifier.score(new, new_labels)
    assert classifier.predict_proba(new).max(1).mean() == pytest.approx(accuracy, abs=0.05)
    assert classifier.is_unknown(new).mean() == pytest.approx(0.1, abs=0.025)
    assert classifier.is_unknown(torch.randn(100, 512)).all()


def test_the_threshold_is_that_of_refitting_without_each_example():
    points, labels = Population([20, 40], dim=8).draw(100)
    scores = []
    for row in range(len(points)):
        others = np.arange(len(points)) != row
        refitted = VMFClassifier().partial_fit(points[others], labels[others])
        scores.append(refitted.score_samples(points[[row]])[0])
    threshold = VMFClassifier(unknown_rate=0.1025).fit(points, labels).threshold_
    assert threshold == pytest.approx(np.sort(scores)[20], abs=0.02)


def test_the_weighted_sample_follows_the_prior():
    counts = [30_000, 3000, 300]
    summary = VMFClassifier().partial_fit(*Population([5, 5, 5], dim=3).draw(counts))._fitted.examples
    weights = summary.sample_weights(np.array([0.5, 0.2, 0.3]))
    shares = np.bincount(summary.sample.owners, weights) / len(weights)
    np.testing.assert_allclose(shares, [0.5, 0.2, 0.3], atol=0.03)


def test_spreads_that_do_not_help_to_classify_are_left_out_of_the_probabilities():
    # One informative plane, and classes that differ in how much noise they have elsewhere.
    random = np.random.default_rng(0)
    labels = np.arange(4000) % 2
    points = np.zeros((4000, 200))
    points[:, 0] = 3
    points[:, 1] = labels - 0.5 + 0.3 * random.standard_normal(4000)
    points[:, 2] = random.standard_normal(4000) * np.where(random.random(4000) < 0.1 + 0.4 * labels, 2, 0.2)
    classifier = VMFClassifier().fit(points[:2000], labels[:2000])
    pairs = zip(classifier.means_, classifier.kappas_, strict=True)
    units = normalize(points[2000:])
    raw = [VonMisesFisher(torch.tensor(mean), kappa).log_prob(torch.tensor(units)) for mean, kappa in pairs]
    raw_accuracy = np.mean(np.argmax(raw, axis=0) == labels[2000:])
    assert classifier.score(units, labels[2000:]) > raw_accuracy + 0.02


@given(cuts=st.lists(st.integers(1, 119), max_size=5, unique=True))
@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_division_among_calls_of_partial_fit_equals_fit(cuts, small_sample):
    points, numbers = Population([8] * 6, dim=5).draw([50, 30, 20, 17, 2, 1])
    labels = np.array(["m", "z", "longer", "a", "n", "b"])[numbers]  # New classes sort among the old.
    whole = VMFClassifier().fit(points, labels)
    parts = VMFClassifier()
    for rows in np.split(np.arange(120), sorted(cuts)):
        parts.partial_fit(points[rows], labels[rows].tolist()).predict(points[:1])
    assert parts.classes_.tolist() == ["a", "b", "longer", "m", "n", "z"]
    np.testing.assert_allclose(parts.predict_proba(points), whole.predict_proba(points), atol=1e-9)
    assert parts.threshold_ == pytest.approx(whole.threshold_)


def test_what_it_keeps_does_not_grow_with_the_examples(small_sample):
    population = Population([8, 8], dim=32)
    classifier = VMFClassifier().partial_fit(*population.draw(50))
    size = len(pickle.dumps(classifier))
    assert len(pickle.dumps(classifier.partial_fit(*population.draw(5000)))) == size


def test_the_methods_agree_with_each_other():
    points, labels = Population([9, 20, 5], dim=7).draw([900, 300, 3])
    classifier = VMFClassifier(class_prior="empirical").fit(points, labels)
    log_probabilities = classifier.predict_log_proba(points)
    np.testing.assert_allclose(logsumexp(log_probabilities, axis=1), 0, atol=1e-12)
    np.testing.assert_allclose(classifier.predict_proba(points), np.exp(log_probabilities))
    np.testing.assert_array_equal(classifier.predict(points), log_probabilities.argmax(1))


def test_few_separated_examples_give_no_certainty():
    classifier = VMFClassifier().fit([[1, 0.01], [1, 0], [0, 1], [0.01, 1]], [0, 0, 1, 1])
    assert 0.8 < classifier.predict_proba([[1, 0]])[0, 0] < 0.95


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "rows",
    [[[1, 0], [1, 0], [0, 1], [0, 1]], [[1, 0], [-1, 0], [0, 1], [0.1, 1]]],
    ids=["copies", "opposite"],
)
def test_degenerate_classes_give_finite_results(rows):
    classifier = VMFClassifier().fit(rows, [0, 0, 1, 1])
    assert np.isfinite(classifier.predict_log_proba(rows)).all()
    assert np.isfinite(classifier.score_samples(rows)).all()
    assert classifier.predict([[0, 1]]) == [1]


def test_with_one_example_a_class_it_is_the_nearest_example_and_warns():
    points = normalize(np.random.default_rng(0).standard_normal((60, 9)))
    classifier = VMFClassifier().fit(points[:30], np.arange(30))
    np.testing.assert_array_equal(classifier.predict(points), (points @ points[:30].T).argmax(1))
    with pytest.warns(UserWarning, match="not calibrated"):
        assert not classifier.is_unknown(points).any()


def test_a_rate_of_zero_rejects_nothing():
    points, labels = Population([50, 50], dim=4).draw(20)
    assert not VMFClassifier(unknown_rate=0).fit(points, labels).is_unknown(-points).any()


@pytest.mark.parametrize("common_part", [0, 3])  # Some models' embeddings all lie in one narrow cone.
@pytest.mark.parametrize(("classes", "each"), [(2, 2), (3, 3), (5, 2)])
def test_a_few_examples_reject_few_known_inputs_and_most_strangers(classes, each, common_part):
    random = np.random.default_rng(0)
    known, strangers = [], []
    for _ in range(20):
        noise = random.normal(size=(10, 12, 64)) * random.uniform(0.3, 0.7, (10, 12, 1))
        inputs = common_part + random.normal(size=(10, 1, 64)) + noise
        labels = np.repeat(np.arange(classes), each)
        classifier = VMFClassifier(unknown_rate=0.05).fit(np.vstack(inputs[:classes, :each]), labels)
        known.append(classifier.is_unknown(np.vstack(inputs[:classes, each:])).mean())
        strangers.append(classifier.is_unknown(np.vstack(inputs[classes:])).mean())
    assert np.mean(known) < 0.1
    assert np.mean(strangers) > 0.9


def pairs_of_examples(classes):
    random = np.random.default_rng(0)
    centres = np.repeat(random.normal(size=(classes, 8)), 2, axis=0)
    return (centres + 0.7 * random.normal(size=centres.shape)).astype(np.float32), np.arange(2 * classes) // 2


def test_a_sample_of_rival_classes_calibrates_like_all_of_them(monkeypatch):
    examples = pairs_of_examples(3000)
    prior = np.random.default_rng(0).uniform(1, 5, 3000)
    exact = VMFClassifier(class_prior=prior).fit(*examples)
    monkeypatch.setattr(fitted, "_MOST_CLASSES", 1000)
    monkeypatch.setattr(fitted, "_RIVALS_OF_EACH_KIND", 100)
    sampled = VMFClassifier(class_prior=prior).fit(*examples)
    assert sampled.temperature_ == pytest.approx(exact.temperature_, rel=0.03)
    assert sampled.threshold_ == pytest.approx(exact.threshold_, abs=0.05)


def test_many_classes_need_no_table_of_rows_by_classes():
    rows, labels = pairs_of_examples(60_000)
    tracemalloc.start()
    try:
        VMFClassifier().fit(rows, labels).predict(rows[:1000])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1000 * 60_000 * 4 * 0.75
