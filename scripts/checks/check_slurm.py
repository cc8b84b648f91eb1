"""Run vmffl under a private Slurm cluster of two nodes on this machine: submit, cancel, requeue and finish.

It needs root and Debian's slurmctld, slurmd, slurm-client and munge, and takes a few minutes. It uses none of
the machine's own Slurm or munge settings, but is best run in a container or a virtual machine.
"""

import argparse
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cluster_checks import (
    STEPS,
    check_same_embeddings,
    logged_step,
    output_of,
    passed,
    scratch_folder,
    training,
    wait_until,
    weight_difference,
)

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/train.sbatch"
HOST = socket.gethostname().partition(".")[0]
# The tasks meet at the name that sorts first, so that one must be a real host name.
NODES = (HOST, f"{HOST}-second")
CONFIG = """
ClusterName=vmffl
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName={nodes[0]} NodeAddr=127.0.0.1 Port=16818 CPUs=2
NodeName={nodes[1]} NodeAddr=127.0.0.1 Port=16819 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
# With steps that take milliseconds, a checkpoint would be written even if Slurm gave the job no time.
SLOW_STEPS = """
import os, time
from torch.optim.optimizer import register_optimizer_step_pre_hook

def wait_if_asked(*_):
    if os.path.exists("slow"):
        time.sleep(10)

register_optimizer_step_pre_hook(wait_if_asked)
"""


@contextmanager
def cluster(folder: Path) -> Iterator[None]:
    """Run munge, the controller and the two nodes over loopback."""
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=HOST, nodes=NODES))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    with ExitStack() as stack:

        def start(*command: str) -> None:
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        log = stack.enter_context((folder / "daemons.log").open("w"))
        output_of("mungekey", "--keyfile", folder / "munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, "munge")
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: output_of("sinfo", "--noheader", "--format=%D %t") == "2 idle\n", "the nodes", 60)
        stack.callback(subprocess.run, ["scancel", "--user=root"])
        yield


def submit(output: str) -> str:
    """Submit the example, with one task on each node and no GPUs. Return the job's number."""
    Path("train.sbatch").write_text(re.sub(r"#SBATCH --gpus.*\n", "", EXAMPLE.read_text()))
    sizes = "--ntasks-per-node=1", "--cpus-per-task=1"
    return output_of(
        "sbatch", "--parsable", f"--output={output}.log", *sizes, "train.sbatch", *training(output)
    ).strip()


def wait_for_state(job: str, state: str) -> None:
    """Return once the job is in this state."""
    wait_until(
        lambda: f"JobState={state} " in output_of("scontrol", "show", "job", job), f"job {job}: {state}"
    )


def interrupt(job: str, *command: str, then: str) -> None:
    """Run a command on the job during a slow step, and wait for the state that follows."""
    Path("slow").touch()
    time.sleep(1)
    output_of(*command, job)
    Path("slow").unlink()
    wait_for_state(job, then)


def check_log(output: str, stops: int) -> None:
    """Check that a run stopped cleanly this many times, and that it always had two processes."""
    log = Path(f"{output}.log").read_text()
    assert "Traceback" not in log, log
    assert set(re.findall(r"on (\d+) × cpu", log)) == {"2"}, log
    stopped = re.findall(r"stopped at step (\d+) of \d+; continue with --resume", log)
    assert len(stopped) == stops, log
    assert re.findall(r"steps (\d+) to", log) == ["0", *stopped], log  # No step was lost.


def check_training() -> None:
    """Compare a run that is cancelled and requeued with an uninterrupted one."""
    wait_for_state(submit("unbroken"), "COMPLETED")
    check_log("unbroken", stops=0)
    passed("a job trains on two nodes")

    Path("slow_steps.py").write_text(SLOW_STEPS)
    os.environ["VMFFL_PLUGINS"] = str(Path("slow_steps.py").absolute())
    job = submit("broken")
    wait_until(lambda: logged_step("broken") >= STEPS // 10, "the first steps")
    interrupt(job, "scancel", then="CANCELLED")

    job = submit("broken")
    # The second command sends the signal that precedes the time limit.
    for interruption in ["scontrol", "requeue"], ["scancel", "--batch", "--signal=USR1"]:
        goal = logged_step("broken") + STEPS // 10
        wait_until(lambda goal=goal: logged_step("broken") >= goal, "more steps")
        interrupt(job, *interruption, then="PENDING")
        output_of("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm would wait for two minutes.
    wait_for_state(job, "COMPLETED")
    check_log("broken", stops=3)
    assert weight_difference("unbroken", "broken") == 0
    passed("after scancel, a requeue and the time limit's signal, the weights equal an uninterrupted run's")


def check_other_launches() -> None:
    """Check which tasks work together, and which run independently."""
    embed = "vmffl embed --model unbroken --aligned crops --output"
    output_of(*embed.split(), "one.npz")
    assert output_of("srun", "-N2", "-n3", *embed.split(), "three.npz") == "400 embeddings in three.npz\n"
    check_same_embeddings("one.npz", "three.npz")
    passed("srun divides the images of embed")

    output_of("srun", "-n2", "bash", "-c", f"{embed} sweep$SLURM_PROCID.npz")
    for task in 0, 1:
        check_same_embeddings("one.npz", f"sweep{task}.npz")
    passed("tasks with different arguments run independently")

    train = ["vmffl", "train", *training("short", "optim.max_steps=2"), "--overwrite"]
    assert "on 1 × cpu" in output_of("salloc", "-n2", *train)
    passed("a command without srun stays one process")
    torchrun = "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3", "-m"
    assert "on 3 × cpu" in output_of("srun", "-n1", *torchrun, *train)
    passed("torchrun runs inside srun")


def main() -> None:
    """Run every check. A failure raises an exception."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    with scratch_folder() as folder, cluster(folder):
        check_training()
        check_other_launches()


if __name__ == "__main__":
    main()
