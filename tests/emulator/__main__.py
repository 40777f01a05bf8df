"""`python -m tests.emulator COMMAND...` runs a command, and all Python that it starts, on emulated GPUs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.emulator import build
from tests.emulator.races import LOG_VARIABLE


def main(command):
    if problem := build.why_unavailable() if command else __doc__:
        return problem
    build.library()
    path = [str(Path(__file__).with_name("site")), str(build.ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.NamedTemporaryFile("r") as log:
        status = subprocess.call(
            command, env=os.environ | {"PYTHONPATH": os.pathsep.join(path), LOG_VARIABLE: log.name}
        )
        races = dict.fromkeys(log.read().splitlines())
    for race in races:
        print(f"race: {race}", file=sys.stderr)
    return status or int(bool(races))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
