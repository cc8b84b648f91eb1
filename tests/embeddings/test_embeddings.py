"""What an `Embeddings` accepts and refuses, and joining several."""

import subprocess
import sys
import tracemalloc
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import made_up_faces

import vmffl
from vmffl import Gallery, InputError
from vmffl.embeddings import Embeddings
from vmffl.evaluation import evaluate_model

NAMES = ["a.jpg", "b.jpg", "c.jpg"]
VECTORS = np.eye(3, 4, dtype=np.float32)
COMPOSED = "Zo\N{LATIN SMALL LETTER E WITH ACUTE}"
DECOMPOSED = unicodedata.normalize("NFD", COMPOSED)
INVALID = [
    ({"embeddings": VECTORS[0]}, r"'embeddings' must have the shape \(N, d\)"),
    ({"embeddings": VECTORS[:, :0]}, r"'embeddings' must have the shape \(N, d\)"),
    ({"embeddings": VECTORS.astype(complex)}, "'embeddings' must hold real numbers"),
    ({"embeddings": [[1, 0], [0, 1], [np.inf, 0]]}, r"'embeddings' of c.jpg is NaN or infinite \(row 2\)"),
    ({"names": ["", "", ""], "boxes": [[0] * 4, [0, 0, np.nan, 0], [0] * 4]}, "'boxes' of row 1 is NaN"),
    ({"names": NAMES[:1]}, "expected N names"),
    ({"names": "abc"}, "'names' must be a list"),
    ({"people": ["Ada"]}, "'people' has 1 entries for 3 faces"),
    ({"people": np.zeros((3, 1))}, "'people' must be a list"),
    ({"kappa": [1, 2]}, r"'kappa' must have the shape \(3,\)"),
    ({"kappa": [1, -2, 3]}, "'kappa' of b.jpg is NaN, infinite or negative"),
    ({"norms": [np.nan, 2, 3]}, "'norms' of a.jpg is NaN, infinite or negative"),
    ({"norms": np.ones((3, 1))}, r"'norms' must have the shape \(3,\)"),
    ({"boxes": np.ones((3, 2))}, r"'boxes' must have the shape \(3, 4\)"),
    ({"signature": ["a", "b"]}, "'signature' must hold real numbers"),
]


@pytest.mark.parametrize(("change", "message"), INVALID)
def test_an_invalid_field_is_refused_by_name_in_memory_and_in_a_file(change, message):
    with pytest.raises(InputError, match=f"^{message}"):
        replace(Embeddings(NAMES, VECTORS), **change)
    np.savez("faces.npz", **{"names": NAMES, "embeddings": VECTORS} | change)
    with pytest.raises(InputError, match=rf"^faces\.npz: {message}"):
        Embeddings.load("faces.npz")


def test_rows_of_different_lengths_are_refused():
    with pytest.raises(InputError, match="'embeddings' must be one array of numbers"):
        Embeddings(NAMES[:2], [[1, 0], [1]])


def test_a_file_without_faces_is_refused():
    np.savez("faces.npz", names=np.array([], str), embeddings=VECTORS[:0])
    with pytest.raises(InputError, match="has no faces"):
        Embeddings.load("faces.npz")


@pytest.mark.parametrize(
    "vectors",
    [
        VECTORS.tolist(),
        VECTORS.astype(np.float16),
        VECTORS.astype(np.int8),
        VECTORS.astype(">f8"),
        torch.tensor(VECTORS, requires_grad=True),
        torch.tensor(VECTORS, dtype=torch.bfloat16),
    ],
    ids=["list", "float16", "int8", "big-endian", "tensor", "bfloat16"],
)
def test_numbers_of_any_type_can_be_searched_and_clustered(vectors):
    faces = Embeddings(NAMES, vectors, kappa=[1, 2, 3]).take([2, 0, 2])
    results = Gallery(Embeddings(NAMES, vectors), "cpu").search(faces, threshold=0.9)
    assert [(result.person, result.kappa) for result in results] == [("c", 3), ("a", 1), ("c", 3)]
    assert vmffl.cluster(faces, 0.5).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("people", "wanted"),
    [
        ([0, None, DECOMPOSED], ["0", "", COMPOSED]),
        (("a", "b", DECOMPOSED), ["a", "b", COMPOSED]),
        (np.array([b"a", b"b", DECOMPOSED.encode()]), ["a", "b", COMPOSED]),
        (torch.arange(3), ["0", "1", "2"]),
    ],
)
def test_names_and_identities_become_text_in_one_unicode_form(people, wanted):
    faces = Embeddings(people, VECTORS, people=people)
    assert faces.names == faces.people == wanted


def test_empty_names_zero_rows_and_empty_sets_are_valid():
    assert len(Embeddings(["", ""], np.zeros((2, 4)), np.zeros(2), np.zeros(2))) == 2
    nothing = Embeddings([], [], kappa=[], boxes=[])
    assert len(Gallery(nothing, "cpu")) == len(vmffl.cluster(nothing, 0.5)) == 0


def test_a_large_memory_mapped_array_is_checked_to_its_end_without_a_copy():
    vectors = np.memmap("vectors.bin", np.float32, "w+", shape=(20_000, 256))
    names = [""] * len(vectors)
    tracemalloc.start()
    faces = Embeddings(names, vectors)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.shares_memory(faces.embeddings, vectors)
    assert peak < vectors.nbytes / 20

    vectors[-1, -1] = np.nan
    with pytest.raises(InputError, match="row 19999"):
        Embeddings(names, vectors)


def test_joining_warns_when_it_drops_kappa(caplog):
    Embeddings.join([made_up_faces([1], 4), Embeddings(NAMES, VECTORS)])
    assert "no κ" in caplog.text


def test_joining_needs_at_least_one_part():
    with pytest.raises(InputError, match="no embeddings to join"):
        Embeddings.join(iter([]))


def test_embeddings_and_galleries_are_imported_without_scipy_or_scikit_learn():
    program = "import sys; from vmffl import Gallery; print({'scipy', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


@pytest.mark.parametrize("spoilt", ["embeddings", "kappa"])
@pytest.mark.parametrize(
    "use",
    [
        lambda faces, good: evaluate_model(faces, "folder"),
        lambda faces, good: evaluate_model(faces, "retrieval"),
        lambda faces, good: vmffl.cluster(faces, 0.5),
        lambda faces, good: vmffl.audit(good, 0.5, against=faces),
        lambda faces, good: vmffl.Gallery(good, "cpu").search(faces),
    ],
)
def test_a_nan_that_is_put_in_later_is_refused(use, spoilt):
    faces = made_up_faces([2] * 3, 8)
    getattr(faces, spoilt)[3] = np.nan
    with pytest.raises(InputError, match=r"p1/1\.jpg .*NaN"):
        use(faces, made_up_faces([2] * 3, 8))
