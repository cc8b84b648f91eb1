"""Time `vmffl embed` on one and on several single-threaded processes, each run with an empty cache."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from timing import options, print_machine

from vmffl.embeddings import Embeddings


def embed(photos: Path, model: str, device: str, processes: int) -> tuple[Embeddings, float, float]:
    """Return the embeddings, the seconds including start-up, and the largest process's peak memory in GB."""
    launcher = f"-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={processes}"
    with TemporaryDirectory() as scratch:
        output = Path(scratch, "faces.npz")
        arguments = ["embed", str(photos), "--model", model, "--device", device, "--output", str(output)]
        command = [sys.executable, *(launcher.split() if processes > 1 else []), "-m", "vmffl", *arguments]
        start = time.perf_counter()
        process = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1", "VMFFL_CACHE": scratch})
        _, status, usage = os.wait4(process.pid, 0)
        taken = time.perf_counter() - start
        assert status == 0
        return Embeddings.load(output), taken, usage.ru_maxrss * 1024 / 1e9  # Linux counts kibibytes.


def main() -> None:
    """Print each run's speed and memory, and check that their results are equal."""
    parser = options(__doc__)
    parser.add_argument("photos", type=Path, help="a folder of images, such as LFW's")
    parser.add_argument("--model", default="sface")
    parser.add_argument("--processes", type=int, nargs="+", default=[2])
    arguments = parser.parse_args()
    print_machine(arguments.device)
    runs = {
        count: embed(arguments.photos, arguments.model, str(arguments.device), count)
        for count in [1, *arguments.processes]
    }
    expected, seconds_alone, _ = runs[1]
    for count, (faces, taken, gigabytes) in runs.items():
        assert faces.names == expected.names
        difference = np.abs(faces.embeddings - expected.embeddings).max()
        print(
            f"{count} × 1 thread: {taken:.0f} s, {seconds_alone / taken:.2f} × as fast; at most "
            f"{gigabytes:.2f} GB in a process; embeddings within {difference:.0e}"
        )


if __name__ == "__main__":
    main()
