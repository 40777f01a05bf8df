"""With this folder and the checkout on PYTHONPATH, every Python process has the emulated GPUs."""

import tests.emulator.device  # noqa: F401
