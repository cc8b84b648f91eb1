"""Classify requests by their intent, reject those of no known intent, and compare with four baselines.

    pip install sentence-transformers
    python examples/intents.py data_full.json

The data is CLINC150 (Larson et al., 2019; CC BY 3.0). Download `data/data_full.json` from
https://github.com/clinc/oos-eval. The script downloads the model sentence-transformers/all-MiniLM-L6-v2.

Each baseline's hyperparameter and temperature are tuned on CLINC150's validation set. VMFClassifier uses its
defaults, and never sees that set. No method sees an out-of-scope request before the test.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.covariance import shrunk_covariance
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

from vmffl.vmf import VMFClassifier

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DRAWS = 3  # The results on a reduced training set are the mean of this many random subsets.
ECE_BINS = 15


class Labelled(NamedTuple):
    embeddings: np.ndarray  # (N, d), of unit length
    labels: np.ndarray  # (N,), from 0


class Scores(NamedTuple):
    logits: np.ndarray  # (N, classes)
    familiarity: np.ndarray  # (N,): it is low for a request that seems to be out of scope.


Scorer = Callable[[np.ndarray], Scores]


def fit_vmf(train: Labelled, _setting: None) -> Scorer:
    classifier = VMFClassifier().fit(train.embeddings, train.labels)
    return lambda inputs: Scores(classifier.predict_log_proba(inputs), classifier.score_samples(inputs))


def class_means(train: Labelled) -> np.ndarray:
    return np.stack([train.embeddings[train.labels == label].mean(0) for label in np.unique(train.labels)])


def fit_nearest_mean(train: Labelled, _setting: None) -> Scorer:
    directions = normalize(class_means(train))

    def score(inputs: np.ndarray) -> Scores:
        cosines = inputs @ directions.T
        return Scores(cosines, cosines.max(1))

    return score


def fit_neighbours(train: Labelled, count: int) -> Scorer:
    neighbours = KNeighborsClassifier(count, weights="distance", metric="cosine").fit(*train)

    def score(inputs: np.ndarray) -> Scores:
        distances, _ = neighbours.kneighbors(inputs)
        votes = neighbours.predict_proba(inputs) + 1e-3  # A class without a vote needs a finite logit.
        return Scores(np.log(votes), -distances.mean(1))

    return score


def fit_logistic_regression(train: Labelled, inverse_penalty: float) -> Scorer:
    regression = LogisticRegression(C=inverse_penalty, class_weight="balanced", max_iter=1000).fit(*train)

    def score(inputs: np.ndarray) -> Scores:
        logits = regression.decision_function(inputs)
        return Scores(logits, softmax(logits, axis=1).max(1))

    return score


def fit_mahalanobis(train: Labelled, shrinkage: float) -> Scorer:
    means = class_means(train)
    covariance = shrunk_covariance(np.cov((train.embeddings - means[train.labels]).T), shrinkage)
    whitening = np.linalg.cholesky(np.linalg.inv(covariance))
    white_means = means @ whitening

    def score(inputs: np.ndarray) -> Scores:
        white = inputs @ whitening
        distances = (white**2).sum(1, keepdims=True) - 2 * white @ white_means.T + (white_means**2).sum(1)
        return Scores(-distances, -distances.min(1))

    return score


# Each method's function, and the settings that it may choose from.
METHODS = {
    "VMFClassifier": (fit_vmf, [None]),
    "Nearest mean": (fit_nearest_mean, [None]),
    "k-nearest neighbours": (fit_neighbours, [1, 3, 5, 10, 20]),
    "Logistic regression": (fit_logistic_regression, [1, 10, 100, 1000]),
    "Mahalanobis distance": (fit_mahalanobis, [0.01, 0.1, 0.5, 0.9]),
}


def best_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    def cross_entropy(log_temperature: float) -> float:
        return -log_softmax(logits / np.exp(log_temperature), axis=1)[np.arange(len(labels)), labels].mean()

    return float(np.exp(minimize_scalar(cross_entropy, bounds=(-10, 10)).x))


def calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Return the expected calibration error (ECE): the mean gap between confidence and accuracy, by bin."""
    confidence = probabilities.max(1)
    is_right = probabilities.argmax(1) == labels
    bins = np.minimum(confidence * ECE_BINS, ECE_BINS - 1).astype(int)
    return np.abs(np.bincount(bins, weights=confidence - is_right)).sum() / len(labels)


