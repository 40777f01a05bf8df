"""Builds backoff.c for the fork servers to preload. It only saves time, so tests run without it too."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

_SOURCE = Path(__file__).with_suffix(".c")


def with_backoff(environment):
    path = _SOURCE.parents[2] / "build" / f"backoff-{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:16]}.so"
    if not shutil.which("cc") or {" ", ":"} & set(str(path)):  # Those separate the paths in LD_PRELOAD.
        return environment
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        own = path.with_suffix(f".{os.getpid()}")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", _SOURCE, "-o", own], check=True)
        own.rename(path)
    return environment | {"LD_PRELOAD": f"{environment.get('LD_PRELOAD', '')} {path}".strip()}
