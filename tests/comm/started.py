"""Real processes that are given a launcher's variables, and make their own process group."""

import os
import socket
import time
import traceback

import psutil
import torch
import torch.distributed as dist

import shardwise as sw
from tests.support import processes

DEADLINE = 120


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def srun(rank, size=2, **changes):
    """What srun gives a task of a step on one node. The node's name is never looked up."""
    step = {"JOB_ID": os.getpid(), "STEP_ID": 0, "STEP_NUM_TASKS": size, "STEP_TASKS_PER_NODE": size, "NTASKS": size}
    task = {"STEP_NODELIST": "localhost", "PROCID": rank, "LOCALID": rank, "NODEID": 0}
    return {f"SLURM_{name}": value for name, value in (step | task).items()} | changes


def mpirun(rank, size=2, **changes):
    own = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank, "LOCAL_SIZE": size}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in own.items()} | changes


def by_hand(address="127.0.0.1", **changes):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": address, "MASTER_PORT": free_port()}
    return [job | {"RANK": rank} | changes for rank in range(2)]


def listeners(process=None):
    found = (process or psutil.Process()).net_connections("tcp")
    return [each for each in found if each.status == psutil.CONN_LISTEN]


def train(shard=True):
    """The weights after two steps on this rank's share of eight samples, and the addresses that it listens on."""
    torch.manual_seed(0)
    model, samples = torch.nn.Linear(4, 3), torch.arange(32.0).view(8, 4).sin()
    if shard:
        sw.shard(model)
        samples = samples[dist.get_rank() :: dist.get_world_size()]
        assert len(samples) == 4
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(samples).square().mean().backward()
        optimizer.step()
    weights = sw.full_state_dict(model) if shard else model.state_dict()
    return dict(weights), {each.laddr.ip for each in listeners()}


def _main(function, arguments, path):
    torch.set_num_threads(1)
    try:
        outcome = function(*arguments)
    except sw.ShardwiseError as error:
        outcome = str(error)
    except Exception:
        outcome = traceback.format_exc()
    torch.save(outcome, path.with_suffix(".draft"))
    path.with_suffix(".draft").rename(path)
    time.sleep(DEADLINE)  # Rank 0's store has to outlive the others' use of it.


def start(folder, environments, function, *arguments):
    """What each process returns, or its error as text."""
    paths = [folder / f"outcome-{number}" for number in range(len(environments))]
    started = [
        processes.start(_main, function, arguments, path, variables=variables)
        for variables, path in zip(environments, paths, strict=True)
    ]
    deadline = time.monotonic() + DEADLINE
    try:
        while not all(path.exists() for path in paths):
            assert time.monotonic() < deadline and all(process.poll() is None for process in started)
            time.sleep(0.01)
    finally:
        processes.kill(started)
    return [torch.load(path) for path in paths]


def assert_as_one_process(outcomes, expected, address="127.0.0.1"):
    for outcome in outcomes:
        assert not isinstance(outcome, str), outcome
        torch.testing.assert_close(outcome[0], expected)
        assert outcome[1] <= {"127.0.0.1", address}
