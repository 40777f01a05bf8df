"""The engine gets the trainer's current weights, under every option of `shard`, or all ranks raise."""

import copy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardwise as sw
from tests.rollout.support import (
    PROMPTS,
    PlainEngine,
    assert_from,
    assert_greedy,
    build,
    own_prompts,
    pair,
    tamper,
    with_lora,
)

BF16 = torch.bfloat16


def _follows_training(options, lora):
    model, plain, step = pair(with_lora(build()) if lora else build(), **options)
    rollout = sw.Rollout(model)
    for _ in range(2):
        with rollout:
            assert_greedy(rollout, plain, own_prompts())
            step()
            rollout.sync()
            assert_greedy(rollout, plain, own_prompts())
        step()
    assert rollout.transfers == 4


@pytest.mark.parametrize(
    ("size", "options", "lora"),
    [
        (3, {}, False),
        (2, {"strategy": "grads"}, False),
        (2, {"strategy": "optimizer"}, True),
        (2, {"strategy": "none"}, False),
        (2, {"offload": True, "recompute": True}, True),
        (2, {"lockstep": True, "bucket_bytes": 10**9}, True),
    ],
)
def test_completions_follow_training(ranks, size, options, lora):
    ranks.run(size, _follows_training, options, lora)


def _sixteen_bits():
    for dtype, precision, strategy in (
        (BF16, "auto", "full"),
        (torch.float32, sw.Precision(residual=True), "full"),
        (BF16, sw.Precision(residual=True), "grads"),
        (torch.float32, sw.Precision(compute=BF16, keep_fp32=["lm_head"]), "full"),
    ):
        model, _, step = pair(build("llama").to(dtype), precision=precision, strategy=strategy)
        step()
        masters, plain = sw.full_state_dict(model), build("llama")
        plain.load_state_dict(masters)
        with sw.Rollout(model) as rollout:
            assert_from(plain, PROMPTS, rollout.generate(PROMPTS, max_new_tokens=3), atol=0.15)
            for name, weight in rollout.engine.model.state_dict().items():
                kept = name == "lm_head.weight" and getattr(precision, "keep_fp32", None) == ("lm_head",)
                assert weight.dtype == (torch.float32 if kept else BF16)
                torch.testing.assert_close(weight.float(), masters[name], rtol=0 if kept else 2**-8, atol=0)
        wide = PlainEngine(build("llama"))
        with sw.Rollout(model, wide):
            torch.testing.assert_close(wide.received, masters, rtol=0, atol=0)


def test_masters_arrive_in_the_engines_dtype(ranks):
    ranks.run(2, _sixteen_bits)


def _names(folder):
    cases = {
        "tied": build(),
        "lora": with_lora(build(), modules_to_save=["norm"]),
        "lora on one side of a tie": with_lora(build(), ["lm_head", "k_proj"]),
        "dora": with_lora(build(), use_dora=True),
        "experts": build("mixtral"),
        "conv1d": with_lora(build("gpt2"), ["c_attn"], fan_in_fan_out=True),
    }
    for case, model in cases.items():
        sw.shard(model)
        engine = PlainEngine(build().to(BF16))
        engine.load = lambda weights, into=engine.received: into.update((n, t.clone()) for n, t in weights) or ()
        with sw.Rollout(torch.compile(model) if case == "lora" else model, engine, verify=False):
            sw.export(folder / case, model, dtype=BF16)
        expected = load_file(folder / case / "model.safetensors")
        embedding = expected["transformer.wte.weight" if case == "conv1d" else "model.embed_tokens.weight"]
        assert ("lm_head.weight" in expected) == (case in ("lora on one side of a tie", "experts"))
        expected.setdefault("lm_head.weight", embedding)
        torch.testing.assert_close(engine.received, expected, rtol=0, atol=0)
        assert not any("lora" in name or "base_" in name or "_orig_mod" in name for name in engine.received)


def test_an_engine_gets_the_checkpoints_names_with_lora_merged_and_the_tied_head(ranks, tmp_path):
    ranks.run(2, _names, tmp_path)


def _adapters():
    model, plain, _ = pair(with_lora(build(), ["lm_head", "q_proj"], modules_to_save=["norm"]))
    rollout = sw.Rollout(model)
    with rollout:
        adapted = assert_greedy(rollout, plain, PROMPTS)
    with model.disable_adapter(), rollout:
        assert assert_greedy(rollout, build(), PROMPTS) != adapted
    with rollout:
        assert assert_greedy(rollout, plain, PROMPTS) == adapted


def test_switching_adapters_off_is_a_change(ranks):
    ranks.run(2, _adapters)


