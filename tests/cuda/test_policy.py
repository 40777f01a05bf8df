"""GRPO's loss on GPUs has no race, gives the CPU's numbers, and does not make the host wait within an update."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from tests import emulator
from tests.grpo.batches import flat, learn, make_batch, start
from tests.grpo.conftest import base, settings  # noqa: F401

EVERYTHING = {"kl": 0.5, "updates": 2, "importance": "truncate", "precision": "fp32", "micro_batch_tokens": 80}


@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels for the emulated device.
def _learn_and_trace(settings, batches):  # noqa: F811
    (train_state, policy), place = start(settings), (dist.get_rank(), dist.get_world_size())
    prepared = policy.prepare(batches[0].trajectories, *place)
    for _ in range(2):  # The engine audits a unit's first forward, and waits for that.
        with emulator.trace() as events:
            read = policy.gradients(prepared, *place)
        read()
        train_state.update()
    assert settings.offload or not events.of(emulator.HostWait), events.of(emulator.HostWait)
    return learn(settings, batches)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"offload": True}, marks=pytest.mark.slow),
        pytest.param({"lora_rank": 2, "quantize": "nf4"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_matches_the_cpu(gpus, ranks, settings, options):  # noqa: F811
    run, batches = replace(settings, **EVERYTHING, **options), [make_batch(0, tools=True)]
    on_gpus = gpus.run(2, _learn_and_trace, run, batches)[0]
    for (figures, gradients), (expected, wanted) in zip(on_gpus, ranks.run(2, learn, run, batches)[0], strict=True):
        assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-7)
        torch.testing.assert_close(flat(gradients, wanted), flat(wanted, wanted))
