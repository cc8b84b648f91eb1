"""TinyFace and RFW in their real layouts, with synthetic images, against a naive computation."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import naive_accuracy, pattern, read_json, save, unit, write
from layouts import POINTS
from scipy.io import loadmat, savemat

from vmffl import FaceModel
from vmffl.evaluation import BenchmarkSettings, open_benchmark

GROUPS = ["African", "Asian", "Caucasian", "Indian"]
TESTING_SET = Path("download/tinyface/Testing_Set")


def evaluate(cli, name, *options, code=0):
    result = cli("eval", name, *options, "--json", "out.json", code=code)
    return result.err if code else (read_json("out.json"), result.out)


def made_up_embeddings(identities, noise):
    random = np.random.default_rng(0)
    centres = random.normal(size=(max(identities) + 1, 8))
    return unit(centres[identities] + np.c_[noise] * random.normal(size=(len(identities), 8)))


@pytest.fixture
def tinyface():
    """Return each image's identity. The number that starts a name is not its identity."""
    identities = {}
    TESTING_SET.mkdir(parents=True)
    for side, folder, file, count in (
        ("gallery", "Gallery_Match", "gallery_match", 25),
        ("probe", "Probe", "probe", 30),
    ):
        names = [f"{number % 4}_{number}.jpg" for number in range(count)]
        ids = np.arange(count, dtype=np.uint16) % 10 + 1
        lists = {f"{side}_set": np.array(names, object)[:, None], f"{side}_ids": ids[:, None]}
        savemat(TESTING_SET / f"{file}_img_ID_pairs.mat", lists)
        identities |= {f"{folder}/{name}": int(own) for name, own in zip(names, ids, strict=True)}
    return identities | {f"Gallery_Distractor/{number}.jpg": 100 + number for number in range(60)}


def naive_ranks(vectors, identities):
    names = list(identities)
    gallery = [row for row, name in enumerate(names) if not name.startswith("Probe")]
    ranks = []
    for probe in set(range(len(names))) - set(gallery):
        best_first = sorted(gallery, key=lambda row: -vectors[row] @ vectors[probe])
        ranks.append([identities[names[row]] for row in best_first].index(identities[names[probe]]) + 1)
    return {str(rank): pytest.approx(np.mean(np.array(ranks) <= rank)) for rank in (1, 5, 20)}


@pytest.mark.parametrize("folders", ["", "tinyface\\Testing_Set\\"])
def test_tinyface_ranks_every_gallery_image(cli, tinyface, folders):
    vectors = made_up_embeddings(list(tinyface.values()), noise=1.2)
    np.savez("faces.npz", names=[folders + name for name in tinyface], embeddings=vectors)
    found, _ = evaluate(
        cli, "tinyface", "--protocol", "download", "--embeddings", "faces.npz", "--report", "r.html"
    )
    assert found["rank"] == naive_ranks(vectors, tinyface)
    assert found["rank"]["1"] < found["rank"]["5"] < found["rank"]["20"]
    assert any("there are 60 distractors" in note for note in found["notes"])


def test_tinyface_uses_the_given_list_and_the_distractors_in_subfolders(cli, tinyface):
    probes = loadmat(TESTING_SET / "probe_img_ID_pairs.mat")
    savemat(TESTING_SET / "mine.mat", {key: probes[key][:7] for key in ("probe_set", "probe_ids")})
    names = [name.replace("Distractor/1", "Distractor/part/1") for name in tinyface]
    settings = BenchmarkSettings(benchmark="tinyface", protocol=TESTING_SET / "mine.mat")
    (search,) = open_benchmark(settings, names).searches
    assert (len(search.gallery), len(search.probes)) == (25 + 60, 7)


def test_tinyface_keeps_the_distractors_without_a_face(tinyface):
    for row, name in enumerate(tinyface):
        save(Path("aligned/.no-face" if row % 2 else "aligned", name), pattern(0))
    settings = BenchmarkSettings(benchmark="tinyface", root="aligned", protocol=TESTING_SET, aligned=True)
    assert {face.name for face in open_benchmark(settings).faces} == set(tinyface)


