"""Tensor and expert parallelism beside the engine's other features."""

import copy
import os
import signal
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from tests.context.support import assert_same_gradients, batch, check_pass
from tests.context.test_features import assert_rollouts_follow, train_both, with_checkpointing, with_compiled_blocks
from tests.parallel.support import build, divide, weights_seen
from tests.support.parity import assert_same_weights, sgd

BOTH = {"tensor": 2, "expert": 2}


def with_lora(model):
    torch.manual_seed(1)
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    layers = ["q_proj", "k_proj", "o_proj", "shared_expert.down_proj", "lm_head"]
    config = peft.LoraConfig(r=2, target_modules=layers, target_parameters=experts, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def mixture():
    """It has uneven heads, biases, a shared expert, and a dense block."""
    return build("qwen2_moe", num_attention_heads=9, num_key_value_heads=3, mlp_only_layers=[0])


def check_training(change, options):
    change = change or (lambda model: model)
    plain = change(mixture()).to(sw.init())
    model = divide(change(mixture()), **BOTH | options)
    train_both(plain, model, context=partial(sw.no_sync, model) if options.get("strategy") == "grads" else None)


CASES = {
    "grads, no_sync, recompute": (4, None, {"strategy": "grads", "recompute": True}),
    "optimizer, lockstep": (4, None, {"strategy": "optimizer", "lockstep": True, "expert": 4}),
    "replicas, keep_bytes": (4, None, {"replicate": 2, "keep_bytes": 10**4}),
    "lora, offload": (4, with_lora, {"offload": True, "recompute": True, "offload_inputs": True}),
    "lora, small units": (2, with_lora, {"units": torch.nn.Linear, "recompute": True}),
    "one unit, checksums": (2, None, {"units": [], "checksums": True, "overlap": False, "prefetch": False}),
    "tiles": (2, None, {"tile_tokens": 10, "recompute": 1, "bucket_bytes": 10**6}),
    "checkpointing, context": (4, with_checkpointing, {"context": 2}),
    "reentrant checkpointing": (2, partial(with_checkpointing, reentrant=True), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_training_matches_one_process(ranks, case):
    size, *arguments = CASES[case]
    ranks.run(size, check_training, *arguments)


def check_compiled():
    plain, model = mixture(), divide(with_compiled_blocks(mixture()), **BOTH)
    for _ in range(2):
        check_pass(model, plain, partial(batch, "packed"))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch._dynamo.reset()


@pytest.mark.slow
def test_compiled(ranks):
    ranks.run(2, check_compiled)


@torch.compiler.set_stance("force_eager")
def check_compiled_lora(sizes):
    """Compiled blocks get plain tensors as weights, which PEFT would put back as buffers."""
    plain, model = with_lora(mixture()), with_lora(with_compiled_blocks(mixture()))
    divide(model, **sizes)
    for _ in range(2):
        check_pass(model, plain, partial(batch, "plain"))
    assert list(model.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize("sizes", [{}, {"expert": 2}], ids=str)
def test_lora_on_experts_in_compiled_blocks(ranks, sizes):
    ranks.run(2, check_compiled_lora, sizes)


def check_low_precision():
    small = partial(build, "llama", initializer_range=0.1)
    for options in ({}, {"residual": True}):
        model = divide(small(), tensor=2, precision=sw.Precision(compute=torch.bfloat16, **options))
        check_pass(model, small(), partial(batch, "packed"), tolerance=0.03)

    def under_autocast(model, inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return model(**inputs).loss

    check_pass(divide(small(), tensor=2), small(), partial(batch, "padded"), under_autocast, tolerance=0.03)


@pytest.mark.parametrize("size", [2, 4])
def test_bf16_and_autocast(ranks, size):
    ranks.run(size, check_low_precision)


def check_dropout():
    """The ranks have different seeds, and attention has five heads on one and four on the other."""
    grads, rates = [], {"attention_dropout": 0.3, "residual_dropout": 0.3, "embedding_dropout": 0.3}
    for recompute in (False, True):
        model = build("starcoder2", num_attention_heads=9, num_key_value_heads=3, **rates)
        config = peft.LoraConfig(r=2, target_modules=["v_proj", "c_proj"], lora_dropout=0.5, init_lora_weights=False)
        # Tiles keep the sequence whole between the layers, so every rank has all of the last hidden states.
        model = divide(peft.get_peft_model(model, config), tensor=2, recompute=recompute, tile_tokens=1000)
        seen, block = [], model.get_base_model().model.layers[1]
        block.self_attn.v_proj.lora_dropout.default.register_forward_hook(lambda *call, seen=seen: seen.append(call[2]))
        torch.manual_seed(dist.get_rank())
        torch.cuda.manual_seed(dist.get_rank())
        output = model(**batch("padded"), output_hidden_states=True)
        output.loss.backward()
        grads.append([sw.local(each.grad) for each in model.parameters() if each.requires_grad])
    torch.testing.assert_close(*grads)
    assert (seen[0] == 0).any()
    return output.hidden_states[-1].tolist(), seen[0].tolist()


def test_dropout_agrees_wherever_activations_are_whole(ranks):
    first, second = ranks.run(2, check_dropout)
    assert first == second


OPTIMIZERS = {
    "AdamW": lambda model: sw.AdamW(model.parameters(), lr=0.01, eps=1e-3),
    "Adafactor": lambda model: torch.optim.Adafactor(model.parameters(), eps=(1e-3, 1e-3)),
}


def check_optimizer(name):
    plain, model = mixture(), divide(mixture(), **BOTH)
    optimizers, (index, count) = [OPTIMIZERS[name](each) for each in (plain, model)], sw.data_rank(model)
    for step in range(2):
        (sum(plain(**batch("padded", seed + step)).loss for seed in range(count)) / count).backward()
        model(**batch("padded", index + step)).loss.backward()
        norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0) for each in (model, plain)]
        torch.testing.assert_close(*norms, rtol=1e-4, atol=0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, plain)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_and_torchs_clipping(ranks, name):
    ranks.run(4, check_optimizer, name)


def check_update(make):
    """They round, so both get the very same gradients."""
    plain = build("qwen2_moe", hidden_size=64, moe_intermediate_size=32)
    model = divide(copy.deepcopy(plain), **BOTH)
    optimizers = [make(each) for each in (plain, model)]
    for step in range(2):
        model(**batch("plain", step)).loss.backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            theirs.grad = torch.empty(ours.shape).copy_(ours.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, plain)


def muon(model):
    return sw.Muon(model, lr=0.01)


def eight_bit(model):
    return sw.AdamW(model.parameters(), lr=0.01, moment_bits=8)


@pytest.mark.parametrize("make", [muon, eight_bit])
def test_optimizers_that_round_update_as_in_one_process(ranks, make):
    ranks.run(2, check_update, make)


def check_layout(folder, sizes, first):
    plain, model = mixture(), divide(mixture(), **sizes)
    optimizers = [sgd(each.parameters()) for each in (plain, model)]
    if not first:
        sw.load(f"{folder}/sharded", model, optimizers[1])
        for each, state in zip((plain, optimizers[0]), torch.load(f"{folder}/plain.pt"), strict=True):
            each.load_state_dict(state)
    train_both(plain, model, 1, optimizers)
    sw.save(f"{folder}/sharded", model, optimizers[1])
    if dist.get_rank() == 0:
        torch.save([plain.state_dict(), optimizers[0].state_dict()], f"{folder}/plain.pt")
        torch.testing.assert_close(copy.deepcopy(model.state_dict()), plain.state_dict(), check_device=False)
    sw.export(f"{folder}/model", model)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(plain.config, experts_implementation="eager")
    check_pass(divide(empty, weights=f"{folder}/model", **sizes), plain, partial(batch, "plain"), tolerance=1e-4)


def test_a_checkpoint_and_an_export_load_in_other_layouts(ranks, tmp_path):
    for number, (size, sizes) in enumerate([(4, BOTH), (3, {"tensor": 3, "expert": 3}), (2, {}), (2, {"expert": 2})]):
        ranks.run(size, check_layout, tmp_path, sizes, number == 0)


def check_alone(strategy):
    plain, model = mixture(), divide(mixture(), strategy=strategy, **BOTH)
    optimizers, rank = [sgd(each.parameters()) for each in (plain, model)], dist.get_rank()
    train_both(plain, model, 1, optimizers)
    if rank == 0:
        with torch.no_grad():
            torch.testing.assert_close(model(**batch("padded")).logits, plain(**batch("padded")).logits)
    dist.barrier()
    train_both(plain, model, 1, optimizers)

    prompt = batch("plain", rank)["input_ids"][:1, : 6 + rank]
    options = {"max_new_tokens": 3 + rank, "do_sample": False, "output_router_logits": False}
    assert model.eval().generate(prompt, **options).tolist() == plain.eval().generate(prompt, **options).tolist()
    sw.join(model)
    with torch.no_grad():
        cache = model(ids := batch("plain")["input_ids"]).past_key_values
        with pytest.raises(sw.ShardwiseError, match=r"only this rank's heads.*use_cache=True"):
            model(ids[:, :1], past_key_values=cache)
    torch.testing.assert_close(sw.unshard(model)(prompt).logits, plain(prompt).logits)


@pytest.mark.parametrize("strategy", ["full", "grads"])
def test_one_rank_evaluates_alone_and_each_generates_its_own(ranks, strategy):
    ranks.run(2, check_alone, strategy)


def check_rollout():
    """The engine deals nine heads to two ranks as training does."""
    assert_rollouts_follow(mixture(), divide(mixture(), **BOTH), tp=2)


def test_rollouts(ranks):
    ranks.run(2, check_rollout)


def check_added_adapter():
    plain, model = with_lora(mixture()), divide(mixture(), **BOTH)
    model(**batch("plain"))
    model = with_lora(model)
    with torch.no_grad():  # The adapter has not been taken in yet.
        torch.testing.assert_close(model(**batch("plain")).loss, plain(**batch("plain")).loss)
    with weights_seen() as seen:
        model(**batch("plain")).loss.backward()
    plain(**batch("plain")).loss.backward()
    assert_same_gradients(model, plain)
    assert (25, 24) in seen


def test_an_adapter_that_is_added_later(ranks):
    ranks.run(2, check_added_adapter)


def check_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("expert", "tensor"))
    model = sw.shard(mixture(), mesh=mesh)
    check_pass(model, mixture(), partial(batch, "plain"))
    return [line for line in sw.describe(model).splitlines() if "groups" in line]


def test_a_device_mesh_gives_the_sizes(ranks):
    assert ranks.run(4, check_mesh)[1] == [
        "Tensor groups: 2 of 2 ranks. This one has ranks 0, 1.",
        "Expert groups: 2 of 2 ranks. This one has ranks 1, 3.",
    ]


def train_elastic(deaths):
    """`deaths` has, for some steps, the first rank of the job that dies in its backward."""
    plain, model, own, layouts = mixture(), divide(mixture(), tensor=2, expert=4), dist.get_rank(), []
    plain_optimizer, optimizer = (sw.AdamW(each.parameters(), lr=0.01, eps=1e-3) for each in (plain, model))

    def backward(module, index, parts):
        for part in parts:
            module(**batch("packed", 3 * index + part)).loss.backward()
        sw.normalize_grads_(module, len(parts))

    def gradients(step):
        layouts.append(
            [0 if group is None else group.size for group in model.lm_head.weight._spec.param.context.groups]
        )
        if deaths.get(step.index) == own:
            model.model.layers[0].mlp.act_fn.register_full_backward_hook(
                lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            )
        backward(model, step.index, step.share(range(3)))

    sw.Elastic(model, optimizer).run(gradients, steps=3)
    for index in range(3):
        backward(plain, index, range(3))
        plain_optimizer.step()
        plain_optimizer.zero_grad()
    assert_same_weights(model, plain, rtol=0, atol=1e-4)
    return [(tensor, expert) for tensor, _, _, expert in layouts]


def test_survivors_form_the_groups_that_fit_them(ranks):
    layouts = ranks.run(4, train_elastic, {1: 1, 2: 2}, dying=[1, 2])[0]
    assert layouts == [(2, 4), (2, 4), (0, 3), (0, 3), (2, 2)]
