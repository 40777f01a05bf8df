"""Small models that transformers quantizes as it loads them. In one plain process they are the oracle."""

from functools import partial

import pytest
import torch
import transformers

from tests.train.support import WORDS, as_on_a_gpu, save_tiny_model

LOADED = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "double": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4-as-floats": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "float32"},
    "int8": {"load_in_8bit": True},
}
TORCHAO = ("Int8WeightOnlyConfig", "Float8WeightOnlyConfig", "IntxWeightOnlyConfig", "NF4Tensor")


def slow(*kinds):
    return [pytest.param(kind, marks=pytest.mark.slow) for kind in kinds]


def save_base(folder, family="llama", dtype=torch.float32, **options):
    """A tokenizer, and a model with biases whose matrices are large enough to be cut."""
    save_tiny_model(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    defaults = sizes | {"vocab_size": len(WORDS) + 4, "attention_bias": True, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(family, **defaults | {"tie_word_embeddings": False} | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return str(folder)


def load(base, kind=None, **options):
    """`kind` is a key of `LOADED`, one of `TORCHAO`, or None for ordinary weights."""
    if kind in LOADED:
        options |= {"quantization_config": transformers.BitsAndBytesConfig(**LOADED[kind]), "device_map": "cpu"}
    elif kind is not None and kind != "NF4Tensor":
        from torchao import quantization

        options |= {"quantization_config": transformers.TorchAoConfig(getattr(quantization, kind)())}
    model = transformers.AutoModelForCausalLM.from_pretrained(base, use_kernels=False, **options)
    for layer in model.model.modules() if kind == "NF4Tensor" else ():
        if isinstance(layer, torch.nn.Linear):
            from torchao.quantization import to_nf4

            layer.weight = torch.nn.Parameter(to_nf4(layer.weight.detach(), 64, 16), requires_grad=False)
    return model


def on_meta(base):
    config = transformers.AutoConfig.from_pretrained(base)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def adapted(model, **options):
    from peft import LoraConfig, get_peft_model

    from shardwise.weights.meta import as_if_on_cpu

    torch.manual_seed(0)
    defaults = {"r": 2, "target_modules": ["q_proj", "v_proj", "down_proj"], "init_lora_weights": False}
    with as_if_on_cpu(model):
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **defaults | options)).train()


def qlora(base, kind, **options):
    return adapted(load(base, kind), **options)


def tokens(*seed):
    return torch.randint(len(WORDS), (2, 6), generator=torch.Generator().manual_seed(hash(seed) % 2**31))


def one_pass(model, rank, step):
    ids = tokens(rank, step).to(model.device)
    loss = model(ids, labels=ids).loss
    loss.backward()
    return loss.detach().cpu()


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_trains_alike(model, plain, work=one_pass, steps=2, **tolerance):
    """The losses and gradients of a few steps. `plain` runs every rank's batch in turn."""
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    check, ours, theirs = partial(torch.testing.assert_close, **tolerance), trainable(model), trainable(plain)
    assert ours.keys() == theirs.keys() and ours
    optimizers = [torch.optim.SGD(each.values(), lr=0.05) for each in (ours, theirs)]
    for step in range(steps):
        losses = [work(plain, each, step) for each in range(size)]
        check(work(model, rank, step), losses[rank])
        for name, parameter in theirs.items():
            parameter.grad /= size
            check(torch.empty(parameter.shape).copy_(ours[name].grad), parameter.grad.float().cpu())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@torch.no_grad()
def logits(model):
    return as_on_a_gpu(model).eval()(tokens(9).to(model.device)).logits.cpu()
