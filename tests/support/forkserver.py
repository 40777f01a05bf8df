"""Start `python ...` in milliseconds, as a fork of a server that has already done the slow imports.

`Popen` is `subprocess.Popen` with one more argument, and what it starts is a real child of the caller. The server forks
twice and the process in between exits, so Linux hands the orphan to the caller, which is a subreaper for that moment.
Waiting, signals and exit statuses are therefore the kernel's own.

This module imports only the standard library, so a server's preload module is the first to import torch.
"""

import atexit
import ctypes
import gc
import importlib
import inspect
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

from tests.support.backoff import with_backoff
from tests.support.forked import ROOM, Launch, room_address

PRELOAD = "tests.support.preload"
# With more ranks than cores, OpenMP's threads spend far longer spinning for each other than computing.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
# Without this, a process that finds no keys for a bucket asks the cloud's metadata service for some.
NO_METADATA_SERVICE = {"AWS_EC2_METADATA_DISABLED": "true"}

_ROOT = str(Path(__file__).parents[2])
_MAIN = f"__import__('sys').path.insert(0, {_ROOT!r}); __import__('importlib').import_module({__name__!r})._main()"
_PR_SET_CHILD_SUBREAPER = 36
_MOST_SERVERS = 6
_execute_child = subprocess.Popen._execute_child
_servers = {}


class Popen(subprocess.Popen):
    """With `preload=None`, or with a command that a fork cannot stand in for, this starts a fresh process.

    `preload` names a module. A tuple names several: the server is then a fork of that for all but the last.
    With `forks_children`, the Python processes that the program itself starts with `subprocess` are forked too.
    """

    def __init__(self, argv, *, preload=PRELOAD, forks_children=False, **options):
        self._preload = (preload,) if isinstance(preload, str) else preload
        self._forks_children = forks_children
        super().__init__(argv, **options)

    def _execute_child(self, *arguments):
        if self._preload and sys.platform == "linux" and (launch := _launch_of(self, arguments)):
            with _server_for(self._preload, launch.environment) as server:
                server.start(self, launch, self._forks_children)
        else:
            _execute_child(self, *arguments)


def _launch_of(process, arguments):
    return Launch.of(**inspect.signature(_execute_child).bind(process, *arguments).arguments)


def _read_at_import(environment):
    """The variables that come too late once the preload is done. Each set of their values needs a server."""
    prefixes = ("PYTHON", "LD_", "MALLOC_", "HF_", "TRANSFORMERS_", "TORCHINDUCTOR_", "TORCHDYNAMO_", "TRITON_")
    # Importing torch sets the second. Tests move the first, and nothing that is preloaded keeps its value.
    exceptions = ("HF_DATASETS_CACHE", "TORCHINDUCTOR_CACHE_DIR")
    return {name: value for name, value in environment.items() if name.startswith(prefixes) and name not in exceptions}


# As it is before any test has run. Servers and pools outlive the test that starts them, and inherit nothing from it.
ENVIRONMENT = os.environ | ONE_THREAD | NO_METADATA_SERVICE


@contextmanager
def _server_for(preload, environment):
    early = _read_at_import(environment)
    key = preload, frozenset(early.items())
    if not (server := _servers.pop(key, None)):
        rest = {name: ENVIRONMENT[name] for name in ENVIRONMENT.keys() - _read_at_import(ENVIRONMENT).keys()}
        server = _Server.preloading(preload, rest | early)
    try:
        yield server
    except BaseException:
        server.close()  # The answer to an interrupted request would be taken for that to the next.
        raise
    _servers[key] = server  # The least recently used comes first.
    if len(_servers) > _MOST_SERVERS:
        _servers.pop(next(iter(_servers))).close()


@atexit.register
def _close_servers():
    while _servers:
        _servers.popitem()[1].close()


class _Server:
    """The caller's end of a server, which ends when this end closes."""

    def __init__(self, channel, process=None):
        self._channel, self._process = channel, process

    @classmethod
    def preloading(cls, modules, environment):
        *earlier, module = modules
        environment = environment if earlier else with_backoff(environment) | ROOM
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-P", "-u", "-c", _MAIN, module, str(theirs.fileno())]
            options = {"stdin": subprocess.DEVNULL, "pass_fds": [theirs.fileno()], "process_group": 0}
            return cls(ours, Popen(argv, preload=tuple(earlier), env=environment, cwd=_ROOT, **options))

    def start(self, process, launch, forks_children=False):
        """Do for `process` what `Popen._execute_child` does."""
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(self._channel, [b"."], list(launch.files.values()))
            with Connection(os.dup(self._channel.fileno())) as connection:
                connection.send((launch, forks_children))
                process.pid = connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError("The fork server has ended. Its error is in the captured stderr.") from None
        finally:
            libc.prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        process._child_created = True
        process._close_pipe_fds(*launch.pipes)

    def close(self):
        self._channel.close()
        self._process.kill()
        self._process.wait()


def _main():
    _, preload, number = sys.argv
    room_address()
    gc.disable()
    importlib.import_module(preload)
    sys.path.remove(_ROOT)
    gc.freeze()  # A collection in a fork then neither visits these objects nor copies their pages.
    gc.enable()
    _serve(socket.socket(fileno=int(number))).run()


def _serve(channel):
    """Fork on each request. This returns only in a new process, with what that is to run."""
    connection = Connection(os.dup(channel.fileno()))
    while True:
        asked, files, _, _ = socket.recv_fds(channel, 1, 64)
        if not asked:
            os._exit(0)
        launch, forks_children = connection.recv()
        if not (between := os.fork()):
            break
        for file in files:
            os.close(file)
        os.waitpid(between, 0)
    between = os.getpid()
    if os.fork():
        os._exit(0)

    channel.close()
    while os.getppid() == between:
        time.sleep(0.001)
    launch.take_place()
    if forks_children:
        # Only an ancestor can adopt an orphan, so the program needs a server below it: a copy made before it runs.
        ours, theirs = socket.socketpair()
        if not os.fork():
            for file in (connection, ours):
                file.close()
            for file in files:
                os.close(file)
            os.setpgid(0, 0)
            return _serve(theirs)
        theirs.close()
        _fork_children_from(_Server(ours), _read_at_import(launch.environment))
    with connection:
        try:
            launch.take_environment()
        finally:
            connection.send(os.getpid())
    launch.take_files(files)
    return launch


def _fork_children_from(server, early):
    owner = os.getpid()

    def execute_child(process, *arguments):
        launch = _launch_of(process, arguments)
        if launch and os.getpid() == owner and _read_at_import(launch.environment) == early:
            server.start(process, launch)
        else:
            _execute_child(process, *arguments)

    subprocess.Popen._execute_child = execute_child
