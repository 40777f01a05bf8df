"""Checkpoints, exports and rollouts of a model with quantized weights."""

import pytest
import torch
import transformers

import shardwise as sw
from tests.quantization.support import load, logits, one_pass, qlora, trainable
from tests.quantization.test_option import from_files


def build(base, kind):
    return from_files(base) if kind == "option" else sw.shard(qlora(base, kind))


def step(model, optimizer):
    one_pass(model.train(), 0, 0)
    optimizer.step()
    optimizer.zero_grad()


def _two_steps(base, kind, folder, resumes):
    results = []
    for trainable_only in (True, False):
        model, path = build(base, kind), folder / str(trainable_only)
        optimizer = sw.AdamW(trainable(model).values(), lr=0.01, eps=1e-3)
        if resumes:
            for value in () if trainable_only else model.state_dict().values():
                value.zero_()
            sw.load(path, model, optimizer)
        else:
            step(model, optimizer)
            sw.save(path, model, optimizer, trainable_only=trainable_only)
        step(model, optimizer)
        results.append(logits(model))
    return results


@pytest.mark.parametrize("kind", ["option", "double", "Float8WeightOnlyConfig"])
def test_a_checkpoint_resumes_at_another_size(ranks, base, kind, tmp_path):
    expected, _ = ranks.run(2, _two_steps, base, kind, tmp_path, False)
    torch.testing.assert_close(ranks.run(3, _two_steps, base, kind, tmp_path, True)[0], expected)


def _exports(base, kind, folder):
    from peft import PeftModel

    model = build(base, kind)
    step(model, sw.AdamW(trainable(model).values(), lr=0.01))
    sw.export(folder / "merged", model)
    sw.export(folder / "adapter", model, lora="adapter")
    merged, report = transformers.AutoModelForCausalLM.from_pretrained(folder / "merged", output_loading_info=True)
    assert not any(report.values()) and not hasattr(merged.config, "quantization_config")
    with torch.no_grad():  # In eval mode LLM.int8() rounds its inputs too.
        ids = torch.arange(6)[None]
        torch.testing.assert_close(merged(ids).logits, model.train()(ids).logits)
    reloaded = PeftModel.from_pretrained(load(base, "nf4" if kind == "option" else kind), folder / "adapter")
    torch.testing.assert_close(logits(reloaded), logits(model))


@pytest.mark.parametrize("kind", ["option", "double", "int8", "Int8WeightOnlyConfig"])
def test_exports_compute_what_the_model_does(ranks, base, kind, tmp_path):
    ranks.run(2, _exports, base, kind, tmp_path)


def _rollouts(base, kind, tp):
    model = build(base, kind)
    optimizer, rollout = sw.AdamW(trainable(model).values(), lr=0.05), sw.Rollout(model, tp=tp)
    for _ in range(2):
        with rollout:
            (completion,) = rollout.generate([[5, 6, 7]], max_new_tokens=4, temperature=0, stop_token_ids=[])
        expected = model.eval().generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, eos_token_id=-1, do_sample=False)
        assert completion.tokens == expected[0, 3:].tolist()
        step(model, optimizer)
    assert rollout.transfers == 2


@pytest.mark.parametrize(("kind", "tp"), [("option", 1), ("double", 2)])
def test_an_engine_gets_dequantized_and_merged_weights(ranks, base, kind, tp):
    ranks.run(2, _rollouts, base, kind, tp)
