"""`vmffl.cluster` and the command of the same name."""

import csv
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import made_up_faces, pattern, photograph, save, unit
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score

import vmffl
from vmffl import FaceModel, InputError
from vmffl.curation import clustering
from vmffl.embeddings import Embeddings

UNSURE_BELOW = 15  # About a fifth of the made-up faces have a lower κ.


def read_csv(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scikit_learn_labels(vectors, threshold):
    estimator = AgglomerativeClustering(
        None, metric="cosine", linkage="average", distance_threshold=1 - threshold
    )
    return estimator.fit_predict(vectors)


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


@pytest.mark.parametrize("largest", [1, 10_000], ids=["by neighbours", "by SciPy"])
@given(st.integers(2, 90), st.sampled_from([-0.2, 0.3, 0.6, 0.9]), st.integers(0, 99))
def test_clusters_are_scikit_learns_average_linkage(largest, count, threshold, seed):
    random = np.random.default_rng(seed)
    vectors = random.normal(size=(count, 4))[random.integers(count, size=count)]  # with exact duplicates
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clustering, "_MAX_FOR_SCIPY", largest)
        patch.setattr(clustering, "_MAX_COSINES", 500)
        found = vmffl.cluster(vectors, threshold)
    assert adjusted_rand_score(found, scikit_learn_labels(vectors, threshold)) == 1
    assert (np.diff(np.bincount(found)) <= 0).all()


@pytest.mark.parametrize("noise", [0, 1e-6])
def test_copies_of_one_image_are_clustered_in_few_rounds(monkeypatch, noise):
    rounds = []
    nearest = clustering.nearest

    def counted(*arguments, **options):
        rounds.append(1)
        return nearest(*arguments, **options)

    monkeypatch.setattr(clustering, "nearest", counted)
    monkeypatch.setattr(clustering, "_MAX_FOR_SCIPY", 1)
    random = np.random.default_rng(0)
    vectors = unit(1 + random.normal(size=(400, 16)))
    vectors[100:] = vectors[0] + random.normal(0, noise, (300, 16))
    found = vmffl.cluster(vectors, 0.6)
    assert adjusted_rand_score(found, scikit_learn_labels(vectors, 0.6)) == 1
    assert len(rounds) < 50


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


def test_cluster_writes_groups_and_a_report_and_leaves_the_unsure_alone(cli, confident, orl):
    for name, person in {"=1+1": 33, "<b>bold": 35}.items():
        for number in 1, 2, 3:
            save(f"photos/{name}{number}.png", photograph(orl, person, 1, centre=(120 + 3 * number, 125)))
    save("photos/wall.png", pattern(0, size=(99, 99)))
    model = FaceModel.load(confident)
    for limit in 0, 1e9:
        model.card = model.card.model_copy(update={"unsure_below": limit})
        model.save(f"{limit:g}.safetensors")
    arguments = "cluster", "photos", "--output", "groups.csv", "--model"
    assert "there is no threshold" in cli(*arguments, "0.safetensors", code=2).err
    result = cli(*arguments, "0.safetensors", "--threshold", 0.85, "--report", "r.html", "--face", "all")
    assert "wall.png" in result.err
    written = read_csv("groups.csv")
    assert [row["name"][:2] for row in written] == ["<b"] * 3 + ["'="] * 3
    assert [row["group"] for row in written] == ["1"] * 3 + ["2"] * 3
    assert all(int(row["left"]) < 125 for row in written)
    page = Path("r.html").read_text()
    assert page.count("<img") == 6
    assert "<b>" not in page
    result = cli(*arguments, "1e+09.safetensors", "--threshold", 0.85)
    assert "6 of them because the model is unsure" in result.out


def test_a_report_shows_images_whose_names_are_decomposed_on_disk(cli):
    names = [unicodedata.normalize("NFD", name) for name in ("Zoé/é.png", "Zoé/é.jpg")]
    for name in names:
        save(f"photos/{name}", pattern(0))
    Embeddings(names, np.ones((2, 4))).save("faces.npz")
    options = "--threshold", 0.5, "--output", "groups.csv", "--root", "photos", "--report", "r.html"
    cli("cluster", "--embeddings", "faces.npz", *options)
    assert Path("r.html").read_text().count("<img") == 2


def test_no_faces_give_no_labels():
    assert vmffl.cluster(made_up_faces([2], 8).take([]), 0.5).tolist() == []
    assert vmffl.cluster([], 0.5).tolist() == []


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda faces: vmffl.cluster(faces), "there is no threshold"),
        (lambda faces: vmffl.cluster(faces, 49), "a cosine from -1 to 1"),
        (lambda faces: vmffl.cluster(faces, 0.5, model="sface"), "FaceModel.load"),
        (lambda faces: vmffl.cluster("faces.npz", 0.5), "Embeddings.load"),
        (lambda faces: vmffl.cluster(faces.embeddings[0], 0.5), r"the shape \(N, d\)"),
        (lambda faces: vmffl.cluster([[1, 0], [np.nan, 1]], 0.5), "row 1 is NaN"),
        (lambda faces: vmffl.cluster(faces.embeddings, 0.5, unsure_below=9), "needs each face's κ"),
    ],
)
def test_mistakes(use, message):
    with pytest.raises(InputError, match=message):
        use(made_up_faces([2, 2], 8))


def test_another_models_embeddings_are_refused(model):
    with pytest.raises(InputError, match="not this model's"):
        vmffl.cluster(made_up_faces([2, 2], 5), model=model)
