"""Imported once by the fork server of processes that have emulated GPUs."""

import tests.emulator.device

# isort: split
import torch.distributed.fsdp  # noqa: F401

import tests.support.preload  # noqa: F401
