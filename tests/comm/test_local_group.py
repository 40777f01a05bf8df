"""Groups on one host compare numbers over Unix sockets, whose waits end as gloo's do."""

import os
import signal
import socket
import tempfile
import time
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest

from shardwise import ShardwiseError
from shardwise.comm import world
from shardwise.comm.local_group import LocalGroup


def _connected(host_group, members=None):
    return LocalGroup.of(host_group, members or range(host_group.size), tag=0)


def _maxima(folder):
    rank = world().rank
    with mock.patch.object(tempfile, "tempdir", folder):
        groups = [_connected(world()), _connected(world(), range(rank % 2, 4, 2))]
    return [group.maximum(np.array([rank, -rank]), "for a test").tolist() for group in groups * 2]


def test_overlapping_groups_each_get_their_maximum_and_leave_no_file(ranks):
    with tempfile.TemporaryDirectory() as folder:
        even, odd = [[3, 0], [2, 0]] * 2, [[3, 0], [3, -1]] * 2
        assert ranks.run(4, _maxima, folder) == [even, odd, even, odd]
        assert not os.listdir(folder)


def _with_one_rank_apart(call):
    with mock.patch.object(socket.socket, call, side_effect=FileNotFoundError) if world().rank else nullcontext():
        return _connected(world())


def _in_a_deep_folder(folder):
    with mock.patch.object(tempfile, "tempdir", folder):
        return _connected(world())


def test_all_ranks_do_without_if_one_cannot_connect(ranks, tmp_path):
    (deep := tmp_path / ("x" * 100)).mkdir()
    assert ranks.run(2, _in_a_deep_folder, str(deep)) == [None, None]
    for call in ("bind", "connect"):
        assert ranks.run(2, _with_one_rank_apart, call) == [None, None]


def _left_alone(how):
    host_group = world().fork("impatient")
    group, began = _connected(host_group), time.monotonic()
    host_group.timeout = 0.5 if how == "is late" else 600
    if host_group.rank == 0:
        with pytest.raises(ShardwiseError, match=r"Rank 1 never arrived.* for a test"):
            group.maximum(np.zeros(1), "for a test")
        assert time.monotonic() - began < 30
    elif how == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "closes":
        host_group.close()
    if how != "dies":
        world().barrier()


@pytest.mark.parametrize("how", ["is late", "closes", "dies"])
def test_a_wait_names_the_rank_that_does_not_come(ranks, how):
    ranks.run(2, _left_alone, how, dying=[1] * (how == "dies"), deadline=60)
