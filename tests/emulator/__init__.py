"""An emulated `cuda` device for the CPU build of torch, with a race detector. See docs/emulator.md.

A process has the device if it imported `tests.emulator.device` before torch. Any process may import this package, but
only such a one may call it. The package itself does not import torch.
"""

from tests.emulator.kernels import kernel, on_host
from tests.emulator.native import is_loaded
from tests.emulator.pinned import peak_pinned_bytes, pinned_bytes, reset_peak_pinned_bytes
from tests.emulator.races import strict, take_races
from tests.emulator.tracing import Attention, Collective, Connection, Copy, HostWait, Kernel, Pinning, Trace, trace

__all__ = [
    "Attention",
    "Collective",
    "Connection",
    "Copy",
    "HostWait",
    "Kernel",
    "Pinning",
    "Trace",
    "is_loaded",
    "kernel",
    "on_host",
    "peak_pinned_bytes",
    "pinned_bytes",
    "reset_peak_pinned_bytes",
    "strict",
    "take_races",
    "trace",
]
