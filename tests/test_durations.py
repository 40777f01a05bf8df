import json
from types import SimpleNamespace

from tests.support.durations import Recorder, longest_first


def test_new_files_go_first_then_the_longest_and_each_keeps_its_order():
    names = ["short.py::b", "short.py::a", "long.py::z", "long.py::y[a::b]", "new.py::c"]
    ordered = longest_first([SimpleNamespace(nodeid=name) for name in names], {"short.py": 1, "long.py": 9})
    assert [item.nodeid for item in ordered] == [names[index] for index in (4, 2, 3, 0, 1)]


def test_a_record_sums_each_file_keeps_those_that_did_not_run_and_drops_those_that_are_gone(tmp_path):
    record = tmp_path / "durations.json"
    record.write_text(json.dumps({"ran.py": 50, "idle.py": 2, "gone.py": 3}))
    for name in ("ran.py", "idle.py"):
        (tmp_path / name).touch()
    recorder = Recorder(record, tmp_path)
    for name, seconds in (("ran.py::a", 1.01), ("ran.py::b", 0.5)):
        recorder.pytest_runtest_logreport(SimpleNamespace(nodeid=name, duration=seconds))
    recorder.pytest_sessionfinish()
    assert json.loads(record.read_text()) == {"idle.py": 2, "ran.py": 1.5}
