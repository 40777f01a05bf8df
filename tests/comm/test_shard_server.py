"""One rank reads the shards of others that make no call for it."""

import gc
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from shardwise import ShardwiseError
from shardwise.comm import (
    HostGroup,
    NotPublishedError,
    ShardServer,
    abort,
    host_group_of,
    regrouping,
    shard_server,
    world,
)
from tests.comm.started import listeners

LENGTH = 1000


def values(rank, step=0, length=LENGTH):
    return torch.arange(length, dtype=torch.float32) + 0.25 * rank + 10_000 * step


def publish(server, key, read, written=None):
    with server.publishing() as published:
        published[key] = SimpleNamespace(read=read, written=written)


class Owner:
    """A rank's only tensor, which it publishes under the number of its step, and its server."""

    def __init__(self, group=None, before_chunk=lambda start: None, length=LENGTH):
        self.rank, self.before_chunk, self.step = dist.get_rank(), before_chunk, 0
        self.shard = values(self.rank, length=length)
        self.server = ShardServer(group or world())
        publish(self.server, 0, self.source)

    def source(self, start, stop):
        self.before_chunk(start)
        return self.shard[start:stop]

    def is_waited_for(self):
        return self.server._endpoint._waiting

    def withdraw(self):
        with self.server.publishing() as published:
            published.clear()

    def update(self):
        self.withdraw()
        self.shard += 10_000
        self.step += 1
        publish(self.server, self.step, self.source)

    def read(self, rank, step=None, patience=100):
        out = torch.empty_like(self.shard)
        self.server.read(rank, self.step if step is None else step, 0, out, patience=patience)
        return out


def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def read_ranges(dtype):
    length = 2 * shard_server._CHUNK_BYTES // dtype.itemsize + 5
    shards = [(torch.arange(length) % 251 + rank).to(dtype) for rank in range(3)]
    asked = []

    def source(key, start, stop):
        asked.append(stop - start)
        return shards[dist.get_rank()][::key][start:stop]

    server = ShardServer(world())
    for key in (1, 2):
        publish(server, key, partial(source, key))
    dist.barrier()
    if dist.get_rank() == 1:
        for rank in range(3):
            for key, start, count in (1, 0, length), (1, 3, length - 4), (1, length - 1, 1), (1, 7, 0), (2, 1, 9):
                server.read(rank, key, start, out := torch.empty(count, dtype=dtype))
                assert torch.equal(out, shards[rank][::key][start : start + count])
    dist.barrier()
    assert max(asked) * dtype.itemsize == shard_server._CHUNK_BYTES


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8], ids=str)
def test_owners_in_a_barrier_serve_any_range_in_chunks(ranks, dtype):
    ranks.run(3, read_ranges, dtype)


def read_from_a_busy_owner(done):
    owner = Owner()
    if owner.rank == 0:
        assert torch.equal(owner.read(1), values(1))
        done.touch()
    while not done.exists():
        sum(range(100_000))


def test_an_owner_that_is_busy_in_python_serves(ranks, tmp_path):
    ranks.run(2, read_from_a_busy_owner, tmp_path / "done")


def read_from_an_owner_behind(is_mid_update):
    owner = Owner()
    if owner.rank == 0:
        owner.update()
        assert torch.equal(owner.read(1), values(1, step=1))
    else:
        if is_mid_update:
            owner.withdraw()
        until(lambda: owner.is_waited_for())
        owner.update()
    dist.barrier()


@pytest.mark.parametrize("is_mid_update", [False, True])
def test_an_owner_a_step_behind_is_waited_for(ranks, is_mid_update):
    ranks.run(2, read_from_an_owner_behind, is_mid_update)


def read_from_an_owner_ahead():
    owner = Owner()
    if owner.rank == 1:
        owner.update()
    dist.barrier()
    if owner.rank == 0:
        with pytest.raises(NotPublishedError, match="shard of rank 1: it does not have that tensor"):
            owner.read(1, patience=0.05)
    dist.barrier()


def test_the_wait_for_a_key_ends(ranks):
    ranks.run(2, read_from_an_owner_ahead)


