"""The manual: each page opens with commands that run, and each link leads somewhere."""

import re
import shlex
import subprocess
import sys
import tarfile

import pytest

from tests.cli.commands import SHARDWISE, run
from tests.examples.support import HUB_MODEL, ROOT

PAGES = sorted(path.name for path in (ROOT / "docs").glob("*.md"))
WITH_LINKS = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *(ROOT / "docs").glob("*.md")]
FOR_LOOKING_UP = {"README.md", "glossary.md"}
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def with_a_bucket(request, folder):
    bucket = request.getfixturevalue("bucket")
    return {"s3://my-bucket/": bucket.url()}, bucket.variables


def with_a_deepspeed_checkpoint(request, folder):
    with tarfile.open(ROOT / "tests/checkpoint/deepspeed_checkpoints.tar.xz") as archive:
        archive.extractall(folder / "releases", filter="data")
    return {"my-deepspeed-run": "releases/0.20.4/zero3"}, {}


SET_UP = {"object-stores.md": with_a_bucket, "deepspeed.md": with_a_deepspeed_checkpoint}
"""For a page whose commands need a server or files: a function of pytest's `request` and the working folder.

It returns the text to replace in the commands, and the variables to run them with.
"""


def lines_to_run(page):
    """Those of the page's first block, or of all the tutorial's."""
    text = (ROOT / "docs" / page).read_text()
    first, *rest = FENCED.finditer(text)
    assert first[1] == "sh" and text.count("\n", 0, first.start()) < 15, "The page does not open with a command."
    blocks = [first, *(block for block in rest if block[1] == "sh" and page == "tutorial.md")]
    return [line for block in blocks for line in block[2].replace("\\\n", "").splitlines()]


@pytest.mark.parametrize("page", [page for page in PAGES if page not in FOR_LOOKING_UP])
def test_the_commands_that_open_a_page_run(request, clone, tiny, page):
    replacements, variables = SET_UP[page](request, clone) if page in SET_UP else ({}, {})
    variables = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(clone / "cache"), **variables}
    for config in (ROOT / "examples").glob("*.yaml"):
        (clone / config.name).write_text(HUB_MODEL.sub(str(tiny), config.read_text()))
        replacements[f"examples/{config.name}"] = config.name
    for line in lines_to_run(page):
        for old, new in replacements.items():
            line = line.replace(old, new)
        match shlex.split(HUB_MODEL.sub(str(tiny), line), comments=True):
            case [] | ["pip", "install", *_]:
                continue
            case ["make", *arguments]:  # CI makes the targets itself.
                subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True, timeout=30)
                continue
            case ["shardwise", *arguments]:
                done = run(*SHARDWISE, *arguments, cwd=clone, **variables)
            case ["python", script, *arguments] if script.startswith("examples/"):
                done = run(sys.executable, script, *arguments, cwd=clone, **variables)
            case _:
                pytest.fail(f"This test cannot run: {line}")
        assert bool(done.code) == ("# Fails" in line), f"{line}\n{done.stderr}"


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(path):
    found = re.findall(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)\)", FENCED.sub("", path.read_text()))
    return [((path.parent / name).resolve() if name else path, anchor) for name, anchor in found]


def is_broken(target, anchor):
    return not target.exists() or (bool(anchor) and anchor not in anchors(target))


def test_every_link_leads_somewhere():
    broken = [f"{path.name}: {to.name}#{at}" for path in WITH_LINKS for to, at in links(path) if is_broken(to, at)]
    for path in (ROOT / "src").rglob("*.py"):
        named = re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", path.read_text())
        broken += [f"{path.name}: {name}#{anchor}" for name, anchor in named if is_broken(ROOT / name, anchor)]
    assert not broken, "\n".join(broken)


def test_the_index_lists_every_page():
    listed = {target.name for target, _ in links(ROOT / "docs/README.md")}
    assert set(PAGES) - listed <= {"README.md"}
