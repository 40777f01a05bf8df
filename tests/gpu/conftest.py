import pytest

from tests.support.pool import RankPool


@pytest.fixture(scope="package")
def ranks():
    """Not forked: a fork server whose imports have so much as asked for a GPU leaves CUDA unusable in its forks."""
    pool = RankPool(preload=None)
    yield pool
    pool.close()
