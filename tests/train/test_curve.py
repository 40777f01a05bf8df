"""However a run is spread over ranks, it gives the curve and the model of one plain process."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shardwise.train import train_state
from shardwise.train.job import Job
from tests.train.support import TEMPLATE, assert_matches_oracle, mean_loss, oracle, rows, train_on

LAYOUTS = {
    "one rank": (1, {}),
    "uneven microbatches": (3, {"micro_batch_size": 1}),
    "ranks with no samples": (3, {"batch_size": 2}),
    "lockstep with no samples": (3, {"batch_size": 4, "micro_batch_size": 1, "lockstep": True}),
    "grads, recompute": (2, {"strategy": "grads", "recompute": True, "micro_batch_tokens": 50}),
    "one block recomputed": (2, {"recompute_units": 1}),
    "optimizer, no overlap": (2, {"strategy": "optimizer", "prefetch": False, "overlap": False, "bucket_mib": 1}),
    "none, no clipping": (2, {"strategy": "none", "max_grad_norm": 0}),
    "padded": (2, {"packing": False, "micro_batch_tokens": 80}),
    "context": (2, {"context": 2, "micro_batch_tokens": 20}),
    "context of 3, padded": (3, {"context": 3, "packing": False, "recompute": True, "tile_tokens": 8}),
    "two context groups": (4, {"context": 2, "replicas": 2, "lockstep": True, "micro_batch_size": 1}),
    "tensor": (2, {"tensor": 2, "micro_batch_tokens": 20}),
    "tensor and context, padded": (4, {"tensor": 2, "context": 2, "packing": False, "recompute": True}),
    "replicas": (4, {"replicas": 2}),
    "schedule": (2, {"warmup_steps": 2, "schedule": "cosine", "weight_decay": 5.0, "steps": None, "epochs": 2}),
}


SLOW = ("context", "tensor")  # Each is also a part of a quick layout.


@pytest.mark.parametrize("layout", [pytest.param(each, marks=[pytest.mark.slow] * (each in SLOW)) for each in LAYOUTS])
def test_matches_one_process(ranks, settings, layout):
    size, options = LAYOUTS[layout]
    settings = replace(settings, **options)
    outcome = train_on(ranks, size, settings)
    assert outcome.code == 0, outcome
    assert_matches_oracle(settings)
    assert {row["world_size"] for row in rows(settings)} == {size}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}),
        ("mixtral", {"intermediate_size": 24, "num_key_value_heads": 2, "num_local_experts": 4}),
        ("gemma2", {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": 2.0}),
    ],
)
def test_other_families_match_one_process(ranks, settings, tmp_path, family, options):
    sizes = {"vocab_size": 34, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **sizes, **options)
    folder = shutil.copytree(settings.model, tmp_path / family)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    settings = replace(settings, model=str(folder), batch_size=2)
    assert train_on(ranks, 3, settings).code == 0
    assert_matches_oracle(settings)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_stay_close(ranks, settings, precision):
    settings = replace(settings, precision=precision, batch_size=2)
    assert train_on(ranks, 3, settings).code == 0
    assert_matches_oracle(settings, tolerance=2e-2)
    assert [row["loss"] for row in rows(settings)] != pytest.approx([step[0] for step in oracle(settings)[1]], rel=1e-6)


def _say_how_state_rests(patch):
    def update(self, update=train_state.TrainState.update):
        param = self.optimizer.param_groups[0]["params"][0]
        on_host = param._spec.param.context.on_host
        print(param._local.dtype, param.grad.dtype, on_host, self.optimizer.host_share, file=sys.stderr)
        update(self)

    patch.setattr(train_state.TrainState, "update", update)


def test_memory_options_take_effect_and_may_change_on_resume(ranks, settings):
    lean = replace(settings, steps=4, residual=True, grad_dtype="bf16", offload_state=0.5)
    assert "torch.bfloat16 torch.bfloat16 False 0.5" in train_on(ranks, 2, lean, _say_how_state_rests).said
    said = train_on(ranks, 2, replace(settings, offload=True), _say_how_state_rests).said
    assert "Resuming from step 4" in said and "torch.float32 torch.float32 True 0.0" in said
    assert_matches_oracle(settings, tolerance=2e-2)


def _start_with_too_high_a_loss_scale(patch):
    patch.setattr(train_state, "_FIRST_LOSS_SCALE", 2.0**16)


def test_fp16_skips_steps_that_overflow_and_remembers_its_scale(ranks, settings):
    settings = replace(settings, precision="fp16", steps=10)
    outcome = train_on(ranks, 2, settings, _start_with_too_high_a_loss_scale)
    assert "Step 1 overflowed" in outcome.said
    assert rows(settings)[0]["grad_norm"] is None
    assert train_on(ranks, 2, replace(settings, steps=11), _start_with_too_high_a_loss_scale).code == 0
    assert rows(settings)[10]["grad_norm"] > 0


def test_lora_resumes_at_another_size_and_exports_both_forms(ranks, settings):
    settings = replace(settings, lora_rank=2, lr=1e-2)
    assert train_on(ranks, 3, replace(settings, steps=3)).code == 0
    assert "Resuming from step 3" in train_on(ranks, 2, settings).said
    expected = assert_matches_oracle(settings)

    base = transformers.AutoModelForCausalLM.from_pretrained(settings.model)
    adapted, probe = peft.PeftModel.from_pretrained(base, Path(settings.out, "adapter")), torch.arange(30)[None]
    torch.testing.assert_close(adapted(probe).logits, expected(probe).logits, rtol=0, atol=1e-3)


def test_what_a_run_leaves(ranks, settings):
    settings = replace(settings, eval_fraction=0.1, eval_every=3, tensorboard=True, export_dtype="fp32")
    outcome = train_on(ranks, 3, settings, draws=True)
    trained, out = assert_matches_oracle(settings), Path(settings.out)

    assert "Read 23 rows" in outcome.said
    assert "tokens/s" in outcome.said
    assert list(rows(settings)[0]) == ["step", "loss", "grad_norm", "lr", "tokens", "seconds", "world_size"]
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert transformers.AutoTokenizer.from_pretrained(out / "model").chat_template == TEMPLATE

    held_out, evaluations = Job.prepare(settings).corpus.held_out, rows(settings, "eval.jsonl")
    assert len(held_out) < 3  # So a rank had none.
    assert [row["step"] for row in evaluations] == [0, 3, 6, 7]
    expected = mean_loss(trained, [held_out[index] for index in range(len(held_out))]).item()
    assert evaluations[-1]["loss"] == pytest.approx(expected, rel=1e-4)

    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx([r["loss"] for r in rows(settings)])
    assert [event.step for event in board.Scalars("eval/loss")] == [0, 3, 6, 7]


def test_a_loss_that_is_not_finite_ends_the_run(ranks, settings):
    settings = replace(settings, lr=1e30, weight_decay=1e8, save_every=1)
    outcome = train_on(ranks, 2, settings)
    failed = len(rows(settings)) + 1
    assert f"diverged at step {failed}" in outcome.error
    assert not Path(settings.out, "model").exists()
    assert not Path(settings.out, "checkpoints", f"step-{failed:08d}").exists()
