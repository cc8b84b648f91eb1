"""Commands under `torchrun`, and under Slurm's variables. scripts/checks/check_slurm.py uses a real Slurm."""

import json
import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import pretend_cuda, read_json, tiny_run, write, write_people

from vmffl import FaceModel
from vmffl.devices import launchers, processes
from vmffl.devices.launchers import first_host, torchrun_variables
from vmffl.devices.processes import Team, cores_for_each_process, local_device
from vmffl.embeddings import Embeddings
from vmffl.errors import ProcessLost, RunStopped

RUNNER = Path(__file__).with_name("launched_commands.py")
BATCH_SCRIPT = {
    "SLURM_JOB_ID": str(os.getpid()),
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
}


def task(rank, tasks=2):
    return BATCH_SCRIPT | {
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_TASKS_PER_NODE": f"{tasks}(x1)",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURM_PROCID": str(rank),
        "SLURM_LOCALID": str(rank),
    }


def launch(launcher, commands):
    """Run the commands one after another on two processes. Return their exit codes and what they printed."""
    listing = write("commands.jsonl", [json.dumps(list(map(str, command))) for command in commands])
    if launcher == "srun":
        starts = [([], task(rank)) for rank in (0, 1)]
    else:  # Its variables win over Slurm's.
        options = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
        starts = [(options.split(), task(3, tasks=5))]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    with Path("job.log").open("a") as log:
        started = [
            subprocess.Popen(
                [sys.executable, *options, RUNNER, listing],
                env=os.environ | loopback | variables,
                stdout=log,
                stderr=log,
            )
            for options, variables in starts
        ]
    return [process.wait(240) for process in started], Path("job.log").read_text()


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Enough crops for three blocks."""
    return write_people(tmp_path_factory.mktemp("images"), people=30, each=10)


def test_the_tasks_of_srun_give_the_results_of_one_process(cli, trained, images, crops):
    def commands(name):
        return [
            ["embed", "--model", trained, "--aligned", images, "--output", f"{name}.npz"],
            ["align", "--aligned", images, f"{name}-crops"],
            ["eval", "folder", "--model", trained, "--aligned", "--root", images, "--json", f"{name}.json"],
        ]

    training = tiny_run(crops, "optim.max_steps=2", "output=run")
    write_people("broken", people=14, each=10)
    # This image is in the second process's share.
    Path("broken/p9/9.png").write_bytes(Path("broken/p9/9.png").read_bytes()[:100])
    failing = ["eval", "folder", "--model", trained, "--aligned", "--root", "broken"]
    codes, printed = launch("srun", [*commands("two"), training, failing])
    for command in commands("one"):
        cli(*command)

    assert printed.count("300 embeddings in two.npz") == printed.count("300 already_aligned") == 1, printed
    one, two = Embeddings.load("one.npz"), Embeddings.load("two.npz")
    assert two.names == one.names
    np.testing.assert_allclose(two.embeddings, one.embeddings, atol=1e-5)
    for path in Path("one-crops").glob("**/*.*"):
        assert Path("two-crops", path.relative_to("one-crops")).read_bytes() == path.read_bytes()
    assert read_json("two.json")["auc"] == pytest.approx(read_json("one.json")["auc"], abs=1e-6)
    assert all(any(Path(f"cache-{rank}/embeddings").iterdir()) for rank in (0, 1))
    assert printed.count("on 2 × cpu") == printed.count("model:  ") == 1

    assert codes == [2, 1]
    assert cli(*failing, code=2).err.splitlines()[-1] in printed
    assert "Traceback" not in printed


def test_torchruns_processes_work_together_unless_their_commands_differ(trained, images):
    embed = ["embed", "--model", trained, "--aligned", images, "--output"]
    codes, printed = launch("torchrun", [[*embed, "own-{rank}.npz"], [*embed, "shared.npz"]])
    assert codes == [0], printed
    assert printed.count("were given different commands") == 1
    for name in "own-0.npz", "own-1.npz", "shared.npz":
        assert printed.count(f"300 embeddings in {name}") == 1


@pytest.mark.parametrize(
    "variables",
    [
        BATCH_SCRIPT,
        task(0, tasks=1),
        task(0) | {"SLURM_PTY_PORT": "1"},
        task(1) | {"VMFFL_DISTRIBUTED": "Off"},
    ],
    ids=["a batch script", "one task", "an interactive shell", "switched off"],
)
def test_a_lone_command_waits_for_nobody(cli, crops, monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(os.environ) | variables)
    monkeypatch.setattr(launchers, "_meet", pytest.fail)
    assert "on 1 × cpu" in cli(*tiny_run(crops, "optim.max_steps=1", "output=run")).err
    assert "RANK" not in os.environ


def test_a_task_whose_peers_never_come_works_alone(cli, trained, crops, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ) | task(0))
    monkeypatch.setattr(launchers, "_PATIENCE", timedelta(seconds=0.1))
    result = cli("embed", "--model", trained, "--aligned", crops, "--output", "faces.npz")
    assert "42 embeddings" in result.out
    assert "set VMFFL_DISTRIBUTED=0" in result.err


def test_the_first_process_reports_that_another_ran_out_of_memory(monkeypatch):
    def work(block):
        raise RunStopped("too little free memory")

    sent = []
    monkeypatch.setattr(processes, "_send", lambda value, rank: sent.append(value))
    monkeypatch.setattr(processes, "_receive", lambda rank: None if sent else "a block")
    Team(rank=1, size=2).serve(work)
    monkeypatch.setattr(processes, "_receive", lambda rank: sent[0])
    with pytest.raises(RunStopped, match="too little free memory"):
        list(Team(rank=0, size=2).map(str, ["its own block", "a block"]))


def test_a_lost_connection_is_reported_with_the_advice():
    with pytest.raises(ProcessLost, match="; try again"), Team().joined("gloo", timedelta(0), "try again"):
        raise RuntimeError("Connection closed by peer")


def test_a_port_that_is_taken_is_not_reported_as_a_lost_process(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(server.getsockname()[1]))
        joined = Team(rank=0, size=2).joined("gloo", timedelta(seconds=1), "try again")
        with pytest.raises(RuntimeError, match="address already in use"), joined:
            pass


def test_a_library_call_never_divides_its_work(trained, crops, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(FaceModel.load(trained, "cpu").embed(crops, aligned=True)) == 42


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("alpha", "alpha"),
        ("alpha,beta[1-2]", "alpha"),
        ("gpu[07-09,12],cpu1", "gpu07"),
        ("gpu-a100-[003,005]", "gpu-a100-003"),
        ("rack[1-2]node[08-11].example", "rack1node08.example"),
    ],
)
def test_the_first_host_of_a_slurm_list(hosts, first):
    assert first_host(hosts) == first


def test_slurms_variables_become_torchruns():
    variables = task(9, tasks=20) | {"SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}
    chosen = {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}
    expected = {"RANK": "9", "WORLD_SIZE": "20", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "8"}
    assert torchrun_variables(variables | chosen) == expected | chosen
    ports = {torchrun_variables(variables | {"SLURM_STEP_ID": step})["MASTER_PORT"] for step in "012"}
    assert len(ports) > 1


@pytest.mark.parametrize(("gpus", "name", "index"), [(8, "auto", 3), (1, "cuda", 0), (8, "cuda:5", 5)])
def test_each_process_takes_its_own_gpu(monkeypatch, gpus, name, index):
    monkeypatch.setenv("LOCAL_RANK", "3")
    pretend_cuda(monkeypatch, gpus)
    assert local_device(name) == torch.device("cuda", index)


@pytest.mark.parametrize(("allowed", "expected"), [(128, 6), (4, 4)])
def test_a_process_gets_its_share_of_the_jobs_cores(monkeypatch, allowed, expected):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "48")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    assert cores_for_each_process() == expected
