"""Compiling the emulator's library on first use. Nothing here imports torch, which must come after that library."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SOURCES = Path(__file__).with_name("csrc")
# The emulator implements interfaces that are private to torch, so each release has to be tried before it is listed.
_TORCH_RELEASES = ("2.13",)
# Optimising would take longer than it saves, as the kernels are torch's own. NDEBUG decides the layout of its classes.
_FLAGS = ("-std=c++20", "-O0", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility-inlines-hidden")


def _torch_folder():
    return Path(find_spec("torch").origin).parent


def _compiler():
    return shutil.which(os.environ.get("CXX", "c++"))


def why_unavailable():
    """The reason that the emulator cannot run here, or None."""
    version = metadata.version("torch")
    if sys.platform != "linux":
        return "the emulator needs Linux"
    if any((_torch_folder() / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip", "xpu")):
        return f"the emulator needs a CPU build of torch, and {version} has a device of its own"
    if ".".join(version.split(".")[:2]) not in _TORCH_RELEASES:
        return f"the emulator needs torch {' or '.join(_TORCH_RELEASES)}, not {version}"
    if not _compiler():
        return "the emulator needs a C++ compiler"
    return None


@cache
def library():
    """The path of the compiled library."""
    if reason := why_unavailable():
        raise RuntimeError(reason)
    torch = _torch_folder()
    inputs = [
        metadata.version("torch"),
        str(torch),
        *_FLAGS,
        *(path.read_text() for path in sorted(_SOURCES.iterdir())),
    ]
    path = ROOT / "build" / "emulator" / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # One process compiles, and the others wait for it.
        if not path.exists():
            unfinished = path.with_suffix(".partial")
            linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
            command = [_compiler(), *_FLAGS, f"-isystem{torch}/include", _SOURCES / "emulator.cpp", *linking]
            subprocess.run([*command, "-o", unfinished], check=True)
            unfinished.rename(path)
    return path
