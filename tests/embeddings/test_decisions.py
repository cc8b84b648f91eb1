"""The decisions of verification and identification, and the likelihood ratio that they use."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import made_up_faces
from hypothesis import given
from hypothesis import strategies as st

from vmffl import Gallery, InputError
from vmffl.embeddings import Embeddings
from vmffl.embeddings.calibration import Calibration, LengthKappa
from vmffl.embeddings.decisions import Rule, verify
from vmffl.embeddings.scores import LikelihoodRatio, pool, score_pairs
from vmffl.gallery import search

RATIO = LikelihoodRatio(
    kappa_range=(10, 40),
    slopes=(4, 8, 12),
    intercepts=(-1, -2, -5),
    bounds=(-3, 5),
    fitted_on="made-up faces",
)
RULE = Rule("cosine", "mean", threshold=0.4, unsure_below=20, is_given=True, ratio=RATIO)
COSINES = st.floats(-1, 1)
KAPPAS = st.floats(0, 60) | st.floats(0, allow_infinity=True)


def log10_lr(cosine, first_kappa, second_kappa):
    return RATIO(np.array([cosine]), np.array([[first_kappa], [second_kappa]])).item()


def face(cosine, kappa, dim=2):
    """A face at this cosine with the first axis."""
    vector = np.zeros((1, dim))
    vector[0, :2] = cosine, np.sqrt(1 - cosine**2)
    return Embeddings(["face"], vector, np.array([kappa], float))


@pytest.mark.parametrize(
    ("kappas", "expected"),
    [((10, 10), 1), ((0, 1e9), 2), ((40, 40), 1), ((25, 25), 1.5), ((10, 25), 1.5)],
)
def test_the_ratio_blends_its_three_lines(kappas, expected):
    assert log10_lr(0.5, *kappas) == pytest.approx(expected)


@given(COSINES, COSINES, KAPPAS, KAPPAS)
def test_the_ratio_is_symmetric_bounded_and_never_falls_as_the_cosine_rises(one, other, first, second):
    low, high = sorted([one, other])
    assert log10_lr(low, first, second) == log10_lr(low, second, first)
    assert -3 <= log10_lr(low, first, second) <= log10_lr(high, first, second) <= 5


@pytest.mark.parametrize(
    "change", [{"slopes": (1, -1, 1)}, {"slopes": (1,)}, {"kappa_range": (5, 5)}, {"bounds": (1, 2)}]
)
def test_a_damaged_ratio_is_refused(change):
    with pytest.raises(InputError, match=next(iter(change))):
        LikelihoodRatio.parse(RATIO.model_dump() | change, "model")


@pytest.mark.parametrize("prior", [0.5, 0.001, 0.9])
def test_the_probability_follows_bayes_rule(prior):
    result = verify(face(1, 40), face(0.5, 40), RULE, prior)
    assert result.log10_lr == pytest.approx(1)
    assert result.probability == pytest.approx(10 * prior / (10 * prior + 1 - prior))


@pytest.mark.parametrize(
    ("cosine", "kappa", "threshold", "decision"),
    [
        (0.51, 10, 0.4, "same"),
        (0.49, 10, 0.4, "unsure"),
        (0.01, 10, 0.4, "unsure"),
        (-0.01, 10, 0.4, "different"),
        (0.6, 10, 0.7, "unsure"),  # The evidence is strong, but against the threshold's answer.
        (-0.1, 10, -0.2, "unsure"),
        (0.41, 40, 0.4, "same"),  # The evidence is weak, but neither κ is low.
    ],
)
def test_a_low_kappa_needs_evidence_of_ten_to_one_for_the_thresholds_answer(
    cosine, kappa, threshold, decision
):
    pair = face(1, kappa), face(cosine, kappa)
    rule = replace(RULE, threshold=threshold)
    assert verify(*pair, rule).decision == decision
    assert verify(*pair, rule).same == (cosine >= threshold)
    assert verify(*pair, replace(rule, ratio=None)).decision == ("unsure" if kappa < 20 else "same")


@pytest.mark.parametrize(("threshold", "is_accepted"), [(1.0, True), (np.nextafter(1.0, 2), False)])
def test_a_score_that_equals_the_threshold_is_accepted(threshold, is_accepted):
    rule = Rule("cosine", "mean", threshold, is_given=True)
    verified = verify(face(1, 40), face(1, 40), rule)
    [identified] = Gallery(face(1, 40), "cpu").search(face(1, 40), rule=rule)
    assert verified.score == identified.matches[0].score == 1
    assert verified.decision == ("same" if is_accepted else "different")
    assert identified.decision == ("known" if is_accepted else "unknown")


@pytest.mark.parametrize("score", ["cosine", "mls"])
@pytest.mark.parametrize("pooling", ["mean", "media", "kappa"])
def test_verification_gives_the_score_and_kappa_that_a_benchmark_gives(score, pooling):
    faces = made_up_faces([3, 2], 16)
    templates = pool(faces, np.array([0, 0, 0, 1, 1]), pooling=pooling)
    result = verify(faces.take([0, 1, 2]), faces.take([3, 4]), Rule(score, pooling))
    assert result.score == score_pairs(templates, np.array([0]), np.array([1]), score).item()
    assert result.kappa == tuple(templates.kappa)


def test_verification_uses_kappa_only_if_both_sides_have_it():
    pair = face(1, 10), replace(face(0.5, 10), kappa=None)
    assert verify(*pair, replace(RULE, ratio=None)).decision == "same"
    with pytest.raises(InputError, match="the mls score needs each face's κ"):
        verify(*pair, Rule("mls", "mean"))


def naive_template_ratio(first, second):
    mean_cosine = np.mean([a @ b for a in first.embeddings for b in second.embeddings])
    return log10_lr(mean_cosine, first.kappa.mean(), second.kappa.mean())


@pytest.mark.parametrize(("score", "pooling"), [("cosine", "mean"), ("mls", "kappa")])
def test_templates_are_weighed_by_the_mean_cosine_between_their_faces_whatever_the_score(
    monkeypatch, score, pooling
):
    monkeypatch.setattr(search, "_PROBES_AT_A_TIME", 1)
    faces = made_up_faces([5, 1, 3, 2], 16, noise=1)
    rule = replace(RULE, score=score, pooling=pooling)
    first = faces.take([0, 1])
    second = faces.take([2, 3, 4])
    assert verify(first, second, rule).log10_lr == pytest.approx(
        naive_template_ratio(first, second), abs=1e-5
    )

    gallery = Gallery(faces.take(np.arange(2, 9)), "cpu")
    gallery.add(faces.take([9, 10]), "p3")
    gallery.remove("p1")
    for row, result in enumerate(gallery.search(first, rule=rule)):
        assert len(result.matches) == 3
        for match in result.matches:
            rows = [row for row in range(2, 11) if faces.names[row].startswith(match.person)]
            expected = naive_template_ratio(first.take([row]), faces.take(rows))
            assert match.log10_lr == pytest.approx(expected, abs=1e-5)


def gallery_of(size, kappa=10.0):
    """The first identity lies on the first axis, and the others are far from every probe."""
    vectors = np.eye(size + 1)[[0, *range(2, size + 1)]]
    vectors[1:, 1] = -1
    kappas = None if kappa is None else np.full(size, kappa)
    return Gallery(Embeddings([f"p{number}/1.jpg" for number in range(size)], vectors, kappas), "cpu")


@pytest.mark.parametrize(
    ("cosine", "size", "decision"),
    [
        (0.76, 10, "known"),
        (0.74, 10, "unsure"),
        (0.76, 12, "unsure"),
        (0.1, 10, "unsure"),
        (-0.1, 10, "unknown"),
    ],
)
def test_a_low_kappa_probe_is_known_from_a_ratio_of_ten_times_the_identities(cosine, size, decision):
    [result] = gallery_of(size).search(face(cosine, 10, size + 1), rule=RULE)
    assert result.decision == decision


def test_a_low_kappa_probe_must_pass_the_threshold_too():
    [result] = gallery_of(2).search(face(0.9, 10, 3), rule=replace(RULE, threshold=0.95))
    assert result.decision == "unsure"


def test_a_gallery_without_kappa_gives_no_ratio_and_says_why(caplog):
    [result] = gallery_of(2, kappa=None).search(face(0.9, 10, 3), rule=RULE)
    assert result.matches[0].log10_lr is None
    assert result.decision == "unsure"
    assert "gallery's faces have no κ" in caplog.text


HEAD = Calibration(has_head=True, unsure_below=20)
BY_LENGTH = Calibration(length_kappa=LengthKappa(ceiling=60, length=2, power=1), unsure_below=20)


@pytest.mark.parametrize("side", ["gallery", "probe"])
@pytest.mark.parametrize(
    ("stored", "present", "kappa"),
    [
        (HEAD, HEAD, 12),
        (HEAD.model_copy(update={"pair_threshold": 0.3}), HEAD, 12),
        (HEAD, BY_LENGTH, 30),
        (None, BY_LENGTH, 30),
        (HEAD.model_copy(update={"unsure_below": 21}), HEAD, None),
        (BY_LENGTH, HEAD, None),
        (None, HEAD, None),
    ],
)
def test_a_kappa_from_another_calibration_never_enters_a_ratio(side, stored, present, kappa):
    recorded = {"norms": np.array([2.0]), "signature": np.ones(2)}
    replace(face(1, 12), calibration=stored, **recorded).save("old.npz")
    old = Embeddings.load("old.npz")
    new = replace(face(0.5, 30), calibration=present, **recorded)
    enrolled, probe = (old, new) if side == "gallery" else (new, old)
    [result] = Gallery(enrolled, "cpu").search(probe, rule=replace(RULE, calibration=present))
    assert result.matches[0].log10_lr == (None if kappa is None else pytest.approx(log10_lr(0.5, kappa, 30)))


def test_a_gallery_that_mixes_two_heads_kappas_claims_neither_in_its_file():
    other = HEAD.model_copy(update={"unsure_below": 21})
    gallery = Gallery(replace(face(1, 12), calibration=other, signature=np.ones(2)), "cpu")
    new = replace(face(0.5, 30), calibration=HEAD, signature=np.ones(2))
    gallery.add(new, "new")
    gallery.save("g.npz")
    [result] = Gallery.load("g.npz", "cpu").search(new, rule=replace(RULE, calibration=HEAD))
    assert result.matches[1].log10_lr is None
