"""Every benchmark in its real layout: against a naive computation, from images, and from untidy lists."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import naive_accuracy, naive_search, naive_tar, pattern, read_json, save, unit, write
from layouts import LAYOUTS
from sklearn.metrics import roc_auc_score

from vmffl import InputError
from vmffl.benchmarks import READERS, SUBSETS, Location, register_benchmark
from vmffl.evaluation import BenchmarkSettings, open_benchmark
from vmffl.vmf import fuse, mutual_likelihood_score

ROOT = Path("download")


def make_embeddings(layout, path="faces.npz", rename=lambda name: name):
    random = np.random.default_rng(0)
    people = np.array(list(layout.people.values()))
    vectors = random.normal(size=(people.max() + 1, 8))[people] + 0.9 * random.normal(size=(len(people), 8))
    kappa = random.uniform(3, 30, len(people))
    np.savez(path, names=[rename(name) for name in layout.people], embeddings=vectors, kappa=kappa)
    return dict(zip(layout.people, zip(unit(vectors), kappa, strict=True), strict=True))


def figures(cli, name, *options):
    cli("eval", name, "--root", ROOT, "--embeddings", "faces.npz", "--json", "out.json", *options)
    return read_json("out.json")


def naive_weights(kappa, how):
    if how == "kappa":
        return kappa
    if how == "media":
        return [1, 0.5, 0.5]  # Each template is a still image and two frames of one video.
    return np.ones_like(kappa)


def naive_score(faces, first, second, how):
    sides = [
        [np.array(column) for column in zip(*(faces[name] for name in side), strict=True)]
        for side in (first, second)
    ]
    if how == "mls":
        return mutual_likelihood_score(
            *(part for side in sides for part in fuse(*map(torch.tensor, side)))
        ).item()
    return np.dot(*(unit(naive_weights(kappa, how) @ vectors) for vectors, kappa in sides))


CASES = [
    (name, how)
    for name in LAYOUTS
    for how in ("mean", "mls")
    if how == "mean" or name not in ("cacd", "blufr")
] + [
    ("ijba", "media"),
    ("ijbc", "media"),
    ("ytf", "kappa"),
]


@pytest.mark.parametrize(("name", "how"), CASES)
def test_metrics_equal_a_naive_computation(cli, name, how):
    ROOT.mkdir()
    layout = LAYOUTS[name](ROOT)
    faces = make_embeddings(layout)
    found = figures(cli, name, "--score" if how == "mls" else "--pool", how)
    assert figures(cli, name)["pool"] == ("media" if name in ("ijbb", "ijbc") else "mean")
    scores = np.array([naive_score(faces, first, second, how) for first, second, _, _ in layout.pairs])
    same, folds = (np.array([pair[column] for pair in layout.pairs]) for column in (2, 3))
    if "folds" in found:
        accuracy, standard_error = naive_accuracy(scores, same, folds)
        assert found["accuracy"] == pytest.approx(accuracy)
        assert found["standard_error"] == pytest.approx(standard_error)
        folds[:] = 0
    trials = [(scores[folds == fold], same[folds == fold]) for fold in np.unique(folds)]
    assert found["pairs"] == len(scores)
    assert found["auc"] == pytest.approx(np.mean([roc_auc_score(truth, values) for values, truth in trials]))
    tars = [naive_tar(values[truth], values[~truth], 0.1) for values, truth in trials]
    _, first_truth = trials[0]
    if (~first_truth).sum() >= 10:
        assert found["tar_at_far"]["0.1"] == pytest.approx(np.mean(tars))
    else:  # There are too few impostor pairs to measure this FAR.
        assert found["tar_at_far"]["0.1"] is None
    searches = [
        naive_search(
            [[naive_score(faces, probe, entry, how) for entry in gallery] for probe in probes],
            *([layout.people[template[0]] for template in side] for side in (probes, gallery)),
            0.1,
        )
        for gallery, probes in layout.searches
    ]
    if searches:
        rank1, dir_at_far = np.mean(searches, axis=0)
        assert found["rank"]["1"] == pytest.approx(rank1)
        assert found["dir_at_far"]["0.1"] == pytest.approx(dir_at_far)


WAYS = {
    "ytf": {"given box": 54},
    "calfw": {"given landmarks": 40},
    "cplfw": {"given landmarks": 40},
    "ijba": {"given landmarks": 64, "given box": 32},
    "ijbb": {"given landmarks": 96},
    "ijbc": {"given landmarks": 96},
    "cacd": {"already aligned": 8000},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_runs_from_images_and_drops_no_faceless_one(cli, name, trained):
    layout = LAYOUTS[name](ROOT)
    aligned = name == "cacd"
    for number, (file, person) in enumerate(layout.people.items()):
        path = ROOT / layout.images / file.replace(".jpg", ".JPEG" if name == "ijba" else ".jpg")
        if aligned and number >= 100:
            os.link(path.with_name(f"{person:04d}_0.jpg"), path)
        else:
            save(path, pattern(person, number, (112, 96) if aligned else (150, 140)))
    options = ["--json", "out.json", "--report", "out.html"]
    if aligned:
        options.append("--aligned")
    cli("eval", name, "--root", ROOT, "--model", trained, *options)
    found = read_json("out.json")
    assert found["crops"] == WAYS.get(name, {"no face": len(layout.people)})
    assert found["pairs"] == len(layout.pairs)
    assert found["auc"] > 0.75
    assert "<script>" not in Path("out.html").read_text()


@pytest.mark.parametrize("root", ["crops", "crops/set"])
@pytest.mark.parametrize("name", ["folder", "lfw", "ytf", "cfp", "pairs", "ijba", "ijbc"])
def test_crops_without_a_face_are_found_above_a_wrapper_folder(name, root):
    layout = LAYOUTS[name](Path("crops/set"))
    files = list(layout.people)
    # The first three files are a whole video in YTF. Readers find the folder of the images by the first one.
    faceless = {*files[:3], files[-1]}
    for file in files:
        top = "crops/.no-face" if file in faceless else "crops"  # As `vmffl align` writes them.
        save(Path(top, "set", layout.images, file).with_suffix(".png"), pattern(0))
    protocol = None if name == "folder" else Path("crops/set/pairs.csv" if name == "pairs" else "crops/set")
    settings = BenchmarkSettings(benchmark=name, root=root, protocol=protocol, aligned=True)
    faces = open_benchmark(settings).faces
    assert len({face.source for face in faces}) == len(files)
    assert len({face.source for face in faces if face.aligned_as == "no_face"}) == len(faceless)


def separated_by(mark):
    def change(text):
        is_csv = "," in text
        return text.replace(",", mark) if is_csv else text.replace("\t", " ").replace(" ", mark)

    return change


UNTIDY = {
    "crlf and bom": lambda text: "\ufeff" + text.replace("\n", "\r\n").rstrip(),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "spaces for tabs": lambda text: text.replace("\t", "  "),
    "backslashes": lambda text: text.replace("/", "\\"),
    "title": lambda text: f"Exported list, version 2\n{text}",
    "semicolons": separated_by(";"),
    "tabs": separated_by("\t"),
}


@pytest.mark.parametrize("name", ["lfw", "ytf", "calfw", "ijba", "ijbc", "cfp"])
def test_untidy_lists_give_the_clean_result(cli, name):
    make_embeddings(LAYOUTS[name](ROOT))
    clean = figures(cli, name)
    lists = {path: path.read_text() for path in ROOT.rglob("*") if path.suffix in (".txt", ".csv")}
    for kind, change in UNTIDY.items():
        for path, text in lists.items():
            path.write_bytes(change(text).encode())
        assert figures(cli, name) == clean, kind


@pytest.mark.parametrize(
    ("name", "file", "line"),
    [
        ("lfw", "pairs.txt", 2),
        ("lfw", "pairs.txt", 9),
        ("ytf", "splits.txt", 2),
        ("calfw", "pairs_CALFW.txt", 1),
        ("ijba", "IJB-A_11_sets/split2/verify_comparisons_2.csv", 1),
        ("ijbc", "meta/ijbc_template_pair_label.txt", 101),
        ("cfp", "Protocol/Split/FP/02/diff.txt", 3),
        ("pairs", "pairs.csv", 2),
    ],
)
def test_a_broken_line_is_named(cli, name, file, line):
    make_embeddings(LAYOUTS[name](ROOT))
    lines = (ROOT / file).read_text().splitlines()
    lines[line - 1] += "x"
    write(ROOT / file, lines)
    assert (
        f"{file}, line {line}: expected"
        in cli("eval", name, "--root", ROOT, "--embeddings", "faces.npz", code=2).err
    )


def test_embeddings_may_differ_by_extension_and_one_leading_folder(cli):
    layout = LAYOUTS["calfw"](ROOT)
    make_embeddings(layout)
    clean = figures(cli, "calfw")
    make_embeddings(layout, rename=lambda name: f"C:\\crops\\{name[:-4]}.png")
    assert figures(cli, "calfw") == clean
    make_embeddings(layout, rename=lambda name: f"{name[:-9]}/{name}")  # LFW's names, of other images
    assert (
        "has no embedding for"
        in cli("eval", "calfw", "--root", ROOT, "--embeddings", "faces.npz", code=2).err
    )


def test_ijba_prefers_a_sightings_own_embedding(cli):
    layout = LAYOUTS["ijba"](ROOT)
    make_embeddings(layout)
    clean = figures(cli, "ijba")
    stored = dict(np.load("faces.npz"))
    names = [f"{name}#{105 + 7 * (row // 3)}" for row, name in enumerate(layout.people)]
    vectors = np.concatenate([stored["embeddings"][::-1], stored["embeddings"]])
    np.savez(
        "faces.npz", names=[*layout.people, *names], embeddings=vectors, kappa=np.tile(stored["kappa"], 2)
    )
    assert figures(cli, "ijba") == clean


@pytest.mark.parametrize(
    ("name", "root", "flag", "key"),
    [
        ("folder", None, "give --root,", "give `root`,"),
        ("bin", None, "with --protocol", "with `protocol`"),
        ("ijba", Path(), "with --protocol", "with `protocol`"),
    ],
)
def test_a_reader_asks_for_a_flag_or_for_a_config_key(cli, trained, name, root, flag, key):
    assert flag in cli("eval", name, "--model", trained, *(["--root", root] if root else []), code=2).err
    with pytest.raises(InputError, match=key):
        READERS[name](Location(root))


def read_ytf(first_rows=(), first_box=None):
    """Read the miniature YTF, with these rows before those of its list, and perhaps with one box."""
    layout = LAYOUTS["ytf"](ROOT)
    header, *rows = (ROOT / "splits.txt").read_text().splitlines()
    write(ROOT / "splits.txt", [header, *first_rows, *rows])
    if first_box is not None:
        write(ROOT / layout.images / "P_0.labeled_faces.txt", [first_box])
    return READERS["ytf"](Location(ROOT, names=list(layout.people)))


@pytest.mark.parametrize(
    "row", [", 1, P_0/0, P_0/5, 1", "n/a, 1, P_0/0, P_0/5, 1", "1, 1, P_0/0, P_0/5, , 1"]
)
def test_a_ytf_row_that_lacks_a_value_is_neither_skipped_nor_shifted(row):
    with pytest.raises(InputError, match=r"splits\.txt, line 2: expected"):
        read_ytf([row])


def test_a_ytf_box_that_lacks_a_value_is_not_shifted():
    with pytest.raises(InputError, match=r"labeled_faces\.txt, line 1: expected"):
        read_ytf(first_box="P_0/0/0.9.jpg,0,,80,80,100,0.0,1")


def test_ytf_reads_whole_numbers_as_a_spreadsheet_saves_them():
    benchmark = read_ytf(["2.0, 1.0, P_0/0, P_0/5, 1.0"])
    assert [int(fold.same.sum()) for fold in benchmark.folds] == [3, 4, 3]


def test_a_missing_value_is_not_the_name_of_a_fold():
    rows = [f"a.jpg,b.jpg,{same},{fold}" for fold in (1, "#N/A") for same in (1, 0)]
    path = write("pairs.csv", ["first,second,same,fold", *rows])
    with pytest.raises(InputError, match="line 4: other pairs have a fold"):
        READERS["pairs"](Location(protocol=path))


def test_a_refused_benchmark_leaves_the_built_in_subsets_alone():
    with pytest.raises(InputError, match="'cfp' is a built-in benchmark"):
        register_benchmark("cfp", subsets=["mine"])(lambda location: None)
    assert SUBSETS["cfp"] == ("fp", "ff")


@pytest.mark.parametrize(
    ("name", "standard", "own"),
    [
        ("lfw", "pairs.txt", "cleaned/my_pairs.txt"),
        ("ytf", "splits.txt", "cleaned/my_splits.txt"),
        ("cfp", "Protocol/Pair_list_P.txt", "Protocol/cleaned.txt"),
        ("cfp", "Protocol/Pair_list_P.txt", "Protocol/cleaned/Pair_list_P.txt"),
        ("ijba", "IJB-A_11_sets/split1/verify_comparisons_1.csv", "cleaned.csv"),
        ("ijbc", "meta/ijbc_template_pair_label.txt", "meta/cleaned.txt"),
        ("ijbc", "meta/ijbc_template_pair_label.txt", "meta/cleaned/ijbc_template_pair_label.txt"),
    ],
)
def test_a_list_that_would_not_be_used_is_refused(name, standard, own):
    names = list(LAYOUTS[name](ROOT).people)
    path = write(ROOT / own, (ROOT / standard).read_text().splitlines())
    with pytest.raises(InputError, match="would not be used"):
        READERS[name](Location(ROOT, path.parent if "cleaned/" in own else path, names=names))


def test_cacd_has_no_list_to_replace():
    with pytest.raises(InputError, match="would not be used"):
        READERS["cacd"](Location(protocol=write("pairs.txt", []), names=[]))


def test_a_second_line_of_counts_in_lfws_list_is_named():
    LAYOUTS["lfw"](Path("lfw"))
    lines = Path("lfw/pairs.txt").read_text().splitlines()
    write("lfw/pairs.txt", [*lines[:3], "10 300", *lines[3:]])
    with pytest.raises(InputError, match=r"pairs\.txt, line 4"):
        open_benchmark(BenchmarkSettings(benchmark="lfw", root="lfw"))
