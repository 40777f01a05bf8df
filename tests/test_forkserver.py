"""A forked command behaves as a fresh one. Most tests run on both, so the oracle is Python itself."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.cli.commands import SHARDWISE, Command, run
from tests.support.forkserver import PRELOAD, Popen

LIGHT = "colorsys"  # Nothing else imports it, so it tells a fork from a fresh interpreter.
both = pytest.mark.parametrize("preload", [LIGHT, None], ids=["forked", "fresh"])

SHOW = """
import json, os, signal, sys, tempfile
print(json.dumps({
    "forked": "colorsys" in sys.modules, "torch": "torch" in sys.modules, "parent": os.getppid(),
    "program": [__name__, globals().get("__file__"), __spec__ and __spec__.name, sys.argv, sys.path],
    "surroundings": [os.getcwd(), tempfile.gettempdir(), sorted(os.listdir("/dev/fd"))],
    "environment": {name: value for name, value in os.environ.items() if name != "SHARDWISE_TEST_MARK"},
    "leads": [os.getsid(0) == os.getpid(), os.getpgrp() == os.getpid()],
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
}))
"""


@pytest.mark.parametrize(
    "program", [["code/show.py"], ["-m", "show"], ["-c", SHOW], ["-P", "-u", "show.py"]], ids=["path", "m", "c", "P"]
)
def test_a_fork_sees_what_a_fresh_interpreter_does(tmp_path, monkeypatch, program):
    (tmp_path / "code").mkdir()
    for path in ("show.py", "code/show.py"):
        (tmp_path / path).write_text(SHOW)
    monkeypatch.delenv("HOME", raising=False)
    seen = []
    for preload in (LIGHT, None):
        pipes = {"stdout": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(tmp_path)}}
        with Popen([sys.executable, *program, "-x", "two words"], preload=preload, cwd=tmp_path, **pipes) as process:
            seen.append(json.loads(process.communicate(timeout=60)[0]))
    assert [each.pop("forked") for each in seen] == [True, False]
    assert seen[0] == seen[1]
    assert (seen[0]["parent"], seen[0]["torch"]) == (os.getpid(), False)


@both
@pytest.mark.parametrize(
    ("ending", "code"),
    [("pass", 0), ("sys.exit(3)", 3), ("1 / 0", 1), ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT)],
)
def test_an_ending_gives_its_status_after_threads_and_exit_handlers(preload, ending, code):
    start = "import atexit, signal, sys, threading; signal.signal(signal.SIGINT, signal.default_int_handler)"
    later = "atexit.register(print, 'handler'); threading.Timer(0.05, print, ['thread']).start()"
    command = run(sys.executable, "-c", f"{start}; {later}; {ending}", preload=preload, PYTHONUNBUFFERED="")
    assert (command.code, command.stdout) == (code, "thread\nhandler\n")


@both
def test_ranks_are_the_launchers_children_and_die_with_it(tmp_path, preload):
    (tmp_path / "show.py").write_text(SHOW + "import time; time.sleep(600)")
    with Command(*SHARDWISE, "run", "--nproc=1", "show.py", cwd=tmp_path, preload=preload) as command:
        command.wait_until(lambda: command.stdout.endswith("\n"))
        seen = json.loads(command.stdout)
        assert (seen["forked"], seen["parent"], seen["leads"]) == (bool(preload), command.process.pid, [True, True])
        assert command.rank(0) in command.processes()
        descendants = psutil.Process(command.process.pid).children(recursive=True)
        command.process.kill()
        assert command.finish().code == -signal.SIGKILL
        _, alive = psutil.wait_procs(descendants, timeout=20)
        assert not alive


def test_a_variable_that_is_read_at_import_takes_effect():
    code = "print(hash('word'))"
    forked, fresh = (run(sys.executable, "-c", code, preload=each, PYTHONHASHSEED="7") for each in (LIGHT, None))
    assert forked.stdout == fresh.stdout != ""


def test_forks_draw_different_random_numbers():
    code = "import numpy, random, torch; print(numpy.random.rand(), random.random(), torch.rand(2).tolist())"
    first, second = (run(sys.executable, "-c", code, preload=PRELOAD).stdout.split() for _ in range(2))
    assert len(first) == 4 and not set(first) & set(second)


def test_a_server_can_build_on_another():
    code = "import sys, time; print(sorted({'colorsys', 'wave'} & sys.modules.keys()), flush=True); time.sleep(600)"
    for preload, expected in (((LIGHT, "wave"), ["colorsys", "wave"]), (LIGHT, ["colorsys"])):
        with Command(sys.executable, "-c", code, preload=preload) as command:
            command.wait_until(lambda: command.stdout.endswith("\n"))
            assert command.stdout == f"{expected}\n"
            assert [each.pid for each in command.processes()] == [command.process.pid]


def test_a_preload_that_fails_is_an_error():
    with pytest.raises(RuntimeError, match="fork server has ended"):
        Popen([sys.executable, "-c", "pass"], preload="tests.no_such_module")
