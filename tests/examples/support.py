import contextlib
import io
import re
import runpy
from pathlib import Path
from unittest import mock

from tests.cli.commands import SHARDWISE, run

ROOT = Path(__file__).parents[2]
HUB_MODEL = re.compile(r"HuggingFaceTB/\S+")


def shardwise(folder, *argv, **options):
    """Run the command in `folder`, with no network, and return what it printed."""
    done = run(*SHARDWISE, *argv, cwd=folder, HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(folder / "cache"), **options)
    assert done.code == 0, done.stderr
    return done.stdout


def as_main(folder, script, *argv):
    """Run an example on a rank of the pool, which starts far sooner than a command. Returns what it printed."""
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        mock.patch("sys.argv", [script, *map(str, argv)]),
    ):
        runpy.run_path(f"examples/{script}", run_name="__main__")
    return printed.getvalue()
