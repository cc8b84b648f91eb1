"""Measure the training data's loading speed and its index's time and memory, at two dataset sizes."""

import os
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch
from timing import compare, in_new_process, options, peak_gigabytes, print_machine, seconds

from vmffl.data.augment import augment
from vmffl.data.sources import open_source
from vmffl.devices import reuse_freed_memory
from vmffl.images.reading import encode_png
from vmffl.model.preprocessing import to_input
from vmffl.training import load_config
from vmffl.training.dataset import load_data
from vmffl.training.step import Batches

PER_IDENTITY = 70


def write_recordio(folder: Path, count: int, image: bytes) -> Path:
    """Write `count` copies of one image, with InsightFace's header and a record for each identity."""
    firsts = np.arange(1, count + 1, PER_IDENTITY)
    head = [("magic", "<u4"), ("length", "<u4"), ("flag", "<u4"), ("label", "<f4"), ("ids", "<u8", 2)]
    images = np.zeros(count, [*head, ("image", f"S{len(image) + -len(image) % 4}")])
    images["length"] = 24 + len(image)
    images["label"] = np.arange(count) // PER_IDENTITY
    images["image"] = image
    ranges = np.zeros(len(firsts) + 1, [*head, ("keys", "<f4", 2)])
    ranges["length"] = 32
    ranges["flag"] = 2
    ranges["keys"] = [*zip(firsts, [*firsts[1:], count + 1], strict=True), (count + 1, count + len(ranges))]
    images["magic"] = ranges["magic"] = 0xCED7230A
    folder.mkdir()
    (folder / "train.rec").write_bytes(images.tobytes() + ranges.tobytes())
    offsets = [
        *range(0, images.nbytes, images.itemsize),
        *range(images.nbytes, images.nbytes + ranges.nbytes, 40),
    ]
    keys = [*range(1, len(offsets)), 0]
    (folder / "train.idx").write_text(
        "".join(f"{key}\t{offset}\n" for key, offset in zip(keys, offsets, strict=True))
    )
    return folder


def index_cost(root: Path, list_file: Path | None) -> tuple[float, float]:
    before = peak_gigabytes()
    start = time.perf_counter()
    open_source(root, list_file)
    return time.perf_counter() - start, 1000 * (peak_gigabytes() - before)


def feed(recipe: str, root: Path, device: torch.device, steps: int) -> float:
    config = load_config(recipe, [f"data.root={root}", "data.held_out_people=0"])
    batches = Batches(load_data(config.data, config.model.crop, "cpu"), config, device)
    stream = (
        augment(to_input(batch.pixels), batch.draws, config.augment)
        for (batch,) in batches.steps(0, 2 * steps)
    )
    return max(batches.sampler.batch_size / seconds(lambda: next(stream), device, steps) for _ in range(2))


def decoding(root: Path, encoded: bytes, steps: int) -> None:
    """Compare reading RecordIO without the cache with OpenCV's decoder alone, in as many processes."""
    cores = torch.get_num_threads()
    cpu = torch.device("cpu")
    config = load_config("casia", [f"data.root={root}", "data.cache=false", f"data.workers={cores}"])
    batches = Batches(load_data(config.data, config.model.crop, "cpu"), config, cpu)
    count = steps * batches.sampler.batch_size
    stream = batches.steps(0, 5 * steps)
    with ProcessPoolExecutor(cores) as processes:
        works = {
            "bare": lambda: list(processes.map(decode, [encoded] * cores, [count // cores] * cores)),
            "vmffl": lambda: deque(islice(stream, steps), 0),
        }
        times = compare(works, cpu, rounds=3)
    print(
        f"RecordIO, {cores} workers: {count / times['vmffl'] / cores:,.0f} images/s per core, "
        f"{times['bare'] / times['vmffl']:.0%} of the speed of bare decoding"
    )


def decode(encoded: bytes, count: int) -> None:
    for _ in range(count):
        cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--no-index", action="store_true", help="skip the index measurements, which are slow")
    arguments = parser.parse_args()
    device = arguments.device
    scale = 500 if arguments.tiny else 1
    index_sizes = [] if arguments.no_index else [500_000, 5_000_000]
    if arguments.tiny:
        index_sizes = [1000]
    print_machine(device)
    reuse_freed_memory()
    with TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["VMFFL_CACHE"] = name
        for count in index_sizes:
            lines = (
                f"m.{n // PER_IDENTITY:07x}/{n % PER_IDENTITY}-FaceId-0.jpg {n // PER_IDENTITY}\n"
                for n in range(count)
            )
            (folder / "list.txt").write_text("".join(lines))
            sources = {
                "list": (folder, folder / "list.txt"),
                "RecordIO": (write_recordio(folder / f"{count}", count, b"x"), None),
            }
            for kind, source in sources.items():
                taken, megabytes = in_new_process(index_cost, *source)
                print(f"index of {count:,} images, {kind}: {taken:.1f} s, {megabytes:.0f} MB at its peak")
        crop = encode_png(np.tile(np.arange(96, dtype=np.uint8)[:, None], (112, 1, 1)))
        for count in max(5000 // scale, 140), max(50_000 // scale, 210):
            root = write_recordio(folder / f"crops{count}", count, crop)
            for recipe, augmentation in (
                ("msceleb", "horizontal flip"),
                ("small-data", "horizontal flip, affine, lighting, erasing"),
            ):
                speed = feed(recipe, root, device, max(200 // scale, 1))
                print(f"cache of {count:,} crops, with {augmentation}: {speed:,.0f} images/s")
        texture = cv2.resize(
            np.random.default_rng(0).integers(256, size=(28, 28, 3), dtype=np.uint8), (112, 112)
        )
        jpeg = cv2.imencode(".jpg", texture, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()
        decoding(write_recordio(folder / "jpeg", max(5000 // scale, 140), jpeg), jpeg, max(200 // scale, 1))


if __name__ == "__main__":
    main()
