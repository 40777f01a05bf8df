import gc
import os
import secrets

import pytest
import torch

from tests.support.forkserver import NO_METADATA_SERVICE, ONE_THREAD
from tests.support.pool import RankPool

pytest_plugins = ["tests.support.durations", "tests.support.buckets"]

torch.set_num_threads(1)
os.environ.update(ONE_THREAD | NO_METADATA_SERVICE)
os.environ["SHARDWISE_SECRET"] = secrets.token_hex(16)  # So that no test makes a file in the home folder.

# With more ranks than cores, a gloo thread that wakes and takes the core spins on a lock that the thread it displaced
# holds. Under this policy a thread that wakes waits its turn. Every process that a test starts inherits it.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # Leaving the imports out makes a full collection cheap.


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports objects that are still there at exit as leaks.


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()
