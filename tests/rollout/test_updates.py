"""What the ranks publish becomes, in a server's mirror, the very tensors that an engine beside them would get."""

import errno
import time
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import xxhash

import shardwise as sw
from shardwise.errors import DamagedError
from shardwise.object_store import locate
from shardwise.rollout.trainer import Trainer
from shardwise.rollout.updates import changes, publisher, ranges, sources
from shardwise.rollout.updates.manifest import Label, Manifest
from shardwise.rollout.updates.mirror import Mirror
from shardwise.rollout.updates.publisher import Publisher
from shardwise.rollout.updates.recipes import weights_from
from tests.rollout.support import PROMPTS, PlainEngine, build, pair, with_lora
from tests.support.buckets import with_variables

BF16 = torch.bfloat16


def mirrored(mirror, published):
    mirror.fetch(published.folder, published.chain)
    return dict(weights_from(mirror.manifest.recipes, mirror.tensors, torch.device("cpu")))


def gathered(model, dtype):
    engine = PlainEngine(build())
    engine.dtype, engine.load = dtype, lambda weights: engine.received.update(weights) or ()
    sw.Rollout(model, engine, verify=False).sync()
    return engine.received


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        torch.testing.assert_close(got[name], tensor, rtol=0, atol=0, msg=name)


CASES = {
    "full": lambda: (build(), {}),
    "replicas": lambda: (build("gpt2").eval(), {"strategy": "none"}),
    "residual": lambda: (build("llama"), {"precision": sw.Precision(compute=BF16, residual=True), "offload": True}),
    "experts": lambda: (build("mixtral"), {"strategy": "grads"}),
    "lora": lambda: (with_lora(build(), ["q_proj", "lm_head"]), {}),
    "transposed lora": lambda: (with_lora(build("gpt2"), ["c_attn"], fan_in_fan_out=True).eval(), {}),
    "dora": lambda: (with_lora(build(), use_dora=True), {}),
    "qlora": lambda: (with_lora(build(hidden_size=64, intermediate_size=64)), {"quantize": "nf4"}),
}


def _follows(folder, case):
    model, options = CASES[case]()
    sw.shard(model, **options)
    optimizer = sw.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-5)
    published, mirror = Publisher(Trainer(model), locate(f"{folder}/{case}"), BF16), Mirror()
    needs_gathers = case in ("dora", "qlora")
    for version in (1, 2, 3):
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            if not needs_gathers:
                patch.delattr(Trainer, "tensors")
            published.publish(version)
        warned = any("gathers" in str(each.message) for each in said)
        assert warned == (needs_gathers and version == 1 and dist.get_rank() == 0)
        before = {name: each.clone() for name, each in mirror.tensors.items()}
        assert_same(mirrored(mirror, published), gathered(model, BF16))
        assert version == 1 or any(not each.equal(mirror.tensors[name]) for name, each in before.items())
        tokens = torch.tensor([PROMPTS[0]])
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
    assert_same(mirrored(Mirror(), published), mirrored(mirror, published))  # A server that has just started.
    whole, *later = (
        link.size - len((published.folder / f"{link.label}.json").read_bytes()) for link in published.chain
    )
    assert len(later) == 2
    assert max(later) < whole / 4
    weights = mirrored(mirror, published)
    assert case != "full" or weights["lm_head.weight"] is weights["model.embed_tokens.weight"]


@pytest.mark.parametrize("case", CASES)
def test_a_mirror_follows_training_to_the_bit(ranks, tmp_path, case):
    ranks.run(2, _follows, tmp_path, case)


def _through_a_bucket(url):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranges, "_LONGEST", 100)
        _follows(url, "lora")


def test_a_bucket_serves_as_a_folder_does(ranks, bucket):
    ranks.run(2, with_variables, bucket.variables, _through_a_bucket, bucket.url("via"))
    assert len(bucket.objects()) == 3 * 3
    publisher.delete_versions(locate(bucket.url("via/lora")), "another run", before=0, others=True)
    assert not bucket.objects()


@pytest.mark.parametrize("dtype", [BF16, torch.float32, torch.bool, torch.int64])
def test_changes_are_exact_however_far_apart(dtype):
    generator = np.random.default_rng(0)
    for size, count in ((1, 1), (70_000, 0), (200_000, 1), (200_000, 3000), (1000, 1000)):
        old = torch.zeros(size, dtype=dtype)
        new = old.clone()
        new[generator.choice(size, count, replace=False)] = -0.0 if dtype.is_floating_point else 1
        encoded = changes.encode(changes.bits_of(old), changes.bits_of(new))
        assert (encoded is None) == (count == size)
        assert (encoded == b"") == (count == 0)
        if encoded:
            assert len(encoded) <= (count + 4) * (2 + dtype.itemsize)
            changes.apply(encoded, changes.bits_of(old))
            assert np.array_equal(changes.bits_of(old), changes.bits_of(new))


