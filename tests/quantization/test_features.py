"""Checkpoints, exports, rollouts, recovery and compilation of a model with quantized weights."""

import os
import signal

import pytest
import torch
import transformers

import shardwise as sw
from tests.quantization.support import (
    adapted,
    assert_trains_alike,
    load,
    logits,
    one_pass,
    qlora,
    save_base,
    slow,
    tokens,
    trainable,
)
from tests.quantization.test_option import from_files
from tests.rollout.support import PlainEngine
from tests.support.parity import sgd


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


@pytest.mark.parametrize("kind", ["option", *slow("double", "Float8WeightOnlyConfig")])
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


@pytest.mark.parametrize("kind", ["option", "double", *slow("int8", "Int8WeightOnlyConfig")])
def test_exports_compute_what_the_model_does(ranks, base, kind, tmp_path):
    ranks.run(2, _exports, base, kind, tmp_path)


def _export_of_a_stored_model(base, folder):
    load(base, "nf4").save_pretrained(folder / "stored")
    model = sw.shard(adapted(load(folder / "stored", device_map="cpu")))
    sw.export(folder / "merged", model)
    torch.testing.assert_close(logits(load(folder / "merged")), logits(model))


def test_a_model_that_is_stored_in_4_bits_exports_merged(ranks, base, tmp_path):
    ranks.run(1, _export_of_a_stored_model, base, tmp_path)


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
    with sw.Rollout(model, engine := PlainEngine(load(base))):
        torch.testing.assert_close(logits(engine.model), logits(model))


@pytest.mark.parametrize(("kind", "tp"), [("option", 1), ("double", 2)])
def test_an_engine_gets_dequantized_and_merged_weights(ranks, base, kind, tp):
    ranks.run(2, _rollouts, base, kind, tp)


def _rollouts_in_bf16(base):
    from peft import prepare_model_for_kbit_training

    for model in (from_files(base), sw.shard(adapted(prepare_model_for_kbit_training(load(base, "double"))))):
        with sw.Rollout(model, offload=True) as rollout:
            assert {each.dtype for each in rollout.engine.model.parameters()} == {torch.bfloat16}


def test_the_engine_has_the_dtype_that_the_weights_were_quantized_from(ranks, tmp_path):
    ranks.run(2, _rollouts_in_bf16, save_base(tmp_path, dtype=torch.bfloat16))


def _loses_a_rank(base):
    model, plain, tries = from_files(base), qlora(base, "nf4"), []
    is_struck = torch.distributed.get_rank() == 0

    def gradients(step):
        tries.append(step.index)
        for part in (parts := step.share(range(3))):
            one_pass(model, part, step.index)
        if is_struck and tries == [0, 1]:
            os.kill(os.getpid(), signal.SIGKILL)
        sw.normalize_grads_(model, len(parts))

    result = sw.Elastic(model, sgd(trainable(model).values())).run(gradients, steps=3)
    optimizer = sgd(trainable(plain).values())
    for index in range(3):
        for part in range(3):
            one_pass(plain, part, index)
        sw.normalize_grads_(plain, 3)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(logits(model), logits(plain))
    return result.world_size


def test_elastic_goes_on_without_a_rank(ranks, base):
    assert ranks.run(3, _loses_a_rank, base, dying=[0]) == [None, 2, 2]


def _compiled(base, kind):
    model = build(base, kind)
    for layer in model.get_base_model().model.layers:
        layer.compile(backend="aot_eager", fullgraph=kind != "int8")
    assert_trains_alike(model, qlora(base, "nf4" if kind == "option" else kind))
    torch._dynamo.reset()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["option", "double", "int8", "Int8WeightOnlyConfig"])
def test_blocks_compile(ranks, base, kind):
    ranks.run(2, _compiled, base, kind)


def _with_a_new_head(base):
    from peft import LoraConfig, get_peft_model

    with torch.device("meta"):
        model = transformers.AutoModelForSequenceClassification.from_config(
            transformers.AutoConfig.from_pretrained(base)
        )
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_proj"]))
    sw.shard(model, weights=base, quantize="nf4", init=lambda module: getattr(module, "reset_parameters", int)())
    ids = tokens(0)[:1]
    torch.testing.assert_close(model.get_base_model().model(ids)[0], load(base, "nf4").model(ids)[0])


@pytest.mark.filterwarnings("ignore:The model has no place")
def test_an_initialiser_may_visit_quantized_layers(ranks, base):
    ranks.run(2, _with_a_new_head, base)


def _unsharded_export(base, folder):
    model = qlora(base, "nf4")
    for _ in range(2):
        with pytest.raises(sw.CheckpointError, match="is quantized and not sharded"):
            sw.export(folder, model)
        sw.shard(model, ignore=model.get_base_model().model.layers[0].mlp)


def test_a_weight_that_shard_has_not_taken_is_not_exported(ranks, base, tmp_path):
    ranks.run(1, _unsharded_export, base, tmp_path)
