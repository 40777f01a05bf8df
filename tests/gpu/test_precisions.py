"""Every precision under every strategy, and with offload, against one plain process."""

import pytest

from tests.cuda.test_training import PRECISIONS, test_offload, train_in  # noqa: F401
from tests.gpu.layouts import NEEDS_GPU
from tests.support.parity import STRATEGIES

pytestmark = NEEDS_GPU


def train_in_every_precision(strategy):
    for name in PRECISIONS:
        train_in(name, strategy=strategy)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_precision(gpus, size, strategy):
    gpus.run(size, train_in_every_precision, strategy)
