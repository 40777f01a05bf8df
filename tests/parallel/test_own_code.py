"""The user's own modules, hooks and losses, in and around a divided model."""

from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.context.support import VOCABULARY, assert_same_gradients, batch, check_pass
from tests.parallel.support import build, divide

PAIR = {"up": "colwise", "down": "rowwise"}


class FeedForward(nn.Module):
    def __init__(self, between=F.gelu):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(6, 8), nn.Linear(8, 6), between

    def forward(self, hidden):
        return hidden + self.down(self.between(self.up(hidden)))


def across_features(hidden):
    return hidden * hidden.sum(-1, keepdim=True)


def across_tokens_and_features(hidden):
    return hidden + (hidden - hidden[:, :1]).sum(-1, keepdim=True)


def stack(*betweens):
    torch.manual_seed(0)
    return nn.Sequential(*map(FeedForward, betweens))


def hidden(seed=0, tokens=5):
    return torch.randn(2, tokens, 6, generator=torch.Generator().manual_seed(seed))


def check_hidden_mistake(case):
    model = stack(F.gelu, across_tokens_and_features if case == "after one token" else across_features)
    if case == "behind zeros":
        nn.init.zeros_(model[1].down.weight)
    divide(model, tensor=2, tp_plan=PAIR, timeout=60)
    if case == "after one token":
        model(hidden(tokens=1))
    with pytest.raises(sw.ShardwiseError, match=r"1 \(FeedForward\) computes other values"):
        model(hidden())


@pytest.mark.parametrize("case", ["in a later block", "behind zeros", "after one token"])
def test_a_plan_that_is_wrong_is_found(ranks, case):
    ranks.run(2, check_hidden_mistake, case)


def squared(model, inputs):
    return model(inputs["hidden"]).square().mean()


def check_dtensors_between():
    model = stack(across_features)
    styles = {"0.up": parallel.ColwiseParallel(use_local_output=False), "0.down": parallel.RowwiseParallel()}
    sw.shard(parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), styles))
    check_pass(model, stack(across_features), lambda seed: {"hidden": hidden(seed)}, squared)


def test_code_that_torch_gave_dtensors_sees_whole_tensors(ranks):
    ranks.run(2, check_dtensors_between)


class Shifted(nn.Embedding):
    def forward(self, ids):
        return F.normalize(super().forward(ids + 2), dim=-1)


def check_own_embedding(style):
    def make():
        return stack(F.gelu).insert(0, Shifted(VOCABULARY + 2, 6))

    model = divide(make(), tensor=2, tp_plan=PAIR | {"0": style})
    check_pass(model, make(), lambda seed: {"hidden": batch("plain", seed)["input_ids"]}, squared)


@pytest.mark.parametrize("style", ["embedding_rowwise", "embedding_colwise"])
def test_an_embedding_with_a_forward_of_its_own_stays_whole(ranks, style):
    ranks.run(2, check_own_embedding, style)


class Dropping(FeedForward):
    def __init__(self):
        super().__init__()
        self.of_whole, self.of_divided = nn.Dropout(), nn.Dropout()

    def forward(self, hidden):
        divided, self.whole = self.up(hidden), self.of_whole(hidden)
        self.divided = self.of_divided(divided)
        return self.whole + self.down(self.divided)


def dropped():
    model = divide(Dropping(), tensor=2, tp_plan=PAIR)
    torch.manual_seed(dist.get_rank())
    model(hidden())
    return (model.whole == 0).tolist(), (model.divided == 0).tolist()


def test_dropout_on_a_whole_activation_agrees_while_another_is_divided(ranks):
    first, second = ranks.run(2, dropped)
    assert first[0] == second[0]
    assert first[1] != second[1]


def check_plain_head(sizes):
    grads = []
    for model in (build("llama"), divide(build("llama"), **sizes)):
        torch.manual_seed(1)
        head, temperature = nn.Linear(36, 1), torch.tensor(0.3, requires_grad=True)
        output, labels = model(**batch("plain"), output_hidden_states=True), batch("plain")["labels"].flatten()
        loss = F.cross_entropy((output.logits / temperature.exp()).flatten(0, 1), labels)
        (loss + head(output.hidden_states[-1]).square().mean()).backward()
        grads.append([temperature.grad, head.weight.grad, head.bias.grad])
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["tensor", "context"])
def test_plain_parameters_after_the_model_get_the_whole_gradient(ranks, kind):
    ranks.run(2, check_plain_head, {kind: 2})


def check_clamping_hooks(sizes):
    plain, model = build("llama"), divide(build("llama"), **sizes)
    for parameter in (*plain.parameters(), *model.parameters()):
        parameter.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
    check_pass(model, plain, partial(batch, "plain"), tolerance=2e-4)


