"""A rank that ends well serves its shards until the others end. No job hangs for that."""

import atexit
import multiprocessing
import operator
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise.comm import abort, connection, lingering, regrouping, shutdown, startup, world
from shardwise.comm.shutdown import Ending
from tests.cli.commands import SHARDWISE, Command
from tests.comm.started import by_hand, listeners
from tests.comm.test_shard_server import Owner, until, values
from tests.elastic.test_launchers import ROOT
from tests.elastic.test_network import cluster  # noqa: F401
from tests.engine.test_alone import Run, coordinator_of
from tests.support import processes
from tests.support.forkserver import PRELOAD

DEADLINE = 60
"""Far below the ranks' timeout, so a rank that lingers in vain misses it."""

_kept = []


def _main(function, *arguments):
    sw.init()
    function(Owner(), *arguments)


@contextmanager
def job(size, function, *arguments, main=_main, preload=PRELOAD):
    """Ranks with no launcher, so rank 0 hosts the store and nothing kills a rank that lingers."""
    shared = by_hand(WORLD_SIZE=size)[0]
    started = [
        processes.start(main, function, *arguments, variables=shared | {"RANK": rank}, preload=preload)
        for rank in range(size)
    ]
    try:
        yield started
    finally:
        processes.kill(started)


def statuses(started):
    return [process.wait(DEADLINE) for process in started]


def await_exit_of(owner, rank):
    """An owner refuses a step that it has not reached only once it lingers."""
    with pytest.raises(sw.ShardwiseError, match=f"rank {rank}: it has ended without that tensor"):
        owner.read(rank, step=1)


def read_after_the_others_end(owner, reader, ending):
    size = dist.get_world_size()
    if ending == "destroy":
        dist.destroy_process_group()
    if owner.rank == reader:
        others = [rank for rank in range(size) if rank != reader]
        for rank in others:
            await_exit_of(owner, rank)
        time.sleep(1.5)  # Past the moment at which they close their gloo connections.
        for rank in others:
            assert torch.equal(owner.read(rank), values(rank))
    elif ending == "sys.exit":
        sys.exit(0)
    elif ending == "Ctrl-C":
        raise KeyboardInterrupt


def test_a_rank_that_is_stopped_serves_one_that_saves():
    with job(2, read_after_the_others_end, 0, "Ctrl-C") as started:
        assert statuses(started) == [0, -signal.SIGINT]


@pytest.mark.parametrize(("size", "reader", "ending"), [(5, 0, "return"), (3, 2, "destroy"), (2, 1, "sys.exit")])
def test_ranks_that_have_ended_serve_the_last(size, reader, ending):
    with job(size, read_after_the_others_end, reader, ending) as started:
        assert statuses(started) == [0] * size


def test_a_fresh_interpreter_lingers_and_ends_quietly(capfd):
    with job(2, read_after_the_others_end, 1, "destroy", preload=None) as started:
        assert statuses(started) == [0, 0]
    assert not capfd.readouterr().err


def in_a_process(function, method, *arguments):
    process = multiprocessing.get_context(method).Process(target=_main, args=(function, *arguments))
    process.start()
    process.join()
    sys.exit(process.exitcode)


def test_ranks_that_multiprocessing_forked_linger():
    with job(2, read_after_the_others_end, "fork", 0, "return", main=in_a_process) as started:
        assert statuses(started) == [0, 0]


def fail():
    raise ZeroDivisionError


ENDINGS = {
    "exception": (fail, 1),
    "status": (lambda: sys.exit(3), 3),
    "raise": (lambda: exec("raise SystemExit(3)"), 3),
    "exit": (lambda: exit(3), 3),
    "SIGINT": (lambda: signal.raise_signal(signal.SIGINT), -signal.SIGINT),
    "SIGTERM": (lambda: signal.raise_signal(signal.SIGTERM), -signal.SIGTERM),
    "retired": (regrouping.destroy_groups, 0),
    "aborted": (abort.abort_all, 0),
}


