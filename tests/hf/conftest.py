import pytest

from tests.support.pool import RankPool
from tests.train.support import save_tiny_model


@pytest.fixture(scope="session")  # A worker enters the package anew for each file.
def ranks():
    """Ranks of their own, since DeepSpeed changes a process for good when it is imported."""
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_model(folder)
    return str(folder)