def measure(
    method: str, train: Labelled, validation: Labelled, test: Labelled, out_of_scope: np.ndarray
) -> list[float]:
    """Return the accuracy, the ECE, the out-of-scope AUROC, the FPR at 95% TPR and the seconds of one fit."""
    fit, settings = METHODS[method]

    def validation_accuracy(setting: object) -> float:
        return np.mean(fit(train, setting)(validation.embeddings).logits.argmax(1) == validation.labels)

    setting = max(settings, key=validation_accuracy)
    start = time.perf_counter()
    scorer = fit(train, setting)
    seconds = time.perf_counter() - start
    temperature = 1.0
    if fit is not fit_vmf:
        temperature = best_temperature(scorer(validation.embeddings).logits, validation.labels)

    logits, known = scorer(test.embeddings)
    unknown = scorer(out_of_scope).familiarity
    accuracy = np.mean(logits.argmax(1) == test.labels)
    ece = calibration_error(softmax(logits / temperature, axis=1), test.labels)
    auroc = roc_auc_score([1] * len(known) + [0] * len(unknown), np.concatenate([known, unknown]))
    accepted_unknown = np.mean(unknown >= np.quantile(known, 0.05))
    return [accuracy, ece, auroc, accepted_unknown, seconds]


def reduced(train: Labelled, counts: np.ndarray, seed: int) -> Labelled:
    """Keep a random subset of each class. The subset sizes in `counts` go to the classes at random."""
    random = np.random.default_rng(seed)
    kept = []
    for label, count in enumerate(random.permutation(counts)):
        kept.extend(random.permutation(np.flatnonzero(train.labels == label))[:count])
    return Labelled(train.embeddings[kept], train.labels[kept])


def compare(train: Labelled, validation: Labelled, test: Labelled, out_of_scope: np.ndarray) -> None:
    classes = train.labels.max() + 1
    long_tail = np.geomspace(100, 2, classes).round().astype(int)
    training_sets = {
        "The full training set": [train],
        "From 100 down to 2 examples per class": [reduced(train, long_tail, seed) for seed in range(DRAWS)],
        "5 examples per class": [reduced(train, np.full(classes, 5), seed) for seed in range(DRAWS)],
    }
    for title, draws in training_sets.items():
        print(f"\n{title}\n{'':22}Accuracy    ECE   AUROC  FPR at 95% TPR      Fit")
        for method in METHODS:
            results = [measure(method, draw, validation, test, out_of_scope) for draw in draws]
            accuracy, ece, auroc, fpr, seconds = np.mean(results, axis=0)
            print(f"{method:22}{accuracy:8.1%}{ece:7.3f}{auroc:8.1%}{fpr:16.1%}{seconds:7.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="CLINC150's data_full.json")
    splits = json.loads(parser.parse_args().data.read_bytes())

    from sentence_transformers import SentenceTransformer  # It takes seconds, which --help should not.

    model = SentenceTransformer(MODEL)
    intents = sorted({intent for _, intent in splits["train"]})

    def embed(split: str) -> np.ndarray:
        return model.encode([text for text, _ in splits[split]], batch_size=128, normalize_embeddings=True)

    def labelled(split: str) -> Labelled:
        return Labelled(embed(split), np.array([intents.index(intent) for _, intent in splits[split]]))

    compare(labelled("train"), labelled("val"), labelled("test"), embed("oos_test"))


if __name__ == "__main__":
    main()
