"""What a quantized base takes at rest, on the wire and between forward and backward."""

import gc
from unittest import mock

import pytest
import torch
import transformers

import shardwise as sw
from benchmarks.meters import LiveBytes
from shardwise.comm import Mesh
from shardwise.engine import quantized_parameters
from shardwise.weights.quantized.nf4 import QUANTIZED_BYTES
from tests.quantization.support import adapted, load, on_meta, save_base, slow
from tests.quantization.test_option import EXPERTS

LIKE_70B = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 8, "num_key_value_heads": 1}
LIKE_70B |= {"num_hidden_layers": 8, "vocab_size": 400, "attention_bias": False}
"""As in Llama-70B, the embedding and the head are 3% of the parameters."""


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("deep"), dtype=torch.bfloat16, **LIKE_70B)


def _storages():
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    with torch._C.DisableTorchFunctionSubclass():
        plain = [each for each in tensors if not torch._C._dispatch_keys(each).has(torch._C.DispatchKey.Python)]
        return {each.untyped_storage() for each in plain if each.is_cpu and each.layout is torch.strided}


def _bytes_at_rest(deep, kind):
    """Of every tensor that the process has gained."""
    before = _storages()
    if kind == "option":
        model = sw.shard(on_meta(deep).requires_grad_(False), weights=deep, quantize="nf4")
    else:
        model = sw.shard(load(deep, kind).requires_grad_(False), broadcast=False)
    assert model is not None
    return sum(storage.nbytes() for storage in _storages() - before)


@pytest.mark.parametrize("kind", ["option", *slow("double")])
def test_a_frozen_base_rests_in_at_most_six_tenths_of_a_byte_a_parameter(ranks, deep, kind):
    each = sum(ranks.run(3, _bytes_at_rest, deep, kind)) / on_meta(deep).num_parameters()
    print(f"{kind}: {each:.3f} bytes a parameter")
    assert 0.5 < each <= 0.6


def test_so_does_llama_70b():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=80, **sizes)
        )
    total, quantized = model.num_parameters(), sum(map(torch.numel, quantized_parameters(model.requires_grad_(False))))
    assert (quantized * QUANTIZED_BYTES + (total - quantized) * 2) / total == pytest.approx(0.575, abs=0.001)


def _kept_for_backward(base, kind):
    """What a forward of one token leaves alive, and what it gathers, as shares of the model's bytes."""
    model = adapted(load(base, None if kind == "option" else kind, dtype=torch.float32), target_modules=["q_proj"])
    sw.shard(model, quantize="nf4" if kind == "option" else None)
    whole = sum(each.numel() * each.element_size() for each in model.parameters())
    with mock.patch.object(Mesh, "gather", autospec=True, side_effect=Mesh.gather) as gather, torch.no_grad():
        model(torch.tensor([[5]]))
    gathered = sum(call.args[1].nbytes for call in gather.call_args_list)
    del gather
    with LiveBytes(map(sw.local, model.parameters())) as live:
        loss = model(torch.tensor([[5]])).logits.sum()
        gc.collect()
        kept = live.now()
    loss.backward()
    return kept / whole, gathered / whole


@pytest.mark.parametrize("kind", ["double", *slow("option", "int8", "Int8WeightOnlyConfig", "NF4Tensor")])
def test_weights_travel_packed_and_none_stays_gathered_until_backward(ranks, deep, kind):
    for kept, gathered in ranks.run(2, _kept_for_backward, deep, kind):
        print(f"{kind}: {kept:.2f} of the bytes are alive after forward")
        assert kept < 0.55 and gathered == pytest.approx(1, abs=0.01)


def test_nor_do_experts(ranks, tmp_path):
    sizes = EXPERTS | {"num_hidden_layers": 8, "moe_intermediate_size": 256}
    for kept, _ in ranks.run(2, _kept_for_backward, save_base(tmp_path, "qwen3_moe", **sizes), "option"):
        assert kept < 0.55
