"""Checkpoints in which every number is one version's, so that any mix of two saves shows."""

import threading

import torch

import shardwise as sw
from shardwise.object_store import streams
from tests.checkpoint.training import build, local_state, trained

DEADLINE = 60


def stamped(version, **options):
    model, optimizer = trained(1, **options)
    with torch.no_grad():
        moments = [value for state in optimizer.state.values() for value in state.values()]
        for tensor in (*model.parameters(), *model.buffers(), *moments):
            tensor.fill_(version)
    return model, optimizer


def version_in(url, **sizes):
    model, optimizer = build(**sizes)
    sw.load(url, model, optimizer)
    assert optimizer.state
    (version,) = torch.cat([tensor.flatten() for tensor in local_state(model, optimizer)[0].values()]).unique()
    return int(version)


def use_small_parts(patch=setattr):
    """The least that S3 takes. A model of `width=PARTS_WIDTH` then needs several for each of two ranks."""
    patch(streams, "PART_BYTES", 5 << 20)


PARTS_WIDTH = 520


class Hold:
    """A proxy's rule that holds up the first request which `matches`, until `release`."""

    def __init__(self, matches):
        self._matches, self._arrived, self._released = matches, threading.Event(), threading.Event()

    def __call__(self, request):
        if not self._arrived.is_set() and self._matches(request):
            self._arrived.set()
            self._released.wait(DEADLINE)

    def wait(self):
        assert self._arrived.wait(DEADLINE)

    def release(self):
        self._released.set()
