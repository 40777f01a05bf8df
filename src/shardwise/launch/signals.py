"""Ctrl-C and its kin as a request to stop, to be met at a moment of the program's choosing."""

import os
import signal
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# Wrappers such as `uv run` and `timeout` pass on a signal that we also get first hand. That is not a second Ctrl-C.
_DUPLICATE_SECONDS = 0.5


class StopRequest:
    """Within this context a stop signal only sets `signal`. A second Ctrl-C calls `on_second`."""

    def __init__(self, on_second: Callable[[], None], on_first: Callable[[], None] = lambda: None) -> None:
        self.signal = 0
        self._on_second, self._on_first = on_second, on_first
        self._asked_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in STOP_SIGNALS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.signal:
            self.signal, self._asked_at = number, time.monotonic()
            self._on_first()
        elif number == signal.SIGINT and time.monotonic() - self._asked_at > _DUPLICATE_SECONDS:
            self._on_second()


def _hold_sigterm(how: int) -> None:
    """From before a fork until after it, or a child that is terminated at once would miss the signal."""
    if _is_sigterm_ours():
        signal.pthread_sigmask(how, {signal.SIGTERM})


def _obey_sigterm() -> None:
    """A forked child, such as a reward function's grader, must not inherit a handler that ignores `terminate`."""
    if _is_sigterm_ours():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _is_sigterm_ours() -> bool:
    return isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopRequest)


os.register_at_fork(
    before=lambda: _hold_sigterm(signal.SIG_BLOCK),
    after_in_parent=lambda: _hold_sigterm(signal.SIG_UNBLOCK),
    after_in_child=_obey_sigterm,
)
