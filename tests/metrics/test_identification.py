"""The 1:N metrics, against a naive computation."""

import numpy as np
from helpers import naive_search
from hypothesis import given
from hypothesis import strategies as st

from vmffl.metrics import (
    SearchScores,
)


@given(st.integers(0, 1000))
def test_search_equals_the_naive_one_with_ties(seed):
    gallery = np.arange(12) // 2
    probes = np.arange(60) % 15
    same = probes[:, None] == gallery
    table = (np.random.default_rng(seed).normal(size=same.shape) + 2 * same).round(1)
    search = SearchScores.of([(table[:7], same[:7]), (table[7:], same[7:])])
    rank_accuracy, detection_rate = naive_search(table, probes, gallery, 0.1)
    assert search.rank_accuracy(1) == rank_accuracy
    assert search.dir_at_far(0.1) == detection_rate
    assert search.rank_accuracy(12) == 1
    assert search.dir_at_far(0.01) is None
