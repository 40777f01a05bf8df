import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.support.pool import RankPool


@pytest.fixture(scope="package")
def ranks():
    """Not forked: a fork server whose imports have so much as asked for a GPU leaves CUDA unusable in its forks."""
    pool = RankPool(preload=None)
    yield pool
    pool.close()


def _on_own_gpu(function, args, kwargs):
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    return function(*args, **kwargs)


@pytest.fixture
def gpus(ranks):
    """The emulator's fixture of this name on real GPUs, so that a test imported from tests/cuda runs as it stands.

    Ranks that outnumber the GPUs share them over gloo, since NCCL refuses two ranks on one GPU.
    """
    pytest.importorskip("psutil")
    from tests.cli import commands

    count = torch.cuda.device_count()

    def run(size, function, *args, deadline=240, dying=(), **kwargs):
        backend = "cpu:gloo,cuda:nccl" if size <= count else "gloo"
        return ranks.run(size, _on_own_gpu, function, args, kwargs, deadline=deadline, backend=backend, dying=dying)

    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    options = {"preload": None, "CUDA_VISIBLE_DEVICES": visible}
    return SimpleNamespace(
        run=run,
        command=partial(commands.Command, **options),
        run_command=partial(commands.run, **options),
        nccl_size=min(2, count),
    )
