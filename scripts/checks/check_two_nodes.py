"""Run vmffl under two `torchrun` agents, each in its own network namespace and with its own cache.

It needs root and iproute2, and takes a few minutes. With --loopback it needs neither, and the two agents
share this machine's network.
"""

import argparse
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Node:
    """How to run a command on one node, and where the other reaches it."""

    prefix: list[str]
    address: str
    interface: str


@contextmanager
def namespaces() -> Iterator[list[Node]]:
    """Yield two nodes that are joined by a virtual cable, and to nothing else."""
    names = [f"vmffl-{os.getpid()}-{number}" for number in (1, 2)]
    with ExitStack() as stack:
        for name in names:
            output_of("ip", "netns", "add", name)
            stack.callback(output_of, "ip", "netns", "delete", name)
        output_of(*f"ip -n {names[0]} link add cable type veth peer name cable netns {names[1]}".split())
        nodes = []
        for name, address in zip(names, ["10.0.0.1", "10.0.0.2"], strict=True):
            for setting in f"address add {address}/24 dev cable", "link set cable up", "link set lo up":
                output_of("ip", "-n", name, *setting.split())
            nodes.append(Node(["ip", "netns", "exec", name], address, "cable"))
        yield nodes


def launch(nodes: list[Node], name: str, *arguments: str) -> list[subprocess.Popen]:
    """Start an agent with one process on each node. Node i writes what it prints to NAME-i.log."""
    agents = []
    for rank, node in enumerate(nodes):
        torchrun = (
            f"torchrun --nnodes=2 --node-rank={rank} --master-addr={nodes[0].address} --master-port=29531"
        )
        own = {"VMFFL_CACHE": str(Path(f"cache-{rank}").absolute()), "GLOO_SOCKET_IFNAME": node.interface}
        with Path(f"{name}-{rank}.log").open("w") as log:
            command = [*node.prefix, *torchrun.split(), "-m", "vmffl", *arguments]
            agents.append(subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=log))
    return agents


def finish(nodes: list[Node], name: str, *arguments: str) -> str:
    """Run a command on both nodes to its end, and return what the first printed."""
    codes = [agent.wait(300) for agent in launch(nodes, name, *arguments)]
    logs = [Path(f"{name}-{rank}.log").read_text() for rank in (0, 1)]
    assert codes == [0, 0], logs
    return logs[0]


def kill_family(process: int) -> None:
    """Kill a process and its descendants, as a power cut would."""
    with suppress(OSError):
        lists = [path.read_text() for path in Path(f"/proc/{process}/task").glob("*/children")]
        os.kill(process, signal.SIGKILL)
        for child in " ".join(lists).split():
            kill_family(int(child))


def check_training(nodes: list[Node]) -> None:
    """Train with sharded classes, lose a node, and resume."""
    assert "on 2 × cpu" in finish(nodes, "unbroken", "train", *training("unbroken"))
    assert all(any(Path(f"cache-{rank}/crops").iterdir()) for rank in (0, 1))
    passed("two nodes train with sharded classes and their own caches")

    train = "train", "--resume", *training("broken")
    first, second = launch(nodes, "signalled", *train)
    wait_until(lambda: logged_step("broken") >= STEPS // 10, "the first steps")
    second.terminate()
    assert first.wait(30) and second.wait(30)
    assert "stopped at step" in Path("signalled-0.log").read_text()
    passed("SIGTERM on the second node alone makes the first write a checkpoint")

    first, second = launch(nodes, "killed", *train)
    wait_until(lambda: logged_step("broken") >= STEPS // 3, "more steps")
    kill_family(second.pid)
    assert first.wait(60) and second.wait(60)
    assert "another process of this job has ended" in Path("killed-0.log").read_text()
    passed("when a node dies, the other stops and says how to resume")

    finish(nodes, "resumed", *train, "optim.max_steps=" + str(STEPS - 5))
    assert "on 1 × cpu" in output_of("vmffl", *train)
    difference = weight_difference("unbroken", "broken")
    assert difference < 1e-4, difference
    passed(
        f"after resuming on two nodes and then on one, the weights are within {difference:.0e} "
        "of an uninterrupted run's"
    )


def check_inference(nodes: list[Node]) -> None:
    """Compare `embed` and `eval` on two nodes with the same commands on one process."""
    embed = "embed", "--model", "unbroken", "--aligned", "crops", "--output"
    output_of("vmffl", *embed, "one.npz")
    finish(nodes, "embed", *embed, "two.npz")
    check_same_embeddings("one.npz", "two.npz")
    evaluate = "eval", "folder", "--model", "unbroken", "--aligned", "--root", "crops", "--json"
    output_of("vmffl", *evaluate, "one.json")
    finish(nodes, "eval", *evaluate, "two.json")
    assert Path("one.json").read_text() == Path("two.json").read_text()
    assert all(any(Path(f"cache-{rank}/embeddings").iterdir()) for rank in (0, 1))
    passed("embed and eval give the results of one process")


def main() -> None:
    """Run every check. A failure raises an exception."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loopback", action="store_true", help="use no network namespaces")
    is_loopback = parser.parse_args().loopback
    with scratch_folder(), ExitStack() as stack:
        nodes = [Node([], "127.0.0.1", "lo")] * 2 if is_loopback else stack.enter_context(namespaces())
        check_training(nodes)
        check_inference(nodes)


if __name__ == "__main__":
    main()
