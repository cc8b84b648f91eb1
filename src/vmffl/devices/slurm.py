"""Translating the variables of a Slurm job step into those that `torchrun` would set."""

import re
import zlib
from collections.abc import Mapping

_PORTS = range(20_000, 30_000)  # Below those that Linux gives to outgoing connections.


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
