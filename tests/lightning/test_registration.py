"""The entry point that every `import torch` calls. The Lightning here is only a registry, or a broken one."""

import sys
from pathlib import Path

import pytest

import shardwise
from tests.cli.commands import run

SOURCE = Path(shardwise.__file__).parent.parent
REGISTRY = """
class Registry(dict):
    def register(self, name, make, description):
        self[name] = make

StrategyRegistry = Registry()
"""
OTHER_HOOK = """
class Asking:
    def find_spec(self, name, path, target=None):
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        return next(filter(None, specs), None)

sys.meta_path.insert(1, Asking())
"""


def python(folder, code):
    """With nothing installed but Shardwise and what is in `folder`."""
    start = (
        f"import sys; sys.path += {[str(SOURCE), str(folder)]}; from shardwise.lightning.registration import install"
    )
    command = run(sys.executable, "-I", "-S", "-c", f"{start}\n{code}")
    assert command.code == 0, command.stderr
    return command.stdout.strip()


def test_it_needs_only_the_standard_library_and_sets_no_hook_without_lightning(tmp_path):
    assert python(tmp_path, "before = list(sys.meta_path); install(); print(sys.meta_path == before)") == "True"


@pytest.mark.parametrize(
    ("source", "between", "expected"),
    [(REGISTRY, "", "['shardwise']"), (REGISTRY, OTHER_HOOK, "['shardwise']"), ("StrategyRegistry = ()", "", "[]")],
    ids=["plain", "another hook", "a changed registry"],
)
def test_lightning_imports_whatever_happens(tmp_path, source, between, expected):
    (tmp_path / "lightning/pytorch").mkdir(parents=True)
    (tmp_path / "lightning/pytorch/strategies.py").write_text(source)
    code = f"install()\n{between}\nfrom lightning.pytorch.strategies import StrategyRegistry as names\ninstall()"
    assert python(tmp_path, f"{code}\nprint(list(names))") == expected
