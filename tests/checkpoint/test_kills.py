"""Whenever a save is killed, the folder holds the last finished checkpoint or the new one, and the next save tidies."""

import errno
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from shardwise.checkpoint.storage.replacing import finish_interrupted
from tests.checkpoint.training import build, local_state, only, rank, trained

WIDTH = 300


def _stamp(model, optimizer, version):
    """Give every number that a checkpoint holds the value `version`, so that any mix of two saves shows."""
    with torch.no_grad():
        moments = [value for state in optimizer.state.values() for value in state.values()]
        for tensor in (*model.parameters(), *model.buffers(), *moments):
            tensor.fill_(version)


def _version_in(folder, **sizes):
    model, optimizer = build(**sizes)
    version = sw.load(folder, model, optimizer).extra
    assert optimizer.state
    assert all(tensor.eq(version).all() for tensor in local_state(model, optimizer)[0].values())
    return version


def _save_until_killed(folder, finished, version, delays, wait):
    model, optimizer = trained(1, sharding={}, width=WIDTH)
    killer = None
    with suppress(sw.ShardwiseError):  # The other rank was killed first.
        for version in itertools.count(version + 1):  # noqa: B020
            _stamp(model, optimizer, version)
            began = time.monotonic()
            if future := sw.save(folder, model, optimizer, extra=version, wait=wait):
                future.result()
            with finished.open("a") as log:
                log.write(f"{version}\n")
            if killer is None:
                # The delay counts in saves, so that kills spread over all of a save on a machine of any speed.
                seconds = delays[rank()] * (time.monotonic() - began)
                killer = subprocess.Popen(["sh", "-c", f"sleep {seconds:.4f}; kill -9 {os.getpid()}"])
    killer.wait()


@pytest.mark.parametrize("kills", [8, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])])
def test_kills_at_random_moments_never_cost_the_last_checkpoint(ranks, tmp_path, kills):
    folder, finished, rng = tmp_path / "last", tmp_path / "finished", random.Random(kills)
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    version, outcomes = 0, Counter()
    # Chance may put all of a few kills outside the writing, and those would prove little.
    while outcomes.total() < kills or outcomes["while writing"] < kills / 8:
        first = rng.uniform(0.3, 2.3)
        delays = rng.sample([first, first + rng.choice([0, 0.5])], 2)
        ranks.run(2, _save_until_killed, folder, finished, version, delays, rng.random() < 0.5, dying=(0, 1))
        version, reported = _version_in(folder, width=WIDTH), max(map(int, finished.read_text().split()))
        assert version in (reported, reported + 1)
        staged = list(folder.glob(".shardwise-staging-*"))  # Each run begins with a whole save, which tidies.
        assert len(staged) <= 1
        outcomes["after the commit" if version > reported else "while writing" if staged else "before writing"] += 1
    print(dict(outcomes))

    sw.save(folder, build()[0])
    assert len(os.listdir(folder)) == 4 and (folder / "notes.txt").read_text() == "mine"


def _kill():
    os.kill(os.getpid(), signal.SIGKILL)


