"""The Trainer, TRL and Accelerate, where the ranks of a context or tensor group share each batch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shardwise as sw
from tests.context import support
from tests.hf.accelerated import Net, accelerating
from tests.hf.support import SAVING, assert_same_run, causal_trainer, launched, run_script, same_run
from tests.hf.test_trl import COMPARED, trl_trainer

SPLIT = {"parallel": sw.Parallel(context=2)}


def for_groups(groups):
    return {"per_device_train_batch_size": 4 // groups, "per_device_eval_batch_size": 4 // groups}


def predictions(trainer):
    return trainer.predict(trainer.eval_dataset[:7]).predictions.max(-1)[:, :2]


def test_the_trainer_trains_predicts_and_resumes_in_another_layout(ranks, tiny, tmp_path):
    run = partial(run_script, causal_trainer, tiny)
    (plain,) = ranks.run(1, run, tmp_path / "plain", then=predictions)
    ours = ranks.run(4, run, tmp_path / "split", options=SPLIT, then=predictions, **for_groups(2), **SAVING)[0]
    same_run(ours, plain)
    torch.testing.assert_close(ours.result, plain.result)
    resume = tmp_path / "split" / "checkpoint-3"
    resumed = ranks.run(2, run, tmp_path / "resumed", options=SPLIT, resume=resume, **for_groups(1))[0]
    torch.testing.assert_close(resumed.weights, plain.weights)


@pytest.mark.parametrize("name", ["SFT", pytest.param("DPO", marks=pytest.mark.slow)])
def test_trl(ranks, tiny, tmp_path, name):
    run = partial(run_script, partial(trl_trainer, name), tiny, per_device_train_batch_size=4)
    (plain,) = ranks.run(1, run, tmp_path / "plain")
    assert_same_run(ranks.run(2, run, tmp_path / "split", options=SPLIT)[0], plain, only=COMPARED)


@pytest.mark.slow
def test_the_trainer_with_tensor_groups(ranks, tiny, tmp_path):
    run, options = partial(run_script, causal_trainer, tiny, then=predictions), {"parallel": sw.Parallel(tensor=2)}
    (plain,) = ranks.run(1, run, tmp_path / "plain")
    ours = ranks.run(4, run, tmp_path / "divided", options=options, **for_groups(2))[0]
    same_run(ours, plain)
    torch.testing.assert_close(ours.result, plain.result)


def refuse_grpo(tiny, out):
    with pytest.raises(sw.ShardwiseError, match="GRPOTrainer draws other completions on each rank"):
        run_script(partial(trl_trainer, "GRPO"), tiny, out, options=SPLIT)


def predict_first(tiny, out):
    with launched():
        trainer = sw.hf.enable(causal_trainer(tiny, out, **for_groups(1)), **SPLIT)
        return len(predictions(trainer))


def test_the_first_evaluation_has_each_sample_once(ranks, tiny, tmp_path):
    assert ranks.run(2, predict_first, tiny, tmp_path) == [7, 7]


def test_a_trainer_that_generates_is_refused(ranks, tiny, tmp_path):
    ranks.run(2, refuse_grpo, tiny, tmp_path)


def accelerate_loop(context):
    with accelerating({"parallel": sw.Parallel(context=context)}) as accelerator:
        samples, plain = support.batch("plain", rows=7)["input_ids"], support.tiny("phi3")
        torch.manual_seed(dist.get_rank())  # Shuffles must agree all the same.
        loader = accelerator.prepare(DataLoader(samples, 2, shuffle=True))
        model, beside = accelerator.prepare(support.tiny("phi3"), Net())
        seen, texts = [], []
        for ids in loader:
            output = model(input_ids=ids, labels=ids)
            accelerator.backward(output.loss + beside(ids % 11).mean())
            ids, logits = accelerator.gather_for_metrics((ids, output.logits.detach()))
            torch.testing.assert_close(logits, plain(ids).logits)
            seen += ids.tolist()
        for ids in loader:
            texts += accelerator.gather_for_metrics(list(map(str, ids.tolist())))
        assert sorted(seen) == sorted(samples.tolist()) and sorted(texts) == sorted(map(str, seen))


@pytest.mark.parametrize("context", [2, 4])
def test_accelerate_deals_each_sample_to_one_group_and_counts_it_once(ranks, context):
    ranks.run(4, accelerate_loop, context)
