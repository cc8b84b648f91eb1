"""Search against the bare product and top-k; and the time and memory of cluster, audit and retrieval."""

import time

import numpy as np
import torch
from timing import compare, in_new_process, options, peak_gigabytes, print_machine

from vmffl import Gallery
from vmffl.embeddings import Embeddings
from vmffl.embeddings.audit import People, audit
from vmffl.embeddings.clusters import cluster
from vmffl.evaluation import evaluate_model


def made_up(count: int, dim: int, each: int) -> Embeddings:
    """`each` faces a person, at a cosine of 0.67 with one another.

    Made in place, so that the peak is theirs.
    """
    torch.manual_seed(0)
    vectors = torch.randn(count // each, each, dim)
    for block in vectors.split(4096):
        block += 2**0.5 * torch.randn(len(block), 1, dim)
        block /= block.norm(dim=-1, keepdim=True)
    rows = vectors.flatten(0, 1).numpy()
    return Embeddings([f"{row // each}/{row % each}" for row in range(len(rows))], rows)


def search(count: int, each: int, device: torch.device) -> str:
    before, faces = peak_gigabytes(), made_up(count, 512, each)
    gallery, matrix, ratios = Gallery(faces, device), torch.from_numpy(faces.embeddings), []
    gallery.search(faces.take(np.arange(64)), threshold=0.5)
    memory = (peak_gigabytes() - before) * 1e9 / matrix.nbytes
    for probes in (faces.take(np.arange(number)) for number in (1, 64)):
        works = {
            "vmffl": lambda probes=probes: gallery.search(probes, threshold=0.5),
            "bare": lambda probes=probes: (
                torch.from_numpy(probes.embeddings).to(device) @ matrix.to(device).T
            ).topk(3),
        }
        times = compare(works, device, rounds=2)
        ratios.append(
            f"{len(probes)} probes {times['vmffl']:.3f} s, {times['vmffl'] / times['bare']:.2f} × bare"
        )
    return f"{'; '.join(ratios)}; {memory:.2f} × the embeddings' memory"


def whole(job: str, count: int, device: torch.device) -> str:
    faces, start = made_up(count, 128, 10), time.perf_counter()
    if job == "cluster":
        found = f"{cluster(faces.embeddings, 0.45, device=device).max() + 1:,} groups"
    elif job == "audit":
        found = f"{len(audit(People(faces), 0.45, device=device)):,} findings"
    else:
        found = f"MAP@R {evaluate_model(faces, 'retrieval').figures['map_at_r']:.3f}"
    return f"{time.perf_counter() - start:.0f} s, {peak_gigabytes():.2f} GB in all; {found}"


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("jobs", nargs="*", default=["search", "cluster", "audit", "retrieval"])
    arguments = parser.parse_args()
    device, scale = arguments.device, 1000 if arguments.tiny else 1
    print_machine(device)
    for count, each in [(100_000, 1), (1_000_000, 1), (1_000_000, 5)] * ("search" in arguments.jobs):
        print(
            f"search, {count // scale:,} × 512, {each} a person: "
            f"{in_new_process(search, count // scale, each, device)}",
            flush=True,
        )
    for job, count in ("cluster", 100_000), ("retrieval", 60_000), ("audit", 50_000), ("audit", 500_000):
        if job in arguments.jobs:
            print(
                f"{job}, {count // scale:,} × 128: {in_new_process(whole, job, count // scale, device)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
