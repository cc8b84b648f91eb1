"""The matches of a search, and `vmffl identify`."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import made_up_faces, photograph, save, unit
from hypothesis import given
from hypothesis import strategies as st

from vmffl import FaceModel, Gallery, InputError
from vmffl.embeddings import Embeddings, arrays
from vmffl.embeddings.scores import pool, score_table
from vmffl.gallery import search


@pytest.fixture
def _small_blocks(monkeypatch):
    for name, value in {"_MAX_SCORES": 21, "_MAX_QUERIES": 3, "_MAX_KEYS": 8}.items():
        monkeypatch.setattr(arrays, name, value)


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize("score", ["cosine", "mls"])
@given(st.lists(st.integers(1, 5), min_size=3, max_size=9), st.integers(1, 12))
def test_search_equals_scoring_every_template_whatever_was_added_and_removed(score, counts, top):
    faces = made_up_faces(counts, 6)
    probes = made_up_faces([1] * 5, 6, seed=1)
    faces = replace(faces, embeddings=faces.embeddings * np.arange(1, len(faces) + 1)[:, None])
    gallery = Gallery(faces.take(np.arange(0, len(faces), 2)), "cpu")
    gallery.search(probes, score=score)
    gallery.add(probes, "leaves again")
    gallery.add(faces.take(np.arange(1, len(faces), 2)))
    gallery.remove("leaves again")

    people, labels = np.unique(faces.whose(), return_inverse=True)
    owners = np.concatenate([labels, len(people) + np.arange(5)])
    templates = pool(Embeddings.join([faces, probes]), owners, pooling="kappa" if score == "mls" else "mean")
    table = score_table(templates, len(people) + np.arange(5), np.arange(len(people)), score)
    for result, row in zip(gallery.search(probes, top, score=score), table, strict=True):
        assert [match.person for match in result.matches] == people[np.argsort(-row)[:top]].tolist()
        assert [match.score for match in result.matches] == pytest.approx(sorted(row)[::-1][:top], abs=1e-3)


@pytest.mark.parametrize("fewest_in_place", [2, 4096], ids=["in place", "copied"])
@pytest.mark.parametrize("seed", range(3))
def test_a_gallery_that_keeps_changing_scores_each_identitys_mean(monkeypatch, fewest_in_place, seed):
    monkeypatch.setattr(search, "_FEWEST_IN_PLACE", fewest_in_place)
    monkeypatch.setattr(search, "_FULL_TABLE", 7)
    random = np.random.default_rng(seed)
    probe = unit(random.normal(size=8))
    gallery = Gallery(device="cpu")
    faces_of = {}
    for _ in range(60):
        if len(faces_of) > 2 and random.random() < 0.2:
            old, new = map(str, random.choice(list(faces_of), 2, replace=False))
            gallery.rename(old, new, force=True)
            faces_of[new] += faces_of.pop(old)
        elif len(faces_of) > 2 and random.random() < 0.4:
            person = str(random.choice(list(faces_of)))
            gallery.remove(person)
            del faces_of[person]
        else:
            people = [f"p{number}" for number in random.integers(30, size=random.integers(1, 7))]
            vectors = random.normal(size=(len(people), 8)).astype(np.float32)
            gallery.add(Embeddings(people, vectors, people=people))
            for person, vector in zip(people, vectors, strict=True):
                faces_of.setdefault(person, []).append(unit(vector))

        (result,) = gallery.search(probe, top=30)
        wanted = {person: unit(np.mean(faces, axis=0)) @ probe for person, faces in faces_of.items()}
        assert set(gallery.people) == set(faces_of)
        assert {match.person: match.score for match in result.matches} == pytest.approx(wanted, abs=1e-5)


def test_a_gallery_is_copied_to_its_device_only_after_it_changes(monkeypatch, device):
    copies = []

    def copying(values, device):
        copies.append(values.ndim)
        return torch.tensor(values, device=device)

    monkeypatch.setattr(search, "resident", copying)
    faces = made_up_faces([3] * 5, 64, noise=0.1)
    gallery = Gallery(faces.take(np.arange(12)), device)

    def best(row):
        return gallery.search(faces.take([row]), threshold=0.5)[0].person

    identities = faces.owners()
    assert [best(0), best(3), best(12)] == [identities[0], identities[3], None]
    assert copies.count(2) == 1
    gallery.add(faces.take([12, 13, 14]), identities[12])
    assert best(12) == identities[12]
    gallery.remove(identities[0])
    assert [best(0), best(12)] == [None, identities[12]]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda faces: Gallery().search(faces), "the gallery is empty"),
        (lambda faces: Gallery(faces).search(made_up_faces([1], 5)), "not this model's"),
        (lambda faces: Gallery(faces).search(faces, fpir=1), "a fraction above 0 and below 1"),
        (lambda faces: Gallery(faces).search(faces, fpir=0.1, threshold=0.5), "one of fpir and threshold"),
        (lambda faces: Gallery(faces).remove("p11"), "no identity 'p11'. Did you mean 'p1'"),
    ],
)
def test_mistakes(use, message):
    with pytest.raises(InputError, match=message):
        use(made_up_faces([2, 2], 8))


def test_every_face_of_a_photograph_is_named_as_when_alone(cli, trained, orl):
    people = 33, 35, 36, 38
    tiles = [photograph(orl, person) for person in people]
    for person, tile in zip(people, tiles, strict=True):
        save(f"gallery/s{person}/1.png", tile)
    save("group.png", np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])]))
    arguments = "identify", "--model", trained, "--gallery", "gallery", "group.png", "--face", "all"
    found = json.loads(cli(*arguments, "--json").out)
    places = {
        (int(face["box"][1]) // 250, int(face["box"][0]) // 250): face["matches"][0]["person"]
        for face in found
    }
    assert len(found) == 4
    assert [places[key] for key in sorted(places)] == [f"s{person}" for person in people]
    assert "No decisions: a gallery needs 20" in cli(*arguments, "--fpir", 0.01).out

    cli("embed", "--model", trained, "group.png", "--face", "all", "--output", "all.npz")
    stored = Embeddings.load("all.npz")
    model = FaceModel.load(trained)
    np.testing.assert_allclose(stored.boxes, [face["box"] for face in found], atol=0.01)
    turned = model.embed(np.rot90(np.hstack(tiles), 2), face="all")
    assert (unit(turned.embeddings) @ model.embed(tiles).embeddings.T).argmax(1).tolist() == [3, 2, 1, 0]
