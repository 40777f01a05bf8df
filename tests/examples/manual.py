"""Running the commands of a page of the manual."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.cli.commands import SHARDWISE, run
from tests.examples.support import HUB_MODEL, ROOT

FOR_LOOKING_UP = {"README.md", "glossary.md"}
"""The pages that have no command."""
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def lines_to_run(page):
    """Those of the page's first block, or of all the tutorial's."""
    text = (ROOT / "docs" / page).read_text()
    first, *rest = FENCED.finditer(text)
    assert first[1] == "sh" and text.count("\n", 0, first.start()) < 15, "The page does not open with a command."
    blocks = [first, *(block for block in rest if block[1] == "sh" and page == "tutorial.md")]
    return [line for block in blocks for line in block[2].replace("\\\n", "").splitlines()]


def run_lines(lines, folder, model, replacements, variables):
    """In `folder`, which is given the examples, and with `model` in place of the one from the hub."""
    (folder / "examples").symlink_to(ROOT / "examples")
    variables = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache"), **variables}
    for config in (ROOT / "examples").glob("*.yaml"):
        (folder / config.name).write_text(HUB_MODEL.sub(str(model), config.read_text()))
        replacements[f"examples/{config.name}"] = config.name
    for line in lines:
        for old, new in replacements.items():
            line = line.replace(old, new)
        match shlex.split(HUB_MODEL.sub(str(model), line), comments=True):
            case [] | ["pip", "install", *_]:
                continue
            case ["make", *arguments]:  # CI makes the targets itself.
                subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True, timeout=30)
                continue
            case ["shardwise", *arguments]:
                done = run(*SHARDWISE, *arguments, cwd=folder, **variables)
            case ["python", script, *arguments] if script.startswith("examples/"):
                done = run(sys.executable, script, *arguments, cwd=folder, **variables)
            case _:
                pytest.fail(f"This test cannot run: {line}")
        assert bool(done.code) == ("# Fails" in line), f"{line}\n{done.stderr}"
