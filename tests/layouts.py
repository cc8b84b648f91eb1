"""Miniature data sets in each benchmark's real layout.

A layout writes its lists and says which images it needs, so the same one serves with made-up embeddings,
checked against a naive computation, and with images.
"""

import struct
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
from helpers import write
from scipy.io import savemat

MAGIC = struct.pack("<I", 0xCED7230A)
POINTS = [(29.3, 50.7), (64.5, 50.5), (47, 70.7), (32.5, 91.4), (61.7, 91.2)]


@dataclass
class Layout:
    images: str  # The folder of the images, under the download's root.
    people: dict = field(default_factory=dict)  # Each image's identity, by its name.
    pairs: list = field(default_factory=list)  # (names, names, same, fold)
    searches: list = field(default_factory=list)  # (gallery, probes), each a list of lists of names

    def add(self, name, person):
        self.people[name] = person
        return name


def _people_of_pairs(folds, each):
    """Fold, pair, same, and the two people; in each fold the same-person pairs come first."""
    for fold in range(folds):
        for same in True, False:
            for pair in range(each):
                other = pair if same else (pair + 1) % each
                yield fold, pair, same, fold * each + pair, fold * each + other


def lfw(root):
    layout = Layout("lfw")
    lines = ["3\t4"]
    for fold, _, same, a, b in _people_of_pairs(3, 4):
        lines.append(f"P_{a}\t1\t2" if same else f"P_{a}\t1\tP_{b}\t2")
        sides = [layout.add(f"P_{a}/P_{a}_0001.jpg", a)], [layout.add(f"P_{b}/P_{b}_0002.jpg", b)]
        layout.pairs.append((*sides, same, fold))
    write(root / "pairs.txt", lines)
    return layout


def ytf(root):
    layout = Layout("frame_images_DB")
    lines = ["split number, pair number, first name, second name, is same:"]
    for fold, pair, same, a, b in _people_of_pairs(3, 3):
        lines.append(f"{fold + 1}, {pair + 1}, P_{a}/0, P_{b}/5, {int(same)}")
        videos = [
            [layout.add(f"P_{p}/{v}/{v}.{frame}.jpg", p) for frame in (9, 10, 11)]
            for p, v in ((a, 0), (b, 5))
        ]
        layout.pairs.append((*videos, same, fold))
    write(root / "splits.txt", lines)
    for person in range(9):
        frames = [name.replace("/", "\\") for name, owner in layout.people.items() if owner == person]
        write(
            root / layout.images / f"P_{person}.labeled_faces.txt",
            [f"{name},0,70,80,80,100,0.0,1" for name in frames],
        )
    return layout


def _cross(root, title, images, landmarks, name_of):
    layout = Layout(images)
    lines = {True: [], False: []}
    for fold, _, same, a, b in _people_of_pairs(10, 2):
        names = layout.add(name_of(a, 1), a), layout.add(name_of(b, 2), b)
        mated_tag = fold + 1 if title == "CALFW" else 1
        tag = mated_tag if same else 0
        lines[same] += [f"{name} {tag}" for name in names]
        layout.pairs.append(([names[0]], [names[1]], same, fold))
    write(root / f"pairs_{title}.txt", lines[True] + lines[False])
    for name in layout.people:
        write(root / landmarks / f"{name[:-4]}_5loc_attri.txt", [f"{x + 20} {y + 20}" for x, y in POINTS])
    return layout


def calfw(root):
    top = "images&landmarks/images&landmarks"
    return _cross(root, "CALFW", f"{top}/images", f"{top}/CA_landmarks", lambda p, n: f"P_{p}_{n:04d}.jpg")


def cplfw(root):
    return _cross(root, "CPLFW", "images", "CP_landmarks", lambda p, n: f"P_{p}_{n}.jpg")


