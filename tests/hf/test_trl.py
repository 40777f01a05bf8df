"""TRL's trainers with `enable`, held to the same script in one plain process."""

import pytest
import torch

import shardwise as sw
from tests.hf.support import arguments, assert_same_run, both_ways, load, lora, run_script, sentences

COMPARED = ("loss", "grad_norm", "eval_loss", "step", "mean_token_accuracy", "rewards/chosen", "rewards/margins")


def _data(rows):
    from datasets import Dataset

    return {"train_dataset": Dataset.from_dict(rows(32, 0)), "eval_dataset": Dataset.from_dict(rows(8, 10))}


def sft_trainer(tiny, out, *, with_lora=False, sharded_first=False, **changes):
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = load(tiny)
    if sharded_first:
        sw.shard(model)
    data = _data(lambda count, seed: {"text": sentences(count, seed)})
    # Its evaluation loss is a mean of each device's batches' means, so those batches must be the same on both sides.
    args = arguments(out, SFTConfig, max_steps=4, per_device_eval_batch_size=2, **changes)
    return SFTTrainer(model, args, processing_class=tokenizer, peft_config=lora() if with_lora else None, **data)


def dpo_trainer(tiny, out, *, with_lora=False, trained_adapter=False, sharded_first=False, **changes):
    from peft import get_peft_model
    from trl import DPOConfig, DPOTrainer

    def rows(count, seed):
        columns = enumerate(("prompt", "chosen", "rejected"))
        return {name: [f" {text}" for text in sentences(count, seed + index)] for index, name in columns}

    model, tokenizer = load(tiny)
    if trained_adapter:  # TRL copies it, and switches to the copy between forward and backward.
        torch.manual_seed(0)
        config = lora()
        config.init_lora_weights = False
        model = get_peft_model(model, config)
    args = arguments(out, DPOConfig, max_steps=4, **changes)
    config = lora() if with_lora else None
    reference = None
    if sharded_first:
        model, reference = sw.shard(model), sw.shard(load(tiny)[0].requires_grad_(False))
    return DPOTrainer(model, reference, args=args, processing_class=tokenizer, peft_config=config, **_data(rows))


def _save(trainer):
    trainer.save_model()


@pytest.mark.parametrize("with_lora", [False, True])
def test_sft_matches_one_process(ranks, tiny, tmp_path, with_lora):
    plain, ours = both_ways(ranks, sft_trainer, tiny, tmp_path, with_lora=with_lora, then=_save)
    assert_same_run(ours, plain, only=COMPARED)
    assert {path.name for path in (tmp_path / "sharded").iterdir()} >= {
        path.name for path in (tmp_path / "plain").iterdir() if path.name != "README.md"
    }


@pytest.mark.parametrize("build", [sft_trainer, dpo_trainer])
def test_models_that_are_already_sharded_are_taken(ranks, tiny, tmp_path, build):
    (plain,) = ranks.run(1, run_script, build, tiny, tmp_path)
    ours = ranks.run(2, run_script, build, tiny, tmp_path, options={}, sharded_first=True)[0]
    assert_same_run(ours, plain, only=COMPARED)


def _reference(trainer):
    reference = trainer.ref_model
    return sum(sw.local(param).numel() for param in reference.parameters()), sw.full_state_dict(reference)


def test_dpo_shards_its_reference_and_matches_one_process(ranks, tiny, tmp_path):
    plain, ours = both_ways(ranks, dpo_trainer, tiny, tmp_path, then=_reference)
    assert_same_run(ours, plain, only=COMPARED)
    assert ours.result[0] == plain.result[0] // 2
    torch.testing.assert_close(ours.result[1], dict(load(tiny)[0].state_dict()), rtol=0, atol=0)


def test_dpo_with_a_reference_that_follows_the_model_resumes_exactly(ranks, tiny, tmp_path):
    moving = {"sync_ref_model": True, "ref_model_sync_steps": 1, "then": _reference}
    plain, ours = both_ways(ranks, dpo_trainer, tiny, tmp_path, save_strategy="steps", save_steps=2, **moving)
    resume = tmp_path / "sharded/checkpoint-2"
    (resumed,) = ranks.run(1, run_script, dpo_trainer, tiny, tmp_path, options={}, resume=resume, **moving)
    for run in (ours, resumed):
        assert_same_run(run, plain, only=COMPARED)
        torch.testing.assert_close(run.result[1], plain.result[1])


@pytest.mark.parametrize("kind", ["with_lora", "trained_adapter"])
def test_dpo_with_lora_matches_one_process(ranks, tiny, tmp_path, kind):
    plain, ours = both_ways(ranks, dpo_trainer, tiny, tmp_path, then=_save, **{kind: True})
    assert_same_run(ours, plain, only=COMPARED)
    assert (tmp_path / "sharded/adapter_model.safetensors").is_file()