def update_during_a_read():
    reading, updating, length = threading.Event(), threading.Event(), shard_server._CHUNK_BYTES // 4

    def hold_until_the_update_begins(start):
        reading.set()
        assert updating.wait(60)
        time.sleep(0.05)

    owner = Owner(before_chunk=hold_until_the_update_begins, length=length)
    dist.barrier()
    if owner.rank == 0:
        assert torch.equal(owner.read(1), values(1, length=length))
    else:
        assert reading.wait(60)
        updating.set()
        owner.update()
    dist.barrier()


def test_an_update_waits_for_the_chunk_that_is_being_copied(ranks):
    ranks.run(2, update_during_a_read)


def update_beside_a_reader_that_stalls():
    reading = threading.Event()
    group = host_group_of([0, 1])
    owner = Owner(group, lambda start: reading.set(), length=16 << 20)
    if owner.rank == 0:
        address, port, token, *_ = owner.server._endpoint.peers[1]
        request = json.dumps(["read", 60, 0, 0, len(owner.shard), "torch.float32"]).encode()
        dist.barrier()
        with socket.create_connection((address, port)) as stalled:
            stalled.sendall(bytes.fromhex(token) + len(request).to_bytes(2) + request)
            dist.barrier()
    else:
        dist.barrier()
        assert reading.wait(60)
        owner.update()
        dist.barrier()


def test_a_reader_that_stalls_does_not_hold_an_update_up(ranks):
    ranks.run(2, update_beside_a_reader_that_stalls)


def ask_for_what_is_not_there():
    owner = Owner()
    read = owner.server.read
    publish(owner.server, 5, lambda start, stop: {}[5])
    dist.barrier()
    if owner.rank == 0:
        with pytest.raises(ShardwiseError, match="rank 1: KeyError: 5"):
            read(1, 5, 0, torch.empty(1))
        with pytest.raises(ShardwiseError, match=r"rank 1: it has 1 elements .* not 2"):
            read(1, 0, LENGTH - 1, torch.empty(2))
        read(1, 0, 0, cast := torch.empty(2, dtype=torch.float64))
        assert cast.tolist() == [0.25, 1.25]
        for rank, start, out in (2, 0, torch.empty(1)), (1, -2, torch.empty(1)), (1, 0, torch.empty(4)[::2]):
            with pytest.raises(ValueError, match="A read needs"):
                read(rank, 0, start, out)
        assert torch.equal(owner.read(1), values(1))
    dist.barrier()
    owner.update()


def test_a_bad_request_is_an_error_and_the_server_goes_on(ranks):
    ranks.run(2, ask_for_what_is_not_there)


def read_without_the_token():
    asked = []
    owner = Owner(before_chunk=asked.append)
    if owner.rank == 0:
        peers = owner.server._endpoint.peers
        right, peers[1] = peers[1], peers[1]._replace(token=bytes(16).hex())
        with pytest.raises(ShardwiseError, match="rank 1"):
            owner.read(1)
        peers[1] = right
    dist.barrier()
    assert not asked
    dist.barrier()
    with socket.create_connection(
        tuple(owner.server._endpoint.peers[1][:2])
    ):  # One that says nothing holds up no other.
        assert torch.equal(owner.read(1), values(1))
    dist.barrier()


def test_a_wrong_token_gets_nothing(ranks):
    ranks.run(2, read_without_the_token)


