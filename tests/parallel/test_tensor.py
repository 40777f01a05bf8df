"""Plans of the user's own, torch's `parallelize_module`, what a divided model returns, and what is refused."""

import copy
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, parallel

import shardwise as sw
from tests.context.support import VOCABULARY, batch, check_pass
from tests.parallel.support import build, divide, weights_seen


class Block(nn.Module):
    """Its attention names its heads in a view, and its feed-forward layer is fused."""

    def __init__(self):
        super().__init__()
        self.attention, self.norm = Attention(), nn.LayerNorm(12)
        self.gate_up, self.down = nn.Linear(12, 2 * 7), nn.Linear(7, 12)

    def forward(self, hidden):
        hidden = hidden + self.attention(self.norm(hidden))
        gate, up = self.gate_up(hidden).chunk(2, -1)
        return hidden + self.down(F.silu(gate) * up)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_heads = 4
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(12, 12) for _ in range(4))

    def forward(self, hidden):
        heads = (each(hidden).unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for each in (self.wq, self.wk, self.wv))
        return self.wo(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCABULARY, 12, padding_idx=30), nn.Linear(12, VOCABULARY)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, input_ids, labels):
        return F.cross_entropy(self.head(self.blocks(self.embedding(input_ids))).flatten(0, 1), labels.flatten())


def its_loss(model, inputs):
    return model(**inputs)


PLAN = {f"attention.{name}": "colwise" for name in ("wq", "wk", "wv")} | {"attention.wo": "rowwise"}
PLAN |= {"blocks.*.gate_up": "packed_colwise", "blocks.*.down": "rowwise", "head": "colwise_gather_output"}


def check_own_plan(more):
    model = divide(Net(), tensor=dist.get_world_size(), tp_plan=PLAN | more)
    with weights_seen() as seen:
        check_pass(model, Net(), partial(batch, "plain"), its_loss)
    return seen[:6]


@pytest.mark.parametrize(
    "more", [{"embedding": "embedding_rowwise"}, {"embedding": "embedding_colwise", "norm": "sequence_parallel"}]
)
def test_a_model_of_the_users_follows_the_users_plan(ranks, more):
    first, _, last = ranks.run(3, check_own_plan, more)
    assert first == [(6, 12)] * 3 + [(12, 6), (6, 12), (12, 3)]
    assert last == [(3, 12)] * 3 + [(12, 3), (4, 12), (12, 2)]


def check_adopted(passes_mesh):
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), Net()
    styles = {
        "embedding": parallel.RowwiseParallel(input_layouts=Replicate()),
        "blocks.*.attention.w[qkv]": parallel.ColwiseParallel(),
        "blocks.*.attention.wo": parallel.RowwiseParallel(),
        "head": parallel.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    parallel.parallelize_module(model, mesh["tp"], styles)
    for block in model.blocks:
        block.attention.n_heads //= 2
    sw.shard(model, mesh=mesh["dp"] if passes_mesh else None)
    check_pass(model, Net(), partial(batch, "plain"), its_loss)
    assert sw.data_rank(model) == (dist.get_rank() // 2, 2)
    torch.testing.assert_close(sw.full_state_dict(model), Net().state_dict())
    if dist.get_rank() == 0:
        with torch.no_grad(), pytest.raises(sw.ShardwiseError, match="not known to work undivided"):
            model(**batch("plain"))
    dist.barrier()


@pytest.mark.parametrize("passes_mesh", [False, True])
def test_a_model_that_torch_has_split_is_taken_over(ranks, passes_mesh):
    ranks.run(4, check_adopted, passes_mesh)


def own_losses(model, inputs):
    """On the logits, on hidden states, and on the head's weight itself, as a fused loss has it."""
    labels = inputs.pop("labels")
    output = model(**inputs, output_hidden_states=True)
    logits, flat = output.logits, labels.flatten()
    fused = output.hidden_states[-1].flatten(0, 1) @ model.lm_head.weight.T
    return (
        F.cross_entropy(logits.flatten(0, 1), flat, reduction="sum") / 50
        + F.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.1)
        - logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).mean()
        + F.cross_entropy(fused, flat)
        + logits[:, -1, 20:30].square().mean()
        + model.model.layers[0].mlp.down_proj.weight.norm()
    )


