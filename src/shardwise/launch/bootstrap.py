"""The first code a rank runs: start the program as Python would, and leave a report if it fails.

Arguments: REPORT_PATH PRELUDE (script | module | function) TARGET [ARGUMENT ...]

PRELUDE is a JSON list: empty, or a `module:function` to call first, and its arguments.
"""

import json
import os
import pkgutil
import runpy
import signal
import sys
from pathlib import Path

from shardwise.launch.console import tidy_warnings
from shardwise.launch.credentials import PROGRAM_VARIABLE, program_digest
from shardwise.launch.failure import Failure
from shardwise.launch.signals import STOP_SIGNALS


def _run(kind: str, target: str, arguments: list[str]) -> None:
    sys.argv = [target, *arguments]
    if kind != "function":
        sys.path.insert(0, os.path.dirname(os.path.realpath(target)) if kind == "script" else os.getcwd())
    os.environ[PROGRAM_VARIABLE] = program_digest(kind, target, arguments)
    if kind == "script":
        runpy.run_path(os.path.abspath(target), run_name="__main__")
    elif kind == "module":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        # A function of ours handles Ctrl-C once it has something to save. Until then it should just end, and
        # KeyboardInterrupt could not break into a wait for other ranks.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        tidy_warnings()
        status = pkgutil.resolve_name(target)(*arguments)
        raise SystemExit(status)


def main() -> None:
    report, prelude, kind, target, *arguments = sys.argv[1:]
    rank_pid = os.getpid()
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        if call := json.loads(prelude):
            pkgutil.resolve_name(call[0])(*call[1:])
        _run(kind, target, arguments)
    except BaseException as error:
        orderly = isinstance(error, SystemExit) and error.code in (None, 0, *(128 + stop for stop in STOP_SIGNALS))
        if orderly or os.getpid() != rank_pid:  # A child that the program forked does not speak for the rank.
            raise
        Failure.of_exception(error).write(Path(report))
        raise SystemExit(1) from None


if __name__ == "__main__":
    main()
