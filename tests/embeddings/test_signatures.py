"""Which signatures count as those of one model."""

import numpy as np
import pytest

from vmffl.embeddings import Embeddings, signatures


def signed(signature, cosine=1.0):
    """One face, whose signature has this cosine with the given one."""
    signature = signature / np.linalg.norm(signature)
    aside = np.random.default_rng(1).normal(size=len(signature))
    aside -= (aside @ signature) * signature
    turned = cosine * signature + np.sqrt(1 - cosine**2) * aside / np.linalg.norm(aside)
    return Embeddings(["a"], turned[None], signature=turned)


@pytest.mark.parametrize(("cosine", "is_same"), [(0.9999999, True), (0.998, False)])
def test_a_model_may_differ_only_by_rounding(cosine, is_same):
    signature = np.random.default_rng(0).normal(size=128)
    assert signed(signature).is_comparable_with(signed(signature, cosine)) == is_same


@pytest.mark.parametrize(("cosine", "is_same"), [(0.998, True), (0.99, False)])
def test_sface_may_differ_as_much_as_its_two_files_do(cosine, is_same):
    int8, other = signed(signatures._SFACE), signed(signatures._SFACE, cosine)
    assert int8.is_comparable_with(other) == other.is_comparable_with(int8) == is_same
