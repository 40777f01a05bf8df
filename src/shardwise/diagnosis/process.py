"""Learning of a rank that runs no Python, from another process of its host.

Each rank keeps two files that are on no disk, and so go when it goes. In one it notes its report every second.
To the other, faulthandler dumps its stacks on a signal, for which it needs no GIL. Only processes of the same user can
open them, through /proc.
"""

import asyncio
import ctypes
import faulthandler
import fcntl
import gc
import json
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shardwise.diagnosis import stacks
from shardwise.diagnosis.report import ENDED, HOLDS_GIL, IN_KERNEL, STOPPED, Report

_SIGNAL = signal.SIGURG  # It is ignored by default, so it can never end a process that has no handler for it.
_NOTE, _DUMP = "shardwise-note", "shardwise-dump"
_NOTE_BYTES = 4096
_FRESH_SECONDS = 3.0
_DUMP_SECONDS = 2.0
# The `signal` module knows nothing of the handlers that faulthandler or a native library has set.
_handler_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


class OwnFiles:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scratch, self._note, self._dump = map(_unnamed_file, ("shardwise-stack", _NOTE, _DUMP))
        for appended in (self._scratch, self._dump):
            fcntl.fcntl(appended, fcntl.F_SETFL, os.O_APPEND)
        self._handler = None
        if not _handler_of(_SIGNAL):
            faulthandler.register(_SIGNAL, self._dump, all_threads=True)
            self._handler = _handler_of(_SIGNAL)

    @property
    def _has_handler(self) -> bool:
        """The program may set its own at any time, as for a scheduler's warning, and must not get our signal then."""
        return self._handler is not None and _handler_of(_SIGNAL) == self._handler

    def stack(self, thread: int) -> list[str]:
        """`sys._current_frames` would keep that thread's tensors alive, and can deadlock in Python 3.11."""
        with self._lock:
            os.ftruncate(self._scratch, 0)
            faulthandler.dump_traceback(self._scratch, all_threads=True)
            dump = os.pread(self._scratch, os.fstat(self._scratch).st_size, 0)
        return stacks.parse(dump.decode(errors="replace"), thread) or _stack_from_frames(thread)

    def note(self, report: Report, thread: int) -> None:
        noted = json.dumps([time.monotonic(), thread, self._has_handler, vars(report)])
        os.pwrite(self._note, noted.encode().ljust(_NOTE_BYTES), 0)

    def disown(self) -> None:
        """In a forked child."""
        if self._has_handler:
            faulthandler.unregister(_SIGNAL)
        for descriptor in (self._scratch, self._note, self._dump):
            os.close(descriptor)


def _stack_from_frames(thread: int) -> list[str]:
    """faulthandler gives only the newest 100 threads."""
    collects = gc.isenabled()
    gc.disable()  # It is a collection within the next call that deadlocks.
    try:
        frame = sys._current_frames().get(thread)
    finally:
        if collects:
            gc.enable()
    walked = traceback.walk_stack(frame) if frame else ()
    return [f"{each.f_code.co_filename}:{line} in {each.f_code.co_name}" for each, line in walked][::-1]


def _unnamed_file(name: str) -> int:
    with suppress(AttributeError, OSError):  # Only Linux has these, and /proc to find them in.
        return os.memfd_create(name)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def resident_bytes(pid: int) -> int:
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def state_and_parent(pid: int) -> tuple[str, int]:
    """The kernel's letter for the state of a process, and its parent's id. One that has gone is "X", with none."""
    try:
        state, parent, *_ = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return "X", 0
    return state, int(parent)


async def examine(silent: Report) -> Report:
    """What can be told of the rank with that report's process id, which must be of this host."""
    state, _ = state_and_parent(silent.pid)
    if state in "ZX":
        return Report(silent.rank, silent.host, silent.pid, ENDED if os.path.isdir("/proc/self") else silent.fault)
    with suppress(OSError, KeyError, ValueError):
        files = _files_of(silent.pid)
        noted_at, thread, has_handler, fields = json.JSONDecoder().raw_decode(files[_NOTE].read_text())[0]
        report, age = Report(**fields), time.monotonic() - noted_at
        report.host_bytes = resident_bytes(silent.pid)
        if silent.rank >= 0:  # A recovery may have renumbered the ranks since the note.
            report.rank = silent.rank
        if state in "Tt" or age > _FRESH_SECONDS:  # Otherwise it was only late with its answer.
            report.fault = {"T": STOPPED, "t": STOPPED, "D": IN_KERNEL}.get(state, HOLDS_GIL)
            report.still, report.waiting = report.still + age, ""
        if has_handler and report.fault in (HOLDS_GIL, IN_KERNEL):
            report.stack = await _stack_of(silent.pid, files[_DUMP], thread)
        return report
    # A rank that has only just started has left no note yet.
    return replace(silent, fault=STOPPED) if state in "Tt" else silent


def _files_of(pid: int) -> dict[str, Path]:
    files = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            files[os.readlink(link).removeprefix("/memfd:").removesuffix(" (deleted)")] = link
    return files


async def _stack_of(pid: int, path: Path, thread: int) -> list[str]:
    """On a busy host the dump may pause before it comes to `thread`."""
    with path.open("rb") as file:
        file.seek(0, os.SEEK_END)
        os.kill(pid, _SIGNAL)
        dump, stack, deadline = b"", list[str](), time.monotonic() + _DUMP_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(0.2)
            if not (more := file.read()) and stack:
                break
            dump += more
            stack = stacks.parse(dump.decode(errors="replace"), thread)
    return stack