def read_from_the_dead(mid_read, children):
    def die(start=1):
        if start:
            if not (child := os.fork()):  # As a data loader's worker, it outlives its rank.
                time.sleep(120)
                os._exit(0)
            children.write_text(str(child))
            os.kill(os.getpid(), signal.SIGKILL)

    owner = Owner(before_chunk=die, length=shard_server._CHUNK_BYTES // 2)
    pids = world().exchange(os.getpid())
    if owner.rank == 1:
        time.sleep(60) if mid_read else die()
    if not mid_read:
        until(lambda: psutil.Process(pids[1]).status() == psutil.STATUS_ZOMBIE)
    try:
        with pytest.raises(ShardwiseError, match="rank 1, which has died"):
            owner.read(1)
    finally:
        os.kill(int(children.read_text()), signal.SIGKILL)


@pytest.mark.parametrize("mid_read", [False, True])
def test_a_killed_owner_is_named_though_its_child_lives(ranks, tmp_path, mid_read):
    ranks.run(2, read_from_the_dead, mid_read, tmp_path / "children", dying=[1])


def read_in_a_subgroup():
    if dist.get_rank() > 0:
        owner = Owner(host_group_of([1, 2]))
        assert torch.equal(owner.read(1), values(2))
        with pytest.raises(ShardwiseError, match="shard of rank 2: it does not have"):
            owner.server.read(1, 5, 0, torch.empty(1))
    dist.barrier()


def test_errors_name_ranks_as_the_job_does(ranks):
    ranks.run(3, read_in_a_subgroup)


def leave_during_a_read(folder):
    owner = Owner()
    if owner.rank == 1:
        until(lambda: owner.is_waited_for())
        (folder / "asked").touch()
        until((folder / "done").exists)
        regrouping.destroy_groups()
        return
    with ThreadPoolExecutor(1) as executor:
        reading = executor.submit(owner.read, 1, step=1)
        until((folder / "asked").exists)
        regrouping.destroy_groups()
        for read in reading.result, lambda: owner.read(1):
            with pytest.raises(ShardwiseError, match="has left their group"):
                read()
    (folder / "done").touch()


def test_destroying_the_groups_fails_reads(ranks, tmp_path):
    ranks.run(2, leave_during_a_read, tmp_path)


def footprint():
    return threading.active_count(), psutil.Process().num_fds()


def start_and_close():
    group = world()
    before, listening, keys = footprint(), listeners(), group.store.num_keys()
    group.barrier()
    server = Owner().server
    assert [each.laddr.ip for each in listeners() if each not in listening] == ["127.0.0.1"]
    assert footprint() == (before[0] + 1, before[1] + 4)  # The listener, and the loop's selector and socket pair.
    assert group.store.num_keys() == keys
    server._endpoint.close()
    server._endpoint.close()
    assert footprint() == before


def test_a_server_takes_a_thread_and_a_port_on_loopback_and_gives_them_back(ranks):
    ranks.run(3, start_and_close)


def remake_groups(folder):
    def count():
        gc.collect()
        return sum(each.name == "shardwise-server" for each in threading.enumerate()), len(listeners())

    rank, most = dist.get_rank(), 0
    for index in range(4):
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/{index}", 2), rank=rank, world_size=2)
        Owner()
        most = most or count()[1]
        dist.barrier()
    until(lambda: count()[0] == 1 and count()[1] <= most)


def test_servers_do_not_pile_up_as_the_process_group_is_made_anew(ranks, tmp_path):
    ranks.run(2, remake_groups, tmp_path)


def call_when_all():
    owner, called = Owner(), []

    def ask(key):
        owner.server.when_all(key, lambda: called.append((key, threading.current_thread().name)))

    for key in (0, 1) if owner.rank != 3 else [1]:
        ask(key)
    until(lambda: called)
    assert called == [(1, "shardwise-server")]
    dist.barrier()
    if owner.rank == 3:
        ask(0)
    until(lambda: len(called) == 2)
    dist.barrier()


def test_when_all_calls_back_once_every_rank_has_given_the_key(ranks):
    ranks.run(4, call_when_all)


def abort_a_read():
    owner = Owner()
    if owner.rank == 0:
        with ThreadPoolExecutor(1) as executor:
            reading = executor.submit(owner.read, 1, step=1, patience=1000)
            dist.barrier()
            with abort.recovering(60):
                abort.abort_all()
                with pytest.raises(ShardwiseError, match="rank 1"):
                    reading.result(60)
    else:
        until(owner.is_waited_for)
        with suppress(RuntimeError):
            dist.barrier()


def test_an_abort_ends_a_read(ranks):
    ranks.run(2, abort_a_read)


def read_alone():
    before = footprint()
    Owner(HostGroup.alone()).update()
    assert footprint() == before


def test_a_world_of_one_opens_nothing(ranks):
    ranks.run(1, read_alone)
