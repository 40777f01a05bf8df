"""Counting pinned memory: the allocator's blocks, cached ones included, and what `cudaHostRegister` has pinned."""

from tests.emulator.native import lib


def pinned_bytes():
    return lib.pinned_bytes(False)


def peak_pinned_bytes():
    return lib.pinned_bytes(True)


def reset_peak_pinned_bytes():
    lib.reset_pinned_peak()
