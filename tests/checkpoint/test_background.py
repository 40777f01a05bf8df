"""`wait=False`: training goes on, none of it reaches the checkpoint, and a failure always comes out."""

import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import torch

import shardwise as sw
from shardwise.checkpoint.formats import native
from shardwise.checkpoint.live import background
from tests.checkpoint.training import assert_identical, batch, build, local_state, no_room_beyond, rank, train, trained


@contextmanager
def _held(owner, name):
    """Keep the saving thread from calling a function until the event that this yields is set, or the block ends."""
    function, reached, released = getattr(owner, name), threading.Event(), threading.Event()

    def wait_and_call(*args):
        reached.set()
        assert released.wait(60)
        return function(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, wait_and_call)
        try:
            yield released
            assert reached.wait(60)
        finally:
            released.set()


def _assert_holds(path, expected, **options):
    model, optimizer = build(9, **options)
    result = sw.load(path, model, optimizer)
    assert_identical(local_state(model, optimizer), expected)
    return result


def _train_while_it_writes(path, **options):
    model, optimizer = trained(**options)
    expected, extra = local_state(model, optimizer), {"losses": [1.0], "total": torch.ones(1)}
    with _held(native, "write"):
        future = sw.save(path, model, optimizer, extra=extra, wait=False)
        extra["losses"].append(2.0)
        extra["total"] += 1
        optimizer.param_groups[0]["lr"] = 0.5
        train(model, optimizer, range(2, 4))
        assert not future.done()
    assert _assert_holds(path, expected, **options).extra == {"losses": [1.0], "total": torch.ones(1)}
    assert future.done() and future.result() is None


@pytest.mark.parametrize("strategy", ["full", "optimizer", "none"])
def test_steps_taken_while_it_writes_stay_out(ranks, tmp_path, strategy):
    ranks.run(2, _train_while_it_writes, tmp_path, sharding={"strategy": strategy}, dtype=torch.bfloat16)


def test_a_plain_model_is_copied_before_save_returns(tmp_path):
    _train_while_it_writes(tmp_path)


def _edit_gathered(model, optimizer):
    with sw.gathered(model, writeback=True), torch.no_grad():
        model.embed.weight.zero_()


def _change_before_the_copy(path, optimizer_name):
    options = {"sharding": {}, "optimizer": optimizer_name}
    model, optimizer = trained(**options)
    changes = [lambda _, optimizer: optimizer.step(), lambda model, _: model.embed.weight.data.mul_(2), _edit_gathered]
    changes.append(lambda model, _: sw.local(model.embed.weight).mul_(2))
    for change in changes:
        expected = local_state(model, optimizer)
        with _held(background.Snapshot, "complete") as released:
            sw.save(path, model, optimizer, wait=False)
            model(batch(2)).backward()  # Needs no copy, so it must not wait for one.
            threading.Timer(0.2, released.set).start()
            change(model, optimizer)
            assert released.is_set()
        _assert_holds(path, expected, **options)


@pytest.mark.parametrize("optimizer", ["ours", "fused"])
def test_a_change_waits_for_the_copy_and_a_pass_does_not(ranks, tmp_path, optimizer):
    ranks.run(2, _change_before_the_copy, tmp_path, optimizer)


def _change_behind_its_back(path):
    model, optimizer = trained(sharding={})
    kept = sw.local(model.blocks[0].down.weight)
    with _held(background.Snapshot, "complete"):
        future = sw.save(path, model, optimizer, wait=False)
        if rank() == 1:
            kept.zero_()
    with pytest.raises(sw.CheckpointError, match=r"was changed in place.*on rank 1"):
        future.result()


def test_a_change_that_cannot_wait_fails_the_save(ranks, tmp_path):
    ranks.run(2, _change_behind_its_back, tmp_path)
    assert not list(tmp_path.iterdir())


def _save_every_step(path):
    model, optimizer = build(sharding={})
    expected = []
    for step in range(3):
        train(model, optimizer, [step])
        expected.append(local_state(model, optimizer))
        sw.save(path / str(step), model, optimizer, wait=False)
    for step, state in enumerate(expected):
        _assert_holds(path / str(step), state, sharding={})


def test_saves_in_a_row_do_not_share_their_copy(ranks, tmp_path):
    ranks.run(2, _save_every_step, tmp_path)


def _ignore_a_failure(path):
    model, optimizer = trained(sharding={})
    sw.save(path / "good", model, optimizer, wait=False).result()
    for call in (sw.save, sw.load):
        ended = threading.Event()
        with no_room_beyond(100 if rank() == 1 else 1 << 30):
            sw.save(path / "bad", model, optimizer, wait=False).add_done_callback(lambda _, ended=ended: ended.set())
            assert ended.wait(60)
        with pytest.raises(sw.CheckpointError, match=r"background save to \S+bad failed.*File too large"):
            call(path / "good", model, optimizer)
        call(path / "good", model, optimizer)


def test_a_failure_that_nobody_asked_for_is_raised_by_the_next_call(ranks, tmp_path):
    ranks.run(2, _ignore_a_failure, tmp_path)


LEAVES_EARLY = """
import resource, sys, threading, torch, shardwise as sw
from shardwise.checkpoint.formats import native

write = native.write
native.write = lambda *args: threading.main_thread().join() or write(*args)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
sw.save(sys.argv[1], torch.nn.Linear(100, 100), extra="last", wait=False)
"""


@pytest.mark.parametrize("room", [1 << 30, 1000])
def test_a_process_that_ends_first_finishes_the_save_or_fails(tmp_path, room):
    command = [sys.executable, "-B", "-c", LEAVES_EARLY, tmp_path, str(room)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=240)
    if room == 1000:
        assert ended.returncode == 1 and "File too large" in ended.stderr
    else:
        assert ended.returncode == 0, ended.stderr
        assert sw.load(tmp_path, torch.nn.Linear(100, 100)).extra == "last"