def _changes(folder):
    model, plain, step = pair(build())
    rollout, average = sw.Rollout(model), sw.EMA(model, 0.5)
    sw.save(folder, model)
    first = copy.deepcopy(plain)

    def sends(expected):
        before = rollout.transfers
        with rollout:
            assert_greedy(rollout, expected, PROMPTS[:1], 2)
        return rollout.transfers - before

    assert (sends(plain), sends(plain)) == (1, 0)
    model(torch.tensor(PROMPTS[:1])).logits.sum().backward()
    model.zero_grad()
    assert sends(plain) == 0
    step()
    assert (sends(plain), sends(plain)) == (1, 0)
    with average.applied():
        assert sends(first) == 1
    assert sends(plain) == 1
    with sw.gathered(model, writeback=True):
        for each in (model, plain):
            each.model.norm.weight.data[0] = 3
    assert sends(plain) == 1
    for each in (model, plain):
        each.model.norm.weight.data.mul_(0.5)
    rollout.sync()
    assert sends(plain) == 0
    sw.load(folder, model)
    assert sends(first) == 1

    rollout = sw.Rollout(model, keep_weights=False)
    assert (sends(first), sends(first)) == (1, 1)
    assert not any(param.numel() for param in rollout.engine.model.parameters())


def test_the_transfer_is_skipped_only_when_nothing_changed(ranks, tmp_path):
    ranks.run(2, _changes, tmp_path / "saved")


def _buffers_and_compiled_blocks():
    model = build()
    model.register_buffer("counts", torch.zeros(2))
    model, plain, _ = pair(model)
    for block in model.model.layers:
        block.compile(backend="eager")
    rollout = sw.Rollout(model, verify=False)
    for count in (1, 2):
        model.counts += 1 + dist.get_rank()
        with rollout:
            assert rollout.engine.model.counts.tolist() == [count, count]
            if dist.get_rank():  # A block of the trainer's would wait for the other rank.
                assert_greedy(rollout, plain, PROMPTS)
            dist.barrier()


def test_the_engine_gets_rank_0s_buffers_and_runs_no_block_of_the_trainers(ranks):
    ranks.run(2, _buffers_and_compiled_blocks, deadline=30)


def _sharing():
    engine = PlainEngine(build())
    models = [sw.shard(build(initializer_range=scale)) for scale in (0.1, 0.2)]
    rollouts = [sw.Rollout(model, engine, verify=False) for model in models]
    for index in (0, 1, 0):
        with rollouts[index]:
            torch.testing.assert_close(engine.model.state_dict(), sw.full_state_dict(models[index]), rtol=0, atol=0)
            with pytest.raises(sw.ShardwiseError, match="already in a Rollout's context"):
                rollouts[1].__enter__()


def test_two_models_can_take_turns_with_one_engine(ranks):
    ranks.run(2, _sharing)


def _withholding(dtype, withheld):
    model, _, step = pair(build().to(dtype))
    rollout = sw.Rollout(model)
    rollout.sync()
    step.optimizer.param_groups[0]["lr"] = 1e-3
    step()
    fired = tamper(rollout, lambda name, tensor: None if name == withheld and dist.get_rank() == 1 else tensor)
    with pytest.raises(sw.ShardwiseError, match=rf"did not replace {withheld}.*on rank 1"), rollout:
        pass
    assert fired == [withheld] * dist.get_rank()
    assert model.training

    # With the accounting fooled, the checksum is left. The probe would not see so small a change in bf16.
    load = rollout.engine.load
    rollout.engine.load = lambda weights: load(weights) and ()
    if withheld == "lm_head.weight":  # It is tied to the embedding, which did arrive.
        rollout.sync()
    else:
        with pytest.raises(sw.ShardwiseError, match=r"checksums differ.*on rank 1"):
            rollout.sync()

    unverified = sw.Rollout(model, verify=False)
    fired = tamper(unverified, lambda name, tensor: None if name == withheld else tensor)
    with unverified:
        assert fired == [withheld]
        assert "probe trainer" not in unverified.costs


@pytest.mark.parametrize(
    ("dtype", "withheld"),
    [
        (torch.float32, "model.layers.0.self_attn.v_proj.weight"),
        (BF16, "model.layers.0.self_attn.v_proj.weight"),
        (BF16, "lm_head.weight"),
    ],
)
def test_withholding_one_tensor_on_one_rank_raises_on_all(ranks, dtype, withheld):
    ranks.run(2, _withholding, dtype, withheld)


