"""Finding the other processes that `torchrun` or Slurm's `srun` started for the same command."""

import hashlib
import logging
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from vmffl.devices.processes import Team, cores_for_each_process

logger = logging.getLogger(__name__)

_SWITCH = "VMFFL_DISTRIBUTED"
_OFF = ("0", "off", "false", "no")
_PATIENCE = timedelta(minutes=2)  # Processes that import from a busy network disk start at different times.
_ALONE = {"RANK": "0", "WORLD_SIZE": "1"}
_PORTS = range(20_000, 30_000)  # Below those that Linux gives to outgoing connections.


@contextmanager
def meeting(command: str, trusts_torchrun: bool = False) -> Iterator[dist.Store | None]:
    """Within this context, `torchrun`'s variables describe the processes that run the same `command`.

    It yields their rendezvous store, or None if this process runs independently. With `trusts_torchrun`, the
    processes of `torchrun` work together whatever their commands are, and there is no rendezvous here.
    """
    from_slurm = {} if "RANK" in os.environ else torchrun_variables(os.environ)
    is_under_torchrun = "RANK" in os.environ and Team.from_environment().size > 1
    is_off = os.environ.get(_SWITCH, "").lower() in _OFF
    is_trusted = is_under_torchrun and trusts_torchrun and not is_off
    # `torchrun` gives each process one thread, unless its user has set another number.
    if is_under_torchrun and os.environ.get("OMP_NUM_THREADS") == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        torch.set_num_threads(cores_for_each_process())
    if is_trusted or not (is_under_torchrun or from_slurm):
        yield None
        return
    with _environment(from_slurm):
        store = None if is_off else _meet(command)
    with _environment(_ALONE if store is None else from_slurm):
        if store is not None and from_slurm and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(cores_for_each_process())
        yield store


def _meet(command: str) -> dist.Store | None:
    """Return the processes' store if all of them run this command, and otherwise None."""
    try:
        shared, rank, size = next(dist.rendezvous("env://", timeout=_PATIENCE))
        # The store of `torchrun` outlives a command and a restart, so each gets keys of its own.
        attempt = f"vmffl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        number = shared.add(f"{attempt}/commands of {rank}", 1)
        store = dist.PrefixStore(f"{attempt}/{number}", shared)
        store.set(f"command of {rank}", hashlib.sha256(os.fsencode(command)).hexdigest())
        commands = set(store.multi_get([f"command of {other}" for other in range(size)]))
        # The store may live in the first process, so that one stays until all have read the commands.
        store.set(f"read by {rank}", "")
        if rank == 0:
            store.wait([f"read by {other}" for other in range(size)])
    except (dist.DistError, ValueError) as error:  # A ValueError names a variable that is missing.
        cause = str(error).partition("\n")[0]
        logger.warning(
            "this process runs independently, because it could not connect to the other processes of its job "
            f"({cause}). For a distributed run, try another MASTER_ADDR or MASTER_PORT. To run independently "
            f"without waiting, set {_SWITCH}=0."
        )
        return None
    if len(commands) == 1:
        return store
    if rank == 0:
        logger.info(f"The {size} processes were given different commands, so each runs independently")
    return None


def torchrun_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for one of several tasks that `srun` started, or none for any other process."""
    # A batch script has SLURM_NTASKS too, but only the tasks of a step have this variable.
    tasks = environment.get("SLURM_STEP_NUM_TASKS", "1")
    is_interactive = "SLURM_PTY_PORT" in environment  # Only the first task of `srun --pty` gets the commands.
    if tasks == "1" or is_interactive:
        return {}
    # Steps that share a machine need different ports.
    step = f"{environment['SLURM_JOB_ID']}.{environment['SLURM_STEP_ID']}"
    port = _PORTS[zlib.crc32(step.encode()) % len(_PORTS)]
    # A node's name need not be a host name, so it is used only when there are several nodes.
    has_one_node = environment.get("SLURM_STEP_NUM_NODES") == "1"
    host = "127.0.0.1" if has_one_node else first_host(environment["SLURM_STEP_NODELIST"])
    tasks_per_node = environment.get("SLURM_STEP_TASKS_PER_NODE", tasks)  # Such as `8(x2),4`.
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": tasks,
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": re.split(r"\D", tasks_per_node)[0],
        "MASTER_ADDR": environment.get("MASTER_ADDR") or host,
        "MASTER_PORT": environment.get("MASTER_PORT") or str(port),
    }


def first_host(hosts: str) -> str:
    """Return the first name in a Slurm host list, such as gpu07 for `gpu[07-09,12],cpu1`."""
    first_of_each_range = re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts)
    return first_of_each_range.partition(",")[0]


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in variables.items():
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                stack.callback(os.environ.pop, name)
            os.environ[name] = value
        yield
