"""What entering and leaving do, in which order and in how much memory."""

import logging

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

import shardwise as sw
from benchmarks.meters import LiveBytes
from examples import rollouts
from tests.rollout.support import PROMPTS, PlainEngine, assert_greedy, build, pair, with_lora


def sharded_of(model):
    return next(model.parameters())._spec.param.context


def _order():
    model, _, step = pair(build())
    engine, cached, messages = PlainEngine(build()), [], []
    for name in ("wake_weights", "wake_cache"):
        inner = getattr(engine, name)
        setattr(engine, name, lambda inner=inner: (cached.append(len(sharded_of(model).pool._storages)), inner()))
    log, handler = logging.getLogger("shardwise.rollout"), logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)

    rollout = sw.Rollout(model, engine)
    step()
    assert sharded_of(model).pool._storages
    with rollout:
        assert engine.calls == ["sleep", "wake_weights", "load", "wake_cache", "generate"]
    log.removeHandler(handler)
    assert engine.calls[5:] == ["sleep"]
    assert cached == [0, 0]
    phases = ["probe trainer", "wake weights", "transfer", "wake cache", "probe engine", "sleep"]
    assert list(rollout.costs) == [message.partition(":")[0] for message in messages] == phases
    assert all(cost.seconds > 0 and cost.memory > 2**20 for cost in rollout.costs.values())
    assert all(" s, then " in message and " MiB in use" in message for message in messages)


def test_weights_wake_before_the_cache_and_each_phase_is_logged(ranks):
    ranks.run(2, _order)


def _memory(lora, dtype, precision):
    model = build("llama", num_hidden_layers=4, hidden_size=128, intermediate_size=384).to(dtype)
    model = sw.shard(with_lora(model, "all-linear") if lora else model, precision=precision)
    rollout = sw.Rollout(model, verify=False)
    rollout.engine.wake_weights()
    flats = sharded_of(model).flats
    unit = sum(
        flat.layout.numel * flat.compute_dtype.itemsize for flat in flats if flat.unit_name == flats[-1].unit_name
    )
    old = [*rollout.engine.model.parameters(), *(flat.shard for flat in flats)]
    live = LiveBytes([*old, *(flat.residual for flat in flats if flat.residual is not None)])
    at_cache, wake_cache = [], rollout.engine.wake_cache
    rollout.engine.wake_cache = lambda: (at_cache.append(live.now()), wake_cache())
    with live, rollout:
        pass
    assert at_cache == [0]
    return live.peak / unit


@pytest.mark.parametrize(
    ("lora", "dtype", "precision"),
    [
        (False, torch.float32, "auto"),
        (True, torch.bfloat16, "auto"),
        (False, torch.float32, sw.Precision(residual=True)),
    ],
)
def test_a_sync_stays_within_two_units_and_holds_nothing_when_the_cache_wakes(ranks, lora, dtype, precision):
    for units in ranks.run(2, _memory, lora, dtype, precision):
        assert 0.9 <= units <= 2


def _restoring(offload, fails):
    model, plain, step = pair(build())
    step()
    for each in (model, plain):
        each.model.layers[0].eval()
        each(torch.tensor(PROMPTS[2:])).logits.square().mean().backward()  # A step is half done.
    torch.manual_seed(dist.get_rank())

    def state():
        tensors = [*model.parameters(), *(p.grad for p in model.parameters()), *tree_leaves(dict(step.optimizer.state))]
        values = [sw.local(tensor).clone() for tensor in tensors]
        return values, [module.training for module in model.modules()], torch.get_rng_state(), sharded_of(model).on_host

    before = state()
    rollout = sw.Rollout(model, offload=offload, optimizer=step.optimizer if offload else None)
    try:
        with rollout:
            assert not any(module.training for module in model.modules())
            assert sharded_of(model).on_host == offload
            assert_greedy(rollout, plain, PROMPTS)
            torch.rand(3)
            if fails and dist.get_rank():
                raise KeyError("in the reward")
    except KeyError:
        fails = "fired"
    assert "sleep" in rollout.costs
    assert not sharded_of(model).pool._storages
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    step()
    torch.testing.assert_close(sw.full_state_dict(model), plain.state_dict())
    with rollout:
        assert_greedy(rollout, plain, PROMPTS)
    return fails


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_the_trainer_is_as_it_was_afterwards(ranks, offload, fails):
    assert ranks.run(2, _restoring, offload, fails) == [fails, fails and "fired"]


def _in_other_modes():
    model, plain, step = pair(build())
    with torch.inference_mode(), torch.autocast("cpu"), sw.Rollout(model) as rollout:
        completions = rollout.generate(PROMPTS, max_new_tokens=5, temperature=0)
    with rollout:
        assert assert_greedy(rollout, plain, PROMPTS) == completions
    step()
    with rollout:
        assert_greedy(rollout, plain, PROMPTS)


def test_inference_mode_and_autocast_change_nothing(ranks):
    ranks.run(2, _in_other_modes)


def test_the_example_raises_its_reward(ranks, tmp_path):
    import tokenizers
    import transformers

    words = ["<unk>", "yes", "no", *"0123456789", *"abcdefghijklmnopqrs"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    build(vocab_size=len(words), initializer_range=0.02).save_pretrained(tmp_path)
    for rewards in ranks.run(2, rollouts.main, [str(tmp_path), "--steps", "10", "--lr", "0.01"]):
        assert rewards[-1] > rewards[0] + 0.1
