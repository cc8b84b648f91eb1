"""Time gallery search against a plain matrix product with top-k.

The script also measures gallery updates, clustering, audits and retrieval.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from timing import compare, in_new_process, options, peak_gigabytes, print_machine, seconds

from vmffl import Gallery, audit, cluster
from vmffl.embeddings import Embeddings
from vmffl.evaluation import evaluate_model

GALLERIES = [(100_000, 1), (1_000_000, 1), (1_000_000, 5)]  # Total faces, and faces per identity.
UPDATED_GALLERIES = [(100_000, 1), (100_000, 5)]
WHOLE_SETS = [("cluster", 100_000), ("retrieval", 60_000), ("audit", 100_000), ("audit", 500_000)]
THRESHOLD = 0.45  # This lies between the cosines of mated and non-mated synthetic faces.


def made_up(count: int, dim: int, each: int) -> Embeddings:
    """Return `each` faces of each identity, at a cosine of 0.67 with one another.

    They are made in place, so that making them takes no more memory than they do.
    """
    torch.manual_seed(0)
    vectors = torch.randn(count // each, each, dim)
    for block in vectors.split(4096):
        block += 2**0.5 * torch.randn(len(block), 1, dim)
        block /= block.norm(dim=-1, keepdim=True)
    rows = vectors.flatten(0, 1).numpy()
    return Embeddings([f"{row // each}/{row % each}" for row in range(len(rows))], rows)


def bare_search(probes: Embeddings, keys: torch.Tensor) -> object:
    queries = torch.from_numpy(probes.embeddings).to(keys.device)
    return (queries @ keys.T).topk(3)


def search_times(gallery: Gallery, faces: Embeddings, device: torch.device) -> str:
    results = []
    keys = torch.from_numpy(faces.embeddings).to(device)
    for count in 1, 64:
        probes = faces.take(np.arange(count))
        works: dict[str, Callable[[], object]] = {
            "vmffl": partial(gallery.search, probes, threshold=0.5),
            "bare": partial(bare_search, probes, keys),
        }
        times = compare(works, device, rounds=2)
        results.append(f"{count} probes {times['vmffl']:.3f} s, {times['vmffl'] / times['bare']:.2f} × bare")
    return "; ".join(results)


def memory_since(gigabytes_before: float, faces: Embeddings) -> str:
    ratio = (peak_gigabytes() - gigabytes_before) * 1e9 / faces.embeddings.nbytes
    return f"{ratio:.2f} × the embeddings' memory"


def search(count: int, each: int, device: torch.device) -> str:
    before = peak_gigabytes()
    faces = made_up(count, 512, each)
    gallery = Gallery(faces, device, copy=False)
    gallery.search(faces.take(np.arange(64)), threshold=0.5)
    memory = memory_since(before, faces)
    return f"{search_times(gallery, faces, device)}; {memory}"


def milliseconds_each(change: Callable[[str], None], identities: list[str]) -> float:
    start = time.perf_counter()
    for identity in identities:
        change(identity)
    return 1000 * (time.perf_counter() - start) / len(identities)


def update(count: int, each: int, device: torch.device) -> str:
    """Enrol, extend and remove one identity at a time, and then search."""
    before = peak_gigabytes()
    faces = made_up(count, 512, each)
    gallery = Gallery(faces, device, copy=False)
    enrolled = gallery.people[: max(count // 100, 1)]
    newcomers = [f"new {identity}" for identity in enrolled]
    random = np.random.default_rng(0)

    def add_face(identity: str) -> None:
        gallery.add(Embeddings(["face"], random.standard_normal((1, 512), np.float32)), identity)

    times = {
        "enrol": milliseconds_each(add_face, newcomers),
        "add a face": milliseconds_each(add_face, enrolled),
        "remove": milliseconds_each(gallery.remove, enrolled[::2] + newcomers[::2]),
    }
    gallery.search(faces.take(np.arange(64)), threshold=0.5)
    memory = memory_since(before, faces)
    changes = ", ".join(f"{name} {milliseconds:.3f} ms" for name, milliseconds in times.items())
    return f"{changes}; then {search_times(gallery, faces, device)}; {memory}"


def bare_triangle(faces: Embeddings, device: torch.device) -> None:
    """Multiply each face by every earlier one, in tables that fit a CPU's cache or fill a GPU."""
    side = 1024 if device.type == "cpu" else 8192
    parts = torch.from_numpy(faces.embeddings).to(device).split(side)
    buffer = torch.empty(side * side, device=device)
    for number, rows in enumerate(parts):
        for columns in parts[: number + 1]:
            torch.mm(rows, columns.T, out=buffer[: len(rows) * len(columns)].view(len(rows), -1))


def whole_set(job: str, count: int, device: torch.device) -> str:
    faces = made_up(count, 128, 10)
    start = time.perf_counter()
    if job == "cluster":
        found = f"{cluster(faces.embeddings, THRESHOLD, device=device).max() + 1:,} clusters"
    elif job == "audit":
        found = f"{len(audit(faces, THRESHOLD, device=device)):,} findings"
    else:
        found = f"MAP@R {evaluate_model(faces, 'retrieval').figures['map_at_r']:.3f}"
    taken = time.perf_counter() - start
    if job == "audit":
        found += f"; {taken / seconds(partial(bare_triangle, faces, device), device):.2f} × the bare product"
    return f"{taken:.1f} s, {peak_gigabytes():.2f} GB peak memory; {found}"


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("jobs", nargs="*", default=["search", "update", "cluster", "audit", "retrieval"])
    arguments = parser.parse_args()
    device = arguments.device
    divisor = 1000 if arguments.tiny else 1
    print_machine(device)
    for job, measure, galleries in ("search", search, GALLERIES), ("update", update, UPDATED_GALLERIES):
        if job in arguments.jobs:
            for count, each in galleries:
                result = in_new_process(measure, count // divisor, each, device)
                print(f"{job}, {count // divisor:,} × 512, {each} per identity: {result}", flush=True)
    for job, count in WHOLE_SETS:
        if job in arguments.jobs:
            result = in_new_process(whole_set, job, count // divisor, device)
            print(f"{job}, {count // divisor:,} × 128: {result}", flush=True)


if __name__ == "__main__":
    main()