def _is_killed_at(operation, action, strike=_kill):
    """Run `action` in a child that is killed just before its file operation number `operation`, if it gets so far."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    count = itertools.count()

    def audit(event, args):
        creates = event == "open" and args[2] & os.O_CREAT
        if (creates or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink")) and next(
            count
        ) == operation:
            strike()

    try:
        sys.addaudithook(audit)
        action()
        os._exit(0)
    finally:
        os._exit(1)


def _exported_version(folder):
    finish_interrupted(folder)
    only(folder, "model.safetensors.index.json")
    tensors = [tensor for path in folder.glob("model-*.safetensors") for tensor in load_file(path).values()]
    assert len(tensors) == len(build()[0].state_dict())
    return torch.cat([tensor.reshape(-1).float() for tensor in tensors]).unique().item()


def _kill_at_every_operation(folder, exporting):
    model, optimizer = trained(1)

    def write(version):
        _stamp(model, optimizer, version)
        if exporting:
            with mock.patch("os.link", side_effect=PermissionError):  # As on a file system without links.
                sw.export(folder, model, max_file_bytes=1500)
        else:
            sw.save(folder, model, optimizer, extra=version)

    found, counts = [], set()
    for operation in itertools.count():
        write(1)
        counts.add(len(os.listdir(folder)))
        if not _is_killed_at(operation, lambda: write(2)):
            return found, counts
        found.append(_exported_version(folder) if exporting else _version_in(folder))


@pytest.mark.parametrize("exporting", [False, True], ids=["save", "export without links"])
def test_a_kill_before_each_file_operation_leaves_the_old_or_the_new(ranks, tmp_path, exporting):
    ((found, file_counts),) = ranks.run(1, _kill_at_every_operation, tmp_path, exporting)
    assert found == sorted(found) and set(found) == {1, 2}
    assert len(file_counts) == 1


class _Tokenizer(dict):
    def save_pretrained(self, folder):
        for name, text in self.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text)


def _as_read(folder):
    """What any program finds there, with no help from Shardwise."""
    paths = [*folder.glob("[!.]*"), *folder.glob("[!.]*/*")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def _interrupt_an_export_at_every_operation(root, fault):
    model, optimizer = trained(1)
    tokenizers = {
        1: _Tokenizer(
            {"tokenizer_config.json": "1", "chat_template.jinja": "1", "additional_chat_templates/a.jinja": "1"}
        ),
        2: _Tokenizer({"tokenizer_config.json": "2", "additional_chat_templates/b.jinja": "2"}),
    }

    def export(folder, version):
        _stamp(model, optimizer, version)
        sw.export(folder, model, tokenizer=tokenizers[version], max_file_bytes=1500 if version == 1 else 10**6)
        return _as_read(folder)

    def export_and_die():
        with suppress(sw.CheckpointError, KeyboardInterrupt):
            export(root / "out", 2)
        if struck:
            _kill()

    def strike():
        struck.append(fault)
        raise fault

    whole, found, struck = {version: export(root / str(version), version) for version in (1, 2)}, [], []
    for operation in itertools.count():
        assert export(root / "out", 1) == whole[1]
        assert not [path for path in (root / "out").rglob("*") if path.is_symlink() or path.name[0] == "."]
        if not _is_killed_at(operation, export_and_die, strike if fault else _kill):
            assert _as_read(root / "out") == whole[2]
            return found
        left = _as_read(root / "out")
        assert left in whole.values(), f"a mix after operation {operation}: {sorted(left)}"
        found.append(1 if left == whole[1] else 2)


@pytest.mark.parametrize(
    "fault",
    [None, pytest.param(OSError(errno.ENOSPC, "No space left"), marks=pytest.mark.slow), KeyboardInterrupt()],
    ids=repr,
)
def test_an_export_and_its_tokenizer_read_as_old_or_new_at_every_moment(ranks, tmp_path, fault):
    (found,) = ranks.run(1, _interrupt_an_export_at_every_operation, tmp_path, fault)
    assert set(found) == {1, 2}


def _outlive_the_other_rank(folder):
    model, optimizer = trained(1, sharding={})
    _stamp(model, optimizer, 1)
    sw.save(folder, model, optimizer, extra=1)
    _stamp(model, optimizer, 2)
    if rank() == 1:
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(sw.CheckpointError, match=r"[Rr]ank 1"):
        sw.save(folder, model, optimizer, extra=2)


def test_the_survivor_of_a_kill_gets_an_error_and_tidies_up(ranks, tmp_path):
    ranks.run(2, _outlive_the_other_rank, tmp_path, dying=(1,))
    assert _version_in(tmp_path) == 1
    assert len(os.listdir(tmp_path)) == 4
