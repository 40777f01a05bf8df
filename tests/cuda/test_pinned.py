"""Offload and background saves pin at most a tenth more than they need, and only once."""

import gc

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.comm import host_empty, return_memory
from tests import emulator

WIDTH = 192
"""A layer's weights, and half of them, take just over a power of two of bytes."""


def wide():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))


def step(model, optimizer):
    for _ in range(2):
        model(torch.ones(2, WIDTH)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def offload(folder):
    model = sw.shard(wide(), offload=True)
    optimizer = sw.AdamW(model.parameters())
    return model, lambda: step(model, optimizer), 8  # Weights and gradients. The moments never go to the device.


def background_save(folder):
    model = sw.shard(wide())
    step(model, optimizer := sw.AdamW(model.parameters()))
    return model, lambda: sw.save(folder, model, optimizer, wait=False).result(), 12


def parking(folder):
    model = sw.shard(wide())

    def park():
        with sw.offloaded(model):
            model(torch.ones(2, WIDTH))

    return model, park, 4


def measure(use, folder):
    device = sw.init()
    return_memory(device)
    before = emulator.pinned_bytes()
    emulator.reset_peak_pinned_bytes()
    model, again, bytes_per_parameter = use(folder)
    again()
    with emulator.trace() as events:
        again()
    needed = bytes_per_parameter * sum(sw.local(param).numel() for param in model.parameters())
    assert needed <= emulator.peak_pinned_bytes() - before <= 1.1 * needed
    assert not events.of(emulator.Pinning)
    del again
    sw.free(model)
    assert emulator.pinned_bytes() == before


@pytest.mark.parametrize("use", [offload, background_save, parking])
def test_little_more_is_pinned_than_is_needed(gpus, tmp_path, use):
    gpus.run(2, measure, use, tmp_path)


def drop_during_a_copy(next_size):
    """Memory that a download is still filling is neither handed out nor unpinned."""
    device, size = sw.init(), 40_000
    return_memory(device)
    before = emulator.pinned_bytes()
    host_empty(size, torch.float32, device).copy_(torch.ones(size, device=device), non_blocking=True)
    gc.collect()
    second = host_empty(next_size, torch.float32, device).zero_()
    torch.cuda.synchronize()
    assert second.is_pinned() and not second.any()
    assert emulator.pinned_bytes() - before < 1.1 * second.nbytes


@pytest.mark.parametrize("next_size", [40_000, 50_000])
def test_freed_memory_waits_for_its_copies(gpus, next_size):
    gpus.run(1, drop_during_a_copy, next_size)
