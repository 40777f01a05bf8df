"""The loss, its figures and every gradient are those of TRL's `GRPOTrainer` on the same completions, step by step."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from shardwise.train.pretrained import Pretrained, add_lora
from tests.grpo.batches import GROUP, flat, learn, make_batch
from tests.hf.support import launched
from tests.train.support import load_as_nf4, save_tiny_model

FIGURES = {
    "grpo_loss": "loss",
    "kl": "kl",
    "clipped": "clip_ratio/region_mean",
    "importance": "sampling/importance_sampling_ratio/mean",
    "importance_capped": "sampling/frac_modified_importance_sampling_ratio",
}


def _as_rollout(batch):
    rollout = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []}
    for each in batch.trajectories:
        first, logprobs = each.sampled.argmax(), np.zeros(len(each.ids))
        logprobs[each.sampled] = each.engine_logprobs
        parts = each.ids[:first], each.ids[first:], logprobs[first:], each.sampled[first:].astype(int)
        for column, part in zip(rollout.values(), parts, strict=True):
            column.append(part.tolist())
    return rollout


@launched(as_ranks=False)
def _trl_steps(settings, batches):
    """A whole `train()`, with TRL's own advantages, reference and optimizer. Only generation is ours."""
    import datasets
    import trl

    is_weighted = settings.importance_mode != "none"
    gradients, waiting = [], list(batches)

    class Trainer(trl.GRPOTrainer):
        def compute_loss(self, *arguments, **options):
            self.use_vllm = is_weighted  # TRL weighs tokens only if it takes their log-probabilities to be vLLM's.
            try:
                return super().compute_loss(*arguments, **options)
            finally:
                self.use_vllm = False

    class Record(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append({name: each.grad.clone() for name, each in model.named_parameters() if each.requires_grad})

    pretrained, size = Pretrained.find(settings.model), len(batches[0].rewards)
    model = (
        load_as_nf4(settings.model) if settings.quantize else pretrained.load(replace(settings, lora_rank=0), "auto")
    )
    torch.manual_seed(settings.seed)
    model = add_lora(model, settings) if settings.lora_rank else model
    config = trl.GRPOConfig(
        output_dir=settings.out,
        use_cpu=True,
        disable_dropout=True,
        router_aux_loss_coef=0.0,  # TRL would balance experts even where the model's config does not ask for it.
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
        max_steps=len(batches) * settings.updates,
        per_device_train_batch_size=size,
        num_generations=GROUP,
        learning_rate=settings.peak_lr,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        temperature=settings.temperature,
        beta=settings.kl,
        num_iterations=settings.updates,
        epsilon=settings.clip_low,
        epsilon_high=settings.clip_high,
        mask_truncated_completions=settings.mask_truncated,
        vllm_importance_sampling_mode="token_mask" if settings.importance == "mask" else "token_truncate",
        vllm_importance_sampling_clip_max=settings.importance_cap,
    )
    trainer = Trainer(
        model,
        reward_funcs=lambda **_: waiting.pop(0).rewards,
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["w0"] * size * len(batches)}),
        processing_class=pretrained.tokenizer,
        rollout_func=lambda *_: _as_rollout(waiting[0]),
        callbacks=[Record()],
    )
    trainer.train()
    return list(zip(trainer.state.log_history, gradients, strict=False))


def _check(ranks, settings, batches, sizes):
    (expected,) = ranks.run(1, _trl_steps, settings, batches)
    assert len(expected) == len(batches) * settings.updates
    for size in sizes:
        first, *others = ranks.run(size, learn, settings, batches, deadline=900 if settings.compile else 120)
        assert all([figures for figures, _ in other] == [figures for figures, _ in first] for other in others)
        for (figures, gradients), (logged, wanted) in zip(first, expected, strict=True):
            # TRL's figures for the weights also cover completions with no advantage, which only a KL term has run.
            names = [name for name in FIGURES if name in figures and (settings.kl or "importance" not in name)]
            theirs = {name: logged[FIGURES[name]] for name in names}
            assert {name: figures[name] for name in names} == pytest.approx(theirs, rel=1e-4, abs=2e-6)
            assert gradients.keys() == wanted.keys()
            ours, wanted = flat(gradients, wanted), flat(wanted, wanted)
            assert (ours - wanted).norm() <= 2e-5 * wanted.norm()
            assert figures["grad_norm"] == pytest.approx(wanted.norm().item(), rel=1e-4)
    return [figures for figures, _ in first]


