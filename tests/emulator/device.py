"""Importing this, before torch, gives the process its emulated GPUs."""

import os

from tests.emulator import native

os.environ.setdefault("USE_HUB_KERNELS", "0")  # transformers would download kernels that only a real GPU can run.
native.load()

from tests.emulator import attention, cuda, gloo, groups, nccl, threads  # noqa: E402 (These import torch.)

native.lib.start()
for part in (cuda, attention, threads, groups, gloo, nccl):
    part.install()
