import json

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import shardwise as sw
from shardwise.checkpoint.exporting.huggingface import DTYPE_NAMES, write_folder
from tests.checkpoint.export_cases import assert_same, build, bytes_in, mixed_module, reopen, weights_in
from tests.checkpoint.training import no_room_beyond


def specs_of(tensors):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


@pytest.mark.parametrize("max_file_bytes", [1, 400, 10**9])
def test_every_dtype_and_stride_reads_back_in_any_order(tmp_path, max_file_bytes):
    tensors = {str(dtype): torch.arange(3.0).to(dtype) for dtype in reversed(DTYPE_NAMES)}
    grid = torch.randn(3, 4)
    tensors |= {"scalar": grid[1, 1], "column": grid[:, 1], "one": grid[:1, 1], "empty": grid[:0], "größe": grid.t()}
    tensors["long"] = torch.randn(2**21 + 5)
    write_folder(tmp_path, specs_of(tensors), reversed(tensors.items()), max_file_bytes=max_file_bytes)
    assert_same(weights_in(tmp_path), tensors)
    for path in tmp_path.glob("*.safetensors"):
        assert path.stat().st_size <= max_file_bytes or len(load_file(path)) == 1


def test_the_index_names_every_tensors_file(tmp_path):
    tensors = {name: torch.randn(100) for name in "abc"}
    write_folder(tmp_path, specs_of(tensors), tensors.items(), max_file_bytes=1100, config={"model_type": "x"})
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    first, second = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
    assert index["weight_map"] == {"a": first, "b": first, "c": second}
    assert index["metadata"]["total_size"] == 1200
    assert json.loads((tmp_path / "config.json").read_text()) == {"model_type": "x"}


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        ([], "never came"),
        ([("a", torch.ones(2))] * 2, "came twice"),
        ([("a", torch.ones(3))], "not announced"),
        ([("b", torch.ones(2))], "not announced"),
        ([("a", torch.full((2,), 1e6))], "too large for float16"),
    ],
)
def test_a_wrong_stream_leaves_the_folder_as_it_was(tmp_path, stream, message):
    specs = {"a": (torch.Size([2]), torch.float16)}
    write_folder(tmp_path, specs, [("a", torch.zeros(2))])
    before = bytes_in(tmp_path)
    with pytest.raises(sw.CheckpointError, match=message):
        write_folder(tmp_path, specs, stream)
    assert bytes_in(tmp_path) == before


def test_stale_files_go_and_those_of_others_stay(tmp_path):
    others = dict.fromkeys(["tokenizer.json", "model.fp16.safetensors", "model-notes.safetensors", "README.md"], b"x")
    folder, model = tmp_path / "reused", build("llama")
    folder.mkdir()
    for name, content in others.items():
        (folder / name).write_bytes(content)
    for number, limit in enumerate([10**9, 6000, 12_000, 12_000, 10**9]):
        torch.nn.init.normal_(model.lm_head.weight)
        sw.export(folder, model, max_file_bytes=limit)
        sw.export(tmp_path / str(number), model, max_file_bytes=limit)
        assert bytes_in(folder) == bytes_in(tmp_path / str(number)) | others


def fail_in_every_way_then_export(folder):
    model, before = sw.shard(build("mixtral")), bytes_in(folder)
    with pytest.raises(sw.CheckpointError, match="Make room"), no_room_beyond(20_000 if dist.get_rank() == 0 else -1):
        sw.export(folder, model)
    with pytest.raises(sw.CheckpointError, match="lora must be"):
        sw.export(folder, model, lora="wrong" if dist.get_rank() == 1 else "merged")
    with pytest.raises(sw.CheckpointError, match=r"config\.json"):
        sw.export(folder / "config.json", model)
    assert bytes_in(folder) == before
    dist.barrier()
    sw.export(folder, model)


def test_a_failure_on_one_rank_reaches_all_and_spares_the_earlier_export(ranks, tmp_path):
    sw.export(tmp_path, build("llama"))
    ranks.run(3, fail_in_every_way_then_export, tmp_path)
    assert_same(reopen("mixtral", tmp_path).state_dict(), build("mixtral").state_dict())


def test_a_sequence_of_models_is_refused(tmp_path):
    with pytest.raises(sw.CheckpointError, match="one model"):
        sw.export(tmp_path, [mixed_module(), mixed_module()])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_model_that_is_not_finite_replaces_nothing(tmp_path, value):
    model = build("llama")
    sw.export(tmp_path, model)
    before = bytes_in(tmp_path)
    model.requires_grad_(False).model.norm.weight[3] = value
    with pytest.raises(sw.CheckpointError, match=r"'model\.norm\.weight' holds NaN or infinity"):
        sw.export(tmp_path, model)
    assert bytes_in(tmp_path) == before


def test_a_buffer_may_be_a_mask_of_infinities_but_not_nan(tmp_path):
    model = torch.nn.Linear(2, 2)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    sw.export(tmp_path, model)
    assert_same(weights_in(tmp_path), model.state_dict())
    model.mask[0] = torch.nan
    with pytest.raises(sw.CheckpointError, match="'mask' holds NaN"):
        sw.export(tmp_path, model)


def test_a_model_of_another_library_is_not_replaced(tmp_path):
    before = {"diffusion_pytorch_model.safetensors": b"weights", "config.json": b"{}"}
    for name, content in before.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(sw.CheckpointError, match="another library"):
        sw.export(tmp_path, build("llama"))
    assert bytes_in(tmp_path) == before


def test_a_plain_module_does_not_replace_the_weights_under_another_models_config(tmp_path):
    sw.export(tmp_path, build("llama"))
    before = bytes_in(tmp_path)
    with pytest.raises(sw.CheckpointError, match="holds a transformers model"):
        sw.export(tmp_path, torch.nn.Linear(2, 2))
    assert bytes_in(tmp_path) == before


def test_a_feature_extractor_replaces_a_processors_settings_and_not_its_tokenizer(tmp_path):
    (tmp_path / "processor_config.json").write_text('{"feature_extractor": {"sampling_rate": 8000}}')
    (tmp_path / "tokenizer.json").write_text("{}")
    sw.export(tmp_path, build("llama"), tokenizer=transformers.Wav2Vec2FeatureExtractor(sampling_rate=16000))
    assert transformers.Wav2Vec2FeatureExtractor.from_pretrained(tmp_path).sampling_rate == 16000
    assert (tmp_path / "tokenizer.json").exists()
