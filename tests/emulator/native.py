"""The functions of csrc/emulator.cpp, as `lib.NAME`, and the line of Python that it asks for."""

import atexit
import ctypes
import os
import sys
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace

from tests.emulator import build

HOST = -1
"""For `clock`, in place of a stream."""

_Clock = c_int64 * 65
_SIGNATURES = {  # The result, then the arguments.
    "start": (None,),
    "add_default_generator": (None, c_void_p),
    "set_locate": (None, c_void_p),
    "set_observe": (None, c_void_p),
    "set_strict": (None, c_bool),
    "is_strict": (c_bool,),
    "device_count": (c_int,),
    "current_stream": (c_int,),
    "read_clock": (None, c_int, _Clock),
    "enter_background": (None,),
    "is_in_background": (c_bool,),
    "hand_to_background": (None,),
    "follow_background": (None,),
    "launch": (None, c_char_p),
    "touch": (None, c_void_p, c_size_t, c_bool),
    "report": (None, c_char_p),
    "take_race": (c_char_p,),
    "device_bytes": (c_int64, c_bool),
    "pinned_bytes": (c_int64, c_bool),
    "reset_device_peak": (None,),
    "reset_pinned_peak": (None,),
    "empty_pinned_cache": (None,),
    "resize_storage": (None, c_void_p, c_size_t),
    "pin": (c_bool, c_void_p, c_size_t),
    "unpin": (c_bool, c_void_p),
    "read_from_host": (None, c_void_p, c_char_p),
}

lib = SimpleNamespace()


def is_loaded():
    """Whether this process's GPUs are emulated."""
    return bool(vars(lib))


def load():
    assert "torch" not in sys.modules, "The emulator must be loaded before torch is imported."
    library = ctypes.PyDLL(str(build.library()), ctypes.RTLD_GLOBAL)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"emulator_{name}")
        function.restype, function.argtypes = result, arguments
        setattr(lib, name, function)
    lib.set_locate(_locate)
    atexit.register(lib.set_locate, None)


def clock(stream):
    """For each stream, how many of its operations are sure to end before the next one of `stream` starts."""
    ticks = _Clock()
    lib.read_clock(stream, ticks)
    return tuple(ticks)


@cache
def lasting(text):
    """A C string that is never freed."""
    return ctypes.create_string_buffer(text.encode())


@cache
def _is_plumbing(path):
    folder, name = os.path.split(path)
    is_emulator = folder == os.path.dirname(__file__) and not name.startswith("test_")
    return is_emulator or ("/torch/" in path and "/fsdp/" not in path) or name in ("contextlib.py", "<string>")


def place():
    """The innermost line of this thread that is not torch's or the emulator's own. FSDP counts as a user of torch."""
    frame = sys._getframe()
    while frame and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "autograd"


@CFUNCTYPE(c_void_p)
def _locate():
    return ctypes.addressof(lasting(place()))
