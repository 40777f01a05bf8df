"""What the loss costs, and which model its reference is. test_trl.py has its values."""

import json
import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import shardwise as sw
from shardwise.grpo.trajectory import Trajectory
from tests.cli.commands import SHARDWISE, Command
from tests.grpo.batches import VOCABULARY, Batch, flat, learn, make_batch, start, update
from tests.quantization.support import slow
from tests.train.support import load_as_nf4, rows, save_tiny_model
from tests.train.test_loss import Shapes

EVERYTHING = {"kl": 0.5, "updates": 2, "importance": "truncate", "lr": 3e-3}


def _prepare(policy, trajectories):
    return policy.prepare(trajectories, dist.get_rank(), dist.get_world_size())


def _tokens_run(settings):
    """In each call of the trained model, while a batch is prepared and in its updates."""
    (train_state, policy), calls = start(settings), []
    embeddings = train_state.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: calls.append(ids[0].numel()))
    prepared = _prepare(policy, make_batch(0).trajectories)
    before = list(calls)
    for _ in range(settings.updates):
        update(train_state, policy, _prepare(policy, prepared))
    return before, calls[len(before) :]


@pytest.mark.parametrize(
    ("options", "left_out", "passes_before"),
    [
        ({}, (3, 4, 5), 0),
        ({"importance": "mask", "mask_truncated": True}, (1, 3, 4, 5, 7), 0),
        ({"updates": 2}, (3, 4, 5), 1),
        ({"kl": 0.1, "lora_rank": 2}, (), 1),
    ],
)
def test_only_what_is_needed_is_run(ranks, settings, options, left_out, passes_before):
    settings = replace(settings, **options)
    tokens = sum(len(each.ids) - 1 for number, each in enumerate(make_batch(0).trajectories) if number not in left_out)
    assert ranks.run(1, _tokens_run, settings) == [([tokens] * passes_before, [tokens] * settings.updates)]


def _largest_table(settings):
    _, policy = start(settings)
    trajectories = [each for seed in range(3) for each in make_batch(seed).trajectories]
    assert sum(each.sampled_tokens for each in trajectories) > 3 * 128
    with Shapes() as shapes:
        policy.gradients(_prepare(policy, trajectories), 0, 1)()
    return max(np.prod(shape) for shape in shapes.seen if len(shape) > 1 and shape[-1] == VOCABULARY)


def test_no_pass_holds_more_than_a_chunk_of_logits(ranks, settings):
    assert ranks.run(1, _largest_table, replace(settings, **EVERYTHING)) == [128 * VOCABULARY]


def _learn_from_all_logits(settings, batches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardwise.train.head.chunked_head", lambda model: None)
        return learn(settings, batches)


def test_a_model_that_makes_its_own_logits_gets_the_same(ranks, settings):
    settings, batches = replace(settings, **EVERYTHING), [make_batch(0, tools=True)]
    for options in ({"packing": False}, {"temperature": 0.7, "importance": None}):
        runs = (ranks.run(2, way, replace(settings, **options), batches)[0] for way in (learn, _learn_from_all_logits))
        for (figures, gradients), (expected, wanted) in zip(*runs, strict=True):
            assert figures == pytest.approx(expected, rel=1e-4, abs=1e-7)
            torch.testing.assert_close(flat(gradients, wanted), flat(wanted, wanted))


SPLITS = {
    "context": (3, {"context": 3}, {"micro_batch_tokens": 20}),
    "context, padded": (2, {"context": 2}, {"packing": False, "lora_rank": 2, "lockstep": True}),
    "context, all logits": (2, {"context": 2}, {"lora_rank": 2, "lora_targets": "lm_head,k_proj", "packing": False}),
    "tensor, all logits": (2, {"tensor": 2}, {"lora_rank": 2, "lora_targets": "lm_head,k_proj"}),
    "experts": (2, {"expert": 2}, {"micro_batch_tokens": 40}),
    "experts and context": (2, {"expert": 2, "context": 2}, {}),
}


@pytest.mark.parametrize("case", ["context", *slow(*list(SPLITS)[1:])])
def test_groups_get_the_gradients_and_figures_of_one_rank(ranks, settings, tmp_path, case):
    """In the last batch, only the last rank of a group has a token with a loss."""
    size, groups, options = SPLITS[case]
    settings = replace(settings, **EVERYTHING, **options)
    if "expert" in groups:
        save_tiny_model(tmp_path / "model", family="mixtral", num_local_experts=4, num_key_value_heads=2)
        settings = replace(settings, model=str(tmp_path / "model"))
    late = Trajectory(np.arange(4, 20), np.arange(16) == 15, [-3.0], False, 1.0)
    batches = [make_batch(0, tools=True), Batch([late], [1.0])]
    (alone,) = ranks.run(1, learn, settings, batches)
    for steps in ranks.run(size, learn, replace(settings, **groups), batches):
        for (figures, gradients), (expected, wanted) in zip(steps, alone, strict=True):
            # A loss is a mean of terms near 1 that cancel, so it has their rounding in fp32.
            assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=2e-6)
            torch.testing.assert_close(flat(gradients, wanted), flat(wanted, wanted))


