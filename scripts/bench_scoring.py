"""`vmffl eval` on made-up embeddings the size of IJB-C, from its files to its results."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from timing import in_new_process, options, peak_gigabytes, print_machine

from vmffl.evaluation import load_settings, run_benchmark

FACES = 469_375
TEMPLATES = 23_124
GALLERY = 3531
PAIRS = 15_658_489
DIM = 512


def write_job(folder: Path, scale: int) -> None:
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


def score(folder: Path, kind: str) -> str:
    flags = {"benchmark": "ijbc", "protocol": folder, "embeddings": folder / "faces.npz", "score": kind}
    start = time.perf_counter()
    figures = run_benchmark(load_settings(None, flags).benchmarks[0]).figures
    return (
        f"{figures['faces']:,} faces, {figures['pairs']:,} pairs, {kind}: "
        f"{time.perf_counter() - start:.1f} s, "
        f"{peak_gigabytes():.2f} GB at the process's peak (AUC {figures['auc']:.4f})"
    )


def main() -> None:
    arguments = options(__doc__).parse_args()
    print_machine(torch.device("cpu"))
    kinds = ["cosine"] if arguments.tiny else ["cosine", "mls"]
    with TemporaryDirectory() as name:
        write_job(Path(name), 500 if arguments.tiny else 1)
        for kind in kinds:
            print(in_new_process(score, Path(name), kind))


if __name__ == "__main__":
    main()
