"""A function of the tests, called in a process of its own."""

import os
import pickle
import sys
import tempfile

from tests.support.forkserver import ENVIRONMENT, PRELOAD, Popen

_FOLDER = os.getcwd()
# The path comes first, since it is what finds the function.
_CALL = """
import pickle, sys
with open(int(sys.argv.pop()), "rb") as file:
    sys.path[:] = pickle.load(file)
    function, arguments = pickle.load(file)
function(*arguments)
"""


def start(function, *arguments, preload=PRELOAD, variables=None, pass_fds=()):
    """Returns a `Popen`. It has the working folder and the environment that pytest started in, plus `variables`."""
    environment = ENVIRONMENT | {name: str(value) for name, value in (variables or {}).items()}
    with tempfile.TemporaryFile() as call:
        pickle.dump(sys.path, call)
        pickle.dump((function, arguments), call)
        call.seek(0)
        argv = [sys.executable, "-c", _CALL, str(call.fileno())]
        return Popen(argv, preload=preload, env=environment, cwd=_FOLDER, pass_fds=[call.fileno(), *pass_fds])


def kill(processes):
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()
