"""The manual: each page opens with commands that run, and each link leads somewhere."""

import re
import tarfile

import pytest

from tests.examples.manual import FENCED, FOR_LOOKING_UP, lines_to_run, run_lines
from tests.examples.support import ROOT

PAGES = sorted(path.name for path in (ROOT / "docs").glob("*.md"))
WITH_LINKS = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples/README.md", *(ROOT / "docs").glob("*.md")]
NEEDS_VLLM = {"rollout-servers.md"}  # tests/grpo/test_servers.py runs it.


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


@pytest.mark.parametrize("page", [page for page in PAGES if page not in FOR_LOOKING_UP | NEEDS_VLLM])
def test_the_commands_that_open_a_page_run(request, tmp_path, tiny, page):
    replacements, variables = SET_UP[page](request, tmp_path) if page in SET_UP else ({}, {})
    run_lines(lines_to_run(page), tmp_path, tiny, replacements, variables)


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
