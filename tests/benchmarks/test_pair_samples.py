from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vmffl.benchmarks import Benchmark, Pairs
from vmffl.benchmarks.description import sample_all_pairs, sample_trial


def as_rows(pairs):
    rows = zip(pairs.left.tolist(), pairs.right.tolist(), pairs.same.tolist(), strict=True)
    return sorted((min(left, right), max(left, right), same) for left, right, same in rows)


@given(st.lists(st.integers(0, 4), min_size=3, max_size=20), st.sampled_from([0, 3, 1000]))
def test_a_sample_has_distinct_true_pairs_up_to_its_limit(labels, most):
    templates = np.arange(1, len(labels))
    every = {(a, b, labels[a] == labels[b]) for a, b in combinations(templates.tolist(), 2)}
    genuine_count = sum(same for _, _, same in every)
    sample = sample_all_pairs(templates, np.array(labels), 1000, most)
    rows = as_rows(sample.pairs)
    assert set(rows) <= every
    assert len(set(rows)) == len(rows) == genuine_count + min(most, len(every) - genuine_count)
    assert sample.genuine_count == genuine_count
    assert sample.is_complete == (len(rows) == len(every))


def test_a_sample_gives_shares_of_the_whole_trial():
    numbers = np.arange(10_000)
    sample = sample_trial(Benchmark("list", ()), Pairs(numbers, numbers, numbers < 1000), most_impostors=300)
    assert sample.share_of(sample.pairs.left < 4000) == pytest.approx(0.4)
