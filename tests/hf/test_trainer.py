"""transformers' Trainer with `enable`, held to the same script in one plain process."""

import shutil
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers

import shardwise as sw
from tests.hf.support import (
    arguments,
    assert_same_run,
    both_ways,
    causal_trainer,
    launched,
    load,
    lora,
    run_script,
    sentences,
)

# Padding differs with the batches, and so does the count of operations.
COMPARED = ("loss", "grad_norm", "learning_rate", "eval_loss", "epoch", "step")
ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-4}
SAVING = {"save_strategy": "steps", "save_steps": 1}

same_run = partial(assert_same_run, only=COMPARED)


def _predict_and_save(trainer):
    tokenizer = trainer.processing_class
    samples = [tokenizer(" ".join(text.split()[:2])) for text in sentences(7, seed=2)]
    trainer.save_model()
    return trainer.predict(samples).predictions, trainer.evaluate()["eval_loss"], trainer.model.num_parameters()


@pytest.fixture(scope="module")
def runs(ranks, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    options = ADAM | SAVING | {"save_total_limit": 4, "then": _predict_and_save}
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


def test_checkpoints_rotate_and_from_pretrained_opens_them_and_the_saved_model(runs):
    folder, plain, _ = runs
    names = [f"checkpoint-{step}" for step in (3, 4, 5, 6)]
    assert sorted(path.name for path in (folder / "sharded").glob("checkpoint-*")) == names
    assert not list((folder / "sharded").rglob("optimizer.pt"))
    for saved in (folder / "sharded", folder / "sharded/checkpoint-6"):
        model, tokenizer = load(saved)
        torch.testing.assert_close(dict(model.state_dict()), plain.weights)
        assert tokenizer.chat_template


@pytest.mark.parametrize(
    ("source", "size"), [("sharded", 1), pytest.param("sharded", 4, marks=pytest.mark.slow), ("plain", 2)]
)
def test_a_run_resumes_at_another_world_size_or_from_a_plain_trainers_checkpoint(
    ranks, tiny, runs, tmp_path, source, size
):
    folder, plain, _ = runs
    resume = folder / source / "checkpoint-3"
    ours = ranks.run(size, run_script, causal_trainer, tiny, tmp_path, options={}, resume=resume, **ADAM)[0]
    same_run(ours, plain)


def _resume_with_another_batch(tiny, out):
    with pytest.warns(UserWarning, match="had 8 samples .* now has 4"):
        run_script(
            causal_trainer, tiny, out, options={}, resume=out / "checkpoint-5", gradient_accumulation_steps=1, **ADAM
        )


def test_resuming_with_another_global_batch_warns(ranks, tiny, runs, tmp_path):
    shutil.copytree(runs[0] / "sharded/checkpoint-5", tmp_path / "checkpoint-5")
    ranks.run(1, _resume_with_another_batch, tiny, tmp_path)


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_is_loaded_at_the_end(ranks, tiny, tmp_path, save_only_model):
    # The worst loss counts as the best, so that it is not the last.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "save_only_model": save_only_model}
    plain, ours = both_ways(ranks, causal_trainer, tiny, tmp_path, max_steps=4, **best, **saving)
    assert [path.name for path in (tmp_path / "sharded").iterdir()] == ["checkpoint-2"]
    same_run(ours, plain)
    torch.testing.assert_close(ours.weights, dict(load(ours.best)[0].state_dict()))


def _weights_in(tiny, checkpoint):
    with launched():
        trainer = sw.hf.enable(causal_trainer(tiny, checkpoint.parent))
        trainer._load_from_checkpoint(str(checkpoint))
        return sw.full_state_dict(trainer.model)


@pytest.mark.parametrize("later", [{"options": {}, "save_only_model": True}, {"options": None}])
def test_an_earlier_runs_state_in_the_same_folder_is_not_loaded(ranks, tiny, runs, tmp_path, later):
    checkpoint = shutil.copytree(runs[0] / "sharded/checkpoint-3", tmp_path / "checkpoint-3")
    (run,) = ranks.run(1, run_script, causal_trainer, tiny, tmp_path, max_steps=3, **SAVING, **later)
    torch.testing.assert_close(ranks.run(2, _weights_in, tiny, checkpoint)[0], run.weights, rtol=0, atol=0)


def _with_lora(model):
    from peft import get_peft_model

    return get_peft_model(model, lora())


def _with_ia3(model):
    from peft import IA3Config, get_peft_model

    return get_peft_model(model, IA3Config(task_type="CAUSAL_LM"))


def _adapted_weights(tiny, adapter):
    from peft import PeftModel

    return dict(PeftModel.from_pretrained(load(tiny)[0], adapter).state_dict())


@pytest.mark.parametrize("adapt", [_with_lora, _with_ia3])
def test_adapters_train_resume_and_are_saved_as_peft_does(ranks, tiny, tmp_path, adapt):
    options = {"adapt": adapt, "max_steps": 3} | ADAM
    plain, ours = both_ways(ranks, causal_trainer, tiny, tmp_path, **options, **SAVING)
    same_run(ours, plain)
    assert not list((tmp_path / "sharded").rglob("model.safetensors"))
    torch.testing.assert_close(
        ranks.run(1, _adapted_weights, tiny, tmp_path / "sharded/checkpoint-3")[0], plain.weights
    )
    resume = tmp_path / "sharded/checkpoint-2"
    same_run(ranks.run(1, run_script, causal_trainer, tiny, tmp_path, options={}, resume=resume, **options)[0], plain)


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


def _refusals(tiny, out):
    def refuses(trainer, message, **options):
        with pytest.raises(sw.ShardwiseError, match=message):
            sw.hf.enable(trainer, **options)

    with launched(as_ranks=False):
        refuses(causal_trainer(tiny, out), "2 ranks and the Trainer knows of 1.*use_cpu")
    with launched():
        for name in ("auto_find_batch_size", "bf16_full_eval", "fp16_full_eval", "save_on_each_node"):
            refuses(causal_trainer(tiny, out, **{name: True}), f"Remove `{name}`")
        refuses(causal_trainer(tiny, out, fsdp=True), "place of FSDP")
        refuses(causal_trainer(tiny, out, optim="adafactor"), "optim='adafactor'")
        refuses(
            transformers.Trainer(model_init=lambda: load(tiny)[0], args=arguments(out, eval_strategy="no")),
            "model_init",
        )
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
        refuses(causal_trainer(tiny, out, adapt=sw.shard), "offload= would do nothing", offload=True)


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
