import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import transformers

import shardwise as sw
from tests.checkpoint.export_cases import (
    MODELS,
    SIZES,
    assert_same,
    build,
    bytes_in,
    logits,
    mixed_module,
    reopen,
    weights_in,
)


def export_sharded(kind, folder, **options):
    sw.export(folder, sw.shard(build(kind)), **options)


def assert_as_save_pretrained(folder, model):
    reference = folder.with_name("reference")
    model.save_pretrained(reference)
    assert bytes_in(folder).keys() == bytes_in(reference).keys()
    assert_same(weights_in(folder), weights_in(reference))
    for path in reference.glob("*.json"):
        assert json.loads((folder / path.name).read_text()) == json.loads(path.read_text())


@pytest.mark.parametrize("kind", MODELS)
def test_a_sharded_model_is_written_as_save_pretrained_writes_it(ranks, tmp_path, kind):
    ranks.run(3, export_sharded, kind, tmp_path / "ours")
    assert_as_save_pretrained(tmp_path / "ours", build(kind))
    torch.testing.assert_close(logits(reopen(kind, tmp_path / "ours")), logits(build(kind)))


@pytest.mark.parametrize("kind", ["tied", "mixtral"])
def test_a_loaded_plain_model_keeps_its_settings_and_is_not_changed(tmp_path, kind):
    build(kind).bfloat16().save_pretrained(tmp_path / "source")
    model = reopen(kind, tmp_path / "source")
    model.generation_config.max_new_tokens = 7
    sw.export(tmp_path / "wide", model, dtype=torch.float32)
    assert model.config.dtype == torch.bfloat16
    sw.export(tmp_path / "ours", model)
    assert_as_save_pretrained(tmp_path / "ours", model)
    assert reopen(kind, tmp_path / "wide").dtype == torch.float32


def test_tensors_that_are_fused_on_saving_meet_up(tmp_path):
    from transformers.core_model_loading import Chunk, WeightConverter

    model = build("llama")
    parts = [f"self_attn.{name}_proj.weight" for name in "qkv"]
    model._weight_conversions = [WeightConverter("self_attn.qkv.weight", parts, [Chunk(dim=0)])]
    sw.export(tmp_path / "ours", model)
    assert "model.layers.1.self_attn.qkv.weight" in weights_in(tmp_path / "ours")
    assert_as_save_pretrained(tmp_path / "ours", model)


@pytest.mark.parametrize("kind", ["tied", "t5"])
def test_a_head_that_is_no_longer_tied_is_kept(tmp_path, kind):
    model = build(kind)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    sw.export(tmp_path, model)
    torch.testing.assert_close(logits(reopen(kind, tmp_path)), logits(model))


def test_a_generation_config_with_unused_settings_does_not_stop_the_export(tmp_path):
    model = build("llama")
    model.generation_config.temperature = 0.5
    sw.export(tmp_path, model)
    assert reopen("llama", tmp_path).generation_config.temperature == 0.5


def train_bf16_and_export(folder):
    model = sw.shard(build("tied").bfloat16())
    optimizer = sw.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.arange(6)[None] + dist.get_rank()
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    sw.export(folder / "default", model)
    sw.export(folder / "masters", model, dtype=torch.float32)
    return sw.full_state_dict(model)


def test_the_dtype_is_the_models_unless_the_masters_are_asked_for(ranks, tmp_path):
    masters = ranks.run(2, train_bf16_and_export, tmp_path)[0]
    assert any(not torch.equal(master, master.bfloat16().float()) for master in masters.values())
    assert_same(reopen("tied", tmp_path / "masters").state_dict(), masters)
    assert_same(reopen("tied", tmp_path / "default").state_dict(), {k: v.bfloat16() for k, v in masters.items()})


def test_what_the_library_keeps_in_fp32_is_not_rounded(tmp_path):
    sw.export(tmp_path, build("t5"), dtype=torch.float16)
    for name, tensor in weights_in(tmp_path).items():
        assert tensor.dtype == (torch.float32 if ".wo." in name else torch.float16)


