"""A rank is killed at each request of a save. The last good checkpoint always loads, and the next save tidies."""

import itertools
import json
import os
import signal
import threading
from contextlib import suppress

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

import shardwise as sw
from shardwise.cli import main
from tests.checkpoint.training import Net, build, rank
from tests.object_store.support import PARTS_WIDTH, stamped, use_small_parts, version_in
from tests.support.buckets import using

slow = [pytest.mark.slow, pytest.mark.timeout(1800)]


def _write(kind, url, version, **options):
    if kind == "export":
        sw.export(url, stamped(version, **options)[0], max_file_bytes=700)
    elif kind == "rolling":
        with sw.Checkpoints(url, keep=1) as checkpoints:
            checkpoints.resume(*build(**options))
            checkpoints.mark_sound(version)
            checkpoints.save(version, *stamped(version, **options))
    else:
        sw.save(url, *stamped(version, **options), format=kind)


def _write_and_die(variables, pids, *arguments, **sizes):
    (pids / str(rank())).write_text(str(os.getpid()))
    use_small_parts()
    with using(variables[rank()]), suppress(sw.ShardwiseError):  # The other rank was killed.
        _write(*arguments, sharding={}, **sizes)
    os.kill(os.getpid(), signal.SIGKILL)


def _exported_version(bucket, name, folder):
    """As another program sees it. None if that cannot open it."""
    bucket.download(name, folder)
    with suppress(ValueError, SafetensorError):
        names = set(json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values())
        (version,) = torch.cat([t.flatten() for name in names for t in load_file(folder / name).values()]).unique()
        return int(version)
    assert b"shardwise checkpoint verify" in (folder / "model.safetensors.index.json").read_bytes()
    return None


def _version_left(bucket, name, kind, scratch, sizes):
    url = bucket.url(name)
    if kind == "export":
        seen = _exported_version(bucket, name, scratch / "before")
        assert main(["checkpoint", "verify", url]) == 0
        version = _exported_version(bucket, name, scratch / "after")
        assert seen in (None, version, version - 1)
        return version
    if kind == "rolling":
        with sw.Checkpoints(url) as checkpoints:
            step = checkpoints.resume(Net(**sizes)).step
            assert [version_in(checkpoints.path(each), **sizes) for each in checkpoints.steps()] == checkpoints.steps()
        assert not [key for key in bucket.objects() if "damaged" in key]
        return step
    return version_in(url, **sizes)


@pytest.mark.parametrize(
    ("kind", "stride"),
    [
        ("native", 3),
        ("export", 9),
        *(pytest.param(kind, 1, marks=slow) for kind in ("native", "dcp", "megatron", "export", "rolling")),
    ],
)
def test_a_kill_at_any_request_leaves_the_old_checkpoint_or_the_new(ranks, bucket, tmp_path, kind, stride):
    """With a stride, only requests that write are counted: a kill at a read is one after the write before it."""
    sizes = {"width": PARTS_WIDTH} if kind == "native" else {}
    proxies, mutex = [bucket.another_proxy() for _ in range(2)], threading.Lock()
    outcomes, left_uploads = [], False

    for number in itertools.count(stride - 1, stride):
        url = bucket.url(name := f"last-{number}")
        _write(kind, url, 1, **sizes)
        tidy = len(bucket.objects(f"{name}/"))
        count, fired = itertools.count(), []

        def kill(request, who, number=number, count=count, fired=fired):
            with mutex:
                if (stride == 1 or request.method not in ("GET", "HEAD")) and next(count) == number:
                    os.kill(int((tmp_path / str(who)).read_text()), signal.SIGKILL)
                    fired.append(request)

        for who, proxy in enumerate(proxies):
            proxy.rule = lambda request, who=who, kill=kill: kill(request, who)
        variables = [proxy.variables for proxy in proxies]
        ranks.run(2, _write_and_die, variables, tmp_path, kind, url, 2, dying=(0, 1), **sizes)
        for proxy in proxies:
            proxy.drain()
        left = _version_left(bucket, name, kind, tmp_path / name, sizes)
        assert left in ((1, 2) if fired else (2,)), fired
        if not fired:
            break
        outcomes.append(left)
        left_uploads |= bool(bucket.unfinished_uploads())
        _write(kind, url, 3, **sizes)
        assert len(bucket.objects(f"{name}/")) == tidy and not bucket.unfinished_uploads(), fired
    assert set(outcomes) == {1, 2} or (stride > 1 and outcomes)
    assert left_uploads == (kind == "native")
