"""Packed bytes and scales mean something only together, and only to the format that made them."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from shardwise.checkpoint.offline import convert, open_checkpoint
from shardwise.weights.quantized.keys import parts_by_weight
from tests.quantization.support import load, logits, slow


def sharded(base, kind):
    if kind == "option":
        return sw.shard(load(base).requires_grad_(False), quantize="nf4")
    return sw.shard(load(base, kind))


def _save(base, kind, folder):
    model = sharded(base, kind)
    sw.save(folder, model)
    return logits(model)


def to_hugging_face(source, folder, dtype=None):
    with open_checkpoint(source) as opened:
        convert(opened, folder, "hf", lambda done, total: None, dtype=dtype)
    return folder


@pytest.mark.parametrize("kind", ["double", *slow("nf4", "int8")])
def test_converting_a_checkpoint_rounds_no_scale(ranks, base, tmp_path, kind):
    expected, _ = ranks.run(2, _save, base, kind, tmp_path / "saved")
    exact = to_hugging_face(tmp_path / "saved", tmp_path / "exact")
    torch.testing.assert_close(logits(load(exact, device_map="cpu")), expected)
    before = load_file(exact / "model.safetensors")
    for source in ("saved", "exact"):
        cast = to_hugging_face(tmp_path / source, tmp_path / f"{source}-cast", torch.bfloat16)
        for name, tensor in load_file(cast / "model.safetensors").items():
            is_scale = "absmax" in name or "quant_map" in name or "offset" in name or "SCB" in name
            is_cast = tensor.is_floating_point() and not is_scale
            torch.testing.assert_close(tensor, before[name].bfloat16() if is_cast else before[name], rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["option", *slow("Int8WeightOnlyConfig", "NF4Tensor")])
def test_what_from_pretrained_would_not_read_is_not_converted(ranks, base, tmp_path, kind):
    ranks.run(2, _save, base, kind, tmp_path / "saved")
    with pytest.raises(sw.CheckpointError, match=r"q_proj.weight in .* call shardwise.export"):
        to_hugging_face(tmp_path / "saved", tmp_path / "folder")
    assert not (tmp_path / "folder").exists()


def test_parametrized_weights_are_not_taken_for_quantized_ones():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.BatchNorm1d(2))
    assert not parts_by_weight({key: tensor.dtype for key, tensor in model.state_dict().items()})


def _other_formats(base):
    models = {kind: sharded(base, kind) for kind in ("double", "nf4", "fp4-as-floats", "option")}
    for source, target in (("double", "nf4"), ("nf4", "double"), ("fp4-as-floats", "nf4"), ("fp4-as-floats", "option")):
        before = logits(models[target])
        with pytest.raises(sw.ShardwiseError, match="into one that is quantized alike"):
            models[target].load_state_dict(sw.full_state_dict(models[source]), strict=False)
        assert torch.equal(logits(models[target]), before)


def test_a_lax_load_of_another_format_is_refused(ranks, base):
    ranks.run(2, _other_formats, base)


def _unfreezing(base):
    layer = sharded(base, "option").model.layers[0].mlp.up_proj
    layer.weight.requires_grad = False
    with pytest.raises(sw.ShardwiseError, match="cannot be trained"):
        layer.weight.requires_grad = True
    with pytest.raises(sw.ShardwiseError, match="cannot be trained"):
        layer.weight.requires_grad_()


def test_unfreezing_a_quantized_weight_is_refused(ranks, base):
    ranks.run(2, _unfreezing, base)


def _load_laxly(base, folder, source, target):
    sw.save(folder, sharded(base, source))
    with pytest.raises(sw.CheckpointError, match="not quantized alike"):
        sw.load(folder, sharded(base, target), strict=False)


@pytest.mark.parametrize(("source", "target"), [("double", "nf4"), ("fp4-as-floats", "nf4"), ("int8", None)])
def test_no_load_mixes_two_quantizations(ranks, base, tmp_path, source, target):
    ranks.run(1, _load_laxly, base, tmp_path, source, target)
