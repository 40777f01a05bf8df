"""Saves on a file system that is full, failing, slow to show files, or shared with the files of others."""

import errno
import os
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

import shardwise as sw
from shardwise.checkpoint.formats.native import reader
from shardwise.checkpoint.storage import folder_staging as folders
from tests.checkpoint.training import (
    assert_identical,
    build,
    files_in,
    flip,
    loaded_plain,
    local_state,
    no_room_beyond,
    only,
    rank,
    train,
    trained,
)


@contextmanager
def _failing(call, code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, call, fail)
        yield


# The rank that fails, how, and what every rank must then be told.
FAULTS = [
    (0, lambda: no_room_beyond(100), r"File too large.*Make room"),
    (2, lambda: no_room_beyond(100), r"File too large.*Make room"),
    (0, lambda: no_room_beyond(50_000), r"File too large.*Make room"),  # The ranges fit; `extra` does not.
    (1, lambda: _failing("fsync", errno.ENOSPC), r"No space left.*Make room"),
    (1, lambda: _failing("fsync", errno.EIO), r"Input/output error"),
    (0, lambda: _failing("replace", errno.EIO), r"Input/output error"),
]


def _fail_each_way(path, wait):
    def save():
        if future := sw.save(path, model, optimizer, extra="x" * 100_000, wait=wait):
            future.result()

    model, optimizer = trained(sharding={})
    save()
    before = files_in(path) if rank() == 0 else None
    train(model, optimizer, [2])
    for victim, fault, message in FAULTS:
        pattern = rf"{message}[^(]* \(on rank {victim}\)$"
        with fault() if rank() == victim else nullcontext(), pytest.raises(sw.CheckpointError, match=pattern):
            save()
        assert rank() != 0 or files_in(path) == before
    save()
    expected = local_state(model, optimizer)
    model, optimizer = build(1, sharding={})
    sw.load(path, model, optimizer)
    assert_identical(local_state(model, optimizer), expected)


@pytest.mark.parametrize("wait", [True, False])
def test_one_ranks_failure_reaches_all_and_leaves_the_folder_as_it_was(ranks, tmp_path, wait):
    ranks.run(3, _fail_each_way, tmp_path, wait)


def test_a_commit_that_fails_half_way_takes_its_files_back(tmp_path, monkeypatch):
    sw.save(tmp_path, *trained())
    before, replace = files_in(tmp_path), os.replace

    def refuse_the_manifest(source, target):
        if target.name == "shardwise.json":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse_the_manifest)
    with pytest.raises(sw.CheckpointError, match="No space left"):
        sw.save(tmp_path, *trained(3))
    assert files_in(tmp_path) == before


def _refuse_on_rank_1(path):
    with pytest.raises(sw.CheckpointError, match=r"`per_rank` could not be loaded safely.*on rank 1"):
        sw.save(path, build(sharding={})[0], per_rank=threading.Lock() if rank() == 1 else None)


def test_one_ranks_unsafe_data_stops_all_before_anything_is_written(ranks, tmp_path):
    ranks.run(2, _refuse_on_rank_1, tmp_path)
    assert not os.listdir(tmp_path)


def test_each_step_of_a_commit_is_on_disk_before_the_next(tmp_path, monkeypatch):
    path, events = tmp_path / "new" / "last", []

    def recording(function, describe):
        return lambda *args, **options: events.append(describe(*args)) or function(*args, **options)

    def sync_of(path):
        return "sync", path.stat().st_ino

    monkeypatch.setattr(os, "fsync", recording(os.fsync, lambda descriptor: ("sync", os.fstat(descriptor).st_ino)))
    monkeypatch.setattr(os, "replace", recording(os.replace, lambda _, target: ("move", Path(target).name)))
    monkeypatch.setattr(os, "unlink", recording(os.unlink, lambda target: ("delete", Path(target).name)))
    sw.save(path, *trained())
    assert sync_of(tmp_path) in events and sync_of(path.parent) in events
    old = {file.name for file in path.glob("shardwise-*")}
    events.clear()
    sw.save(path, *trained())

    commit = events.index(("move", "shardwise.json"))
    assert all(events.index(sync_of(file)) < events.index(("move", file.name)) <= commit for file in path.iterdir())
    assert events[commit - 1] == events[commit + 1] == sync_of(path)
    assert len(old) == 2 and all(events.index(("delete", name)) > commit + 1 for name in old)


