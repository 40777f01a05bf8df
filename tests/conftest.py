import pytest
import torch

from tests.support.pool import RankPool

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()
