"""Check vmffl on an accelerator, within nine minutes and offline. The results go into one JSON file."""

import json
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).resolve().parents[1] / "bench"))  # It has the shared helpers.

import torch
from gpu_inference_checks import InferenceChecks
from gpu_training_checks import TrainingChecks
from timing import options, print_machine

from vmffl import __version__
from vmffl.devices.cuda import is_cuda
from vmffl.devices.processes import backend_for
from vmffl.files.writing import write_text

Stage = Callable[[], object]

REPOSITORY = Path(__file__).resolve().parents[2]
TIME_LIMIT = 540
STAGE_TIME_LIMIT = 150  # A stage that hangs must leave time for the others.
MODES = "default", "reduce-overhead", "max-autotune"
ONLY_FOR_CUDA = "tests", "compile reduce-overhead", "compile max-autotune", "step, compiled"


def run_python(*arguments: str) -> None:
    """Run Python in the repository's folder."""
    subprocess.run([sys.executable, *arguments], cwd=REPOSITORY, check=True)


def all_stages(scratch: Path, device: torch.device, tiny: bool) -> dict[str, Stage]:
    """Return the stages by name, the most important first."""
    training = TrainingChecks(scratch, device, tiny)
    inference = InferenceChecks(scratch, device, tiny)
    flags = ["--device", str(device), *(["--tiny"] if tiny else [])]
    tests = ["-m", "cuda"] if device.type == "cuda" else ["tests/losses/test_sharded.py"]
    return {
        "resume": training.resume,
        "tests": partial(run_python, "-m", "pytest", "-q", *tests),
        "detection": inference.detection,
        "embed on two processes": inference.embed_on_two_processes,
        "search": inference.search,
        "group of one": training.group_of_one,
        "preemption": training.preemption,
        "fp16 overflow": training.overflow,
        "distillation": training.distillation,
        "calibration": inference.calibration,
        "audit": inference.audit,
        "loss": partial(run_python, "scripts/bench/bench_loss.py", *flags),
        "step": partial(run_python, "scripts/bench/bench_step.py", *flags),
        "normaliser": partial(run_python, "scripts/bench/bench_vmf.py", *flags),
        **{f"compile {mode}": partial(training.compiled, mode) for mode in MODES},
        "step, compiled": partial(run_python, "scripts/bench/bench_step.py", *flags, "--compile", MODES[1]),
    }


def applies(stage: str, device: torch.device) -> bool:
    """Return whether a device has what a stage needs. A rehearsal on the CPU runs every stage."""
    if device.type == "cpu" or is_cuda(device):
        return True
    if stage == "group of one":
        return backend_for(device) != "gloo"
    return stage not in ONLY_FOR_CUDA


def start_stage(stage: Stage) -> None:
    """Run a stage as the leader of a process group, so that all its processes can be ended together."""
    os.setpgrp()
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they would for a user.
    sys.stdout.reconfigure(line_buffering=True)
    stage()


def run_stage(stage: Stage, seconds: float) -> str | None:
    """Run a stage in its own process, which an error on a device may leave unusable. Return any failure."""
    if seconds <= 0:
        return "out of time: run this stage separately with --only"
    # A forked process cannot use Apple's GPU.
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(["vmffl.training", "torch._dynamo"])  # These are then imported only once.
    process = context.Process(target=start_stage, args=[stage])
    process.start()
    try:
        process.join(seconds)
        if process.exitcode is None:
            return f"stopped after {seconds:.0f} s: run this stage separately with --only"
        return f"exit status {process.exitcode}" if process.exitcode else None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    """Run the stages, and return 1 if any has failed."""
    deadline = time.monotonic() + TIME_LIMIT
    parser = options(__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.json"))
    parser.add_argument("--only", nargs="+", metavar="STAGE", help="the stages to run, by name or prefix")
    arguments = parser.parse_args()
    if arguments.device.type == "cpu" and not arguments.tiny:
        print(
            "There is no CUDA GPU. Name another accelerator, as in --device mps, or add --tiny to try this "
            "script on a CPU.",
            file=sys.stderr,
        )
        return 2
    sys.stdout.reconfigure(line_buffering=True)
    results = {
        "machine": print_machine(arguments.device),
        "device": str(arguments.device),
        "system": platform.platform(),
        "vmffl": __version__,
        "stages": {},
    }
    stage_limit = TIME_LIMIT if arguments.only else STAGE_TIME_LIMIT
    with TemporaryDirectory() as scratch:
        figures = Path(scratch, "figures")
        os.environ.update(VMFFL_CACHE=scratch, VMFFL_FIGURES=str(figures))
        stages = all_stages(Path(scratch), arguments.device, arguments.tiny)
        chosen = [name for name in stages if name.startswith(tuple(arguments.only or [""]))]
        results["not applicable"] = [name for name in chosen if not applies(name, arguments.device)]
        for name in [name for name in chosen if applies(name, arguments.device)]:
            print(f"\n== {name}")
            figures.write_text("")
            start = time.monotonic()
            error = run_stage(stages[name], min(stage_limit, deadline - start))
            found = dict(map(json.loads, figures.read_text().splitlines()))
            results["stages"][name] = {"error": error, "seconds": time.monotonic() - start, "figures": found}
            write_text(arguments.output, json.dumps(results, indent=1))
    print()
    for name, stage in results["stages"].items():
        print(f"FAILED: {name} ({stage['error']})" if stage["error"] else f"ok: {name}")
    for name in results["not applicable"]:
        print(f"not applicable: {name}")
    print(f"The results are in {arguments.output}")
    return int(any(stage["error"] for stage in results["stages"].values()))


if __name__ == "__main__":
    sys.exit(main())
