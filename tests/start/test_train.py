"""`shardwise train` starts from the meta device where it can, and from the same values either way."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise as sw
from shardwise.train.pretrained import Pretrained
from shardwise.train.settings import Settings
from tests.start.support import assert_same
from tests.train.support import save_tiny_model


def starts(folder, is_meta):
    pretrained = Pretrained.find(str(folder))
    for dtype in (torch.float32, torch.bfloat16, "auto"):
        settings = Settings(model=str(folder), data="unused", out="unused", lora_rank=2)
        model, weights = pretrained.for_sharding(settings, dtype)
        assert model.get_input_embeddings().weight.is_meta == is_meta
        plain = pretrained.load(settings, dtype)
        assert [param.dtype for param in model.parameters()] == [param.dtype for param in plain.parameters()]
        assert_same(sw.shard(model, weights=weights), plain)


@pytest.mark.parametrize("files", ["safetensors", "bin", "falsely tied"])
def test_the_model_and_its_adapters_are_those_of_from_pretrained(ranks, tmp_path, files):
    save_tiny_model(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    if files == "bin":
        torch.save(tensors, tmp_path / "pytorch_model.bin")
        file.unlink()
    elif files == "falsely tied":
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        save_file(tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]}, file)
    ranks.run(2, starts, tmp_path, files == "safetensors")
