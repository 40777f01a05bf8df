import multiprocessing

import pytest

from tests.support.pool import RankPool


@pytest.fixture(scope="package")
def ranks():
    """Spawned: a fork server whose imports have so much as asked for a GPU leaves CUDA unusable in its children."""
    pool = RankPool()
    pool._context = multiprocessing.get_context("spawn")
    yield pool
    pool.close()
