"""The public functions `vmffl.cluster` and `vmffl.audit`."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import made_up_faces, unit
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score

import vmffl
from vmffl import FaceModel, InputError
from vmffl.embeddings import Embeddings, Finding

UNSURE_BELOW = 15  # About a fifth of the made-up faces have a lower κ.


def read_csv(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scikit_learn_labels(vectors, threshold):
    clustering = AgglomerativeClustering(
        None, metric="cosine", linkage="average", distance_threshold=1 - threshold
    )
    return clustering.fit_predict(vectors)


@pytest.fixture
def model(trained):
    """A model with a threshold for clusters and a limit for κ, which is also in `model.safetensors`."""
    model = FaceModel.load(trained, "cpu")
    model.card = model.card.model_copy(update={"cluster_threshold": 0.6, "unsure_below": UNSURE_BELOW})
    model.save("model.safetensors")
    return model


@pytest.mark.parametrize(
    "convert",
    [
        lambda vectors: vectors,
        lambda vectors: 7 * vectors.astype(np.float64),
        lambda vectors: vectors.tolist(),
        lambda vectors: torch.from_numpy(vectors).requires_grad_(),
        lambda vectors: Embeddings([""] * len(vectors), vectors),
    ],
    ids=["array", "not unit length", "list", "tensor", "Embeddings"],
)
def test_cluster_gives_scikit_learns_labels(convert, device):
    vectors = made_up_faces([9, 1, 5, 14, 2, 7], 8, noise=0.8).embeddings
    labels = vmffl.cluster(convert(vectors), 0.5, device=device)
    assert labels.dtype.kind == "i"
    assert adjusted_rand_score(labels, scikit_learn_labels(vectors, 0.5)) == 1


def test_low_kappa_faces_stay_alone_and_do_not_affect_the_others():
    faces = made_up_faces([9, 5, 14, 7], 8, noise=0.8)
    is_sure = faces.kappa >= UNSURE_BELOW
    labels = vmffl.cluster(faces, 0.5, unsure_below=UNSURE_BELOW)
    assert not is_sure.all()
    assert (np.bincount(labels)[labels[~is_sure]] == 1).all()
    assert adjusted_rand_score(labels[is_sure], scikit_learn_labels(faces.embeddings[is_sure], 0.5)) == 1


def test_a_model_gives_the_defaults_of_cluster(model):
    faces = made_up_faces([9, 5, 14, 7], len(model.signature()), noise=0.8)
    with_limit = vmffl.cluster(faces, 0.6, unsure_below=UNSURE_BELOW)
    without_limit = vmffl.cluster(faces, 0.6)
    assert with_limit.tolist() != without_limit.tolist()
    np.testing.assert_array_equal(vmffl.cluster(faces, model=model), with_limit)
    np.testing.assert_array_equal(vmffl.cluster(faces, model=model, unsure_below=0), without_limit)


def test_cluster_gives_what_the_command_writes(cli, model):
    faces = made_up_faces([9, 5, 14, 7], len(model.signature()))
    faces.save("faces.npz")
    cli("cluster", "--embeddings", "faces.npz", "--model", "model.safetensors", "--output", "groups.csv")
    label_of = {row["name"]: int(row["group"]) - 1 for row in read_csv("groups.csv")}
    assert vmffl.cluster(faces, model=model).tolist() == [label_of[name] for name in faces.names]


def test_audit_returns_typed_findings_with_the_documented_scores():
    faces = made_up_faces([6, 6, 6], 64)
    vectors = faces.embeddings
    people = ["Ada"] * 5 + ["Grace"] * 7 + ["Kim"] * 4 + ["Kimberly"] * 2
    test_set = replace(faces.take(np.arange(2)), people=["A. L."] * 2)
    findings = vmffl.audit(replace(faces, people=people), 0.55, against=test_set)

    lead = vectors[5] @ unit(vectors[:5].sum(axis=0)) - vectors[5] @ unit(vectors[6:12].sum(axis=0))
    kim_cosine = (vectors[12:16] @ vectors[16:].T).mean()
    ada_cosine = (vectors[:5] @ vectors[:2].T).mean()
    assert findings == [
        Finding("wrong_label", "p0/5.jpg", "Ada", pytest.approx(lead, abs=1e-5)),
        Finding("same_person", "Kimberly", "Kim", pytest.approx(kim_cosine, abs=1e-5)),
        Finding("leak", "Ada", "A. L.", pytest.approx(ada_cosine, abs=1e-5)),
    ]


def test_audit_gives_what_the_command_writes(cli, model):
    faces = made_up_faces([6] * 8, len(model.signature()))
    faces = replace(faces, people=["p7", *faces.whose()[1:]])
    test_set = faces.take(np.arange(12, 15))
    faces.save("faces.npz")
    test_set.save("test.npz")
    sets = "--embeddings", "faces.npz", "--against", "test.npz"
    cli("audit", *sets, "--model", "model.safetensors", "--output", "findings.csv")
    written = [
        Finding(row["kind"], row["name"], row["other"], pytest.approx(float(row["score"]), abs=1e-6))
        for row in read_csv("findings.csv")
    ]
    assert {"wrong_label", "leak"} <= {finding.kind for finding in written}
    assert vmffl.audit(faces, against=test_set, model=model) == written


def test_integer_identities_are_named_as_text():
    faces = made_up_faces([6], 64)
    (finding,) = vmffl.audit(replace(faces, people=np.array([0, 0, 0, 0, 1, 1])), 0.55)
    assert finding.name == "1"
    assert finding.other == "0"


def test_no_faces_give_no_labels_and_no_findings():
    nothing = made_up_faces([2], 8).take([])
    assert vmffl.cluster(nothing, 0.5).tolist() == []
    assert vmffl.audit(nothing, 0.5) == []


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda faces: vmffl.cluster(faces), "there is no threshold"),
        (lambda faces: vmffl.cluster(faces, 49), "a cosine from -1 to 1"),
        (lambda faces: vmffl.cluster(faces, 0.5, model="sface"), "FaceModel.load"),
        (lambda faces: vmffl.cluster("faces.npz", 0.5), "Embeddings.load"),
        (lambda faces: vmffl.cluster(faces.embeddings[0], 0.5), r"the shape \(N, d\)"),
        (lambda faces: vmffl.cluster([[1, 0], [np.nan, 1]], 0.5), "row 1 holds NaN"),
        (lambda faces: vmffl.cluster(faces.embeddings, 0.5, unsure_below=9), "needs each face's κ"),
        (lambda faces: vmffl.audit(faces.embeddings, 0.5), "must be an Embeddings"),
        (lambda faces: vmffl.audit(replace(faces, people=["a"]), 0.5), "1 entries for 4 faces"),
        (lambda faces: vmffl.audit(replace(faces, names=list("abcd")), 0.5), "no face has an identity"),
        (lambda faces: vmffl.audit(faces, 0.5, made_up_faces([2], 5)), "different models"),
    ],
)
def test_mistakes(use, message):
    with pytest.raises(InputError, match=message):
        use(made_up_faces([2, 2], 8))


def test_another_models_embeddings_are_refused(model):
    with pytest.raises(InputError, match="not this model's"):
        vmffl.cluster(made_up_faces([2, 2], 5), model=model)
