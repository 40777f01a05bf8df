"""A pytest plugin that starts the longest test files first, so that the workers end together."""

import json
from collections import Counter
from pathlib import Path

import pytest

RECORD = Path(__file__).parents[1] / "durations.json"


def pytest_addoption(parser):
    parser.addoption("--record-durations", action="store_true", help=f"rewrite tests/{RECORD.name} from this run")


def pytest_configure(config):
    if config.getoption("record_durations") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(RECORD, config.rootpath))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items[:] = longest_first(items, json.loads(RECORD.read_text()))


def longest_first(items, seconds):
    """A file's tests keep their order. A file with no record may be long, so it goes before the rest."""
    return sorted(items, key=lambda item: (-seconds.get(_file(item), float("inf")), _file(item)))


def _file(test):
    return test.nodeid.partition("::")[0]


class Recorder:
    """Files that did not run keep their record for as long as they exist."""

    def __init__(self, path, root):
        self._path, self._root, self._seconds = path, root, Counter()

    def pytest_runtest_logreport(self, report):
        self._seconds[_file(report)] += report.duration

    def pytest_sessionfinish(self):
        seconds = json.loads(self._path.read_text()) | self._seconds
        kept = {file: round(seconds[file], 1) for file in sorted(seconds) if (self._root / file).exists()}
        self._path.write_text(json.dumps(kept, indent=2) + "\n")