def end_beside_a_busy_rank(owner, ending):
    if owner.rank == 0:
        time.sleep(2 * DEADLINE)
    lingering._STOPPED_SECONDS = 0.1
    ENDINGS[ending][0]()


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_rank_that_fails_or_leaves_does_not_linger(ending):
    with job(2, end_beside_a_busy_rank, ending) as (busy, ending_rank):
        assert ending_rank.wait(DEADLINE) == ENDINGS[ending][1]
        assert busy.poll() is None


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("raise SystemExit(1)", Ending.FAILURE),
        ("raise SystemExit", Ending.SUCCESS),
        ("exit(1)", Ending.FAILURE),
        ("quit(0)", Ending.SUCCESS),
        ("sys.exit('No such file')", Ending.FAILURE),
        ("sys.exit()", Ending.SUCCESS),
        ("exit(2)  # from sys", Ending.FAILURE),
        ("1 / 0", Ending.FAILURE),
        ("try: sys.exit(1)\nexcept SystemExit: pass", Ending.SUCCESS),
        ("raise KeyboardInterrupt", Ending.STOPPED),
        ("sys.exit(143)", Ending.STOPPED),
    ],
)
def test_a_real_interpreter_shows_how_it_ends(ending, expected):
    start = f"import sys; sys.path.append({str(Path(shutdown.__file__).parent)!r})" + "; from sys import exit" * (
        "from" in ending
    )
    program = f"{start}\nimport shutdown; shutdown.at_shutdown(print)\n{ending}"
    ended = subprocess.run([sys.executable, "-I", "-c", program], capture_output=True, text=True)
    assert ended.stdout == f"{expected}\n"


def fail_once_the_other_lingers(owner):
    if owner.rank == 1:
        fail()
    with pytest.raises(sw.ShardwiseError, match="rank 1, which has died"):
        owner.read(1, step=1)


def test_a_forked_rank_that_fails_does_not_linger():
    with job(2, fail_once_the_other_lingers, "fork", main=in_a_process) as started:
        assert statuses(started) == [0, 1]


def outlive(owner, dead, reader):
    dist.barrier()
    if owner.rank in dead:
        time.sleep(0.3)
        signal.raise_signal(signal.SIGKILL)
    if owner.rank == reader:
        for rank in dead:
            with pytest.raises(sw.ShardwiseError, match=f"rank {rank}, which has died"):
                owner.read(rank, step=1)
        time.sleep(1.5)
        for rank in set(range(dist.get_world_size())) - dead:
            assert torch.equal(owner.read(rank), values(rank))


def test_deaths_neither_end_the_lingering_nor_prolong_it():
    """Rank 2 would hear of the reader through rank 4, and rank 0 hosts the store."""
    with job(6, outlive, {0, 4}, 5) as started:
        assert statuses(started) == [-signal.SIGKILL, 0, 0, 0, -signal.SIGKILL, 0]


def outlast_the_timeout(owner):
    world().timeout = 3
    dist.barrier()
    if owner.rank == 0:
        time.sleep(4.5)
        world().timeout = DEADLINE
        assert torch.equal(owner.read(1), values(1))


@pytest.mark.slow
def test_lingering_outlasts_the_timeout():
    with job(2, outlast_the_timeout) as started:
        assert statuses(started) == [0, 0]


def start_rank_1(function):
    def child():
        os.environ["RANK"] = "1"
        _main(function)

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    _main(function)
    process.join()
    sys.exit(process.exitcode)


def test_a_rank_that_has_started_another_can_wait_for_it():
    variables = by_hand(WORLD_SIZE=2)[0] | {"RANK": 0}
    parent = processes.start(start_rank_1, id, variables=variables)
    try:
        assert parent.wait(DEADLINE) == 0
    finally:
        processes.kill([parent])


def evaluate_after_the_others_end(destroys):
    sw.init()
    run = Run()
    run.step()
    if destroys:
        dist.destroy_process_group()
    if run.rank < 2:
        run.evaluate()
        with pytest.raises(sw.ShardwiseError, match=r"Rank \d has come to the end of its program.* forward") as caught:
            run.step()
        assert f"rank {run.rank} waits" in str(caught.value)
        coordinator_of(run.model)._evaluations.host_copies.clear()
        run.evaluate()


