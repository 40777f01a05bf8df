"""Importing this, before torch, gives the process its emulated GPUs."""

from tests.emulator import native

native.load()

from tests.emulator import attention, cuda, gloo, groups, nccl, threads  # noqa: E402 (These import torch.)

native.lib.start()
for part in (cuda, attention, threads, groups, gloo, nccl):
    part.install()
