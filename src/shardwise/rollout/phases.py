"""The time and memory that each phase of a rollout takes."""

import logging
import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from shardwise.comm.streams import drain
from shardwise.rollout.trainer import Trainer

log = logging.getLogger("shardwise.rollout")


class Cost(NamedTuple):
    seconds: float
    memory: int
    """Bytes in use when the phase ended: on the whole GPU, or this process's resident set (0 but on Linux)."""


class Phases:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.costs: dict[str, Cost] = {}

    @contextmanager
    def measure(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        device = self._trainer.device
        drain(device)
        cost = self.costs[phase] = Cost(time.perf_counter() - began, _memory_in_use(device))
        log.info("%s: %.3f s, then %d MiB in use on %s", phase, cost.seconds, cost.memory >> 20, device)


def _memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":  # Torch's own count would include what a sleeping vLLM has unmapped.
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else 0
