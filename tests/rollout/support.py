"""Tiny language models, and the plain process that the engines are held to."""

import copy

import torch
import torch.distributed as dist
import transformers

import shardwise as sw
from shardwise.rollout import Completion

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # Large enough that each weight matters to the next token.
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": None,
}
MODELS = {
    "llama": ("LlamaForCausalLM", SIZES | {"attention_bias": True, "mlp_bias": True}),
    "tied": ("LlamaForCausalLM", SIZES | {"tie_word_embeddings": True}),
    "sliding": ("MistralForCausalLM", SIZES | {"sliding_window": 4}),
    "qwen3": ("Qwen3ForCausalLM", SIZES | {"head_dim": 8}),
    "phi3": ("Phi3ForCausalLM", SIZES),
    "mixtral": ("MixtralForCausalLM", SIZES | {"num_local_experts": 3}),
    "gpt2": ("GPT2LMHeadModel", SIZES | {"max_position_embeddings": 24}),
    "bloom": ("BloomForCausalLM", SIZES),
    "mamba": ("MambaForCausalLM", SIZES | {"state_size": 4}),
}
PROMPTS = [[5, 9, 33, 2, 60, 7, 7], [41], [8, 8, 3]]


def build(kind="tied", **changes):
    torch.manual_seed(0)
    name, options = MODELS[kind]
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**options | changes))
    for name, param in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(param, std=0.2)
    return model


def with_lora(model, targets=("q_proj", "v_proj", "down_proj"), **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options))


def pair(model, **options):
    """The sharded model and a plain copy, and a function that takes the same step on both."""
    plain = copy.deepcopy(model)
    sw.shard(model, **options)
    optimizers = [
        sw.AdamW([p for p in each.parameters() if p.requires_grad], lr=0.01, eps=0.01) for each in (model, plain)
    ]

    def step():
        tokens = torch.tensor([PROMPTS[0]])
        for each, optimizer in zip((model, plain), optimizers, strict=True):
            each(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    step.optimizer = optimizers[0]
    return model, plain, step


def prompts_of(rank):
    """Unequally many, and none on rank 1."""
    return [[*prompt, rank] for prompt in PROMPTS[: (3, 0, 1, 2)[rank]]]


def own_prompts():
    return prompts_of(dist.get_rank())


@torch.no_grad()
def logprobs_after(plain, prompt, tokens):
    """All log-probabilities at each of the completion's positions: one forward, with no cache and no padding."""
    was_training = plain.training
    logits = plain.eval()(input_ids=torch.tensor([[*prompt, *tokens[:-1]]]), use_cache=False).logits
    plain.train(was_training)
    return logits[0, len(prompt) - 1 :].float().log_softmax(-1)


def assert_from(plain, prompts, completions, *, n=1, greedy=False, atol=1e-4):
    assert [each.prompt_index for each in completions] == [index // n for index in range(len(prompts) * n)]
    for each in completions:
        table = logprobs_after(plain, prompts[each.prompt_index], each.tokens)
        expected = table.gather(1, torch.tensor(each.tokens)[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(each.logprobs), expected, rtol=0, atol=atol)
        assert not greedy or each.tokens == table.argmax(1).tolist()


def assert_greedy(rollout, plain, prompts, length=5):
    completions = rollout.generate(prompts, max_new_tokens=length, temperature=0)
    assert all(len(each.tokens) == length for each in completions)
    assert_from(plain, prompts, completions, greedy=True)
    return completions


def tamper(rollout, change):
    """Pass each tensor through `change` on its way into the engine. None withholds it. Returns the names it changed."""
    load, changed = rollout.engine.load, []

    def tampered(weights):
        for name, tensor in weights:
            given = change(name, tensor)
            if given is not tensor:
                changed.append(name)
            if given is not None:
                yield name, given

    rollout.engine.load = lambda weights: load(tampered(weights))
    return changed


class PlainEngine:
    """An engine as a user would write it, around an ordinary model. It keeps a record of what it was asked."""

    tp = 1

    def __init__(self, model):
        self.model, self.dtype = model.eval(), model.dtype
        self.calls, self.received = [], {}

    def wake_weights(self):
        self.calls.append("wake_weights")

    def load(self, weights):
        self.calls.append("load")
        self.received = {name: tensor.clone() for name, tensor in weights}
        return self.model.load_state_dict(self.received, strict=False).missing_keys

    def wake_cache(self):
        self.calls.append("wake_cache")

    def generate(self, prompts, sampling):
        self.calls.append("generate")
        completions = []
        for row in range(len(prompts) * sampling.n):
            table = logprobs_after(self.model, prompts[row // sampling.n], [0])[0]
            token = int(torch.multinomial(table.exp(), 1))
            completions.append(Completion([token], [float(table[token])], row // sampling.n, "length"))
        return completions

    def sleep(self, *, keep_weights):
        self.calls.append("sleep")