def _flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("suffix", ["rank0", "json"])
@pytest.mark.parametrize(
    "damage", [_flip, lambda path: path.write_bytes(path.read_bytes()[:-1]), lambda path: path.unlink()]
)
def test_damage_is_found_and_a_whole_version_mends_it(tmp_path, monkeypatch, suffix, damage):
    monkeypatch.setenv("SHARDWISE_FILE_TIMEOUT", "0")
    model, mirror = build(), Mirror()
    published = Publisher(Trainer(model), tmp_path, BF16)
    published.publish(1)
    mirrored(mirror, published)
    model.lm_head.weight.data[::7] += 1
    published.publish(2)
    damage(path := tmp_path / f"{published.chain[-1].label}.{suffix}")
    with pytest.raises(DamagedError, match=path.name):
        mirrored(mirror, published)
    assert mirror.label != published.chain[-1].label
    published.publish(3, whole=True)
    assert_same(mirrored(mirror, published), gathered(model, BF16))


def test_a_late_server_does_not_wait_for_files_that_have_been_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_FILE_TIMEOUT", "30")
    published = Publisher(Trainer(build()), tmp_path, BF16)
    published.publish(1)
    overtaken = published.chain
    published.publish(2, whole=True)
    published.prune(2)
    began = time.monotonic()
    with pytest.raises(DamagedError, match="is missing"):
        Mirror().fetch(tmp_path, overtaken)
    assert time.monotonic() - began < 30


def test_a_version_that_leaves_out_a_range_is_refused(tmp_path):
    published = Publisher(Trainer(build()), tmp_path, BF16)
    published.publish(1)
    manifest = Manifest.from_bytes((path := tmp_path / f"{published.chain[0].label}.json").read_bytes())
    ((*others, last),) = manifest.ranges
    for own in (others, [*others, last._replace(stop=last.stop - 1)], [*others, last, last]):
        path.write_bytes(data := replace(manifest, ranges=[own]).to_bytes())
        with pytest.raises(sw.ShardwiseError, match=f"parts of {last.tensor} do not make up"):
            Mirror().fetch(tmp_path, [(path.stem, xxhash.xxh3_64_intdigest(data))])


def _a_rank_fails(folder):
    model, _, step = pair(build())
    published, mirror, fired = Publisher(Trainer(model), folder, BF16), Mirror(), []
    published.publish(1)
    mirrored(mirror, published)
    step()

    def fail_late(piece, dtype, part, read=sources._values):
        if dist.get_rank() == 1 and "layers.1" in piece.names[0]:
            fired.append(piece.names[0])
            raise OSError(errno.ENOSPC, "No space left on device")
        return read(piece, dtype, part)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(sw.ShardwiseError, match=r"No space.*on rank 1"):
        patch.setattr(sources, "_values", fail_late)
        published.publish(2)
    assert len(fired) == dist.get_rank()
    assert not list(folder.glob("*-2.json"))
    published.publish(3)  # The ranks' copies are of a version that no server has, so this one is whole.
    assert len(published.chain) == 1
    assert_same(mirrored(mirror, published), gathered(model, BF16))


def test_a_failure_on_one_rank_publishes_nothing_and_the_next_version_is_right(ranks, tmp_path):
    ranks.run(2, _a_rank_fails, tmp_path)


def test_the_folder_stays_small_and_other_files_are_left_alone(tmp_path):
    others = [tmp_path / "notes.json", tmp_path / "weights-final.json"]
    for path in (*others, tmp_path / f"{Label('0' * 16, 9)}.rank3"):
        path.touch()
    model, lengths = build(), []
    published = Publisher(Trainer(model), tmp_path, torch.float32)
    for version in range(1, 10):
        for param in model.parameters():
            param.data += 1
        behind = Mirror(), list(published.chain)
        published.publish(version)
        published.prune(max(version - 1, 1))
        behind[0].fetch(tmp_path, behind[1])  # A server that is one version behind can still finish its fetch.
        lengths.append(len(published.chain))
    assert max(lengths) <= 4
    assert len(list(tmp_path.iterdir())) <= len(others) + 2 * 5
    assert all(path.exists() for path in others)
    assert not list(tmp_path.glob("*rank3"))
