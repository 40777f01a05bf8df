"""`shardwise train --optimizer`."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.cli.commands import SHARDWISE, Command
from tests.emulator.gpus import gpus  # noqa: F401
from tests.train.support import arguments, assert_matches_oracle, rows, train_on

# Gradients that differ in their last bits may round to other 8-bit codes, or other bf16 inputs of Muon's iteration.
# tests/optim holds both to the bit, from equal gradients.
TOLERANCES = {"adamw-8bit": 1e-4, "muon": 1e-3}
every_optimizer = pytest.mark.parametrize("optimizer", TOLERANCES)


@pytest.fixture
def settings(settings, wide_model):
    return replace(settings, model=wide_model, steps=4, weight_decay=0.5)


def _checkpoint_bytes(settings):
    return sum(path.stat().st_size for path in Path(settings.out).glob("checkpoints/step-00000002/*.safetensors"))


@pytest.mark.parametrize(("optimizer", "bytes_each"), [("adamw-8bit", 6.06), ("muon", 8)])
def test_the_curve_is_one_processs_through_a_resume_on_other_ranks(ranks, settings, optimizer, bytes_each):
    settings = replace(settings, optimizer=optimizer)
    first = train_on(ranks, 2, replace(settings, steps=2))
    assert "Training 72,128 of" in first.said, first
    assert _checkpoint_bytes(settings) / 72_128 == pytest.approx(bytes_each, rel=0.08)
    error = train_on(ranks, 2, replace(settings, optimizer="adamw")).error
    assert f"--optimizer was {optimizer}, now adamw" in error
    assert "Resuming from step 2" in train_on(ranks, 1, settings).said
    assert_matches_oracle(settings, TOLERANCES[optimizer])


@every_optimizer
@pytest.mark.parametrize(
    "options",
    [
        {"copies": 2},
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in (
                {"lora_rank": 64},
                {"lora_rank": 64, "quantize": "nf4"},
                {"offload": True},
                {"offload": True, "copies": 2},
                {"strategy": "optimizer", "micro_batch_size": 1},
                {"replicas": 2},
                {"precision": "fp16"},
                {"precision": "fp16", "copies": 2},
                {"residual": True, "grad_dtype": "bf16"},
                {"residual": True, "copies": 2},
            )
        ),
    ],
    ids=str,
)
def test_with_other_options(ranks, settings, optimizer, options):
    settings = replace(settings, optimizer=optimizer, **options)
    for steps in (2, 4):
        outcome = train_on(ranks, 2, replace(settings, steps=steps))
        assert outcome.code == 0, outcome
    assert_matches_oracle(settings, 2e-2 if options.keys() & {"precision", "residual"} else TOLERANCES[optimizer])


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 2])
def test_muon_with_adamws_state_on_the_host(ranks, settings, copies):
    settings = replace(settings, optimizer="muon", offload_state=0.5, copies=copies)
    for steps in (2, 4):
        outcome = train_on(ranks, 2, replace(settings, steps=steps))
        assert outcome.code == 0, outcome
    assert_matches_oracle(settings, TOLERANCES["muon"])


@pytest.mark.slow
@every_optimizer
def test_on_a_device(gpus, settings, optimizer):  # noqa: F811
    settings = replace(settings, optimizer=optimizer, precision="fp32")
    for steps in (2, 4):
        outcome = train_on(gpus, 2, replace(settings, steps=steps))
        assert outcome.code == 0, outcome
    assert_matches_oracle(settings, TOLERANCES[optimizer])


def _start_with_a_huge_loss_scale(patch):
    patch.setattr("shardwise.train.train_state._FIRST_LOSS_SCALE", 2.0**60)


@pytest.mark.slow
@every_optimizer
def test_an_overflow_in_fp16_changes_no_weight(ranks, settings, optimizer):
    settings = replace(settings, optimizer=optimizer, precision="fp16", steps=2, eval_fraction=0.2)
    outcome = train_on(ranks, 2, settings, _start_with_a_huge_loss_scale)
    assert outcome.code == 0 and "Step 2 overflowed" in outcome.said, outcome
    before, after = rows(settings, "eval.jsonl")
    assert before["loss"] == after["loss"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"optimizer": "muon"}, {"optimizer": "adamw-8bit"}, {"quantize": "nf4", "lora_rank": 4}], ids=str
)
def test_a_rank_is_killed_and_replaced(settings, options):
    settings = replace(settings, steps=40, lr=1e-4, copies=2, respawn=True, **options)
    with Command(*SHARDWISE, *arguments(settings), "--nproc=2") as command:
        command.wait_until(lambda: len(rows(settings)) >= 3)
        command.rank(0).kill()
        assert command.finish().code == 0, command.stderr
    assert "Lost rank 0" in command.stderr and 1 in {row["world_size"] for row in rows(settings)}
    assert_matches_oracle(settings, TOLERANCES.get(settings.optimizer, 1e-4))