def test_tinyface_resizes_its_images_or_takes_an_aligned_copy_and_says_which(cli, tinyface, trained):
    images = [pattern(identity, row, size=(20, 17)) for row, identity in enumerate(tinyface.values())]
    for name, image in zip(tinyface, images, strict=True):
        save((TESTING_SET / name).with_suffix(".png"), image)
        save(Path("aligned", name).with_suffix(".png"), cv2.resize(image, (96, 112)))
    crops = [cv2.resize(image, (96, 112)) for image in images]
    wanted = naive_ranks(FaceModel.load(trained).embed(crops, aligned=True).embeddings, tinyface)

    found, printed = evaluate(cli, "tinyface", "--root", "download", "--model", trained)
    assert found["crops"] == {"resized": 115}
    assert "crops: resized" in printed
    assert found["rank"] == wanted
    found, printed = evaluate(
        cli, "tinyface", "--root", "aligned", "--protocol", TESTING_SET, "--aligned", "--model", trained
    )
    assert "crops: already aligned" in printed
    assert found["rank"] == wanted

    (TESTING_SET / "Probe/1_5.png").unlink()
    assert "Probe/1_5.jpg: no such file" in evaluate(
        cli, "tinyface", "--root", "download", "--model", trained, code=2
    )
    shutil.rmtree(TESTING_SET / "Gallery_Distractor")
    assert "Gallery_Distractor" in evaluate(cli, "tinyface", "--root", "download", "--model", trained, code=2)


def test_tinyface_names_a_missing_or_damaged_list_and_missing_distractors(cli, tinyface):
    listed = [name for name in tinyface if "Distractor" not in name]
    np.savez("faces.npz", names=listed, embeddings=np.ones((len(listed), 4)))
    options = "--protocol", "download", "--embeddings", "faces.npz"
    assert "needs distractors" in evaluate(cli, "tinyface", *options, code=2)
    probes = TESTING_SET / "probe_img_ID_pairs.mat"
    probes.write_bytes(probes.read_bytes()[:200])
    assert "probe_img_ID_pairs.mat: truncated" in evaluate(cli, "tinyface", *options, code=2)
    probes.unlink()
    assert "found no probe_img_ID_pairs.mat" in evaluate(cli, "tinyface", *options, code=2)


@pytest.fixture
def rfw():
    """Return each image's identity, and each group's pairs as (first, second, same, fold)."""
    identities = {}
    pairs = {}
    for number, group in enumerate(GROUPS):
        lines = []
        pairs[group] = []
        for index in range(3 * 2 * 6):
            fold, same = index // 12, index % 12 < 6
            first = 18 * number + 6 * fold + index % 6
            second = first if same else first ^ 1
            ids = f"m.0_{first}", f"m.0_{second}"
            lines.append(f"{ids[0]}\t1\t2" if same else f"{ids[0]}\t1\t{ids[1]}\t2")
            names = f"{group}/{ids[0]}/{ids[0]}_0001.jpg", f"{group}/{ids[1]}/{ids[1]}_0002.jpg"
            identities |= dict(zip(names, (first, second), strict=True))
            pairs[group].append((*names, same, fold))
        write(f"download/test/txts/{group}/{group}_pairs.txt", lines)
    return identities, pairs


