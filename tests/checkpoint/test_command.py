"""`shardwise checkpoint`."""

import errno
import json
import os
import pty
import sys
import termios
import threading
from contextlib import suppress

import pytest
import torch
from safetensors.torch import save_file

import shardwise as sw
from shardwise.cli import main
from tests.checkpoint import export_cases
from tests.checkpoint.export_cases import assert_same, reopen, weights_in
from tests.checkpoint.test_damage import FIXTURE
from tests.checkpoint.training import assert_identical, build, files_in, flip, loaded_plain, local_state, only, trained
from tests.cli import commands


@pytest.fixture
def run(capsys):
    """Gives the output of a command that succeeds, or the message of one that is expected to fail."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found = main(["checkpoint", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert found == status, err
        assert (out if status else err) == ""
        return err if status else out

    return run


@pytest.fixture
def saved(tmp_path):
    sw.save(tmp_path / "saved", *trained(), extra={"step": 2})
    return tmp_path / "saved"


def test_the_installed_command_inspects_a_checkpoint():
    command = commands.run(*commands.SHARDWISE, "checkpoint", "inspect", FIXTURE, "--tensors")
    lines = [" ".join(line.split()) for line in command.stdout.splitlines()]
    assert (command.code, command.stderr) == (0, "")
    assert lines[:6] == [
        "format native",
        "saved by 2 ranks",
        "model 7 tensors, 106 elements, 416 bytes, float32, bfloat16, int64",
        "optimizer 4 tensors, 186 elements, 744 bytes, float32, 1 group, exp_avg, exp_avg_sq",
        "state scheduler",
        "extra {'step': 7}",
    ]
    assert "model/0.weight float32 [3, 30] = 2.weight" in lines


def test_names_in_a_checkpoint_do_not_control_the_terminal(run, tmp_path):
    model = torch.nn.ModuleDict({"a\x1b[2J\nb": torch.nn.Linear(1, 1, bias=False)})
    sw.save(tmp_path, model)
    assert "model/a?[2J?b.weight" in run("inspect", tmp_path, "--tensors")
    flip(only(tmp_path, "*.safetensors"), -1)
    assert "\x1b" not in run("verify", tmp_path, status=1)


def test_verify_and_convert_find_a_flipped_bit(run, saved, tmp_path):
    assert "every checksum matches" in run("verify", saved)
    run("convert", saved, tmp_path / "copy", "--to", "native")
    before, damaged = files_in(tmp_path / "copy"), only(saved, "*.safetensors")
    flip(damaged, -20)
    assert f"{damaged} is damaged" in run("verify", saved, status=1)
    assert f"{damaged} is damaged" in run("convert", saved, tmp_path / "copy", "--to", "native", status=1)
    assert files_in(tmp_path / "copy") == before


def test_everything_survives_a_trip_through_dcp(run, saved, tmp_path):
    run("convert", saved, tmp_path / "dcp", "--to", "dcp")
    assert "dcp" in run("inspect", tmp_path / "dcp").splitlines()[0]
    run("verify", tmp_path / "dcp")
    run("convert", tmp_path / "dcp", tmp_path / "back", "--to", "native")
    assert_identical(loaded_plain(tmp_path / "back"), local_state(*trained()))
    assert sw.load(tmp_path / "back", build()[0]).extra == {"step": 2}


def test_weights_only_leaves_out_the_rest(run, saved, tmp_path):
    run("convert", saved, tmp_path / "weights", "--to", "native", "--weights-only")
    model, optimizer = build(1)
    result = sw.load(tmp_path / "weights", model, optimizer, strict=False)
    assert (result.missing, result.extra) == (["optimizer"], None)
    assert_same(model.state_dict(), trained()[0].state_dict())


def _save_sharded(path, kind):
    sw.save(path, sw.shard(export_cases.build(kind).bfloat16()))


@pytest.mark.parametrize("kind", ["tied", "mixtral", "t5"])
def test_a_sharded_save_becomes_a_folder_for_from_pretrained(ranks, run, tmp_path, kind):
    ranks.run(2, _save_sharded, tmp_path / "saved", kind)
    expected = export_cases.build(kind).bfloat16()
    run("convert", tmp_path / "saved", tmp_path / "hf", "--to", "hf", "--max-file-gb", "5e-6")
    assert max(path.stat().st_size for path in (tmp_path / "hf").glob("model-*")) <= 5000
    assert_same(reopen(kind, tmp_path / "hf").state_dict(), expected.state_dict())
    run("convert", tmp_path / "saved", tmp_path / "hf", "--to", "hf", "--dtype", "float32")
    assert_same(reopen(kind, tmp_path / "hf").state_dict(), expected.float().state_dict())


def test_a_head_that_was_untied_by_hand_is_not_declared_tied(run, tmp_path):
    model = export_cases.build("tied")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    sw.save(tmp_path / "saved", model)
    run("convert", tmp_path / "saved", tmp_path / "hf", "--to", "hf")
    assert not json.loads((tmp_path / "hf" / "config.json").read_text())["tie_word_embeddings"]
    assert_same(reopen("tied", tmp_path / "hf").state_dict(), model.state_dict())


def test_a_hugging_face_folder_becomes_a_checkpoint(run, tmp_path):
    model = export_cases.build("tied")
    model.save_pretrained(tmp_path / "hf", max_shard_size=5000)
    assert "Only what the hf format can show" in run("verify", tmp_path / "hf")
    run("convert", tmp_path / "hf", tmp_path / "native", "--to", "native")
    other = type(model)(model.config)
    sw.load(tmp_path / "native", other)
    assert_same(other.state_dict(), model.state_dict())
    run("convert", tmp_path / "native", tmp_path / "again", "--to", "hf")
    assert_same(weights_in(tmp_path / "again"), weights_in(tmp_path / "hf"))
    assert_same(reopen("tied", tmp_path / "again").state_dict(), model.state_dict())


def test_a_model_of_no_library_keeps_every_name_and_is_told_of_the_missing_config(run, saved, tmp_path):
    assert "no config.json" in run("convert", saved, tmp_path / "hf", "--to", "hf")
    assert_same(weights_in(tmp_path / "hf"), trained()[0].state_dict())


def test_wrong_input_gets_one_line_and_loses_nothing(run, saved, tmp_path):
    before, out = files_in(saved), tmp_path / "out"
    sw.save(tmp_path / "partial", build()[0], trainable_only=True)
    save_file({"w": torch.ones(9)}, tmp_path / "cut.safetensors")
    os.truncate(tmp_path / "cut.safetensors", 80)
    (tmp_path / "odd").mkdir()
    (tmp_path / "odd" / "model.safetensors.index.json").write_text('{"weight_map": []}')
    cases = {
        "it is not a folder": ["inspect", tmp_path / "absent"],
        f"Give its folder, {saved}": ["inspect", saved / "shardwise.json"],
        "partial, saved": ["verify", tmp_path],
        "cut.safetensors is missing or damaged": ["verify", tmp_path / "cut.safetensors"],
        "has no weight_map": ["verify", tmp_path / "odd"],
        "is the checkpoint that is being converted": ["convert", saved, saved, "--to", "dcp"],
        "in the native format": ["convert", saved, tmp_path / "partial", "--to", "dcp"],
        "only with --to hf": ["convert", saved, out, "--to", "native", "--dtype", "float16"],
        "only the trainable weights": ["convert", tmp_path / "partial", out, "--to", "hf"],
        "absent.json": ["convert", saved, out, "--to", "hf", "--config", tmp_path / "absent.json"],
    }
    for expected, arguments in cases.items():
        message = run(*arguments, status=1)
        assert expected in message and message.count("\n") == 1
    assert files_in(saved) == before and not out.exists()


@pytest.mark.parametrize("has_tqdm", [True, False])
@pytest.mark.parametrize(("action", "label"), [("verify", "verifying"), ("convert", "converting")])
def test_a_terminal_gets_a_progress_bar(saved, tmp_path, monkeypatch, has_tqdm, action, label):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    shown = bytearray()

    def watch():
        with suppress(OSError):  # The terminal's closing.
            while data := os.read(screen, 4096):
                shown.extend(data)

    watcher = threading.Thread(target=watch)
    watcher.start()
    with open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        if not has_tqdm:
            patch.setitem(sys.modules, "tqdm", None)
        rest = [str(tmp_path / "out"), "--to", "native"] if action == "convert" else []
        assert main(["checkpoint", action, str(saved), *rest]) == 0
    watcher.join()
    os.close(screen)
    assert f"{label}: 100%" in shown.decode()


def _peak_growth(*arguments):
    """How far this process's resident memory, mapped files included, rises during a command."""

    def status(field):
        with open("/proc/self/status") as lines:
            return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024

    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = status("VmRSS")
    assert main(["checkpoint", *map(str, arguments)]) == 0
    return status("VmHWM") - before


