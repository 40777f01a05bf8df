"""Imported once by the fork server of processes that have emulated GPUs."""

import tests.emulator.device
import tests.support.preload  # noqa: F401
