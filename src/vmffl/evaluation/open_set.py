"""The error rates of a gallery's own decisions, from enrolling some identities many times."""

from dataclasses import replace

import numpy as np

from vmffl.benchmarks import Benchmark, Metric, Pairs
from vmffl.embeddings import Embeddings
from vmffl.embeddings.decisions import Rule
from vmffl.embeddings.scores import Score
from vmffl.errors import InputError
from vmffl.evaluation.intervals import Bootstrap, ErrorCount
from vmffl.evaluation.metrics import FNIR, FPIR, THRESHOLD
from vmffl.evaluation.result import Measurement, count
from vmffl.gallery.gallery import Gallery
from vmffl.gallery.threshold import why_no_threshold
from vmffl.metrics.bootstrap import rate_interval

# More galleries of the same faces soon add little, so a large set gets few.
_SEARCHES_IN_ALL = 100_000
_GALLERY_COUNTS = (3, 50)


def measure_open_set(
    benchmark: Benchmark,
    faces: Embeddings,
    has_face: np.ndarray,
    score: Score,
    rule: Rule | None,
    bootstrap: Bootstrap | None,
) -> Measurement:
    """Measure the FPIR and the FNIR as `vmffl identify` decides. Without a `rule`, it has no model.

    Each gallery has one random image of each of some random identities, and all other images are its probes.
    """
    assert benchmark.open_set is not None and benchmark.subjects is not None
    fpir, size = benchmark.open_set
    labels = benchmark.subjects
    usable = np.flatnonzero(has_face)
    faces = replace(faces, people=[str(label) for label in labels.tolist()], boxes=None)
    if len(np.unique(labels[usable])) <= size:
        raise InputError(
            f"{benchmark.title}: too few identities have a face to enrol {size:,} and leave one out"
        )

    gallery_count = int(np.clip(_SEARCHES_IN_ALL // len(usable), *_GALLERY_COUNTS))
    random = np.random.default_rng(0)
    searches = []
    are_accepted = []
    thresholds = []
    for _ in range(gallery_count):
        shuffled = random.permutation(usable)
        _, firsts = np.unique(labels[shuffled], return_index=True)
        enrolled = random.permutation(shuffled[firsts])[:size]
        probes = np.setdiff1d(usable, enrolled)
        gallery = Gallery(faces.take(enrolled), "cpu")
        results = gallery.search(faces.take(probes), top=1, fpir=fpir, score=score, rule=rule)
        if results[0].threshold is None:
            raise InputError(f"{benchmark.title}: {why_no_threshold(can_give_one=False)}")
        thresholds.append(results[0].threshold)

        # A mated probe is paired with its mate, and any other with its best match.
        face_of_label = np.full(labels.max() + 1, -1)
        face_of_label[labels[enrolled]] = enrolled
        best = np.array([int(result.matches[0].person) for result in results])
        is_mated = face_of_label[labels[probes]] >= 0
        paired = np.where(is_mated, labels[probes], best)
        searches.append(Pairs(probes, face_of_label[paired], is_mated))
        are_accepted.append(np.array([result.decision == "known" for result in results]) & (paired == best))

    pairs = Pairs.join(searches)
    margins = np.where(np.concatenate(are_accepted), 1.0, -1.0)
    errors = (bootstrap or Bootstrap(benchmark)).errors_of_pairs(pairs, margins)
    metrics = [
        _rate(FPIR, errors.false_accepts, probes=len(np.unique(pairs.left[~pairs.same]))),
        _rate(FNIR, errors.false_rejects, probes=len(np.unique(pairs.left[pairs.same]))),
        replace(THRESHOLD, label=f"threshold ({score})", value=float(np.mean(thresholds))),
        replace(count("identities", size), label="enrolled identities"),
    ]
    note = (
        f"The results are for {gallery_count} random galleries with one image of each identity, at a "
        f"requested FPIR of {100 * fpir:g}%. An `unsure` answer counts as a rejection."
    )
    return Measurement(metrics, [note])


def _rate(metric: Metric, errors: ErrorCount, probes: int) -> Metric:
    """The same image is a probe of many galleries, but it is evidence only once."""
    if not errors.pairs:
        return metric
    rate = errors.count / errors.pairs
    low, high = rate_interval(errors.rates, round(rate * probes), probes) or (0, 1)
    return replace(metric, value=rate, interval=(min(low, rate), max(high, rate)), draws=errors.rates)
