"""Time and memory, read the same way for every contender."""

import ctypes
import gc
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def time(self, name: str, *, barrier: bool = True) -> Iterator[None]:
        """Time the body, from when all ranks are ready until this rank's device has finished it."""
        if barrier:
            dist.barrier()
        self._synchronize()
        start = time.perf_counter()
        yield
        self._synchronize()
        self.seconds[name].append(time.perf_counter() - start)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()


def slowest(samples_by_rank: list[list[float]]) -> list[float]:
    """A collective job is done when its last rank is."""
    return [max(samples) for samples in zip(*samples_by_rank, strict=True)]


class PeakMemory:
    """MiB above the level at construction: the resident set on the CPU (Linux only), torch's allocations on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device.type == "cuda"
        self._available = self._gpu or Path("/proc/self/clear_refs").exists()
        self._floor = 0.0
        self.restart()
        self._floor = self.peak() or 0.0

    def restart(self) -> None:
        """Forget the peak so far, and return freed memory to the system so that it does not count."""
        gc.collect()
        if self._gpu:
            torch.cuda.reset_peak_memory_stats()
        elif self._available:
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # Resets this process's VmHWM; see proc(5).

    def peak(self) -> float | None:
        if self._gpu:
            return torch.cuda.max_memory_allocated() / 2**20 - self._floor
        if not self._available:
            return None
        (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
        return int(kibibytes) / 2**10 - self._floor


def highest(peaks: list[float | None]) -> float | None:
    return max((peak for peak in peaks if peak is not None), default=None)


class LiveBytes(TorchDispatchMode):
    """Follows all tensor memory that operations first touch within it, the idle buffers of pools included."""

    def __init__(self, old: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.seen = weakref.WeakSet(tensor.untyped_storage() for tensor in old)
        self.new: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    def now(self) -> int:
        return sum(storage.nbytes() for storage in self.new)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta and tensor.untyped_storage() not in self.seen:
                self.new.add(tensor.untyped_storage())
        self.peak = max(self.peak, self.now())
        return result


def bytes_written() -> int:
    """By this process so far, where Linux tells it. See proc(5)."""
    path = Path("/proc/self/io")
    return int(re.findall(r"wchar: (\d+)", path.read_text())[0]) if path.exists() else 0
