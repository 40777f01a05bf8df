"""Optimizers that need whole tensors, under the Trainer, Accelerate and Lightning."""

import pytest
import torch
import transformers

import shardwise as sw
from tests.hf.accelerated import accelerating
from tests.hf.support import SAVING, causal_trainer, run_script, same_run
from tests.optim.per_tensor import OPTIMIZERS, assert_identical, build, expected, give_gradients, outcome
from tests.support.parity import seeded
from tests.train.support import save_tiny_model


def trainer_for(tiny, out, **changes):
    if "bnb" in changes["optim"]:
        from bitsandbytes.optim import GlobalOptimManager

        GlobalOptimManager.get_instance().initialize()  # It has the embeddings of this process's earlier jobs.
    return causal_trainer(tiny, out, **changes)


@pytest.mark.parametrize("optim", ["adafactor", pytest.param("adamw_bnb_8bit", marks=pytest.mark.slow)])
def test_the_trainer_trains_and_resumes_at_another_size(ranks, tmp_path, optim):
    save_tiny_model(tiny := tmp_path / "tiny")
    changes = {"optim": optim, "learning_rate": 0.01, "adam_epsilon": 1e-3, "eval_strategy": "no", **SAVING}
    (plain,) = ranks.run(1, run_script, trainer_for, tiny, tmp_path / "plain", **changes)
    ours = ranks.run(2, run_script, trainer_for, tiny, tmp_path / "ours", options={}, **changes)[0]
    same_run(ours, plain)
    resume = tmp_path / "ours" / "checkpoint-3"
    for size, options in ((4, {}), (1, None)):
        resumed = ranks.run(size, run_script, trainer_for, tiny, tmp_path, options=options, resume=resume, **changes)
        torch.testing.assert_close(resumed[0].weights, plain.weights)


def muon_trainer(tiny, out):
    trainer = causal_trainer(tiny, out, max_steps=1, weight_decay=0.01)
    trainer.optimizer_cls_and_kwargs = sw.Muon, {"lr": 1e-3}
    return trainer


def groups_of(trainer):
    return [(group["muon"], group["weight_decay"]) for group in trainer.optimizer.param_groups]


def test_muon_gets_the_trainers_groups(ranks, tmp_path):
    save_tiny_model(tmp_path)
    run, _ = ranks.run(2, run_script, muon_trainer, tmp_path, tmp_path / "out", options={}, then=groups_of)
    assert run.result == [(True, 0.01), (False, 0.01), (False, 0.0)]


def test_every_optim_that_is_listed_is_one_of_the_trainers():
    from shardwise.hf.refusals import _ELEMENTWISE, _PER_TENSOR

    assert {*_ELEMENTWISE, *_PER_TENSOR} <= {each.value for each in transformers.training_args.OptimizerNames}


def accelerated(name, folder, steps):
    with accelerating({}) as accelerator:
        plain = seeded(build)
        _, optimizer = accelerator.prepare(plain, OPTIMIZERS[name](plain))
        if steps.start:
            accelerator.load_state(folder)
        for step in steps:
            give_gradients(plain, step)
            optimizer.step()
        accelerator.save_state(folder)
        sw.save(folder / "ours", plain, optimizer)
        sw.load(folder / "ours", plain, optimizer)
        assert_identical(outcome(plain, optimizer), expected(name, steps.stop))


@pytest.mark.parametrize("name", ["Muon", "sw.Muon"])
def test_accelerate_saves_all_the_state(ranks, tmp_path, name):
    ranks.run(2, accelerated, name, tmp_path, range(2))
    ranks.run(3, accelerated, name, tmp_path, range(2, 4))


def fit_with_lightning(folder, resume):
    from tests.lightning.support import Regression, assert_same, own, sharded_trainer, trained_plainly

    class Factored(Regression):
        def configure_optimizers(self):
            return torch.optim.Adafactor(self.parameters())

    module, options = Factored(), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    trainer = sharded_trainer(max_epochs=1 + resume, **options)
    trainer.fit(module, own(), ckpt_path=folder / "last.ckpt" if resume else None)
    trainer.save_checkpoint(folder / "last.ckpt")
    assert_same(module, trained_plainly(Factored(), max_epochs=1 + resume, **options))


def test_lightning_trains_and_resumes(ranks, tmp_path):
    ranks.run(2, fit_with_lightning, tmp_path, False)
    ranks.run(3, fit_with_lightning, tmp_path, True)