def test_rfw_gives_each_group_its_own_thresholds_and_error_rates_at_a_common_one(cli, rfw):
    identities, pairs = rfw
    group_numbers = np.array(list(identities.values())) // 18
    vectors = made_up_embeddings(list(identities.values()), noise=0.8)
    vectors = unit(vectors + np.c_[group_numbers] * 0.25)  # The later groups have higher scores.
    np.savez("faces.npz", names=[f"test/data/{name}" for name in identities], embeddings=vectors)
    by_name = dict(zip(identities, vectors, strict=True))
    options = "--root", "download", "--embeddings", "faces.npz"
    found, printed = evaluate(cli, "rfw", *options, "--report", "report.html")

    accuracies = {}
    for group, own in pairs.items():
        scores = np.array([by_name[first] @ by_name[second] for first, second, _, _ in own])
        same = np.array([pair[2] for pair in own])
        accuracies[group], _ = naive_accuracy(scores, same, [pair[3] for pair in own])
        rates = found["groups"][group]
        assert rates["false_match"]["rate"] == pytest.approx(np.mean(scores[~same] >= found["threshold"]))
        assert rates["false_non_match"]["rate"] == pytest.approx(np.mean(scores[same] < found["threshold"]))
        low, high = found["intervals"][f"accuracy:{group}"]
        assert low <= accuracies[group] <= high
        assert f"accuracy, {group}" in printed
    assert found["accuracy_by_group"] == pytest.approx(accuracies)
    assert found["accuracy"] == pytest.approx(np.mean(list(accuracies.values())))
    assert found["group_deviation"] == pytest.approx(np.std(list(accuracies.values()), ddof=1))

    one, _ = evaluate(cli, "rfw", *options, "--subset", "Asian")
    assert one["accuracy_by_group"] == pytest.approx({"Asian": accuracies["Asian"]})
    Path("download/test/txts/Indian/Indian_pairs.txt").unlink()
    assert "found no Indian_pairs.txt" in evaluate(cli, "rfw", *options, code=2)


@pytest.mark.parametrize("source", ["embeddings", "download", "download/test/data/Asian"])
def test_rfw_uses_the_given_list_and_one_groups_folder(cli, rfw, trained, source):
    identities, _ = rfw
    own = [name for name in identities if name.startswith("Asian/")]
    lines = Path("download/test/txts/Asian/Asian_pairs.txt").read_text().splitlines()
    if source == "embeddings":
        names = [name.removeprefix("Asian/") for name in own]
        np.savez("faces.npz", names=names, embeddings=made_up_embeddings(range(len(own)), noise=1))
        options = ["--embeddings", "faces.npz"]
    else:
        for name in own:
            save(f"download/test/data/{name}", pattern(identities[name]))
        options = ["--root", source, "--model", trained, "--aligned"]
    options += ["--protocol", write("download/test/txts/Asian/Asian_cleaned.txt", lines[:24])]
    found, _ = evaluate(cli, "rfw", *options)
    assert (found["benchmark"], found["pairs"]) == ("RFW, Asian", 24)
    assert "for the group Asian" in evaluate(cli, "rfw", *options, "--subset", "caucasian", code=2)
    options[-1] = write("cleaned.txt", lines[:24])
    assert "say which group" in evaluate(cli, "rfw", *options, code=2)


def test_rfw_aligns_by_its_landmarks(cli, rfw, trained):
    identities, _ = rfw
    points = "\t".join(f"{x + 20}\t{y + 20}" for x, y in POINTS)
    for group in GROUPS:
        own = [name for name in identities if name.startswith(f"{group}/")]
        write(
            f"download/test/txts/{group}/{group}_lmk.txt",
            [f"{name.removeprefix(group)}\t7\t{points}" for name in own],
        )
    for row, (name, identity) in enumerate(identities.items()):
        save(f"download/test/data/{name}", pattern(identity, row, size=(150, 140)))
    found, _ = evaluate(cli, "rfw", "--root", "download/test/data", "--model", trained)
    assert found["crops"] == {"given landmarks": 144}
    assert found["accuracy"] > 0.6

    with Path("download/test/txts/Asian/Asian_lmk.txt").open("a") as file:
        file.write("/m.0_1/m.0_1_0003.jpg\t7\t1\t2\n")
    assert "Asian_lmk.txt, line 37" in evaluate(cli, "rfw", "--root", "download", "--model", trained, code=2)


def test_xqlfw_is_not_mistaken_for_lfw(cli):
    lines = [f"P{n}\t1\t2" if n % 600 < 300 else f"P{n}\t1\tP{n - 300}\t2" for n in range(6000)]
    write("xqlfw_pairs.txt", ["10\t300", *lines])
    names = [f"P{n}/P{n}_000{image}.jpg" for n in range(6000) for image in (1, 2)]
    np.savez("faces.npz", names=names, embeddings=np.random.default_rng(0).normal(size=(12_000, 4)))
    found, printed = evaluate(cli, "lfw", "--protocol", "xqlfw_pairs.txt", "--embeddings", "faces.npz")
    assert found["benchmark"] == "XQLFW"
    assert "99.63" not in printed
