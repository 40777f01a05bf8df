"""Hostile and damaged folders, failed saves and conversions, for the two formats that are made of DCP's files."""

import io
import itertools
import json
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardwise as sw
from shardwise.cli import main
from tests.checkpoint.training import Net, assert_identical, build, files_in, flip, loaded_plain, local_state, trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

FORMATS = ["dcp", "megatron"]
EXACT = {"rtol": 0, "atol": 0}


def foreign_save(folder, format, seed=0, **others):
    """By PyTorch's DCP, with the two files that Megatron adds if it is to be Megatron's."""
    weights = Net(seed).state_dict()
    dcp.save({"model": weights, **others} if format == "dcp" else weights | others, checkpoint_id=folder)
    if format == "megatron":
        (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
        torch.save({"iteration": seed}, folder / "common.pt")


def read_by_pytorch(folder, format):
    weights = Net(50).state_dict()
    dcp.load({"model": weights} if format == "dcp" else weights, checkpoint_id=folder)
    return weights


def edit_metadata(folder, edit):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    edit(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def assert_refused(folder, match):
    model = Net(9)
    with pytest.raises(sw.CheckpointError, match=match):
        sw.load(folder, model)
    torch.testing.assert_close(model.state_dict(), Net(9).state_dict(), **EXACT)


class Payload:
    """Unpickling it makes a folder."""

    def __init__(self, trace):
        self.trace = trace

    def __reduce__(self):
        return os.mkdir, (str(self.trace),)


@pytest.fixture
def payload(tmp_path):
    hostile = Payload(tmp_path / "ran")
    pickle.loads(pickle.dumps(hostile))
    hostile.trace.rmdir()  # Fails unless the payload works.
    yield hostile
    assert not hostile.trace.exists()


@pytest.mark.parametrize("format", FORMATS)
def test_hostile_metadata_is_refused_and_not_run(tmp_path, payload, format, capsys):
    foreign_save(tmp_path, format)
    edit_metadata(tmp_path, lambda metadata: setattr(metadata, "planner_data", payload))
    assert_refused(tmp_path, r"\.metadata is damaged or unsafe to load: it needs posix\.mkdir")
    for action in (["inspect"], ["verify"], ["convert", "--to=native"]):
        out = [str(tmp_path / "out")] if "convert" in action else []
        assert main(["checkpoint", *action, str(tmp_path), *out]) == 1
        assert "unsafe to load" in capsys.readouterr().err


@pytest.mark.parametrize("format", FORMATS)
def test_a_hostile_chunk_is_refused_and_not_run(tmp_path, payload, format):
    foreign_save(tmp_path, format)
    archive = io.BytesIO()
    torch.save([payload, torch.zeros(100)], archive)
    (tmp_path / "other.distcp").write_bytes(archive.getvalue())

    def point_at_it(metadata):
        info = next(info for index, info in metadata.storage_data.items() if index.fqn.endswith("frozen"))
        info.relative_path, info.offset, info.length = "other.distcp", 0, len(archive.getvalue())

    edit_metadata(tmp_path, point_at_it)
    assert_refused(tmp_path, "frozen in .*other.distcp is damaged or unsafe to load")


@pytest.mark.parametrize(("format", "item"), [("dcp", "notes"), ("megatron", "head._extra_state/shard_0_1")])
def test_a_hostile_object_is_left_out_and_not_run(tmp_path, payload, format, item):
    foreign_save(tmp_path, format, **{item: payload})
    with pytest.warns(UserWarning, match=r"is left out.*posix\.mkdir"):
        sw.load(tmp_path, Net(1))


def test_a_hostile_common_file_is_refused_and_not_run(tmp_path, payload):
    foreign_save(tmp_path, "megatron")
    torch.save({"args": payload}, tmp_path / "common.pt")
    assert_refused(tmp_path, r"common\.pt is damaged or unsafe to load")
    torch.save({"args": payload}, tmp_path / "common.pt", _use_new_zipfile_serialization=False)
    assert_refused(tmp_path, r"common\.pt is damaged or unsafe to load")


def point_outside(metadata):
    for info in metadata.storage_data.values():
        info.relative_path = f"../elsewhere/{info.relative_path}"


def claim_a_huge_tensor(metadata):
    item = metadata.state_dict_metadata["model.frozen"]
    item.size = item.chunks[0].sizes = torch.Size([2**50])


def drop_a_chunk(metadata):
    metadata.state_dict_metadata["model.frozen"].chunks.clear()


@pytest.mark.parametrize(
    ("edit", "message"),
    [(point_outside, "outside the folder"), (claim_a_huge_tensor, "more elements than"), (drop_a_chunk, "not cover")],
)
def test_metadata_that_lies_is_refused(tmp_path, edit, message):
    for name in ("here", "elsewhere"):
        foreign_save(tmp_path / name, "dcp")
    edit_metadata(tmp_path / "here", edit)
    assert_refused(tmp_path / "here", message)


def test_fuzzed_metadata_loads_or_is_refused(tmp_path):
    foreign_save(tmp_path, "dcp")
    original, generator, model, refusals = (tmp_path / ".metadata").read_bytes(), random.Random(0), Net(1), 0
    for _ in range(200):
        data = bytearray(original)
        data[generator.randrange(len(data))] = generator.randrange(256)
        (tmp_path / ".metadata").write_bytes(data)
        try:
            sw.load(tmp_path, model)
        except sw.CheckpointError:
            refusals += 1
        else:
            torch.testing.assert_close(model.state_dict(), Net(0).state_dict(), **EXACT)
    assert refusals > 100


@pytest.mark.parametrize("format", FORMATS)
def test_damage_to_any_file_of_our_save_is_refused(tmp_path, format):
    sw.save(tmp_path, *trained(), extra={"step": 2}, format=format)
    generator, (model, optimizer) = random.Random(0), trained(seed=3)
    before = local_state(model, optimizer)

    def assert_nothing_loads():
        with pytest.raises(sw.CheckpointError):
            sw.load(tmp_path, model, optimizer)
        assert_identical(local_state(model, optimizer), before)

    for path in sorted(tmp_path.iterdir()):
        original = path.read_bytes()
        for offset in generator.sample(range(len(original)), 8):
            flip(path, offset)
            assert_nothing_loads()
            path.write_bytes(original)
        path.write_bytes(original[:-1])
        assert_nothing_loads()
        path.unlink()
        assert_nothing_loads()
        path.write_bytes(original)


@pytest.mark.parametrize("format", FORMATS)
def test_a_flipped_bit_in_their_save_is_refused(tmp_path, format):
    foreign_save(tmp_path, format)
    path = tmp_path / "__0_0.distcp"
    flip(path, path.read_bytes().index(Net(0).frozen.numpy().tobytes()))
    assert not torch.equal(read_by_pytorch(tmp_path, format)["frozen"], Net(0).frozen)
    assert_refused(tmp_path, "frozen in .*__0_0.distcp is damaged.*CRC")


def save_with_no_room_on_rank_1(folder, format):
    model, optimizer = trained(seed=4, sharding={})
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(sw.CheckpointError, match=r"File too large.*Make room"):
            sw.save(folder, model, optimizer, format=format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("format", FORMATS)
def test_a_save_that_fails_on_one_rank_changes_nothing(ranks, tmp_path, format):
    foreign_save(tmp_path / "theirs", format)
    sw.save(tmp_path / "ours", Net(0), format=format)
    for folder in (tmp_path / "theirs", tmp_path / "ours"):
        before = files_in(folder)
        ranks.run(2, save_with_no_room_on_rank_1, folder, format)
        assert files_in(folder) == before


def save_until_killed(folder, format, operations):
    """The kill comes just before the change with this number. One at a read would leave the same files."""
    counter = itertools.count()

    def count(event, arguments):
        changes = event in ("os.rename", "os.remove", "os.mkdir") or (event == "open" and arguments[2] & os.O_CREAT)
        if changes and str(folder) in str(arguments[0]) and next(counter) == operations:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    sw.save(folder, Net(1), extra={"iteration": 1}, format=format)


def assert_whole_for_pytorch(folder, format):
    weights = read_by_pytorch(folder, format)
    seed = int(weights["calls"])
    torch.testing.assert_close(weights, Net(seed).state_dict(), **EXACT)
    assert format == "dcp" or torch.load(folder / "common.pt")["iteration"] == seed


@pytest.mark.parametrize(("format", "theirs"), [("dcp", True), ("megatron", False)])
def test_a_kill_at_any_file_operation_leaves_the_old_or_the_new(tmp_path, format, theirs):
    sw.save(tmp_path / "old", Net(0), extra={"iteration": 0}, format=format)
    if theirs:
        shutil.rmtree(tmp_path / "old")
        foreign_save(tmp_path / "old", format, iteration=0)
    seen = []
    for operations in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / f"killed-{operations}")
        saver = multiprocessing.get_context("fork").Process(target=save_until_killed, args=(folder, format, operations))
        saver.start()
        saver.join(60)
        saver.kill()
        # Megatron's files have fixed names, so for a moment there is no `.metadata`, until Shardwise opens the folder.
        if format == "dcp" or (folder / ".metadata").exists():
            assert_whole_for_pytorch(folder, format)
        model = Net(9)
        seen.append(sw.load(folder, model).extra["iteration"])
        torch.testing.assert_close(model.state_dict(), Net(seen[-1]).state_dict(), **EXACT)
        if format == "megatron":
            assert_whole_for_pytorch(folder, format)
        if saver.exitcode == 0:
            break
        assert saver.exitcode == -signal.SIGKILL
    assert seen == sorted(seen)
    assert set(seen[:-1]) == {0, 1}


@pytest.mark.parametrize("format", FORMATS)
def test_overwriting_deletes_our_old_files_and_no_others(tmp_path, format):
    foreign_save(tmp_path, format)
    sw.save(tmp_path, Net(1), format=format)
    count = len(files_in(tmp_path))
    sw.save(tmp_path, Net(2), format=format)
    assert len(files_in(tmp_path)) == count
    assert (tmp_path / "__0_0.distcp").exists()


def save_sharded(folder, format):
    sw.save(folder, *trained(sharding={}), extra={"step": 2}, format=format)


def test_convert_between_every_pair_of_formats(ranks, tmp_path):
    def convert(source, format):
        out = tmp_path / f"{source.name}-{format}"
        assert main(["checkpoint", "convert", str(source), str(out), "--to", format]) == 0
        assert main(["checkpoint", "verify", str(out)]) == 0
        return out

    sources = {format: tmp_path / format for format in ("native", *FORMATS)}
    for format, folder in sources.items():
        ranks.run(2, save_sharded, folder, format)
    expected = loaded_plain(sources["native"])
    sources["hf"] = convert(sources["native"], "hf")
    for source, target in itertools.permutations(sources, 2):
        out = convert(sources[source], target)
        model, optimizer = build(9)
        if "hf" in (source, target):
            sw.load(convert(out, "native") if target == "hf" else out, model)
        else:
            assert sw.load(out, model, optimizer).extra == {"step": 2}
            assert_identical(local_state(model, optimizer), expected)
        weights = read_by_pytorch(out, target) if target in FORMATS else model.state_dict()
        wanted = {name: expected[0][name.replace("head.", "embed.")] for name in weights}
        for actual in (weights, model.state_dict()):
            torch.testing.assert_close(actual, wanted, **EXACT)
