"""GRPO's updates are those of the textbook loss in one plain process, on the completions that were sampled."""

import json
import runpy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

from shardwise.grpo import engine_memory
from shardwise.grpo.job import GrpoJob
from shardwise.rollout import Rollout
from tests.train.support import plain_model, plain_optimizers, rows, save_tiny_model, train_on

grpo_on = partial(train_on, kind=GrpoJob)


def _record_completions(folder, patch):
    generate = Rollout.generate

    def recording(self, prompts, **options):
        completions = generate(self, prompts, **options)
        with Path(folder, f"rank{dist.get_rank()}.jsonl").open("a") as file:
            print(
                json.dumps([{"prompt": prompts[each.prompt_index], **asdict(each)} for each in completions]), file=file
            )
        return completions

    patch.setattr(Rollout, "generate", recording)


def replay(settings, folder, logprob_error=1e-3):
    """Returns the trained model, and (mean reward, gradient norm) for each step."""
    job = GrpoJob.prepare(settings)
    model, curve = plain_model(job).eval(), []
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizers = plain_optimizers(model, settings)
    share = runpy.run_path(settings.reward[0].rpartition(":")[0])["share"]
    by_rank = [map(json.loads, path.read_text().splitlines()) for path in sorted(folder.glob("rank*.jsonl"))]
    for step, parts in enumerate(zip(*by_rank, strict=True), 1):
        completions = [each for part in parts for each in part]
        prompts = [job.prompts.items[index] for index in job.order.batch(step) for _ in range(settings.generations)]
        assert [each["prompt"] for each in completions] == [prompt.ids.tolist() for prompt in prompts]
        texts = job.pretrained.tokenizer.batch_decode(
            [each["tokens"] for each in completions], skip_special_tokens=True
        )
        scores = [
            share(None, text, prompt.columns["wanted"], prompt.columns["tied"])
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        rewards = torch.tensor(scores, dtype=torch.float64).view(-1, settings.generations)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        terms = []
        for each, advantage in zip(completions, advantages.flatten().tolist(), strict=True):
            logits = model(input_ids=torch.tensor([each["prompt"] + each["tokens"]])).logits[0]
            logits, chosen = logits[len(each["prompt"]) - 1 : -1], (range(len(each["tokens"])), each["tokens"])
            assert logits.log_softmax(-1)[chosen].tolist() == pytest.approx(each["logprobs"], abs=logprob_error)
            logprobs = (logits / settings.temperature).log_softmax(-1)[chosen]
            ratio = (logprobs - logprobs.detach()).exp()
            terms.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
        torch.cat(terms).mean().backward()
        curve.append((rewards.mean().item(), torch.nn.utils.clip_grad_norm_(trainable, settings.max_grad_norm).item()))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model, curve


CASES = {
    "ranks with no prompts": (3, {"batch_size": 2, "temperature": 0.7, "micro_batch_tokens": 30}),
    "tensor parallel, LoRA": (2, {"tp": 2, "lora_rank": 2, "lr": 1e-2, "recompute": True}),
    "QLoRA": (2, {"lora_rank": 2, "quantize": "nf4", "lr": 1e-2, "steps": 3}),
    "Muon": (2, {"optimizer": "muon", "steps": 2}),
    "steps with no advantage": (2, {"batch_size": 1, "steps": 7, "packing": False, "lockstep": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_one_process(ranks, settings, tmp_path, case):
    size, options = CASES[case]
    settings = replace(settings, **options)
    outcome = grpo_on(ranks, size, settings, partial(_record_completions, tmp_path))
    assert outcome.code == 0, outcome
    expected, curve = replay(settings, tmp_path)

    rewards, norms = zip(*curve, strict=True)
    assert [row["reward"] for row in rows(settings)] == pytest.approx(rewards)
    assert [row["grad_norm"] for row in rows(settings)] == pytest.approx(norms, rel=1e-3, abs=1e-9)
    assert max(norms) > 0.01 and (min(norms) < 1e-9 or case != "steps with no advantage")
    exported, probe = transformers.AutoModelForCausalLM.from_pretrained(Path(settings.out, "model")), torch.arange(30)
    torch.testing.assert_close(exported(probe[None]).logits, expected(probe[None]).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_stay_close(ranks, settings, tmp_path, precision):
    settings = replace(settings, precision=precision, steps=2)
    outcome = grpo_on(ranks, 2, settings, partial(_record_completions, tmp_path))
    assert outcome.code == 0, outcome
    norms = [norm for _, norm in replay(settings, tmp_path, logprob_error=0.1)[1]]
    assert [row["grad_norm"] for row in rows(settings)] == pytest.approx(norms, rel=5e-2)


def _rehearse_first(patch):
    start = GrpoJob.start

    def rehearsing(job, device):
        train_state, objective = start(job, device)
        engine_memory._rehearse_step(train_state)
        assert engine_memory._moments_to_come(train_state) == 0
        return train_state, objective

    patch.setattr(GrpoJob, "start", rehearsing)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", "adamw-8bit"])
def test_the_rehearsal_for_vllm_changes_no_number(ranks, settings, tmp_path, optimizer):
    save_tiny_model(tmp_path / "wide", width=64)
    settings = replace(settings, model=str(tmp_path / "wide"), optimizer=optimizer, steps=2)
    rehearsed = replace(settings, out=str(tmp_path / "rehearsed"))
    assert grpo_on(ranks, 2, settings).code == grpo_on(ranks, 2, rehearsed, _rehearse_first).code == 0
    ours, theirs = (Path(each.out, "model", "model.safetensors").read_bytes() for each in (settings, rehearsed))
    assert ours == theirs


def test_a_reward_that_fails_on_one_rank_ends_all(ranks, settings, tmp_path):
    (tmp_path / "bad.py").write_text(
        "import torch\ndef f(completion):\n    return 1 / (1 - torch.distributed.get_rank())"
    )
    error = grpo_on(ranks, 2, replace(settings, reward=f"{tmp_path}/bad.py:f")).error
    assert "ZeroDivisionError" in error and "bad.py, line 3" in error and "on rank 1" in error
    assert not rows(settings)


def test_a_mixture_of_experts_generates_and_is_balanced(ranks, settings, tmp_path):
    losses = []
    for name, is_asked in (("plain", False), ("balanced", True)):
        experts = {"num_local_experts": 4, "num_key_value_heads": 2, "router_aux_loss_coef": 1.0}
        save_tiny_model(tmp_path / name, family="mixtral", output_router_logits=is_asked, **experts)
        run = replace(settings, model=str(tmp_path / name), out=str(tmp_path / f"{name}-out"), steps=1)
        outcome = grpo_on(ranks, 2, run)
        assert outcome.code == 0, outcome.error
        losses.append(rows(run)[0]["loss"])
    assert losses[1] - losses[0] == pytest.approx(2, abs=0.5)  # Even shares give the number of experts for a token.


def test_a_collapsed_model_replaces_neither_the_export_nor_the_last_sound_checkpoint(ranks, settings):
    settings = replace(settings, steps=2, save_every=1, keep=1, reward=settings.reward[0].replace("share", "varied"))
    assert grpo_on(ranks, 1, settings).code == 0
    exported = Path(settings.out, "model", "model.safetensors").read_bytes()
    assert "It resumes from step-00000002" in grpo_on(ranks, 2, replace(settings, steps=5, lr=3.0)).error
    assert Path(settings.out, "model", "model.safetensors").read_bytes() == exported