def cacd(root):
    layout = Layout("CACD_VS")
    for pair in range(4000):
        same = pair % 400 < 200
        other = pair if same else pair + 1
        first = layout.add(f"{pair:04d}_0.jpg", pair % 50)
        second = layout.add(f"{pair:04d}_1.jpg", other % 50)
        layout.pairs.append(([first], [second], same, pair // 400))
    return layout


def cfp(root):
    layout = Layout("Data/Images")
    folds = {}
    for pose, letter in ("frontal", "F"), ("profile", "P"):
        names = [layout.add(f"{person:03d}/{pose}/01.jpg", person) for person in range(9)]
        order = names if letter == "F" else names[::-1]
        write(
            root / f"Protocol/Pair_list_{letter}.txt",
            [f"{n} ../Data/Images/{name}" for n, name in enumerate(order, 1)],
        )
    for fold, _, same, a, b in _people_of_pairs(3, 3):
        folds.setdefault(f"{fold + 1:02d}/{'same' if same else 'diff'}.txt", []).append(f"{a + 1},{9 - b}")
        layout.pairs.append(([f"{a:03d}/frontal/01.jpg"], [f"{b:03d}/profile/01.jpg"], same, fold))
    for name, lines in folds.items():
        write(root / "Protocol/Split/FP" / name, lines)
    return layout


def pairs(root):
    layout = Layout(".")
    lines = ["fold,first,second,same"]
    for fold, _, same, a, b in _people_of_pairs(2, 4):
        names = layout.add(f"=Zoë, {a}/1.jpg", a), layout.add(f"<script>李 {b}/2.jpg", b)
        lines.append(f'{fold},"{names[0]}",{names[1]},{same}')
        layout.pairs.append(([names[0]], [names[1]], same, fold))
    write(root / "pairs.csv", lines)
    return layout


def folder(root):
    layout = Layout(".")
    names = [
        layout.add(f"p{person}/{number}.jpg", person) for person in range(5) for number in range(person + 1)
    ]
    layout.pairs = [([a], [b], a[:2] == b[:2], 0) for i, a in enumerate(names) for b in names[:i]]
    return layout


def blufr(root):
    layout = Layout("lfw")
    order = np.random.default_rng(0).permutation(48)  # the real list is not sorted either
    names = [layout.add(f"P_{n // 3}/P_{n // 3}_{n % 3 + 1:04d}.jpg", n // 3) for n in order]
    indices = {key: np.empty((2, 1), object) for key in ("testIndex", "galIndex", "probIndex")}
    for trial in range(2):
        test = [i for i, n in enumerate(order) if n // 3 != trial]
        gallery = [i for i in test if order[i] % 3 == 0 and order[i] < 27]
        probes = [i for i in test if i not in gallery]
        for cells, rows in zip(indices.values(), (test, gallery, probes), strict=True):
            cells[trial, 0] = np.array(rows, np.uint16)[:, None] + 1
        layout.pairs += [
            ([names[a]], [names[b]], order[a] // 3 == order[b] // 3, trial)
            for a in test
            for b in test
            if a < b
        ]
        layout.searches.append(([[names[i]] for i in gallery], [[names[i]] for i in probes]))
    files = np.array([name.partition("/")[2] for name in names], object)[:, None]
    root.mkdir(exist_ok=True)
    savemat(root / "blufr_lfw_config.mat", {"imageList": files, "labels": order[:, None] // 3 + 1, **indices})
    return layout


def _templates(layout, name_of):
    """Two templates for each of 16 people, by number: a still, and two frames of one video."""
    return {
        100 + 7 * n: [(layout.add(name_of(n, k), n // 2), 2 * n + min(k, 1)) for k in range(3)]
        for n in range(32)
    }


def _add_comparisons(layout, templates, fold):
    ids = list(templates)
    names = {t: [name for name, _ in faces] for t, faces in templates.items()}
    compared = [(a, b, ids.index(a) // 2 == ids.index(b) // 2) for a in ids[::2] for b in ids[1::2]][fold:]
    layout.pairs += [(names[a], names[b], same, fold) for a, b, same in compared]
    gallery = ids[2 * fold : 10 : 2]
    probes = ids[1::2]
    layout.searches.append(([names[t] for t in gallery], [names[t] for t in probes]))
    return compared, gallery, probes


def ijba(root):
    layout = Layout(".")
    templates = _templates(layout, lambda n, k: f"frame/{n}_{k:05d}.png" if k else f"img/{n}.jpg")

    def metadata(path, ids):
        rows = [
            f"{t},{layout.people[name]},{name},{media},{t + 5},0,30,30.5,80,100,"
            f"{'50,70,85,70' if media % 2 else ',,,'},,,4.1,1"
            for t in ids
            for name, media in templates[t]
        ]
        write(path, ["TEMPLATE_ID,SUBJECT_ID,FILE,MEDIA_ID,SIGHTING_ID,FRAME,FACE_X,FACE_Y\r", *rows])

    for split in 1, 2:
        compared, gallery, probes = _add_comparisons(layout, templates, split - 1)
        metadata(root / f"IJB-A_11_sets/split{split}/verify_metadata_{split}.csv", templates)
        write(
            root / f"IJB-A_11_sets/split{split}/verify_comparisons_{split}.csv",
            [f"{a},{b}" for a, b, _ in compared],
        )
        metadata(root / f"IJB-A_1N_sets/split{split}/search_gallery_{split}.csv", gallery)
        metadata(root / f"IJB-A_1N_sets/split{split}/search_probe_{split}.csv", probes)
    return layout


def _insightface_ijb(root, prefix, galleries):
    layout = Layout("loose_crop")
    meta = root / "meta"
    templates = _templates(layout, lambda n, k: f"{3 * n + k + 1}.jpg")
    write(
        meta / f"{prefix}_face_tid_mid.txt",
        [f"{name} {t} {media}" for t in templates for name, media in templates[t]],
    )
    points = " ".join(f"{x + 20} {y + 20}" for x, y in POINTS)
    write(meta / f"{prefix}_name_5pts_score.txt", [f"{name} {points} 0.99" for name in layout.people])
    compared, gallery, probes = _add_comparisons(layout, templates, 0)
    layout.searches *= 2
    write(meta / f"{prefix}_template_pair_label.txt", [f"{a} {b} {int(same)}" for a, b, same in compared])
    for name, ids in ("probe_mixed", probes), *((f"gallery_{letter}", gallery) for letter in galleries):
        rows = [f"{t},{layout.people[file]},{file}" for t in ids for file, _ in templates[t]]
        write(meta / f"{prefix}_1N_{name}.csv", ["TEMPLATE_ID,SUBJECT_ID,FILENAME", *rows])
    return layout


def ijbb(root):
    return _insightface_ijb(root, "ijbb", ("S1", "S2"))


def ijbc(root):
    return _insightface_ijb(root, "ijbc", ("G1", "G2"))


LAYOUTS = {
    make.__name__: make
    for make in (lfw, blufr, ytf, cacd, calfw, cplfw, ijba, ijbb, ijbc, cfp, pairs, folder)
}


def _record(labels, image):
    if isinstance(labels, list):
        header = struct.pack(f"<IfQQ{len(labels)}f", len(labels), 0, 0, 0, *labels)
    else:
        header = struct.pack("<IfQQ", 0, labels, 0, 0)
    payload = header + image
    cuts = [start for start in range(0, len(payload), 4) if payload[start : start + 4] == MAGIC]
    parts = [
        payload[start + 4 : stop] for start, stop in zip([-4, *cuts], [*cuts, len(payload)], strict=True)
    ]
    flags = [1, *[2] * (len(parts) - 2), 3] if cuts else [0]
    chunks = zip(flags, parts, strict=True)
    return b"".join(
        MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in chunks
    )


def write_recordio(root, images, labels, form="header_last", array_labels=False, first_key=1):
    first = 0 if form == "no_header" else first_key
    numbered = enumerate(zip(images, labels, strict=True), first)
    records = {
        key: _record([label, 77] if array_labels else label, image) for key, (image, label) in numbered
    }
    if form != "no_header":
        end = len(images) + first
        starts = [first + n for n in range(len(images)) if n == 0 or labels[n] != labels[n - 1]]
        header = {0: _record([end, end + len(starts)], b"")}
        records |= {key: _record(list(keys), b"") for key, keys in enumerate(pairwise([*starts, end]), end)}
        records = header | records if form == "header_first" else records | header
    offsets = np.cumsum([0, *map(len, records.values())])
    write(
        Path(root) / "train.idx", [f"{key}\t{offset}" for key, offset in zip(records, offsets, strict=False)]
    )
    (Path(root) / "train.rec").write_bytes(b"".join(records.values()))
    return Path(root)
