"""transformers' Trainer with `enable`, held to the same script in one plain process."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers

import shardwise as sw
from tests.hf.support import (
    ADAM,
    SAVING,
    both_ways,
    causal_trainer,
    launched,
    load,
    run_script,
    same_run,
    sentences,
)


def _predict(trainer):
    tokenizer = trainer.processing_class
    samples = [tokenizer(" ".join(text.split()[:2])) for text in sentences(7, seed=2)]
    return trainer.predict(samples).predictions, trainer.evaluate()["eval_loss"], trainer.model.num_parameters()


@pytest.fixture(scope="module")
def runs(ranks, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    options = ADAM | {"then": _predict}
    return folder, *both_ways(ranks, causal_trainer, tiny, folder, **options)


def test_accumulation_clipping_and_evaluation_match_one_process(runs):
    _, plain, ours = runs
    assert all(row["grad_norm"] > 0.5 for row in plain.logs if "grad_norm" in row)  # So every step was clipped.
    same_run(ours, plain)


def test_predict_and_evaluate_match_one_process(runs):
    _, plain, ours = runs
    assert len(ours.result[0]) == 7
    np.testing.assert_allclose(ours.result[0], plain.result[0], atol=1e-4)
    assert ours.result[1:] == pytest.approx(plain.result[1:], rel=1e-5)


def _sharded_from_meta(model):
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(model.config)
    return sw.shard(empty, weights=model.name_or_path)


def test_a_model_that_was_sharded_from_the_meta_device_is_taken_as_it_is(ranks, tiny, runs, tmp_path):
    ours = ranks.run(2, run_script, causal_trainer, tiny, tmp_path, options={}, adapt=_sharded_from_meta, **ADAM)[0]
    same_run(ours, runs[1])


def test_bf16_autocast_and_residual_masters(ranks, tiny, runs, tmp_path):
    options = {"strategy": "grads", "precision": sw.Precision(residual=True, grad=torch.bfloat16)}
    ours = ranks.run(2, run_script, causal_trainer, tiny, tmp_path, options=options, bf16=True, **ADAM, **SAVING)[0]
    losses = [[row["loss"] for row in run.logs if "loss" in row] for run in (ours, runs[1])]
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=2**-7)  # One step of bf16.


def test_the_trainers_own_autocast_gives_the_same_first_loss(ranks, tiny, tmp_path):
    options = {"bf16": True, "max_steps": 1, "eval_strategy": "no"}
    (exact,) = ranks.run(1, run_script, causal_trainer, tiny, tmp_path, **options | {"bf16": False})
    (plain,) = ranks.run(1, run_script, causal_trainer, tiny, tmp_path, **options)
    (ours,) = ranks.run(1, run_script, causal_trainer, tiny, tmp_path, options={}, **options)
    assert ours.logs[0]["loss"] == plain.logs[0]["loss"] != exact.logs[0]["loss"]


def _generate_to_different_lengths(tiny, out, sharded):
    class Generating(transformers.Trainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            length = int(inputs["input_ids"][0, 0]) % 5 + 1
            tokens = model.generate(inputs["input_ids"], min_new_tokens=length, max_new_tokens=length, do_sample=False)
            return None, tokens, None

        def save_model(self, *args, **kwargs):
            self.was_asked = True
            super().save_model(*args, **kwargs)

    with launched(as_ranks=sharded):
        trainer = causal_trainer(tiny, out, kind=Generating, per_device_eval_batch_size=1)
        if sharded:
            sw.hf.enable(trainer, timeout=20)
        trainer.save_model()
        assert trainer.was_asked and isinstance(trainer, Generating)
        return trainer.predict([{"input_ids": [first, 9]} for first in (5, 9, 8, 6)]).predictions


def test_a_subclass_keeps_its_methods_and_its_ranks_may_generate_to_different_lengths(ranks, tiny, tmp_path):
    (plain,) = ranks.run(1, _generate_to_different_lengths, tiny, tmp_path / "plain", False)
    assert len(set((plain >= 0).sum(1))) == 4
    np.testing.assert_array_equal(ranks.run(2, _generate_to_different_lengths, tiny, tmp_path, True)[0], plain)


def _model_init(tiny, out, **changes):
    trainer = causal_trainer(tiny, out, **changes)
    parts = ("args", "data_collator", "train_dataset", "eval_dataset")
    return transformers.Trainer(model_init=lambda: load(tiny)[0], **{name: getattr(trainer, name) for name in parts})


def _train_as_a_trial(trainer):
    trainer.create_accelerator_and_postprocess()  # As `hyperparameter_search` does for each.
    trainer.train()
    assert type(trainer.model_wrapped) is not torch.nn.parallel.DistributedDataParallel
    assert "2 shard" in sw.describe(trainer.model)
    return sw.full_state_dict(trainer.model)


def test_each_model_from_model_init_is_sharded(ranks, tiny, runs, tmp_path):
    ours = ranks.run(2, run_script, _model_init, tiny, tmp_path, options={}, then=_train_as_a_trial, **ADAM)[0]
    same_run(ours, runs[1])
    torch.testing.assert_close(ours.result, runs[1].weights)


def _two_trainers(tiny, out, sharded, precision):
    with launched(as_ranks=sharded):
        first = causal_trainer(tiny, out, max_steps=2)
        (sw.hf.enable(first) if sharded else first).train()
        second = causal_trainer(tiny, out, adapt=lambda _: first.model, max_steps=2, bf16=precision is not None)
        options = {"precision": precision} if precision else {}
        (sw.hf.enable(second, **options) if sharded else second).train()
        losses = [row["loss"] for row in second.state.log_history if "loss" in row]
        return losses, sw.describe(second.model), sw.full_state_dict(second.model)


def test_a_second_trainer_goes_on_with_the_same_model_in_any_precision(ranks, tiny, tmp_path):
    ((losses, _, weights),) = ranks.run(1, _two_trainers, tiny, tmp_path, False, None)
    torch.testing.assert_close(ranks.run(2, _two_trainers, tiny, tmp_path, True, None)[0][2], weights)
    ours, described, _ = ranks.run(2, _two_trainers, tiny, tmp_path, True, sw.Precision(compute=torch.bfloat16))[0]
    assert "bfloat16" in described and ours != losses
    assert ours == pytest.approx(losses, rel=2**-7)  # One step of bf16.


def _evaluate(trainer):
    return trainer.evaluate()["eval_loss"], trainer.model.dtype


def test_bf16_full_eval_casts_the_model_after_training(ranks, tiny, tmp_path):
    plain, ours = both_ways(ranks, causal_trainer, tiny, tmp_path, max_steps=1, bf16_full_eval=True, then=_evaluate)
    assert ours.result[1] == plain.result[1] == torch.bfloat16
    assert ours.result[0] == pytest.approx(plain.result[0], rel=2**-7)


def _refusals(tiny, out):
    def refuses(trainer, message, **options):
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.hf.enable(trainer, **options)

    with launched(as_ranks=False):
        refuses(causal_trainer(tiny, out), "2 ranks and the Trainer knows of 1.*use_cpu")
    with launched():
        refuses(causal_trainer(tiny, out, fsdp=True), "place of FSDP")
        refuses(causal_trainer(tiny, out, optim="lomo"), "optim='lomo'")
        refuses(load(tiny)[0], "takes a transformers.Trainer, not a LlamaForCausalLM")

        trainer = causal_trainer(tiny, out)
        with pytest.MonkeyPatch.context() as patch:
            if dist.get_rank() == 1:  # One rank's refusal is every rank's.
                patch.setattr(trainer.args, "_n_gpu", 2)
            refuses(trainer, "DataParallel")
        refuses(trainer, "must hold them all", mesh=[dist.new_group([rank]) for rank in range(2)][dist.get_rank()])
        refuses(trainer, "no option 'stratgy'", stratgy="grads")
        refuses(trainer, "strategy is one of", strategy="zero3")
        sw.hf.enable(trainer)  # None of that has changed it.
        refuses(trainer, "already enabled")
        masters = causal_trainer(tiny, out, dtype=torch.bfloat16, save_on_each_node=True, **SAVING)
        refuses(masters, "Remove `save_on_each_node`")


def test_what_cannot_work_is_refused_on_every_rank(ranks, tiny, tmp_path):
    ranks.run(2, _refusals, tiny, tmp_path)


def _refuse_deepspeed(tiny, out):
    with launched(), pytest.raises(sw.ShardwiseError, match="place of DeepSpeed"):
        sw.hf.enable(causal_trainer(tiny, out, deepspeed={"zero_optimization": {"stage": 2}}))


@pytest.mark.skipif(not find_spec("deepspeed"), reason="the Trainer takes this argument only with DeepSpeed installed")
def test_deepspeed_is_refused(ranks, tiny, tmp_path):
    ranks.run(2, _refuse_deepspeed, tiny, tmp_path)


def test_enable_is_reached_from_a_bare_import_and_names_a_missing_extra():
    code = "import sys, shardwise; sys.modules['accelerate'] = None; shardwise.hf.enable(None)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert "Run: pip install accelerate" in result.stderr