def _reference_after_training(settings, folder):
    """Trains, and resumes from that with a new policy. Also returns the share of a copy that this rank holds."""
    trajectories = make_batch(0).trajectories
    train_state, policy = start(settings)
    update(train_state, policy, _prepare(policy, trajectories))
    sw.save(folder, train_state.model, train_state.optimizer, trainable_only=bool(settings.lora_rank))
    train_state, policy = start(settings)
    sw.load(folder, train_state.model, train_state.optimizer, trainable_only=bool(settings.lora_rank))
    copy = getattr(policy._reference, "_copy", None)
    held = copy and sum(sw.local(each).numel() for each in copy.model.parameters()) / copy.model.num_parameters()
    return _prepare(policy, trajectories), held


def _refusal(settings):
    with pytest.raises(sw.ShardwiseError) as raised:
        start(settings)
    return str(raised.value)


@pytest.mark.parametrize("case", ["all weights", "LoRA", "LoRA beside an adapter", *slow("LoRA on the head")])
def test_the_reference_is_the_starting_model_after_a_resume(ranks, settings, tmp_path, case):
    targets = "lm_head" if "head" in case else "k_proj"
    settings = replace(settings, **EVERYTHING, lora_rank=2 * ("LoRA" in case), lora_targets=targets, strategy="grads")
    plain = transformers.AutoModelForCausalLM.from_pretrained(settings.model)
    if "adapter" in case:
        settings = replace(settings, model=str(shutil.copytree(settings.model, tmp_path / "adapted")))
        plain = peft.get_peft_model(plain, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        plain.save_pretrained(settings.model)
        assert "nothing to train" in ranks.run(1, _refusal, replace(settings, lora_rank=0))[0]
        assert "would replace" in ranks.run(1, _refusal, replace(settings, lora_targets="v_proj"))[0]
    for prepared, held in ranks.run(2, _reference_after_training, settings, tmp_path / "saved"):
        assert held == (pytest.approx(0.5, abs=0.05) if case in ("all weights", "LoRA beside an adapter") else None)
        for each in prepared:
            ids = torch.from_numpy(each.ids)
            expected = plain(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            assert each.reference_logprobs == pytest.approx(expected[each.sampled[1:]].tolist(), abs=1e-5)
            assert np.abs(each.old_logprobs - each.reference_logprobs).max() > 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16"},
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in (
                {"precision": "fp16"},
                {"residual": True},
                {"precision": "bf16", "lora_rank": 2},
                {"precision": "bf16", "lora_rank": 2, "quantize": "nf4"},
            )
        ),
    ],
    ids=str,
)
def test_in_16_bits_rounding_is_not_taken_for_a_change(ranks, settings, options):
    settings, batches = replace(settings, **EVERYTHING, **options), [make_batch(0)]
    (first, gradients), (second, _) = ranks.run(2, learn, settings, batches)[0]
    assert first["kl"] == first["clipped"] == 0 and second["kl"] > 0
    _, wanted = ranks.run(2, learn, replace(settings, precision="fp32", residual=False), batches)[0][0]
    assert (flat(gradients, wanted) - flat(wanted, wanted)).norm() < 0.1 * flat(wanted, wanted).norm()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["balanced experts", "stored in 4 bits"])
