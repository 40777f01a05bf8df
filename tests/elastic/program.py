"""The small job as a script, for real launchers. Arguments: FOLDER, and JSON for what differs from the defaults."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

import shardwise as sw
from shardwise.elastic import run_restarting
from shardwise.elastic.membership.quorum import Membership
from tests.elastic.training import Recipe, elastic_run

folder, plan = Path(sys.argv[1]), json.loads(sys.argv[2])
who = "joiner" if sw.joining() else os.environ["RANK"]
is_first_try = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"


def pause(name):
    """Until the test has done its part."""
    (folder / f"paused-{name}-{who}").touch()
    while not (folder / f"go-{name}").exists():
        time.sleep(0.01)


def at(moment, step):
    if moment != "commit":
        return
    with (folder / f"steps-{who}").open("a") as file:
        print(step.index, step.world_size, file=file)
    if is_first_try and plan.get("kill") == [who, step.index]:
        os.kill(os.getpid(), getattr(signal, plan.get("signal", "SIGKILL")))
    if plan.get("raise") == [who, step.index]:
        raise ValueError("no such column")
    if step.index in plan.get("pauses", ()):
        pause(step.index)
    if plan.get("await joiner") == step.index and who != "joiner":
        from shardwise.elastic.membership import quorum

        while not quorum._current[1].watchdog.joiners and step.world_size < plan.get("size", 99):
            time.sleep(0.01)
    if plan.get("await signal") == step.index and is_first_try:
        time.sleep(2)


def train():
    outcome = elastic_run(Recipe(elastic=plan.get("elastic", {})), folder, at)
    torch.save(outcome, folder / f"outcome-{who}")
    while who in plan.get("awaits exit", ()) and not (folder / "go-exit").exists():
        time.sleep(0.01)
    return outcome["result"].exit_code


if name := plan.get("restarts before"):  # As `shardwise train` does, with a pause before that method.
    method = getattr(Membership, name)
    setattr(Membership, name, lambda *arguments: pause(name) or method(*arguments))
    sys.exit(run_restarting(lambda: train, 30, folder / "saves"))
sys.exit(train())