FEATURES = {
    "kl": {"kl": 0.5},
    "updates": {"updates": 3, "clip_low": 0.1, "clip_high": 0.28},
    "truncated": {"mask_truncated": True},
    "LoRA": {"lora_rank": 2},
}
ALL = {name: value for options in FEATURES.values() for name, value in options.items()} | {"lora_rank": 0}
CASES = {
    "default": {},
    "temperature": {"temperature": 0.7},
    "kl": FEATURES["kl"],
    "kl with LoRA": FEATURES["kl"] | FEATURES["LoRA"],
    "updates": FEATURES["updates"],
    "truncated": FEATURES["truncated"],
    "importance, truncated at the cap": {"max_staleness": 1},
    "importance, masked at the cap": {"importance": "mask", "importance_cap": 2.0},
    "tools": {"tools": True},
    "all with importance": ALL | {"importance": "truncate", "tools": True, "micro_batch_tokens": 50},
    "all with temperature and LoRA": ALL | {"temperature": 1.3, "tools": True, "lora_rank": 2, "packing": False},
}
QUICK = ("default", "kl", "importance, masked at the cap", "all with importance", "all with temperature and LoRA")


def _check_case(ranks, settings, options, sizes=(1, 2)):
    options = dict(options)
    has_tools = options.pop("tools", False)
    settings = replace(settings, lr=3e-3, **options)
    steps = _check(ranks, settings, [make_batch(seed, tools=has_tools) for seed in (0, 1)], sizes)
    # Each term has acted.
    assert not settings.kl or (steps[0]["kl"] < 1e-9 and steps[-1]["kl"] > 1e-4)
    assert settings.updates == 1 or (steps[0]["clipped"] == 0 and 0.01 < max(each["clipped"] for each in steps) < 0.9)
    assert settings.importance_mode == "none" or 0.01 < steps[0]["importance_capped"] < 0.9


@pytest.mark.parametrize(
    "case", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_matches_trl(ranks, settings, case):
    _check_case(ranks, settings, CASES[case])


@pytest.mark.parametrize("lockstep", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_rank_with_no_work_and_a_batch_with_none(ranks, settings, lockstep):
    settings = replace(settings, lr=3e-3, importance="mask", lockstep=lockstep, **ALL)
    cut = (1, 2), (0, 1, 2), (0, 2)
    steps = _check(ranks, settings, [make_batch(seed, (1, 0, 0), truncated) for seed, truncated in enumerate(cut)], [2])
    assert [each["grad_norm"] == 0 for each in steps[::3]] == [False, True, False]


LORA = {"lora_rank": 2}
LAYOUTS = {
    "QLoRA": LORA | {"quantize": "nf4"},
    "QLoRA, offloaded and recomputed": LORA | {"quantize": "nf4", "offload": True, "recompute": True},
    "offloaded and recomputed": {"offload": True, "recompute": True},
    "LoRA in lockstep": LORA | {"lockstep": True, "micro_batch_size": 2, "bucket_mib": 1.0},
    "LoRA on the embeddings": LORA | {"lora_targets": "embed_tokens,q_proj"},
    "ZeRO-2": {"strategy": "grads"},
    "ZeRO-1 with LoRA": LORA | {"strategy": "optimizer"},
    "DDP": {"strategy": "none", "checksums": True},
    "replicas": {"replicas": 2, "micro_batch_size": 2},
    "kept weights": {"keep_bytes": 2**20, "offload_state": 0.5, "micro_batch_size": 2},
    "compiled": {"compile": True},
    "compiled with LoRA": LORA | {"compile": True, "recompute": True},
}


@pytest.mark.parametrize(
    "layout", [name if name.startswith("QLoRA,") else pytest.param(name, marks=pytest.mark.slow) for name in LAYOUTS]
)
def test_the_reference_suits_each_way_to_train(ranks, settings, layout):
    ranks.run(2, torch.compiler.reset)  # A job starts without the graphs of another model.
    _check_case(ranks, settings, ALL | {"importance": "truncate"} | LAYOUTS[layout], sizes=[2])


FAMILIES = {
    "gpt_neox": {"hidden_dropout": 0.1},
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 4},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": 3.0},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_other_models_on_three_ranks(ranks, settings, tmp_path, family, lora_rank):
    """They have dropout, stacked experts, and a cap on the logits."""
    save_tiny_model(tmp_path / family, family=family, **FAMILIES[family])
    settings = replace(settings, model=str(tmp_path / family))
    _check_case(ranks, settings, ALL | {"temperature": 0.8, "lora_rank": lora_rank}, sizes=[3])