def _growth_by_command(folder):
    commands = [["inspect", folder / "saved"], ["verify", folder / "saved"]]
    commands += [["convert", folder / "saved", folder / to, "--to", to] for to in ("native", "dcp", "hf")]
    commands += [["convert", folder / to, folder / "native", "--to", "native"] for to in ("dcp", "hf")]
    return [_peak_growth(*command) for command in commands]


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux's peak memory counter")
def test_memory_does_not_grow_with_depth(ranks, tmp_path):
    growth = {}
    for layers in (2, 24):
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(layers)))  # 4 MiB each.
        sw.save(tmp_path / str(layers) / "saved", model)
        (growth[layers],) = ranks.run(1, _growth_by_command, tmp_path / str(layers))
    assert max(growth[24]) < 24 << 20, growth


def test_a_copy_of_a_lightning_file_that_fails_leaves_the_file_that_was_there(tmp_path, monkeypatch):
    source, target = tmp_path / "new.ckpt", tmp_path / "old.ckpt"
    torch.save({"model": {"weight": torch.ones(2)}}, source)
    target.write_bytes(b"old")
    convert = ["checkpoint", "convert", str(source), str(target), "--to", "lightning"]

    def fill_the_disk(original, file, length):
        file.write(original.read(10))
        raise OSError(errno.ENOSPC, "No space left")

    with monkeypatch.context() as patch:
        patch.setattr("shutil.copyfileobj", fill_the_disk)
        assert main(convert) == 1
    assert target.read_bytes() == b"old" and sorted(tmp_path.iterdir()) == [source, target]
    assert main(convert) == 0
    assert target.read_bytes() == source.read_bytes()
