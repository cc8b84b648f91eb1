"""Summing faces by identity, and the templates that are made of the sums."""

import numpy as np
import pytest
from helpers import made_up_faces, unit

from vmffl.embeddings import scores
from vmffl.embeddings.scores import pool


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_faces_are_added_one_after_another(monkeypatch, dtype):
    monkeypatch.setattr(scores, "_SUMMED_BLOCK", 35)
    random = np.random.default_rng(0)
    vectors = random.normal(size=(40, 5)).astype(dtype)
    owners = random.integers(6, size=90)
    members = random.integers(40, size=90)
    weights = random.random(90).astype(dtype)
    wanted = np.ones((6, 5), dtype)
    for owner, member, weight in zip(owners, members, weights, strict=True):
        wanted[owner] += weight * vectors[member]

    sums = np.ones((6, 5), dtype)
    scores.pool_into(sums, vectors, owners, members, weights)
    np.testing.assert_array_equal(sums, wanted)


def test_a_template_gives_each_medium_the_same_weight(monkeypatch):
    monkeypatch.setattr(scores, "_POOLED_BLOCK", 16)
    faces = made_up_faces([4, 1], 8)
    owners = np.array([0, 0, 0, 0, 1])
    pooled = pool(faces, owners, media=np.array([7, 7, 7, 8, 7]), pooling="media")

    vectors = faces.embeddings
    wanted = [unit(vectors[:3].mean(axis=0) + vectors[3]), vectors[4]]
    np.testing.assert_allclose(pooled.directions, wanted, atol=1e-6)
    assert pooled.kappa[0] == pytest.approx((faces.kappa[:3].mean() + faces.kappa[3]) / 2)
