"""Context parallelism beside the engine's other features."""

import copy
import os
import signal
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.context.support import assert_same_gradients, batch, check_pass, on, split, tiny, tokens_seen_by
from tests.support.parity import assert_same_weights, sgd


def with_lora(model):
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)


def with_checkpointing(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


class Checkpointed(torch.nn.Module):
    """Around a block, as transformers 5.6 checkpoints."""

    def __init__(self, block, reentrant):
        super().__init__()
        self.block, self._reentrant = block, reentrant

    def forward(self, hidden, **kwargs):
        return checkpoint(partial(self.block, **kwargs), hidden, use_reentrant=self._reentrant)


def with_wrapped_blocks(model, reentrant=False):
    model.model.layers = torch.nn.ModuleList(Checkpointed(block, reentrant) for block in model.model.layers)
    return model


def with_compiled_blocks(model):
    for block in model.model.layers:
        block.compile(backend="aot_eager")
    return model


def train_both(plain, model, steps=2, optimizers=None, context=None):
    """Two microbatches a step, and clipping."""
    index, count = sw.data_rank(model)
    optimizers = optimizers or [sgd(each.parameters()) for each in (plain, model)]
    for step in range(steps):
        for kind in ("padded", "packed"):
            for seed in range(count):
                (plain(**on(sw.init(), batch(kind, seed + step))).loss / count).backward()
            with context() if context and kind == "padded" else torch.enable_grad():
                model(**on(sw.init(), batch(kind, index + step))).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        assert norm > 1
        torch.testing.assert_close(sw.clip_grad_norm_(model, 1.0), norm, rtol=1e-4, atol=0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, plain)


def check_training(change, options, context=2):
    options = {"parallel": sw.Parallel(context=context)} | options
    plain = (with_lora(tiny("mistral")) if change is with_lora else tiny("mistral")).to(sw.init())
    model = sw.shard((change or (lambda each: each))(tiny("mistral")), **options)
    train_both(plain, model, context=partial(sw.no_sync, model) if options.get("strategy") == "none" else None)


CASES = {
    "grads, recompute": (None, {"strategy": "grads", "recompute": True}),
    "optimizer, lockstep": (None, {"strategy": "optimizer", "lockstep": True}),
    "none, no_sync": (None, {"strategy": "none"}),
    "replicas": (None, {"parallel": sw.Parallel(replicate=2, context=2), "keep_bytes": 10**4}),
    "lora, offload": (with_lora, {"offload": True, "recompute": True, "offload_inputs": True}),
    "one unit": (None, {"units": []}),
    "small units": (None, {"units": torch.nn.Linear, "checksums": True}),
    "tiles": (None, {"tile_tokens": 10, "recompute": 1}),
    "checkpointing": (with_checkpointing, {}),
    "reentrant checkpointing": (partial(with_checkpointing, reentrant=True), {}),
    "both kinds of recomputation": (with_checkpointing, {"recompute": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_training_matches_one_process(ranks, case):
    ranks.run(4, check_training, *CASES[case])


def check_wrapped(reentrant):
    model = split(with_wrapped_blocks(tiny("mistral"), reentrant))
    check_pass(model, tiny("mistral"), partial(batch, "padded"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_blocks(ranks, reentrant):
    ranks.run(2, check_wrapped, reentrant)


def check_compiled(whole):
    plain, model = tiny("mistral"), split(tiny("mistral") if whole else with_compiled_blocks(tiny("mistral")))
    model = torch.compile(model, backend="aot_eager") if whole else model
    for _ in range(2):
        check_pass(model, plain, partial(batch, "packed"))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch._dynamo.reset()


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiled(ranks, whole):
    ranks.run(2, check_compiled, whole)


def check_low_precision():
    build = partial(tiny, "mistral", initializer_range=0.1)
    check_pass(
        split(build(), precision=sw.Precision(compute=torch.bfloat16)),
        build(),
        partial(batch, "packed"),
        tolerance=0.03,
    )

    def under_autocast(model, inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return model(**inputs).loss

    check_pass(split(build()), build(), partial(batch, "padded"), under_autocast, tolerance=0.03)


def test_bf16_and_autocast(ranks):
    ranks.run(2, check_low_precision)


def check_dropout():
    """Recomputation must draw what forward drew."""
    grads = []
    for recompute in (False, True):
        model = split(tiny("gpt2", attn_pdrop=0.3, resid_pdrop=0.3, embd_pdrop=0.3), recompute=recompute)
        torch.manual_seed(dist.get_rank())
        torch.cuda.manual_seed(dist.get_rank())
        (loss := model(**batch("padded")).loss).backward()
        grads.append([sw.local(each.grad) for each in model.parameters()])
    torch.testing.assert_close(*grads)
    assert loss != tiny("gpt2")(**batch("padded")).loss
    return loss.item()


def test_dropout(ranks):
    assert len(set(ranks.run(2, check_dropout))) == 1


def check_layout(folder, context, first):
    plain, model = tiny("mistral"), split(tiny("mistral"), context)
    optimizers = [sgd(each.parameters()) for each in (plain, model)]
    if not first:
        sw.load(f"{folder}/sharded", model, optimizers[1])
        for each, state in zip((plain, optimizers[0]), torch.load(f"{folder}/plain.pt"), strict=True):
            each.load_state_dict(state)
    train_both(plain, model, 1, optimizers)
    if first:
        sw.save(f"{folder}/sharded", model, optimizers[1])
        if dist.get_rank() == 0:
            torch.save([plain.state_dict(), optimizers[0].state_dict()], f"{folder}/plain.pt")


def test_a_checkpoint_loads_in_other_layouts(ranks, tmp_path):
    for size, context in ((4, 2), (3, 3), (2, 1)):
        ranks.run(size, check_layout, tmp_path, context, size == 4)


def check_alone(strategy):
    plain, model = tiny("llama"), split(tiny("llama"), strategy=strategy)
    optimizers, rank = [sgd(each.parameters()) for each in (plain, model)], dist.get_rank()
    for meets_at_barrier in (False, True):
        train_both(plain, model, 1, optimizers)
        if rank == 0:
            with torch.no_grad():
                torch.testing.assert_close(model(**batch("padded")).logits, plain(**batch("padded")).logits)
        if meets_at_barrier:
            dist.barrier()
    train_both(plain, model, 1, optimizers)

    prompt, options = (
        batch("plain", rank)["input_ids"][:1, : 6 + rank],
        {"max_new_tokens": 3 + rank, "do_sample": False},
    )
    assert model.eval().generate(prompt, **options).tolist() == plain.eval().generate(prompt, **options).tolist()
    sw.join(model)
    with torch.no_grad(), tokens_seen_by(model.model.layers[0].mlp) as seen:
        cache = model(batch("plain")["input_ids"]).past_key_values
        assert seen == [12 - rank]
        with pytest.raises(sw.ShardwiseError, match=r"cache is empty.*use_cache=True"):
            cache.get_seq_length()
    torch.testing.assert_close(copy.deepcopy(model)(prompt).logits, plain(prompt).logits)
    torch.testing.assert_close(sw.unshard(model)(prompt).logits, plain(prompt).logits)


@pytest.mark.parametrize("strategy", ["full", "grads"])
def test_one_rank_evaluates_alone_and_each_generates_its_own(ranks, strategy):
    ranks.run(2, check_alone, strategy)


def assert_rollouts_follow(plain, model, **options):
    rollout, prompt = sw.Rollout(model, **options), [5 + dist.get_rank(), 6, 7]
    for _ in range(2):
        train_both(plain, model, 1)
        with rollout:
            (completion,) = rollout.generate([prompt], max_new_tokens=3)
        logprobs = plain(torch.tensor([prompt + completion.tokens])).logits[0, 2:-1].log_softmax(-1)
        expected = logprobs[range(len(completion.tokens)), completion.tokens]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def check_rollout():
    assert_rollouts_follow(tiny("llama"), split(tiny("llama")))


def test_rollouts(ranks):
    ranks.run(2, check_rollout)


def check_added_adapter():
    plain, model = with_lora(tiny("mistral")), split(tiny("mistral"))
    model(**batch("plain"))
    tiny("mistral")  # For the same random state.
    model = with_lora(model)
    with tokens_seen_by(model.get_base_model().model.layers[0].mlp) as seen:
        model(**batch("plain")).loss.backward()
    plain(**batch("plain")).loss.backward()
    assert_same_gradients(model, plain)
    assert max(seen) <= 12


def test_an_adapter_that_is_added_later(ranks):
    ranks.run(2, check_added_adapter)


class Critic(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.value = body, torch.nn.Linear(24, 1)

    def forward(self, input_ids, labels):
        return self.value(self.body(input_ids).last_hidden_state).square().mean()


def check_own_module(in_two_calls):
    plain, model = Critic(tiny("phi3").model), Critic(tiny("phi3").model)
    split(model.body if in_two_calls else model)
    if in_two_calls:
        sw.shard(model)
    with tokens_seen_by(model.body.layers[0].mlp) as seen:
        check_pass(model, plain, partial(batch, "plain"), lambda module, inputs: module(**inputs))
    assert max(seen) <= 12


@pytest.mark.parametrize("in_two_calls", [False, True])
def test_a_module_of_the_users_around_the_model(ranks, in_two_calls):
    ranks.run(2, check_own_module, in_two_calls)


def train_elastic(deaths):
    """`deaths` has, for some steps, the first rank of the job that dies in its backward."""
    plain, model, own, layouts = tiny("llama"), split(tiny("llama"), 2), dist.get_rank(), []
    plain_optimizer, optimizer = (sw.AdamW(each.parameters(), lr=0.01, eps=1e-3) for each in (plain, model))

    def backward(module, index, parts):
        for part in parts:
            module(**batch("packed", 3 * index + part)).loss.backward()
        sw.normalize_grads_(module, len(parts))

    def gradients(step):
        layouts.append((step.index, step.context, sw.data_rank(model)[1]))
        if deaths.get(step.index) == own:
            model.model.layers[1].mlp.register_full_backward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        backward(model, step.index, step.share(range(3)))

    sw.Elastic(model, optimizer).run(gradients, steps=3)
    for index in range(3):
        backward(plain, index, range(3))
        plain_optimizer.step()
        plain_optimizer.zero_grad()
    assert_same_weights(model, plain, rtol=0, atol=1e-4)
    return layouts


def test_survivors_form_whole_groups(ranks):
    layouts = ranks.run(4, train_elastic, {1: 1, 2: 2}, dying=[1, 2])[0]
    assert layouts == [(0, 2, 2), (1, 2, 2), (1, 3, 1), (2, 3, 1), (2, 2, 1)]
