"""Timing and reporting, for the benchmarks and for the checks in `../checks`."""

import argparse
import json
import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import torch

from vmffl.devices.hardware import choose_device

T = TypeVar("T")


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=choose_device, default="auto")
    parser.add_argument(
        "--tiny",
        action="store_true",
        help="use tiny sizes to check that the script runs; the results are not meaningful",
    )
    return parser


def report(name: str, text: str, **figures: float) -> None:
    """Print a result, and add it to the file that gpu_check.py is collecting, if any."""
    print(f"  {name}: {text}", flush=True)
    if collected := os.environ.get("VMFFL_FIGURES"):
        with Path(collected).open("a") as file:
            file.write(json.dumps([name, figures]) + "\n")


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        capability = torch.backends.cpu.get_cpu_capability()
        return f"{torch.get_num_threads()} {platform.machine()} threads, {capability}"
    module = torch.get_device_module(device)
    if hasattr(module, "get_device_name"):
        return module.get_device_name(device)
    if device.type == "mps" and hasattr(torch.backends.mps, "get_name"):
        return torch.backends.mps.get_name()
    return str(device)


def print_machine(device: torch.device) -> str:
    machine = f"{device_name(device)}; torch {torch.__version__}"
    print(machine)
    return machine


def seconds(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Return the mean time of one call. A GPU is synchronised before and after the calls."""
    wait = (lambda: None) if device.type == "cpu" else partial(torch.accelerator.synchronize, device)
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def compare(
    works: Mapping[str, Callable[[], object]], device: torch.device, rounds: int = 5
) -> dict[str, float]:
    """Return each function's median time after a warm-up. They alternate, so other load affects all alike."""
    calls = 1 if device.type == "cpu" else 20
    times = [{name: seconds(work, device, calls) for name, work in works.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(round_[name] for round_ in times[1:]) for name in works}


def peak_gigabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # unlike getrusage, this does not start from the parent's peak
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a new process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