@pytest.mark.parametrize("destroys", [False, True])
def test_ranks_can_evaluate_after_another_has_ended_but_not_train(destroys):
    with job(3, evaluate_after_the_others_end, destroys, main=operator.call) as started:
        assert statuses(started) == [0] * 3


def freeze(owner):
    dist.barrier()
    world().timeout = 1.5
    if owner.rank == 0:
        signal.raise_signal(signal.SIGSTOP)


def test_no_rank_lingers_for_a_frozen_one():
    with job(2, freeze) as (frozen, lingering):
        assert lingering.wait(DEADLINE) == 0
        assert frozen.poll() is None


def wait_for_a_rank_that_has_ended(owner, where):
    subgroup = dist.new_group()
    barrier = {"world": dist.barrier, "subgroup": lambda: dist.barrier(subgroup), "host group": world().barrier}[where]
    _kept.append(subgroup)  # As a script's global variable would keep it.
    if owner.rank == 0:
        with pytest.raises(RuntimeError):
            barrier()
        assert torch.equal(owner.read(1), values(1))


@pytest.mark.parametrize("where", ["world", "subgroup", "host group"])
def test_a_collective_that_waits_for_a_lingering_rank_fails(where):
    with job(2, wait_for_a_rank_that_has_ended, where) as started:
        assert statuses(started) == [0, 0]


def with_an_earlier_exit_handler(function, folder):
    sw.init()
    atexit.register(lambda: (dist.barrier(), (folder / str(dist.get_rank())).touch()))
    function(Owner())


def end_late(owner):
    time.sleep(1.5 * owner.rank)


def test_exit_handlers_can_still_use_collectives(tmp_path):
    with job(2, end_late, tmp_path, main=with_an_earlier_exit_handler) as started:
        assert statuses(started) == [0, 0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


def fork_children(owner):
    if owner.rank == 1:
        assert len(list(DataLoader(range(4), num_workers=1))) == 4
        if not (child := os.fork()):
            with pytest.raises(sw.ShardwiseError, match="a fork of a rank"):
                owner.read(0)
            atexit.unregister(startup._destroy_default_group)  # Gloo's threads are not in the child to be joined.
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
    dist.barrier()
    read_after_the_others_end(owner, 0, "return")


def test_a_child_neither_lingers_nor_ends_its_parents_server():
    with job(2, fork_children) as started:
        assert statuses(started) == [0, 0]


def launched(case, folder):
    sw.init()
    connection._KEEPALIVE.update(TCP_KEEPIDLE=1, TCP_KEEPCNT=1)
    world()
    before, owner = listeners(), Owner()
    if case == "status":
        if owner.rank == 1:
            raise SystemExit(3)
        time.sleep(2 * DEADLINE)
    elif case == "read":
        print("listens on", *(each.laddr.ip for each in listeners() if each not in before))
        read_after_the_others_end(owner, 1, "return")
    elif owner.rank == 1:
        until(owner.is_waited_for)
        Path(folder, "asked").touch()
        time.sleep(2 * DEADLINE)
    else:
        with pytest.raises(sw.ShardwiseError, match="shard of rank 1"):
            owner.read(1, step=1)
        Path(folder, "told").touch()


def test_under_the_launcher_no_failure_lingers(tmp_path):
    with Command(*SHARDWISE, "run", "--nproc=2", "-m", __name__, "status", tmp_path, cwd=ROOT) as command:
        assert command.finish(DEADLINE).code == 1 and "exit code 3" in command.stderr


def test_ranks_on_two_hosts_listen_where_gloo_does(cluster, tmp_path):  # noqa: F811
    for number, command in enumerate(cluster.launch(["-m", __name__, "read", tmp_path], (1, 1)), 1):
        assert command.finish(DEADLINE).code == 0, command.stderr
        assert f"listens on 10.77.0.{number}\n" in command.stdout


def test_an_owner_whose_host_is_lost_is_named(cluster, tmp_path):  # noqa: F811
    _, second = cluster.launch(["-m", __name__, "cut", tmp_path], (1, 1))
    second.wait_until((tmp_path / "asked").exists)
    cluster.unplug(1)
    until((tmp_path / "told").exists)


if __name__ == "__main__":
    launched(*sys.argv[1:])