def _faulty_engines():
    model, plain, step = pair(build())

    def stop_early(weights):
        next(weights)
        return ()

    def fail(weights):
        next(weights)
        raise MemoryError("no room")

    for load, message in ((stop_early, "did not read"), (fail, r"MemoryError: no room \(on rank 1\)")):
        engine = PlainEngine(build())
        if dist.get_rank() == 1:
            engine.load = load
        with pytest.raises(sw.ShardwiseError, match=message), sw.Rollout(model, engine):
            pass
        assert engine.calls[-1] == "sleep"

    with pytest.raises(sw.ShardwiseError, match=r"did not replace model\.layers\.2\..* and 6 more"):
        sw.Rollout(model, PlainEngine(build(num_hidden_layers=3))).sync()
    other = PlainEngine(build(rms_norm_eps=0.1))
    with pytest.raises(sw.ShardwiseError, match="another configuration"):
        sw.Rollout(model, other).sync()
    sw.Rollout(model, other, tolerance=5).sync()

    engine = PlainEngine(build())
    rollout = sw.Rollout(model, engine)
    rollout.sync()
    engine.model.model.norm.weight.data.zero_()  # It lost a weight in its sleep.
    with pytest.raises(sw.ShardwiseError, match="stale weights"):
        rollout.sync()
    with rollout:
        assert rollout.transfers == 2
        step()
        with pytest.raises(sw.ShardwiseError, match=r"stale.*rollout\.sync\(\)"):
            rollout.generate(PROMPTS, max_new_tokens=1)
        rollout.sync()
        assert_from(plain, PROMPTS, rollout.generate(PROMPTS, max_new_tokens=1))
    with pytest.raises(sw.ShardwiseError, match="asleep"):
        rollout.generate(PROMPTS, max_new_tokens=1)


def test_a_faulty_or_stale_engine_raises_and_training_goes_on(ranks):
    ranks.run(2, _faulty_engines)


def test_one_flipped_bit_is_found_at_any_sync_and_the_probe_runs_once_in_50():
    rollout, probed = sw.Rollout(build().to(BF16)), []
    for index in range(52):
        rollout.sync()
        probed += [index] * ("probe engine" in rollout.costs)
        assert "check content" in rollout.costs
    assert probed == [0, 50]

    wake_cache = rollout.engine.wake_cache
    weight = rollout.engine.model.model.norm.weight
    rollout.engine.wake_cache = lambda: (wake_cache(), weight.data.view(torch.int16)[3].bitwise_xor_(1))
    with pytest.raises(sw.ShardwiseError, match="checksums differ"):
        rollout.sync()


def test_an_engine_that_changes_the_values_is_probed_at_every_sync():
    rollout = sw.Rollout(build())
    tamper(rollout, lambda name, tensor: tensor * (1 + 1e-6))
    for _ in range(3):
        rollout.sync()
        assert "probe engine" in rollout.costs


def test_a_garbled_tensor_fails_the_probe_in_bf16():
    rollout = sw.Rollout(build("llama").to(BF16))
    fired = tamper(rollout, lambda name, tensor: tensor.flip(0) if name == "lm_head.weight" else tensor)
    with pytest.raises(sw.ShardwiseError, match="log-probabilities differ"):
        rollout.sync()
    assert fired


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sw.Rollout("gpt2"), "takes the model"),
        (lambda: sw.Rollout(torch.nn.Linear(2, 2)), "no token embedding"),
        (lambda: sw.Rollout(build().model), "causal language models"),
        (lambda: sw.Rollout(build(), {}), "This dict lacks tp, dtype, wake_weights"),
        (lambda: sw.Rollout(build(), "vllm"), "URL is http://HOST:PORT"),
        (lambda: sw.Rollout(build(), "http://me:secret@127.0.0.1:1", via="."), "^(?!.*secret).*no credentials"),
        (lambda: sw.Rollout(build(), "http://127.0.0.1:80000", via="."), "URL is http://HOST:PORT"),
        (lambda: sw.Rollout(build(), "http://127.0.0.1:1,http://127.0.0.1:2", via="."), "go in a list"),
        (lambda: sw.Rollout(build(), "http://127.0.0.1:1", via=".", api_key="secret\n"), "^(?!.*secret).*line break"),
        (lambda: sw.Rollout(build(), [], via="."), "at least one URL"),
        (lambda: sw.Rollout(build(), "http://127.0.0.1:1"), "Pass via="),
        (lambda: sw.Rollout(build(), "http://127.0.0.1:1", via=".", offload=True), "leave them out"),
        (lambda: sw.Rollout(build(), "http://127.0.0.1:1", via=".", max_staleness=-1), "max_staleness is a whole"),
        (lambda: sw.Rollout(build(), max_staleness=1), "are for vLLM servers"),
        (lambda: sw.Rollout(build()).submit(PROMPTS, max_new_tokens=1), "Call generate, or use servers"),
        (lambda: sw.Rollout(build(), tp=0), "tp is a whole number"),
        (lambda: sw.Rollout(build(), tp=2), "does not divide the number"),
        (lambda: sw.Rollout(build(), PlainEngine(build()), tp=2), "made for 1"),
        (lambda: sw.Rollout(build(), seed=None), "seed is a whole number"),
        (lambda: sw.Rollout(build(), tolerance=0), "tolerance"),
        (lambda: sw.Rollout(build(), optimizer=[]), "offload=True"),
        (lambda: sw.Rollout(build()).load_state_dict({"seed": 0}), "not a Rollout's state_dict"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        make()
