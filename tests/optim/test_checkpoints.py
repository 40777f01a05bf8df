"""A checkpoint holds fp32 masters and whole moments, whichever way they were kept and are to be kept."""

import pytest
import torch

import shardwise as sw
from tests.optim.training import BF16, assert_identical, outcome, start, train, train_on_given, wide_net
from tests.support.parity import STRATEGIES, assert_same_weights, seeded

KEPT = [{}, {"residual": True, "share": 0.45}, {"residual": True, "offload": True}, {"share": 1}]


def resume_at_the_same_layout(folder, strategy, format, wait):
    reference = start(strategy=strategy)
    train_on_given(*reference, range(4))
    for index, before in enumerate(KEPT[:3]):
        saver = start(strategy=strategy, **before)
        train_on_given(*saver, range(2))
        saving = sw.save(folder / str(index), *saver, format=format, wait=wait)
        train_on_given(*saver, [2])
        if saving:
            saving.result()
        # The saver goes back a step, so its residuals and moments are stale ones.
        for run in (saver, start(strategy=strategy, **KEPT[index + 1]), start(strategy=strategy, **KEPT[index - 1])):
            sw.load(folder / str(index), *run)
            train_on_given(*run, [2, 3])
            assert_identical(outcome(*run), outcome(*reference))


@pytest.mark.parametrize(
    ("strategy", "format", "wait"),
    [*zip(STRATEGIES, ("native", "dcp", "native", "dcp"), (False, True, True, False), strict=True)],
)
def test_resuming_is_bit_identical_with_each_option_on_or_off(ranks, tmp_path, strategy, format, wait):
    ranks.run(2, resume_at_the_same_layout, tmp_path, strategy, format, wait)


def resume_real_passes(folder):
    """Also shows that the passes after a load use the loaded weights, under a strategy that keeps them gathered."""
    saver, loader = (start(strategy="grads", residual=True, grad=BF16, share=share) for share in (0.45, 0))
    train(*saver, range(2))
    train(*loader, [7])
    sw.save(folder, *saver)
    sw.load(folder, *loader)
    for run in (saver, loader):
        train(*run, [2, 3])
    assert_identical(outcome(*loader), outcome(*saver))


def test_resuming_real_passes_is_bit_identical(ranks, tmp_path):
    ranks.run(2, resume_real_passes, tmp_path)


def save_after_two_steps(folder):
    run = start(residual=True, grad=BF16, share=0.45)
    train_on_given(*run, range(2))
    sw.save(folder, *run)
    return sw.full_state_dict(run[0])


def resume_elsewhere(folder, saved):
    plain = seeded(wide_net)
    train_on_given(plain, torch.optim.AdamW(plain.parameters(), lr=1e-2), range(3))
    for kept in KEPT:
        model, optimizer = start(**kept)
        sw.load(folder, model, optimizer)
        assert_identical(sw.full_state_dict(model), saved)
        train_on_given(model, optimizer, [2])
        assert_same_weights(model, plain)


def test_resuming_at_another_world_size(ranks, tmp_path):
    saved = ranks.run(2, save_after_two_steps, tmp_path)[0]
    for size in (1, 3):
        ranks.run(size, resume_elsewhere, tmp_path, saved)
    plain = wide_net()
    sw.load(tmp_path, plain, sw.AdamW(plain.parameters(), offload_state=0.5))
    assert_identical(dict(plain.state_dict()), saved)


def bf16_model(folder):
    def build():
        return wide_net().to(BF16)

    saver = start(build=build, residual=True, share=0.45)
    train(*saver, range(2))
    saver[0].blocks[0].requires_grad_(False)
    sw.save(folder, *saver)
    for residual in (False, True):
        model, optimizer = start(build=lambda: build().requires_grad_(False), residual=residual, share=0.7)
        sw.load(folder, model, optimizer)
        assert_identical(outcome(model, optimizer), outcome(*saver))


def test_a_bf16_model_that_is_now_frozen_gets_its_masters_back(ranks, tmp_path):
    ranks.run(2, bf16_model, tmp_path)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))


def megatron_round_trip(folder):
    saver, loader = start(build=llama, residual=True, share=0.45), start(build=llama, residual=True, share=0.2)
    tokens = torch.arange(8).view(1, -1)
    saver[0](tokens, labels=tokens).loss.backward()
    saver[1].step()
    sw.save(folder, *saver, format="megatron")
    sw.load(folder, *loader)
    assert_identical(outcome(*loader), outcome(*saver))


def test_the_megatron_format(ranks, tmp_path):
    ranks.run(2, megatron_round_trip, tmp_path)
