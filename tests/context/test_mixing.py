"""A layer that mixes tokens outside attention runs on the whole sequence, or is refused by name."""

import logging
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import shardwise as sw
from tests.context.support import batch, check_pass, split, tiny, tokens_seen_by
from tests.support.parity import Net


class Beside(nn.Module):
    """Adds a branch to a feed-forward layer, behind a gate that starts at zero."""

    def __init__(self, mlp, branch):
        super().__init__()
        self.inner, self.branch, self.gate = mlp, branch, nn.Parameter(torch.zeros(()))

    def forward(self, hidden):
        return self.inner(hidden) + self.gate * self.branch(hidden)


class Convolution(nn.Conv1d):
    def __init__(self):
        super().__init__(24, 24, 2, dilation=9, padding=9)

    def forward(self, hidden):
        return super().forward(hidden.mT).mT[:, : hidden.shape[1]]


class Pooling(nn.Module):
    def forward(self, hidden):
        return hidden.mean(1, keepdim=True)


class StatisticsInTraining(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(24)

    def forward(self, hidden):
        return super().forward(hidden.mT).mT


class ByPlace(nn.Module):
    def forward(self, hidden):
        return hidden * torch.linspace(0, 1, hidden.shape[1])[:, None]


def with_branch(branch, layers=(0,)):
    model = tiny("phi3")
    for index in layers:
        layer = model.model.layers[index]
        layer.mlp = Beside(layer.mlp, branch())
        layer.mlp.gate.data.fill_(branch is ByPlace)
    return model


def check_handled(build, cause, **options):
    said = []
    logging.getLogger("shardwise").addFilter(note := lambda record: said.append(record.getMessage()))
    plain, model = build(), split(build(), **options)
    with tokens_seen_by(model.model.layers[1].input_layernorm) as seen:
        for kind in ("plain", "padded"):
            check_pass(model, plain, partial(batch, kind))
    logging.getLogger("shardwise").removeFilter(note)
    assert max(seen) == 23 // 2 + (dist.get_rank() == 0)
    if dist.get_rank() == 0:
        assert len(said) == 1 and "1 of 2 blocks run on the whole sequence" in said[0] and cause in said[0], said


@pytest.mark.parametrize(
    ("branch", "cause"),
    [
        (Convolution, "model.layers.0.mlp.branch (Convolution) mixes tokens"),
        (Pooling, "model.layers.0.mlp.branch (Pooling) mixes tokens"),
        (StatisticsInTraining, "model.layers.0.mlp.branch (StatisticsInTraining) mixes tokens"),
        (ByPlace, "model.layers.0 (Phi3DecoderLayer) treats a token according to its place"),
    ],
)
def test_the_probe_finds_a_layer_that_no_list_has(ranks, branch, cause):
    ranks.run(2, check_handled, partial(with_branch, branch), cause, recompute=branch is Convolution)


_LINEAR = {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
_LLAMA4 = {"moe_layers": [], "intermediate_size_mlp": 16, "no_rope_layers": [0, 1], "attention_chunk_size": 5}


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        (
            "qwen3_5_text",
            _LINEAR | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8},
            "linear_attn",
        ),
        ("llama4_text", _LLAMA4, "counts the tokens itself"),  # Which shows only after 8,192 of them.
    ],
)
def test_hybrid_families(ranks, family, changes, cause):
    ranks.run(2, check_handled, partial(tiny, family, **changes), cause)


def check_later_inputs():
    """Attention to an encoder's tokens, which the first batch does not show."""
    build = partial(tiny, "bert", is_decoder=True, add_cross_attention=True)
    plain, model = build().eval(), split(build().eval())
    check_pass(model, plain, partial(batch, "plain"))
    for tokens in (23, 30, 12):
        encoded = torch.randn(2, tokens, 24, generator=torch.Generator().manual_seed(0))
        inputs = batch("plain") | {"encoder_hidden_states": encoded, "use_cache": False}
        check_pass(model, plain, lambda _, inputs=inputs: inputs)


def test_a_block_is_probed_again_for_other_inputs(ranks):
    ranks.run(2, check_later_inputs)


def check_hooks():
    model, outputs = split(tiny("phi3")), []
    mlp = model.model.layers[0].mlp
    mlp.register_forward_hook(lambda *call: outputs.append(call[2]))
    model(**batch("plain"))
    assert len(outputs) == 1 and outputs[0].isfinite().all()
    with mlp.register_forward_hook(lambda *call: call[2] + 1):
        model(**batch("plain"))
    assert len(outputs) == 2
    mlp.register_forward_hook(lambda *call: call[2].cumsum(1))
    with pytest.raises(sw.ShardwiseError, match=r"with a forward hook that has just run, model.layers.0.* mixes"):
        model(**batch("plain"))


def test_only_hooks_that_change_values_are_probed(ranks):
    ranks.run(2, check_hooks)


def own_attention():
    transformers.AttentionInterface.register("mine", lambda *args, **kwargs: None)
    model = tiny("phi3")
    model.config._attn_implementation = "mine"
    return model


def check_refused(build, message, inputs=None, **options):
    with pytest.raises(sw.ShardwiseError, match=message):
        split(build(), **options)(**batch("plain") | (inputs or {}))


REFUSED = {
    "every block": (partial(with_branch, Convolution, (0, 1)), r"layers\.0\.mlp\.branch \(Convolution\) mixes tokens"),
    "state space": (partial(tiny, "mamba"), r"layers\.0\.mixer \(MambaMixer\) mixes tokens"),
    "old attention": (partial(tiny, "bloom"), "h.0 reads its attention mask outside"),
    "own attention": (own_attention, "'mine', computes is not known"),
    "encoder-decoder": (partial(tiny, "t5", transformers.AutoModelForSeq2SeqLM), "has an encoder and a decoder"),
    "no library's": (Net, "Net is no model of transformers' or diffusers'"),
    "dense mask": (partial(tiny, "phi3"), "mask of length x length", {"attention_mask": torch.ones(2, 1, 23, 23) > 0}),
    "attention weights": (partial(tiny, "gemma2"), "Leave out output_attentions", {"output_attentions": True}),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_come_by_name_in_the_first_forward(ranks, case):
    ranks.run(2, check_refused, *REFUSED[case])


def check_probe_leaves_no_trace():
    plain, model = with_branch(StatisticsInTraining), split(with_branch(StatisticsInTraining))
    states = []
    for each in (plain, model):
        torch.manual_seed(1)
        each(**batch("plain")).loss.backward()
        states.append([torch.rand(1), *each.model.layers[0].mlp.branch.buffers()])
    torch.testing.assert_close(*states)
    assert model.config._attn_implementation == "sdpa"


def test_the_probe_changes_no_buffer_and_draws_no_random_number(ranks):
    ranks.run(2, check_probe_leaves_no_trace)
