"""`Checkpoints`: what it keeps, what it resumes from, and what it takes for damage."""

import errno
import os
import re
import sys

import pytest
import torch

import shardwise as sw
from tests.checkpoint.training import assert_identical, build, flip, local_state, train, trained


def names(folder):
    return sorted(name.replace("step-0000000", "") for name in os.listdir(folder) if name[0] != ".")


def everything(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save_steps(folder, steps, *, sharding=None, keep=3, **options):
    model, optimizer = build(sharding=sharding)
    with sw.Checkpoints(folder, keep=keep) as checkpoints:
        assert checkpoints.resume(model, optimizer) is None
        for step in range(1, steps + 1):
            train(model, optimizer, [step - 1])
            checkpoints.save(step, model, optimizer, extra=f"after {step}", **options)


def resume(folder):
    model, optimizer = build(99)
    with sw.Checkpoints(folder) as checkpoints:
        return checkpoints.resume(model, optimizer), local_state(model, optimizer)


def spoil(folder, step):
    flip(max((folder / f"step-{step:08d}").iterdir(), key=os.path.getsize), -9)


@pytest.mark.parametrize("wait", [True, False])
def test_the_newest_stay_and_resume_at_another_size(ranks, tmp_path, wait):
    ranks.run(2, save_steps, tmp_path, 5, sharding={}, keep=2, wait=wait)
    assert sorted(os.listdir(tmp_path)) == ["step-00000004", "step-00000005"]
    resumed, state = resume(tmp_path)
    assert (resumed.step, resumed.extra, len(resumed.per_rank)) == (5, "after 5", 2)
    torch.testing.assert_close(state[0], local_state(*trained(5))[0])


@pytest.mark.parametrize("format", ["native", "dcp"])
@pytest.mark.parametrize("damage", ["bit", "cut", "no data", "no manifest"])
def test_wrong_bytes_are_set_aside(tmp_path, monkeypatch, caplog, format, damage):
    monkeypatch.setenv("SHARDWISE_FILE_TIMEOUT", "0")
    save_steps(tmp_path, 3, format=format)
    newest = tmp_path / "step-00000003"
    (data,) = [*newest.glob("*.safetensors"), *newest.glob("*.distcp")]
    manifest = newest / {"native": "shardwise.json", "dcp": ".metadata"}[format]
    actions = {"bit": lambda: flip(data, -9), "cut": lambda: os.truncate(data, 99), "no data": data.unlink}
    actions.get(damage, manifest.unlink)()
    (tmp_path / "step-00000003.damaged").mkdir()
    resumed, state = resume(tmp_path)
    assert (resumed.step, names(tmp_path)) == (2, ["1", "2", "3.damaged", "3.damaged-2"])
    assert "step 3 is damaged" in caplog.text
    assert_identical(state, local_state(*trained(2)))


def _resume_while_failing(folder, error, call):
    """In a process of the pool, whose audit hook then stays idle."""
    active, preadv = [True], os.preadv

    def fail(event, arguments):
        if active and event == call and re.search(r"step-00000002.*\.(safetensors|distcp)", str(arguments[0])):
            raise error

    def read(descriptor, *arguments):
        fail("read", [os.readlink(f"/proc/self/fd/{descriptor}")])
        return preadv(descriptor, *arguments)

    sys.addaudithook(fail)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(sw.CheckpointError) as caught:
        patch.setattr(os, "preadv", read)
        resume(folder)
    active.clear()
    return str(caught.value)


@pytest.mark.parametrize("format", ["native", "dcp"])
def test_a_passing_error_is_no_damage_and_nothing_is_touched(ranks, tmp_path, format):
    save_steps(tmp_path, 3, format=format)
    spoil(tmp_path, 3)
    before = everything(tmp_path)
    for error in (OSError(errno.EIO, "I/O error"), PermissionError(errno.EACCES, "Permission denied"), MemoryError()):
        for call in ("open", "read"):
            (message,) = ranks.run(1, _resume_while_failing, tmp_path, error, call)
            assert "damaged" not in message and str(error) in message
    assert everything(tmp_path) == before
    assert resume(tmp_path)[0].step == 2
    ranks.close()


def test_a_checkpoint_that_does_not_fit_is_no_damage(tmp_path):
    save_steps(tmp_path, 2)
    with pytest.raises(sw.CheckpointError, match="Build the model as it was"):
        sw.Checkpoints(tmp_path).resume(*build(width=7))
    assert names(tmp_path) == ["1", "2"]


def test_with_all_damaged_the_advice_works(tmp_path):
    save_steps(tmp_path, 1)
    sound = everything(tmp_path)
    spoil(tmp_path, 1)
    with pytest.raises(sw.CheckpointError, match="Put back a sound copy"):
        resume(tmp_path)
    for path, content in sound.items():
        path.write_bytes(content)
    assert resume(tmp_path)[0].step == 1


def test_a_diverging_run_keeps_the_last_checkpoint_that_could_train(tmp_path):
    save_steps(tmp_path, 3, keep=1)
    assert names(tmp_path) == ["2", "3"]
    model, optimizer = build()
    with sw.Checkpoints(tmp_path, keep=1) as checkpoints:
        checkpoints.resume(model, optimizer)
        for step, value in enumerate([1e30, torch.inf, torch.inf, torch.nan, torch.nan], 4):
            torch.nn.init.constant_(model.embed.weight, value)
            checkpoints.save(step, model, optimizer)
    assert names(tmp_path) == ["3", "4", "8.diverged"]


def test_a_loop_that_judges_its_steps_decides_what_is_sound(tmp_path):
    model, optimizer = trained(1)
    checkpoints = sw.Checkpoints(tmp_path, keep=1)
    checkpoints.mark_sound(2)
    for step in range(1, 6):
        checkpoints.save(step, model, optimizer)
    assert names(tmp_path) == ["2", "5"]


def test_a_step_is_replaced_but_an_earlier_one_is_refused(tmp_path):
    save_steps(tmp_path, 3)
    with sw.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(3, *trained(1), extra="again")
        for step, message in ((1, "holds step 3, so step 1 would be pruned"), (-1, "whole number"), (4.0, "whole")):
            with pytest.raises(sw.CheckpointError, match=message):
                checkpoints.save(step, *trained(1))
    assert (names(tmp_path), resume(tmp_path)[0].extra) == (["1", "2", "3"], "again")


@pytest.mark.parametrize("keep", [0, None, 1.5, True])
def test_keep_is_a_count(tmp_path, keep):
    with pytest.raises(sw.CheckpointError, match="keep is a whole number"):
        sw.Checkpoints(tmp_path, keep=keep)


def test_nan_in_a_buffer_keeps_the_last_clean_checkpoint(tmp_path):
    model, checkpoints = torch.nn.BatchNorm1d(2), sw.Checkpoints(tmp_path, keep=1)
    for step in range(1, 6):
        model.running_mean.fill_(torch.nan if step > 2 else 0)
        checkpoints.save(step, model)
    assert names(tmp_path) == ["1", "5"]


def test_other_files_under_a_steps_name_are_left_alone(tmp_path):
    model = torch.nn.Linear(2, 2)
    for step in (1, 9):
        sw.export(tmp_path / f"step-{step:08d}", model)
    before, checkpoints = everything(tmp_path), sw.Checkpoints(tmp_path, keep=1)
    assert checkpoints.resume(model) is None
    for step in (2, 3, 4):
        checkpoints.save(step, model)
    with pytest.raises(sw.CheckpointError, match="no checkpoint"):
        checkpoints.save(9, model)
    checkpoints.save(5, model)
    assert before.items() <= everything(tmp_path).items()


def _save_a_plain_model_on_every_rank(folder):
    model, checkpoints = torch.nn.Linear(200, 200), sw.Checkpoints(folder, keep=2)
    checkpoints.resume(model)
    for step in range(1, 20):
        torch.distributed.barrier()
        checkpoints.save(step, model)


def test_every_rank_may_save_a_plain_model(ranks, tmp_path):
    ranks.run(3, _save_a_plain_model_on_every_rank, tmp_path)
    assert sw.Checkpoints(tmp_path).steps() == [19, 18]
