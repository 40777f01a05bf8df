import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.cli.commands import SHARDWISE, Command, on_one_host, on_two_hosts, run

# Ranks that need no torch start at once. Each leaves a child, which the launcher must clear up too.
SLEEPER = """
import os, pathlib, signal, subprocess, sys, time
rank = os.environ["RANK"]
subprocess.Popen(["sleep", "600"])
{setup}
pathlib.Path("ready" + rank).touch()
while not all(os.path.exists(f"ready{{other}}") for other in range(2)):
    time.sleep(0.01)
{then}
time.sleep(600)
"""

TRAINER = """
import torch, shardwise as sw
from shardwise.comm import world

torch.manual_seed(0)
model = sw.shard(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)))
optimizer = sw.AdamW(model.parameters(), lr=0.1)
inputs = torch.randn(6, 4)
for _ in range(3):
    ours = inputs[world().rank :: world().size]
    model(ours).square().sum().backward()
    sw.normalize_grads_(model, len(ours))
    norm = sw.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
if world().rank == 0:
    print(world().size, float(norm))
"""


def sleepers(folder, *options, setup="", then=""):
    (folder / "script.py").write_text(SLEEPER.format(setup=setup, then=then))
    return Command(*SHARDWISE, "run", "--nproc", 2, *options, "script.py", cwd=folder, TMPDIR=str(folder))


def wait_for_ranks(command, folder):
    command.wait_until(lambda: len(list(folder.glob("ready*"))) == 2)
    assert len(command.processes()) == 6  # The launcher, its reaper, two ranks and their children.


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """The script, and the gradient norm that it prints under plain Python."""
    script = tmp_path_factory.mktemp("trainer") / "script.py"
    script.write_text(TRAINER)
    command = run(sys.executable, script, preload=None)
    assert command.code == 0, command.stderr
    size, norm = command.stdout.split()
    assert size == "1"
    return script, float(norm)


@pytest.mark.parametrize(
    "start",
    [
        pytest.param(lambda script: [run(*SHARDWISE, "run", "--nproc", 2, script)], id="shardwise run"),
        pytest.param(lambda script: [on_one_host(2, script)], id="torchrun"),
        pytest.param(on_two_hosts, id="two hosts", marks=pytest.mark.slow),
    ],
)
def test_a_script_gives_one_result_however_it_is_started(trainer, start):
    script, expected = trainer
    commands = start(script)
    for command in commands:
        assert command.code == 0, command.stderr
    size, norm = commands[0].stdout.split()
    assert (size, float(norm)) == ("2", pytest.approx(expected, rel=1e-4))


@pytest.mark.parametrize("target", [["code/show.py"], ["-m", "code_package.show"]])
def test_ranks_get_their_arguments_and_torchruns_variables(tmp_path, monkeypatch, target):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    source = (
        "import json, os, sys, {sibling}\n"
        "json.dump([__name__, sys.argv[1:], dict(os.environ)], open(os.environ['RANK'], 'w'))\n"
    )
    for folder, sibling in (("code", "sibling"), ("code_package", "code_package.sibling")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "sibling.py").touch()
        (tmp_path / folder / "show.py").write_text(source.format(sibling=sibling))
    arguments = ["--", "--nproc", "9", "-h", "two words"]

    command = run(*SHARDWISE, "run", "--nproc", 2, *target, *arguments, cwd=tmp_path)

    assert (command.code, command.stderr) == (0, "")
    for rank in "01":
        name, seen, variables = json.loads((tmp_path / rank).read_text())
        assert (name, seen) == ("__main__", arguments)
        assert variables["LOCAL_RANK"] == rank
        assert variables["WORLD_SIZE"] == variables["LOCAL_WORLD_SIZE"] == "2"
        assert 1 <= int(variables["OMP_NUM_THREADS"]) <= max(1, os.cpu_count() // 2)


def test_a_job_listens_on_loopback_only_and_a_killed_rank_is_blamed(tmp_path):
    setup = "import torch.distributed as dist; dist.init_process_group('gloo')"
    with sleepers(tmp_path, setup=setup, then="rank == '0' and dist.barrier()") as command:
        wait_for_ranks(command, tmp_path)
        sockets = [socket for process in command.processes() for socket in process.net_connections()]
        listening = [socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN]
        assert len(listening) >= 3
        assert set(listening) == {"127.0.0.1"}

        command.rank(1).kill()  # Rank 0 then fails too, in the barrier, and says so first.
        command.finish(seconds=20)
    assert command.code == 1
    assert command.stderr.splitlines()[-1].startswith("shardwise: rank 1 failed: killed by SIGKILL")


def test_the_first_failure_ends_all_ranks_with_one_message(tmp_path):
    then = (
        "if rank == '1': raise ValueError('first \\x1b[2J')\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(0.1); raise ValueError('second')"
    )
    with sleepers(tmp_path, then=then) as command:
        command.finish(seconds=60)
    message, pointer = command.stderr.splitlines()
    assert command.code == 1
    assert message == r"shardwise: rank 1 failed: ValueError: first \x1b[2J"
    assert "script.py" in Path(pointer.removeprefix("Full traceback: ")).read_text()


@pytest.mark.parametrize(
    ("leave", "message"),
    [
        pytest.param("sys.exit(3)", "exit code 3", marks=pytest.mark.slow),
        pytest.param("os._exit(4)", "exit code 4", marks=pytest.mark.slow),
        ("import threading; threading.Thread(target=time.sleep, args=[600]).start(); sys.exit('stuck')", "stuck"),
    ],
)
def test_ranks_that_will_not_end_are_killed_after_a_failure(tmp_path, leave, message):
    with sleepers(tmp_path, setup="signal.signal(15, signal.SIG_IGN)", then=f"if rank == '0': {leave}") as command:
        command.finish(seconds=60)
    assert (command.code, command.stderr) == (1, f"shardwise: rank 0 failed: {message}\n")


@pytest.mark.parametrize(
    "number",
    [
        signal.SIGINT,
        pytest.param(signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, marks=pytest.mark.slow),
        signal.SIGKILL,
    ],
)
def test_a_signal_to_the_launcher_leaves_nothing_behind(tmp_path, number):
    with sleepers(tmp_path) as command:
        wait_for_ranks(command, tmp_path)
        os.killpg(command.process.pid, number)
        command.finish(seconds=20)
    assert command.code == (-number if number == signal.SIGKILL else 128 + number)
    assert "Traceback" not in command.stderr
    assert not list(tmp_path.glob("shardwise-*"))


def test_ranks_get_time_to_end_but_not_for_ever(tmp_path):
    setup = "signal.signal(15, lambda *_: rank == '0' and (time.sleep(0.5), open('tidied', 'w'), sys.exit()))"
    with sleepers(tmp_path, "--grace", 3, setup=setup) as command:
        wait_for_ranks(command, tmp_path)
        command.process.terminate()
        command.finish(seconds=20)
    assert command.code == 143
    assert (tmp_path / "tidied").exists()
    assert "Killing 1 of 2 ranks" in command.stderr


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    with sleepers(tmp_path, "--grace", 600, setup="signal.signal(signal.SIGINT, signal.SIG_IGN)") as command:
        wait_for_ranks(command, tmp_path)
        command.press_ctrl_c()
        command.wait_until(lambda: "Ctrl-C again" in command.stderr)
        time.sleep(1)
        assert len(command.processes()) == 6
        command.press_ctrl_c()
        command.finish(seconds=20)
    assert command.code == 130
