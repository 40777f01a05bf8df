"""A URL works wherever a path does, and gives what the path would."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardwise as sw
from shardwise.checkpoint import offline
from shardwise.checkpoint.storage import bucket_files
from shardwise.cli.entry import main
from shardwise.errors import DamagedError
from shardwise.object_store import locate, prefetch
from shardwise.weights.files import weight_files
from tests.checkpoint.training import Net, assert_identical, build, loaded_plain, local_state, train, trained
from tests.support.buckets import with_variables

LARGE = {"width": 900, "depth": 2}  # With AdamW's state, 39 MB: more than a part for each of two ranks.


def _save(url, format, wait=True, **sizes):
    model, optimizer = trained(sharding={}, **sizes)
    if future := sw.save(url, model, optimizer, format=format, wait=wait, extra={"step": 2}):
        train(model, optimizer, [2])
        future.result()


def _resume_and_save(source, target, **sizes):
    model, optimizer = build(5, sharding={}, **sizes)
    assert sw.load(source, model, optimizer).extra["step"] == 2
    sw.save(target, model, optimizer)


def _expected(**sizes):
    return local_state(*trained(**sizes))


@pytest.mark.parametrize(("format", "wait"), [("native", True), ("native", False), ("dcp", True), ("megatron", False)])
def test_a_checkpoint_loads_at_another_world_size_and_from_a_copy_on_disk(ranks, bucket, tmp_path, format, wait):
    for _ in range(2):
        ranks.run(2, with_variables, bucket.variables, _save, bucket.url("run/last"), format, wait)
    ranks.run(3, with_variables, bucket.variables, _resume_and_save, bucket.url("run/last/"), tmp_path / "again")
    assert_identical(loaded_plain(tmp_path / "again"), _expected())
    assert_identical(loaded_plain(bucket.download("run/last", tmp_path / "copy")), _expected())
    assert len([key for key in bucket.objects() if key.endswith((".distcp", ".safetensors"))]) == 2
    assert not [key for key in bucket.objects() if "staging" in key]


@pytest.mark.parametrize("format", ["native", "dcp"])
def test_each_rank_fetches_its_own_ranges_once_in_few_requests(ranks, bucket, tmp_path, format):
    ranks.run(2, with_variables, bucket.variables, _save, bucket.url("big"), format, **LARGE)
    assert len([request for request in bucket.proxy.requests if "partNumber" in request.target]) == 4
    stored = sum(len(bucket.get(key)) for key in bucket.objects())
    bucket.proxy.requests.clear()
    ranks.run(2, with_variables, bucket.variables, _resume_and_save, bucket.url("big"), tmp_path, **LARGE)
    reads = [request for request in bucket.proxy.requests if "range" in request.headers]
    assert len(reads) < 30
    assert 0.99 * stored < sum(request.reply_bytes for request in reads) < 1.02 * stored
    assert_identical(loaded_plain(tmp_path, **LARGE), loaded_plain(bucket.url("big"), **LARGE))


@pytest.mark.parametrize("format", ["native", "dcp"])
def test_with_no_memory_to_spare_a_load_fetches_twice_and_holds_little(bucket, monkeypatch, format):
    monkeypatch.setattr(bucket_files, "available_host_memory", lambda: 0)
    monkeypatch.setattr(prefetch, "PART_BYTES", 20_000)
    monkeypatch.setattr(prefetch, "_BATCH_BYTES", 40_000)
    sizes, held, advance = {"width": 60, "depth": 6}, [], prefetch.Prefetcher._advance

    def counting(self, batch):
        advance(self, batch)
        held.append(sum(each.stop - each.start for batch in self._batches for each in batch if each.reply))

    monkeypatch.setattr(prefetch.Prefetcher, "_advance", counting)
    sw.save(bucket.url("a"), *trained(**sizes), format=format)
    assert_identical(loaded_plain(bucket.url("a"), **sizes), _expected(**sizes))
    fetched = sum(request.reply_bytes for request in bucket.proxy.requests if "range" in request.headers)
    assert max(held) <= 4 * 40_000 < fetched / 6


@pytest.mark.parametrize("version", ["version1", "version2"])
def test_released_checkpoints_open_from_a_bucket(bucket, capsys, version):
    assert main(["checkpoint", "verify", bucket.upload(Path(__file__).parents[1] / "checkpoint" / version, "old")]) == 0
    assert "is whole" in capsys.readouterr().out


@pytest.mark.parametrize("format", ["native", "dcp"])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_damage_is_named_and_changes_nothing(bucket, format, damage):
    sw.save(bucket.url("a"), *trained(), format=format)
    (key,) = [key for key in bucket.objects() if key.endswith((".distcp", ".safetensors"))]
    data = bucket.get(key)
    damaged = {"flip": data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "cut": data[:-9]}.get(damage)
    bucket.put(key, damaged) if damaged else bucket.delete(key)
    model, optimizer = trained(1, seed=3)
    before = local_state(model, optimizer)
    with pytest.raises(DamagedError, match=key):
        sw.load(bucket.url("a"), model, optimizer)
    assert_identical(local_state(model, optimizer), before)


def test_other_objects_stay_and_listings_are_read_to_their_end(bucket, pytestconfig):
    sw.save(bucket.url("a"), *trained(1))
    mine = ["a/0.txt", "a/1.txt", "a/2.txt", "a/notes/x", "a-b/shardwise.json", "ab"]
    for key in mine:
        bucket.put(key, b"mine")
    if not pytestconfig.getoption("--seaweedfs"):  # moto checks no signature.
        bucket.proxy.rule = lambda request: setattr(
            request, "target", request.target.replace("list-type=2", "list-type=2&max-keys=2")
        )
    sw.save(bucket.url("a"), *trained())
    assert_identical(loaded_plain(bucket.url("a")), _expected())
    assert set(mine) < set(bucket.objects()) and len(bucket.objects()) == len(mine) + 3


def test_names_may_have_any_printable_character(bucket):
    url = bucket.url("my run/é 100%+[a]#1=*")
    sw.save(url, *trained())
    assert_identical(loaded_plain(url), _expected())
    assert "my run/é 100%+[a]#1=*/shardwise.json" in bucket.objects()


@pytest.mark.parametrize("stray", ["run//logs/events", "run/./a", "run/Icon\r"])
def test_a_key_that_obstore_cannot_name_is_passed_over_with_a_warning(bucket, caplog, pytestconfig, stray):
    if pytestconfig.getoption("--seaweedfs"):
        pytest.skip("SeaweedFS cleans such keys")
    for key in ("run/", stray, "run/notes/a"):
        bucket.put(key, b"")
    for _ in range(2):
        sw.save(bucket.url("run"), *trained())
    assert_identical(loaded_plain(bucket.url("run")), _expected())
    assert stray in bucket.objects() and len(bucket.objects()) == 6
    assert locate(bucket.url("run")).children()[1] == ["notes"]
    assert caplog.text.count("passed over") == 1 and repr(stray)[1:6] in caplog.text
    with pytest.raises(OSError, match="Rename or delete it"):  # A folder of data is not read in part.
        locate(bucket.url("run")).files(recursive=True)


def _llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


def _export_and_start_from_it(url, **options):
    sw.export(url, sw.shard(_llama()), **options)
    with torch.device("meta"):
        model = _llama()
    return sw.full_state_dict(sw.shard(model, weights=url))


def test_an_export_replaces_the_last_and_starts_a_model(ranks, bucket, tmp_path):
    for number, options in enumerate([{}, {"max_file_bytes": 9000}, {"max_file_bytes": 15000}, {}]):
        url = bucket.url("model")
        started = ranks.run(2, with_variables, bucket.variables, _export_and_start_from_it, url, **options)[0]
        torch.testing.assert_close(started, dict(_llama().state_dict()), rtol=0, atol=0)
        copy = bucket.download("model", tmp_path / str(number))
        opened = transformers.AutoModelForCausalLM.from_pretrained(copy)
        torch.testing.assert_close(opened.state_dict(), _llama().state_dict(), rtol=0, atol=0)
        sw.export(tmp_path / "local", _llama(), **options)
        assert set(os.listdir(copy)) == {".shardwise-commit", *os.listdir(tmp_path / "local")}


def test_an_export_does_not_take_the_name_of_an_object(bucket):
    bucket.put("model", b"mine")
    with pytest.raises(sw.CheckpointError, match="is a file"):
        sw.export(bucket.url("model"), Net())
    assert bucket.objects() == ["model"]


def test_an_export_of_several_parts_and_dtypes_is_exact(bucket, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3000, 3000).bfloat16(), torch.nn.LayerNorm(7), torch.nn.Linear(9, 9))
    sw.export(bucket.url("model"), model)
    written = load_file(bucket.download("model", tmp_path) / "model.safetensors")
    torch.testing.assert_close(written, dict(model.state_dict()), rtol=0, atol=0)
    assert not bucket.unfinished_uploads()


def test_weights_that_are_cut_short_or_replaced_meanwhile_are_refused(bucket, tmp_path):
    save_file(torch.nn.Linear(4, 4).state_dict(), tmp_path / "w.safetensors")
    data = (tmp_path / "w.safetensors").read_bytes()
    bucket.put("w.safetensors", data[:-1])
    with pytest.raises(sw.ShardwiseError, match="missing or damaged"):
        sw.shard(torch.nn.Linear(4, 4, device="meta"), weights=bucket.url("w.safetensors"))

    bucket.put("w.safetensors", data)

    def replace_after_the_header(request):
        if not request.headers.get("range", "bytes=0-").startswith("bytes=0-"):
            bucket.put("w.safetensors", data[:-4] + bytes(4))

    bucket.proxy.rule = replace_after_the_header
    with pytest.raises(sw.ShardwiseError, match="replaced while it was being read"):
        sw.shard(torch.nn.Linear(4, 4, device="meta"), weights=bucket.url("w.safetensors"))


def test_weights_that_vanish_as_they_are_opened_are_not_converted_to_an_empty_checkpoint(bucket, tmp_path, monkeypatch):
    def then_gone(path):
        files = weight_files(path)
        bucket.delete("model/model.safetensors")
        return files

    sw.export(bucket.url("model"), Net())
    monkeypatch.setattr(offline, "weight_files", then_gone)
    assert main(["checkpoint", "convert", bucket.url("model"), str(tmp_path / "out"), "--to", "native"]) == 1


def test_the_commands_take_urls(bucket, tmp_path, capsys):
    sw.save(tmp_path / "start", *trained())
    source = str(tmp_path / "start")
    for format in ("dcp", "megatron", "native"):
        assert main(["checkpoint", "convert", source, bucket.url(format), "--to", format]) == 0
        source = bucket.url(format)
        assert main(["checkpoint", "verify", source]) == main(["checkpoint", "inspect", source]) == 0
    assert_identical(loaded_plain(source), _expected())
    for target, format in (("hf", "hf"), ("one.ckpt", "lightning"), ("two.ckpt", "lightning"), ("weights", "native")):
        options = ["--to", format, "--weights-only"][: 2 if target == "two.ckpt" else 3]
        assert main(["checkpoint", "convert", source, bucket.url(target), *options]) == 0
        source = bucket.url(target)
    model = Net(4)
    sw.load(source, model)
    torch.testing.assert_close(model.state_dict(), trained()[0].state_dict(), rtol=0, atol=0)
    assert main(["checkpoint", "inspect", bucket.url()]) == 1
    assert "Choose one of those in it: dcp, megatron, native, weights" in capsys.readouterr().err


def test_a_url_survives_pathlib_and_never_becomes_a_local_folder(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sw.save(Path(bucket.url("run")) / "last", Net())
    assert json.loads(bucket.get("run/last/shardwise.json"))
    for call in (sw.export, sw.save, sw.load, lambda url, _: sw.Checkpoints(url), lambda url, _: sw.Weights(url)):
        with pytest.raises(sw.CheckpointError, match="does not know hdfs://"):
            call("hdfs://cluster/run", Net())
        with pytest.raises(sw.CheckpointError, match="joined to the folder"):
            call(os.path.abspath(bucket.url("run")), Net())
        for form in ('"{}"', " {}", "simplecache::{}"):  # Docker's --env-file keeps quotes.
            for given in (text := form.format(bucket.url("run")), Path(text)):
                with pytest.raises(sw.CheckpointError, match="before a s3:// URL"):
                    call(given, Net())
    assert not os.listdir(tmp_path)
    assert locate(f"file://{tmp_path}/a") == tmp_path / "a"


@pytest.mark.parametrize(
    ("url", "plain"),
    [
        ("s3a://b/x//y/", "s3://b/x/y"),
        ("S3://b", "s3://b"),
        ("gcs://b/./x", "gs://b/x"),
        ("az://c/x", "az://c/x"),
        ("abfss://c@account.dfs.core.windows.net/x", "abfss://c@account.dfs.core.windows.net/x"),
    ],
)
def test_spellings_of_a_url(url, plain):
    assert str(locate(url)) == plain