@pytest.mark.parametrize("kind", ["tensor", "context"])
def test_a_hook_on_a_weight_sees_the_batchs_gradient(ranks, kind):
    ranks.run(2, check_clamping_hooks, {kind: 2})


def check_hook_on_experts():
    model = divide(build("mixtral"), expert=2, timeout=60)
    model.model.layers[1].mlp.experts.down_proj.register_hook(torch.sign)
    with pytest.raises(sw.ShardwiseError, match=r"A hook on model.layers.1.mlp.experts.down_proj.*Change .grad"):
        model(**batch("plain")).loss.backward()


def test_a_hook_on_divided_experts_is_refused(ranks):
    ranks.run(2, check_hook_on_experts)


def on_few_words(model, inputs):
    logits = model(inputs["input_ids"]).logits.flatten(0, 1)
    targets = inputs["labels"].flatten()
    return F.cross_entropy(logits[:, :10], targets % 10) + F.cross_entropy(logits, targets.to(torch.uint8))


def with_checkpointed_head(model, inputs):
    def loss_of(states):
        return F.cross_entropy(model.lm_head(states).flatten(0, 1), inputs["labels"].flatten())

    return checkpoint(loss_of, model.model(inputs["input_ids"]).last_hidden_state.clone(), use_reentrant=False)


def with_gradient_penalty(model, inputs):
    embedded = torch.randn(2, 23, 24, generator=torch.Generator().manual_seed(0)).requires_grad_()
    loss = model(inputs_embeds=embedded, labels=inputs["labels"]).loss
    return loss + torch.autograd.grad(loss, embedded, create_graph=True)[0].square().sum()


def with_a_whole_forward_after(model, inputs):
    loss = model(**inputs).loss
    return loss + model(**inputs, output_attentions=True).attentions[-1].square().mean()


def check_loss(loss_of, options):
    check_pass(divide(build("gemma2"), tensor=2, **options), build("gemma2"), partial(batch, "plain"), loss_of, 1e-4)


@pytest.mark.parametrize(
    ("loss_of", "options"),
    [
        (on_few_words, {}),
        (with_checkpointed_head, {}),
        (with_gradient_penalty, {}),
        (with_a_whole_forward_after, {"recompute": True}),
    ],
)
def test_a_loss_is_exact(ranks, loss_of, options):
    ranks.run(2, check_loss, loss_of, options)


def adapted():
    model = build("mixtral")
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def check_other_adapters():
    """A token must not go through the adapter of the rank that has its expert."""
    plain, model = adapted(), divide(adapted(), expert=2)
    losses = []
    for each in (plain, model):
        with torch.no_grad(), each.disable_adapter() if dist.get_rank() else torch.no_grad():
            losses.append(each(**batch("plain", dist.get_rank())).loss)
    torch.testing.assert_close(*losses)


def check_other_orders():
    plains = build("mixtral"), build("mixtral", initializer_range=0.2)
    models = divide(build("mixtral"), expert=2), divide(build("mixtral", initializer_range=0.2), expert=2)
    for index in (dist.get_rank(), 1 - dist.get_rank()):
        with torch.no_grad():
            torch.testing.assert_close(models[index](**batch("plain")).loss, plains[index](**batch("plain")).loss)


def check_uneven_no_sync():
    plain, model, rank = build("mixtral"), divide(build("mixtral"), expert=2), dist.get_rank()
    for seed in range(4):
        (plain(**batch("plain", seed)).loss / 2).backward()
    with sw.no_sync(model) if rank else torch.enable_grad():
        model(**batch("plain", rank)).loss.backward()
    model(**batch("plain", 2 + rank)).loss.backward()
    sw.join(model)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("check", [check_other_adapters, check_other_orders, check_uneven_no_sync])
def test_ranks_of_an_expert_group_may_differ(ranks, check):
    ranks.run(2, check)


def check_other_backwards():
    model = divide(build("mixtral"), expert=2, timeout=60)
    losses = [model(**batch("plain", seed)).loss for seed in range(2)]
    with pytest.raises(sw.ShardwiseError, match=r"forward number \d.*forward number \d"):
        losses[dist.get_rank()].backward()


def test_backwards_of_different_forwards_are_an_error(ranks):
    ranks.run(2, check_other_backwards)


def check_compiled_beside_another():
    other, plain, model = sw.shard(build("mistral")), build("llama"), divide(build("llama"), tensor=2, timeout=60)
    other(**batch("plain")).loss.backward()
    check_pass(torch.compile(model, backend="eager"), plain, partial(batch, "plain"))
    torch._dynamo.reset()


@pytest.mark.slow
def test_a_whole_model_compiles_beside_another_sharded_one(ranks):
    ranks.run(2, check_compiled_beside_another)