def test_a_large_model_is_split_under_the_limit(ranks, tmp_path):
    ranks.run(2, export_sharded, "mixtral", tmp_path, max_file_bytes=6000)
    files = list(tmp_path.glob("*.safetensors"))
    assert len(files) > 5
    assert all(path.stat().st_size <= 6000 for path in files)
    assert_same(reopen("mixtral", tmp_path).state_dict(), build("mixtral").state_dict())


def export_mixed(folder, strategy):
    sw.export(folder, sw.shard(mixed_module(), strategy=strategy))


@pytest.mark.parametrize("strategy", ["full", "grads", "optimizer", "none"])
def test_a_module_of_no_library_gets_its_state_dict_and_nothing_else(ranks, tmp_path, strategy):
    ranks.run(3, export_mixed, tmp_path, strategy)
    assert list(bytes_in(tmp_path)) == ["model.safetensors"]
    assert_same(weights_in(tmp_path), mixed_module().state_dict())


def export_from_subgroups(folder):
    groups = [dist.new_group([0]), dist.new_group([1, 2])]
    mine = min(dist.get_rank(), 1)
    sw.export(folder / str(mine), sw.shard(mixed_module(seed=mine), mesh=groups[mine]))


def test_subgroups_export_apart(ranks, tmp_path):
    ranks.run(3, export_from_subgroups, tmp_path)
    for seed in (0, 1):
        assert_same(weights_in(tmp_path / str(seed)), mixed_module(seed).state_dict())


def test_compile_wrappers_leave_no_trace(tmp_path):
    model = build("mixtral")
    model.model.layers[0] = torch.compile(model.model.layers[0])
    sw.export(tmp_path / "ours", torch.compile(model))
    assert_as_save_pretrained(tmp_path / "ours", build("mixtral"))


def build_wan():
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
    return WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=2, rope_max_seq_len=8, **sizes)


def export_wan(folder):
    model = sw.shard(build_wan())
    sw.export(folder / "ours", model)
    sw.export(folder / "split", model, dtype=torch.bfloat16, max_file_bytes=20_000)


def test_a_diffusers_model_has_its_own_file_names(ranks, tmp_path):
    ranks.run(2, export_wan, tmp_path)
    model = build_wan()
    assert_as_save_pretrained(tmp_path / "ours", model)
    assert (tmp_path / "split" / "diffusion_pytorch_model.safetensors.index.json").exists()
    split, whole = (
        type(model).from_pretrained(tmp_path / name, torch_dtype=torch.bfloat16) for name in ("split", "ours")
    )
    assert_same(split.state_dict(), whole.state_dict())


def peak_bytes_of_export(folder, depth):
    config = transformers.MixtralConfig(**SIZES | {"hidden_size": 64, "num_hidden_layers": depth})
    model = sw.shard(transformers.MixtralForCausalLM(config))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        sw.export(folder, model, dtype=torch.bfloat16)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max().item()


def test_memory_does_not_grow_with_depth(ranks, tmp_path):
    shallow, deep = (max(ranks.run(2, peak_bytes_of_export, tmp_path, depth)) for depth in (3, 12))
    assert 0 < deep <= 1.1 * shallow


def test_a_plain_module_needs_only_the_core_dependencies(tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["transformers", "peft", "diffusers", "accelerate", "huggingface_hub", "tqdm"]))
import torch, shardwise
shardwise.export({str(tmp_path)!r}, torch.nn.Linear(2, 3))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert weights_in(tmp_path).keys() == {"weight", "bias"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.int8}, "dtype must be"),
        ({"dtype": "bfloat16"}, "dtype must be"),
        ({"lora": "both"}, "lora must be"),
        ({"lora": "adapter"}, "has none"),
        ({"max_file_bytes": 0}, "positive number"),
    ],
)
def test_wrong_options_are_named(tmp_path, options, message):
    with pytest.raises(sw.CheckpointError, match=message):
        sw.export(tmp_path, mixed_module(), **options)
    assert not bytes_in(tmp_path)