def check_own_losses(family):
    check_pass(divide(build(family), tensor=2), build(family), partial(batch, "padded"), own_losses)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_loss_of_the_users_own_is_exact(ranks, family):
    ranks.run(2, check_own_losses, family)


def check_split_outputs():
    plain, model = build("llama"), divide(build("llama"), tensor=2)
    grads = []
    for each in (plain, model):
        each.model.layers[0].mlp.down_proj.weight.register_hook(lambda grad: grad.tril())
        embedded = torch.randn(2, 23, 36, generator=torch.Generator().manual_seed(0)).requires_grad_()
        output = each(inputs_embeds=embedded, labels=batch("plain")["labels"], output_hidden_states=True)
        output.loss.backward()
        grads.append([embedded.grad, torch.empty(36, 20).copy_(each.model.layers[0].mlp.down_proj.weight.grad)])
    torch.testing.assert_close(*grads)
    for ids in ({"input_ids": torch.tensor([[3, VOCABULARY]])}, batch("plain") | {"labels": torch.full((2, 23), 77)}):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            model(**ids)
    eager = divide(build("gemma2"), tensor=2)(**batch("plain"), output_attentions=True)
    assert eager.attentions[0].shape[1] == 6
    return tuple(output.logits.part().shape), tuple(output.hidden_states[1].part().shape)


def test_the_vocabulary_and_the_sequence_are_split_and_what_the_user_sees_is_whole(ranks):
    assert ranks.run(2, check_split_outputs) == [((2, 23, 25), (2, 12, 36)), ((2, 23, 25), (2, 11, 36))]


def check_refusals():
    def refused(message, model, **options):
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(sw.ShardwiseError, match=message):
            divide(model, **{"tensor": 2} | options)
        torch.testing.assert_close(model.state_dict(), before)

    refused("GPT2LMHeadModel has no plan that divides", build("gpt2"))
    refused("the style 'diagonal', which Shardwise does not have", build("llama"), tp_plan={"q_proj": "diagonal"})
    refused("'layers.*.mlp.upp', which names no module", build("llama"), tp_plan={"layers.*.mlp.upp": "colwise"})
    refused("head is colwise, and no layer beside it is rowwise", Net(), tp_plan={"head": "colwise"})
    refused("has 1 heads, which are too few for 2 ranks", build("llama", num_attention_heads=1, num_key_value_heads=1))
    refused("tp_plan is for tensor parallelism", build("llama"), tensor=1, tp_plan={})
    refused("tp_plan maps names to styles", build("llama"), tp_plan={"q_proj": parallel.ColwiseParallel()})
    refused("strategy='none' keeps them whole", build("llama"), strategy="none")
    refused(r"tensor size, 2, does not divide a replica's 1 ranks", build("llama"), replicate=2)
    refused("do not divide the 2 ranks", build("llama"), context=2)
    refused("LlamaForCausalLM has no experts", build("llama"), expert=2)
    refused("1 experts, which are too few", build("mixtral", num_local_experts=1, num_experts_per_tok=1), expert=2)
    dora = peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True))
    refused("q_proj is no plain linear layer", dora)
    model = build("llama")
    refused("model.norm.weight is ignored", model, ignore=[model.model.norm])


def test_what_cannot_be_divided_is_refused_by_name_and_left_as_it_was(ranks):
    ranks.run(2, check_refusals)


def check_wrong_plan(family, plan, message):
    model = divide(build(family), tensor=2, tp_plan=plan, timeout=60)
    with pytest.raises(sw.ShardwiseError, match=message):
        model(**batch("plain"))


@pytest.mark.parametrize(
    ("family", "plan", "message"),
    [
        ("phi3", {"gate_up_proj": "colwise", "down_proj": "rowwise"}, r"mlp \(Phi3MLP\) computes other values"),
        ("olmo2", {f"{name}_proj": "colwise" for name in "qkv"} | {"o_proj": "rowwise"}, "fails when it is divided"),
    ],
)
def test_a_wrong_plan_is_found_in_the_first_forward(ranks, family, plan, message):
    ranks.run(2, check_wrong_plan, family, plan, message)


def check_other_batch():
    model = divide(build("llama"), tensor=2, timeout=60)
    with pytest.raises(sw.ShardwiseError, match=r"checksum.*ranks of a tensor group must pass the same batches"):
        model(**batch("plain", dist.get_rank()))


def test_ranks_of_a_group_with_different_batches_get_an_error(ranks):
    ranks.run(2, check_other_batch)
