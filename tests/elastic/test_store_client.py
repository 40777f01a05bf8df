"""A rank sends no heartbeats while it connects to a store, so a dead store must not keep it for long."""

import signal
import threading

import pytest
import torch.distributed as dist

from shardwise.launch import store_client
from shardwise.launch.store_client import StoreClient
from tests.elastic.jobs import start_store
from tests.support import processes

PATIENCE = 600
"""Longer than a test may take, so a client that waits it out fails the test."""


@pytest.fixture
def server():
    process, port = start_store()
    yield process, f"127.0.0.1:{port}"
    processes.kill([process])


@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("clones", [False, True])
def test_a_store_that_dies_just_after_the_probe_is_given_up_at_once(server, monkeypatch, clones):
    process, address = server
    first, probe = StoreClient(address, PATIENCE), store_client.probe

    def probe_and_kill(*arguments):
        probe(*arguments)
        processes.kill([process])

    monkeypatch.setattr(store_client, "probe", probe_and_kill)
    with pytest.raises(dist.DistNetworkError, match="Nothing answers"):
        first.clone() if clones else StoreClient(address, PATIENCE)
    assert process.poll() == -signal.SIGKILL


@pytest.mark.timeout(60, method="thread")
def test_a_store_that_is_slow_to_answer_is_waited_for(server):
    process, address = server

    def freeze_for_a_second():
        process.send_signal(signal.SIGSTOP)
        threading.Timer(1, process.send_signal, [signal.SIGCONT]).start()

    freeze_for_a_second()
    client = StoreClient(address, PATIENCE)
    other = client.clone()
    freeze_for_a_second()
    assert other.add("count", 1) == 1
    threading.Timer(1, client.root.set, ["key", "late"]).start()
    assert other.get("key") == b"late"
