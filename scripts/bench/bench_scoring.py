"""Time `vmffl eval`, including reading the files, on synthetic embeddings of IJB-C's and TinyFace's size."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from scipy.io import savemat
from timing import in_new_process, options, peak_gigabytes, print_machine

from vmffl.devices import reuse_freed_memory
from vmffl.evaluation import load_settings, run_benchmark

FACES = 469_375
TEMPLATES = 23_124
GALLERY = 3531
PAIRS = 15_658_489
DIM = 512
TINYFACE_IMAGES = {"Gallery_Match": 4443, "Probe": 3728, "Gallery_Distractor": 153_428}
TINYFACE_IDENTITIES = 2569


def write_ijbc(folder: Path, scale: int) -> None:
    """As in IJB-C, each pair is of a gallery template and a probe template."""
    random = np.random.default_rng(0)
    faces = FACES // scale
    templates = TEMPLATES // scale
    gallery = GALLERY // scale
    owners = np.sort(np.arange(faces) % templates)
    vectors = random.standard_normal((faces, DIM), np.float32)
    vectors += 0.11 * random.standard_normal((gallery, DIM), np.float32)[owners % gallery]
    names = [f"{face + 1}.jpg" for face in range(faces)]
    np.savez(folder / "faces.npz", names=names, embeddings=vectors, kappa=random.uniform(50, 500, faces))
    rows = (
        f"{name} {owner} {row // 3}\n" for row, (name, owner) in enumerate(zip(names, owners, strict=True))
    )
    (folder / "ijbc_face_tid_mid.txt").write_text("".join(rows))
    left = random.integers(gallery, size=PAIRS // scale)
    right = random.integers(gallery, templates, PAIRS // scale)
    with (folder / "ijbc_template_pair_label.txt").open("w") as file:
        file.writelines(
            f"{a} {b} {int(a == b % gallery)}\n" for a, b in zip(left.tolist(), right.tolist(), strict=True)
        )


def score_ijbc(folder: Path, kind: str) -> str:
    flags = {"benchmark": "ijbc", "protocol": folder, "embeddings": folder / "faces.npz", "score": kind}
    start = time.perf_counter()
    figures = run_benchmark(load_settings(None, flags).benchmarks[0]).figures
    return (
        f"{figures['faces']:,} faces, {figures['pairs']:,} pairs, {kind}: "
        f"{time.perf_counter() - start:.1f} s, "
        f"{peak_gigabytes():.2f} GB peak memory (AUC {figures['auc']:.4f})"
    )


def write_tinyface(folder: Path, scale: int) -> None:
    random = np.random.default_rng(0)
    centres = random.standard_normal((TINYFACE_IDENTITIES // scale, DIM), np.float32)
    lists = {"Gallery_Match": ("gallery_match", "gallery"), "Probe": ("probe", "probe")}
    names = []
    vectors = []
    for part, count in TINYFACE_IMAGES.items():
        files = [f"{number}.jpg" for number in range(count // scale)]
        names += [f"{part}/{file}" for file in files]
        vectors.append(random.standard_normal((len(files), DIM), np.float32))
        if part in lists:
            stem, side = lists[part]
            identities = np.arange(len(files)) % len(centres)
            vectors[-1] += 0.48 * centres[identities]
            variables = {f"{side}_set": np.array(files, object), f"{side}_ids": identities}
            savemat(folder / f"{stem}_img_ID_pairs.mat", variables)
    np.savez(folder / "faces.npz", names=names, embeddings=np.concatenate(vectors))


def score_tinyface(folder: Path) -> str:
    reuse_freed_memory()  # The command does so too, and it raises the peak.
    flags = {"benchmark": "tinyface", "protocol": folder, "embeddings": folder / "faces.npz"}
    start = time.perf_counter()
    figures = run_benchmark(load_settings(None, flags).benchmarks[0]).figures
    return (
        f"TinyFace, {figures['faces']:,} faces: {time.perf_counter() - start:.1f} s, "
        f"{peak_gigabytes():.2f} GB peak memory (rank 1: {figures['rank']['1']:.1%})"
    )


def main() -> None:
    arguments = options(__doc__).parse_args()
    print_machine(torch.device("cpu"))
    kinds = ["cosine"] if arguments.tiny else ["cosine", "mls"]
    scale = 500 if arguments.tiny else 1
    with TemporaryDirectory() as name:
        write_ijbc(Path(name), scale)
        for kind in kinds:
            print(in_new_process(score_ijbc, Path(name), kind))
        write_tinyface(Path(name), scale)
        print(in_new_process(score_tinyface, Path(name)))


if __name__ == "__main__":
    main()
