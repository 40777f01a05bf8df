import sys
import warnings

import pytest

from shardwise import ShardwiseError, __version__
from shardwise.cli import main
from shardwise.cli.commands import run as run_command
from shardwise.launch import console
from shardwise.terminal import printable
from tests.cli.commands import run


@pytest.mark.parametrize(
    ("argv", "expected"),
    [("--help", "train"), ("--version", __version__), ("train --help", "--batch-size"), ("run --help", "--nproc")],
)
def test_help_answers_without_torch(argv, expected):
    command = run(sys.executable, "-X", "importtime", "-m", "shardwise", *argv.split())
    imported = {line.rpartition("|")[2].strip() for line in command.stderr.splitlines()}
    assert command.code == 0
    assert expected in command.stdout
    assert "shardwise.cli" in imported
    assert not imported & {"torch", "numpy", "transformers"}


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ("", "COMMAND"),
        ("trian", "invalid choice"),
        ("run", "SCRIPT"),
        ("run --nproc 0 x.py", "--nproc_per_node: expected a whole number above 0"),
        ("run absent.py", "no script absent.py"),
        ("train m d", "--out"),
        ("train m d --out o --lr nan", "--lr: expected"),
        ("train m d --out o --steps 1.5", "--steps: expected"),
        ("train m d --out o --seed -1", "--seed: expected"),
        ("train m d --out o --strategy zero3", "invalid choice"),
        ("train m d --out o --colour", "--colour"),
        ("train m d --out o --eval-every 5", "needs held-out data"),
        ("train m d --out o --lora-alpha 8", "needs --lora-rank"),
        ("train m d --out o --offload-state 1.5", "from 0 to 1"),
        ("train m d --out o --offload --offload-state 1", "not allowed with"),
        ("train m d --out o --residual --precision fp32", "only in bf16"),
        ("train m d --out o --grad-dtype bf16 --precision fp16", "needs fp32 gradients"),
        ("train m d --out o --nproc 3 --replicas 2", "does not divide"),
        ("run \x1b]0;title\x07", r"\x1b]0;title\x07"),
        ("train m d --out o \x1b[2J", r"\x1b[2J"),
    ],
)
def test_a_wrong_command_gets_one_line(argv, expected, capsys):
    try:
        code = main(argv.split())
    except SystemExit as exit:
        code = exit.code
    (line,) = capsys.readouterr().err.splitlines()
    assert code in (1, 2)
    assert expected in line
    assert line.isprintable()


@pytest.mark.parametrize(("error", "line"), [(ShardwiseError("no"), "shardwise: no"), (KeyError(1), "KeyError: 1")])
def test_tracebacks_come_only_on_request(error, line, monkeypatch, capsys):
    def fail(args):
        raise error

    monkeypatch.setattr(run_command, "_run", fail)
    assert main(["run", "x.py"]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert line in message

    monkeypatch.setenv("SHARDWISE_TRACEBACK", "1")
    assert main(["run", "x.py"]) == 1
    assert "in fail" in capsys.readouterr().err


def test_printable_keeps_text_and_spells_out_controls():
    assert printable("naïve 日本語\tok\n") == "naïve 日本語\tok\n"
    assert printable("\x9b2J\r\u202e\udcff") == r"\x9b2J\r\u202e\udcff"


def test_only_shardwises_own_warnings_lose_their_file_and_line(capsys):
    with warnings.catch_warnings(record=True) as others:
        warnings.simplefilter("always")
        console.tidy_warnings()
        warnings.warn_explicit("Ours.", UserWarning, console.__file__, 1)
        warnings.warn_explicit("A reward's.", UserWarning, __file__, 1)
    assert capsys.readouterr().err == "shardwise: Ours.\n"
    assert [str(each.message) for each in others] == ["A reward's."]
