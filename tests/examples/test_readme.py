"""The code and commands in README.md, taken from that file."""

import contextlib
import re
import shlex
import subprocess
import tomllib

import pytest
import torch
import torch.distributed as dist
import transformers

import shardwise as sw
from tests.examples.support import HUB_MODEL, ROOT, shardwise

README = (ROOT / "README.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.MULTILINE | re.DOTALL)


LINES = [line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines()]
COMMANDS = [argv for line in LINES if (argv := shlex.split(line, comments=True))]


def _run_block(code, tiny, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    tokens = torch.randint(30, (3, 2, 8), generator=torch.Generator().manual_seed(dist.get_rank()))
    with contextlib.chdir(folder):
        exec(code, {"model": model, "batches": [{"input_ids": rows, "labels": rows} for rows in tokens]})
    return sw.full_state_dict(model)


@pytest.mark.parametrize(
    "code", blocks("python"), ids=lambda code: f"line {README[: README.index(code)].count(chr(10))}"
)
def test_the_python_code_trains_a_model(ranks, tiny, tmp_path, code):
    trained = ranks.run(2, _run_block, code, tiny, tmp_path)[0]
    start = transformers.AutoModelForCausalLM.from_pretrained(tiny).state_dict()
    assert not any(torch.equal(trained[name], start[name]) for name in start)
    for folder in re.findall(r'export\("(.*?)"', code):
        exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        torch.testing.assert_close(dict(exported.state_dict()), trained, rtol=0, atol=0)


@pytest.mark.parametrize("argv", [argv for argv in COMMANDS if argv[0] == "shardwise"], ids=lambda argv: argv[1])
def test_the_shardwise_commands_run(clone, tiny, argv):
    """`make test-install` runs the like on fresh interpreters, from the first import to the last destructor."""
    shardwise(clone, *(HUB_MODEL.sub(str(tiny), word) for word in argv[1:]))
    if "--out" in argv:
        assert (clone / argv[argv.index("--out") + 1] / "model/model.safetensors").is_file()


def test_the_make_targets_and_extras_exist():
    """CI runs these itself: `.ci/run` makes the targets and installs the package."""
    code = "\n".join([*LINES, *re.findall(r"(?<!`)`([^`\n]+)`", README)])
    targets = set(re.findall(r"^make ([\w-]+)", code, re.MULTILINE))
    assert {"demo", "test"} <= targets
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True, timeout=30)
    extras = {extra for found in re.findall(r"pip install \S*\[(.*?)\]", code) for extra in found.split(",")}
    assert extras <= tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()


def test_no_code_or_command_is_left_out():
    assert blocks("python")
    assert {argv[0] for argv in COMMANDS} - {"make", "pip"} == {"shardwise"}
