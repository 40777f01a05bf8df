"""The races that the device has found, and how hard it looks."""

from contextlib import contextmanager

from tests.emulator.native import lib

LOG_VARIABLE = "EMULATOR_RACE_LOG"
"""Names a file to which every process adds its races as it finds them."""


def take_races():
    """A sentence for each race that has been found since the last call."""
    return [race.decode() for race in iter(lib.take_race, None)]


def assert_none(races):
    assert not races, "\n".join(["The emulated GPUs found races:", *list(dict.fromkeys(races))[:10]])


@contextmanager
def strict():
    """Grant no order that the program did not ask for, so that a schedule cannot be right by luck.

    `item()` and blocking copies then order nothing. A free is a race if another stream may be using the memory, even if
    nothing could reuse it in time. So is aborting a communicator whose kernels may be running.
    """
    before = lib.is_strict()
    lib.set_strict(True)
    try:
        yield
    finally:
        lib.set_strict(before)
