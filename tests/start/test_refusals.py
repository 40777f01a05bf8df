"""Bad files, on one rank or on all, raise on every rank and leave the model fit for another try."""

import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import shardwise as sw
from shardwise.weights.files import read_entries, read_range, weight_files
from tests.start.support import CAUSAL, assert_same, outline, publish, scrambled
from tests.support.parity import Net, seeded


def refuses_on_both(good, cases):
    model = outline(good)
    for folder, cause in cases.items():
        with pytest.raises(sw.ShardwiseError, match=cause):
            sw.shard(model, weights=folder if dist.get_rank() else good)
    assert_same(sw.shard(model, weights=good), CAUSAL.from_pretrained(good))


def test_one_ranks_files_are_bad(ranks, tmp_path):
    good = publish(tmp_path / "good")
    cut, gone = (shutil.copytree(good, tmp_path / name) for name in ("cut", "gone"))
    file = weight_files(cut)[-1]
    file.write_bytes(file.read_bytes()[:-4])
    weight_files(gone)[0].unlink()
    scrambled(CAUSAL.from_pretrained(good)).save_pretrained(tmp_path / "other", max_shard_size="8KB")
    cases = {
        cut: rf"{file} is missing or damaged.*\(on rank 1\)",
        gone: r"00001-of-.* is missing or damaged.*\(on rank 1\)",
        tmp_path / "nowhere": r"There is no file or folder .*\(on rank 1\)",
        tmp_path / "other": "Rank 1 has no init= and weight files with the digest",
        publish(tmp_path / "wider", intermediate_size=8): r"shape \[24, 16\] in the model and \[8, 16\] in",
        None: "Rank 1 has no init= and no weights=",
    }
    ranks.run(2, refuses_on_both, good, cases)


def refuses_contents(folder):
    def write(name, tensors):
        save_file(tensors, file := folder / f"{name}-{dist.get_rank()}.safetensors")
        return file

    tensors = seeded(Net).state_dict()
    with torch.device("meta"):
        model = Net()
    packed = tensors | {"head.weight": tensors["head.weight"].to(torch.float8_e4m3fn)}
    for weights, cause in ((write("packed", packed), "head.weight is quantized"), (tensors, "not a OrderedDict")):
        with pytest.raises(sw.ShardwiseError, match=cause):
            sw.shard(model, weights=weights)
    with pytest.raises(sw.ShardwiseError, match="has values already"):
        sw.shard(Net(), weights=write("good", tensors))

    model.blocks[1].up.weight = model.blocks[0].up.weight
    tensors["blocks.1.up.weight"] = tensors["blocks.0.up.weight"].clone()
    equal = write("equal", tensors | {"spare": torch.ones(1)})
    tensors["blocks.1.up.weight"][-1, -1] += 1  # Only one rank reads this.
    with pytest.raises(sw.ShardwiseError, match="one tensor in the model, but differ in the files"):
        sw.shard(model, weights=write("unequal", tensors))
    if dist.get_rank() == 0:
        with pytest.warns(UserWarning, match="no place for 1 tensors .* such as spare"):
            sw.shard(model, weights=equal)
    else:
        sw.shard(model, weights=equal)
    assert torch.equal(sw.full_state_dict(model)["blocks.1.up.weight"], tensors["blocks.0.up.weight"])


def test_contents_that_do_not_fit(ranks, tmp_path):
    ranks.run(2, refuses_contents, tmp_path)


def refuses(folder, cause):
    with pytest.raises(sw.ShardwiseError, match=cause):
        sw.shard(outline(folder), weights=folder)


def test_a_missing_expert(ranks, tmp_path):
    publish(tmp_path, "mixtral", num_local_experts=3)
    for file in weight_files(tmp_path):
        save_file({name: t.clone() for name, t in load_file(file).items() if "experts.1.w3" not in name}, file)
    ranks.run(2, refuses, tmp_path, "gate_up_proj cannot be made from the 5 tensors")


def test_a_file_that_is_cut_after_its_header_was_read(tmp_path):
    save_file({"ones": torch.ones(8)}, file := tmp_path / "model.safetensors")
    entry = read_entries([file])["ones"]
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(sw.CheckpointError, match="ends before its tensors do"):
        read_range(entry, 0, torch.empty(8))
