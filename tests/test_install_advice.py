"""Shardwise is not on PyPI, so advice to install it by name could install a stranger's package."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

from shardwise.errors import REQUIREMENTS, ShardwiseError, require_extra

ROOT = Path(__file__).parent.parent
BY_NAME = re.compile(
    r"\b(?:pip[x3]?|uv|poetry|conda|mamba) (?:tool )?(?:install|add)\b[^\n`#]*?[\s'\"]shardwise(?![\w/-])"
)


def test_the_requirements_are_those_of_pyproject():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(REQUIREMENTS.values()) <= {each for name in extras.keys() - {"dev"} for each in extras[name]}


def test_every_module_that_is_asked_for_has_a_requirement():
    asked = {"wandb", "mlflow"}  # The trackers' names come from the command line.
    for text in map(Path.read_text, ROOT.glob("src/**/*.py")):
        for call in ast.walk(ast.parse(text)) if "require_extra(" in text else ():
            if isinstance(call, ast.Call) and getattr(call.func, "id", None) == "require_extra":
                asked |= {node.value for arg in call.args[1:] for node in ast.walk(arg) if type(node) is ast.Constant}
    assert asked == REQUIREMENTS.keys()


def test_the_command_names_the_missing_distributions(monkeypatch):
    for module in ("yaml", "xopen"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ShardwiseError, match=r"Run: pip install pyyaml 'xopen\[zstd\]>=2'$"):
        require_extra("train", "yaml", "tqdm", "xopen")


def test_nothing_advises_installing_shardwise_by_name():
    assert BY_NAME.search("pip install -U 'shardwise[train]'") and not BY_NAME.search("pip install '.[train]'")
    folders = ("src", "docs", "examples", "benchmarks")
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".md", ".sh")]
    assert not [path for path in (*paths, *ROOT.glob("*.md")) if BY_NAME.search(path.read_text())]
