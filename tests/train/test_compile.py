"""`--compile` on its real back end, Inductor, from an empty cache."""

from dataclasses import replace
from functools import partial

import pytest

from tests.support.pool import RankPool
from tests.train.support import assert_matches_oracle, train_on


@pytest.fixture
def ranks():
    """Ranks of their own, since a process keeps what it has compiled."""
    pool = RankPool()
    yield pool
    pool.close()


def _set_up_inductor(cache, vectorized, patch):
    from torch._inductor import config

    patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache))
    patch.setattr(config, "compile_threads", 1)
    if not vectorized:
        patch.setattr(config.cpp, "vec_isa_ok", False)  # Trying out the vector units takes longer than all the rest.


@pytest.mark.timeout(900)
@pytest.mark.parametrize("vectorized", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiled_blocks_match_one_process(ranks, settings, tmp_path, vectorized):
    cache = tmp_path / "inductor"
    before = partial(_set_up_inductor, cache, vectorized)
    outcome = train_on(ranks, 2, replace(settings, compile=True), before, deadline=800)
    assert outcome.code == 0, outcome
    assert_matches_oracle(settings)
    graphs = "".join(path.read_text() for path in cache.rglob("*.py"))
    assert "_forward']" in graphs and "_backward']" in graphs and any(cache.rglob("*.so"))