def test_a_first_update_is_that_of_the_plain_loss(ranks, settings, tmp_path, kind):
    """The ratio is then 1, and the KL term has no gradient."""
    if kind == "balanced experts":
        experts = {"num_local_experts": 4, "num_key_value_heads": 2, "router_aux_loss_coef": 1.0}
        save_tiny_model(tmp_path / "model", family="mixtral", output_router_logits=True, **experts)
    else:
        save_tiny_model(tmp_path / "model")
        load_as_nf4(settings.model).save_pretrained(tmp_path / "model")
    settings = replace(settings, model=str(tmp_path / "model"), lora_rank=2 * ("bits" in kind), lr=3e-3)
    batches = [make_batch(0, rewards=(1, 0, 0.3, 0, 2, 0))]
    (_, gradients), (second, _) = ranks.run(2, learn, replace(settings, kl=0.5, updates=2), batches)[0]
    ((_, wanted),) = ranks.run(2, learn, settings, batches)[0]
    torch.testing.assert_close(flat(gradients, wanted), flat(wanted, wanted))
    assert second["kl"] > 1e-6


@pytest.mark.slow
def test_the_reference_outlives_a_rank_and_reaches_its_replacement(settings, tmp_path):
    def command(out, *more):
        inputs = [settings.model, settings.data, f"--reward={settings.reward[0]}", f"--out={out}"]
        options = "--steps=80 --batch-size=3 --generations=4 --max-new-tokens=8 --lr=1e-4 --kl=0.5 --updates=2"
        return Command(*SHARDWISE, "grpo", *inputs, *options.split(), *more)

    with command(settings.out, "--nproc=2", "--copies=2", "--respawn") as broken:
        broken.wait_until(lambda: len(rows(settings)) >= 3)
        broken.rank(0).kill()
        assert broken.finish().code == 0, broken.stderr
    assert "Lost rank 0" in broken.stderr and "1 rank joined" in broken.stderr and "unusable" not in broken.stderr
    straight = replace(settings, out=str(tmp_path / "straight"))
    with command(straight.out, "--nproc=1") as unbroken:
        assert unbroken.finish().code == 0, unbroken.stderr
    for name in ("kl", "grad_norm"):
        ours, expected = ([row[name] for row in rows(run)] for run in (settings, straight))
        assert ours == pytest.approx(expected, rel=1e-3, abs=1e-7)


@pytest.mark.parametrize("options", [{"importance": "mask"}, {"max_staleness": 1}])
def test_importance_weights_are_refused_at_another_temperature(settings, options):
    settings = replace(settings, temperature=0.7, **options)
    with pytest.raises(sw.ShardwiseError, match=r"--(importance mask|max-staleness) .*0\.7.*--importance none"):
        settings.check_pairs()
    replace(settings, importance="none").check_pairs()


def test_a_trajectory_loses_no_bit_as_plain_data():
    trajectory = make_batch(0).trajectories[2]
    trajectory = replace(trajectory, old_logprobs=trajectory.engine_logprobs / 3, advantage=np.float64(0.1))
    copy = Trajectory.from_plain(json.loads(json.dumps(trajectory.to_plain())))
    np.testing.assert_equal(vars(copy), vars(trajectory))


@pytest.mark.parametrize(
    ("sampled", "logprobs", "message"),
    [([0, 1], [0], "a mask of 2"), ([1, 0, 0], [0], "first token"), ([0, 1, 1], [0], "and 1 engine_logprobs")],
)
def test_a_trajectory_whose_parts_disagree_is_refused(sampled, logprobs, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        Trajectory([4, 5, 6], sampled, logprobs, False)
