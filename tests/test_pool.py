import os

from tests.support.pool import RankPool


def _surroundings():
    return os.environ.get("SHARDWISE_SET_BY_A_TEST"), os.getcwd()


def test_workers_inherit_nothing_from_the_test_that_starts_them(monkeypatch, tmp_path, request):
    monkeypatch.setenv("SHARDWISE_SET_BY_A_TEST", "1")
    monkeypatch.chdir(tmp_path)
    pool = RankPool()
    request.addfinalizer(pool.close)
    assert pool.run(1, _surroundings) == [(None, str(request.config.invocation_params.dir))]
    assert _surroundings() == ("1", str(tmp_path))