def _show_late(path, seconds):
    """As another host may see a file: absent, then cut short, then whole."""
    data = path.read_bytes()
    path.unlink()
    stages = [(seconds / 2, data[:10]), (seconds, data)]
    timers = [threading.Timer(delay, _append_up_to, (path, part)) for delay, part in stages]
    for timer in timers:
        timer.start()
    return timers


_appending = threading.Lock()


def _append_up_to(path, data):
    with _appending, path.open("ab") as file:
        file.write(data[file.tell() :])


def _save_out_of_sight(path, for_good):
    model, optimizer = trained(sharding={})
    sync, hidden = folders.sync, []

    def sync_and_hide(file):
        size = sync(file)
        hidden.append(file.unlink() if for_good else _show_late(file, 0.5))
        return size

    with pytest.MonkeyPatch.context() as patch:
        if rank() == 1:
            patch.setattr(folders, "sync", sync_and_hide)
        if for_good:
            patch.setenv("SHARDWISE_FILE_TIMEOUT", "0.1")
        refusal = pytest.raises(sw.CheckpointError, match=r"does not see the whole of \S+rank1.*all ranks share")
        with refusal if for_good else nullcontext():
            sw.save(path, model, optimizer)
    return len(hidden)


def test_a_save_waits_for_a_file_that_shows_up_late_but_not_for_ever(ranks, tmp_path):
    assert ranks.run(2, _save_out_of_sight, tmp_path, for_good=False) == [0, 1]
    assert_identical(loaded_plain(tmp_path), local_state(*trained()))
    before = files_in(tmp_path)
    assert ranks.run(2, _save_out_of_sight, tmp_path, for_good=True) == [0, 1]
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("pattern", ["*.safetensors", "*plain.pt"])
def test_a_load_waits_for_a_file_that_shows_up_late(tmp_path, monkeypatch, pattern):
    monkeypatch.setenv("SHARDWISE_FILE_TIMEOUT", "600")
    saved, (model, optimizer) = trained(), build(1)
    sw.save(tmp_path, *saved)
    timers = _show_late(only(tmp_path, pattern), 0.4)
    sw.load(tmp_path, model, optimizer)
    assert_identical(local_state(model, optimizer), local_state(*saved))
    for timer in timers:
        timer.join()


def test_a_load_that_another_save_overtakes_takes_the_newer(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_FILE_TIMEOUT", "0")
    sw.save(tmp_path, *trained(1))
    read, newer = reader._read_manifest, [trained()]

    def read_and_be_overtaken(folder):
        document = read(folder)
        if newer:
            sw.save(folder, *newer.pop())
        return document

    monkeypatch.setattr(reader, "_read_manifest", read_and_be_overtaken)
    assert_identical(loaded_plain(tmp_path), local_state(*trained()))


def test_a_timeout_that_is_no_number_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_FILE_TIMEOUT", "1m")
    with pytest.raises(sw.CheckpointError, match="SHARDWISE_FILE_TIMEOUT is '1m'"):
        sw.save(tmp_path, build()[0])


def test_the_files_of_others_are_never_deleted(tmp_path):
    path, token = tmp_path / "last", "0123456789abcdef"
    sw.save(path / "inner", *trained())
    (tmp_path / "elsewhere").mkdir()
    (path / f".shardwise-staging-{token}").symlink_to(tmp_path / "elsewhere")
    (path / ".shardwise-staging-mine").mkdir()
    names = ["model.safetensors", "shardwise-notes.pt", f"shardwise-{token}-rank0.safetensors.bak", "../elsewhere/a"]
    for name in names:
        (path / name).write_text("mine")
    before, inner = files_in(path), files_in(path / "inner")
    for _ in range(2):
        sw.save(path, *trained())
    assert before.items() <= files_in(path).items() and len(files_in(path)) == len(before) + 3
    assert files_in(path / "inner") == inner and (tmp_path / "elsewhere" / "a").exists()


def test_a_damaged_manifest_is_replaced_but_a_users_file_of_that_name_is_not(tmp_path):
    sw.save(tmp_path / "damaged", *trained(1))
    flip(tmp_path / "damaged" / "shardwise.json", 0)
    sw.save(tmp_path / "damaged", *trained())
    assert_identical(loaded_plain(tmp_path / "damaged"), local_state(*trained()))

    (tmp_path / "shardwise.json").write_text('{"lr": 0.1}')
    before = files_in(tmp_path)
    with pytest.raises(sw.CheckpointError, match="is not a checkpoint's"):
        sw.save(tmp_path, *trained())
    assert files_in(tmp_path) == before
