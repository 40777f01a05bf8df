"""`save`."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from typing import Any

from shardwise.checkpoint import formats
from shardwise.checkpoint.live.background import SaveFuture, Snapshot, finish_earlier_saves
from shardwise.checkpoint.live.collect import Collected, Collector
from shardwise.checkpoint.live.statefuls import Models, Optimizers, Stateful, Statefuls
from shardwise.checkpoint.schema.contents import Contents
from shardwise.comm import HostGroup, joining
from shardwise.engine import forget_past_steps, sync_point, verify_checksums
from shardwise.errors import CheckpointError, ConflictError
from shardwise.object_store import AnyPath, ObjectPath, PathLike, locate


def save(
    path: PathLike,
    model: Models,
    optimizer: Optimizers = None,
    *,
    state: Mapping[str, Stateful] | None = None,
    extra: Any = None,
    per_rank: Any = None,
    trainable_only: bool = False,
    format: str = "native",
    wait: bool = True,
) -> Future[None] | None:
    """Save a checkpoint to the folder or URL `path`, replacing the one there only once this one is whole and durable.

    Collective over the model's mesh; local for a plain model. A failure raises `CheckpointError` on every rank.

    Args:
        model, optimizer: One, or a sequence of them. Optimizer state is saved under its parameter's name.
        state: Named objects with `state_dict` and `load_state_dict`, other sharded models and optimizers among them.
        extra: Rank 0's plain data: tensors, numbers, strings, and containers of those.
        per_rank: Each rank's plain data.
        trainable_only: Leave out the frozen parameters of `model`.
        format: `"native"`, `"dcp"` or `"megatron"`.
        wait: If false, return a future and write in the background. Later steps do not reach the checkpoint. A
            failure that the future is not asked for is raised by the next `save` or `load`, or ends the process with
            status 1.
    """
    statefuls = Statefuls(model, optimizer, state)
    return save_statefuls(
        path, statefuls, extra=extra, per_rank=per_rank, trainable_only=trainable_only, format=format, wait=wait
    )


def save_statefuls(
    path: PathLike,
    statefuls: Statefuls,
    *,
    extra: Any,
    per_rank: Any = None,
    trainable_only: bool = False,
    format: str,
    wait: bool,
    then: Callable[[], None] = lambda: None,
    may_lose: bool = False,
) -> Future[None] | None:
    """`save`, for a caller that may have taken tensors out of `statefuls`. Rank 0 calls `then` after the commit.

    With `may_lose`, it is no error if another process has saved to the same place in a bucket first.
    """
    folder = locate(path)
    if joining():  # It has none of the job's state yet, and must not replace what the job wrote.
        done: Future[None] = Future()
        done.set_result(None)
        return None if wait else done
    host_group, doing = statefuls.host_group, f"Could not save to {folder}"
    sync_point(statefuls.modules, "save")
    verify_checksums(statefuls.modules)
    forget_past_steps(statefuls.modules)
    require_agreement(host_group, "save", path, format=format, wait=bool(wait), trainable_only=bool(trainable_only))
    with host_group.raise_on_all_ranks(CheckpointError, doing):
        finish_earlier_saves()
        writer = formats.by_name(format)
        if host_group.rank == 0:
            formats.refuse_other_format(folder, format)
        collector = Collector(statefuls, extra, per_rank, bool(trainable_only))
    with host_group.raise_on_all_ranks(CheckpointError, doing):
        collected = collector.agree()

    def write(contents: Callable[[], Contents], host_group: HostGroup) -> None:
        losing = suppress(ConflictError) if may_lose else nullcontext()
        with host_group.raise_on_all_ranks(CheckpointError, doing), losing:
            writer.write(folder, contents(), host_group)
            if host_group.rank == 0:
                then()

    if not wait:
        return _save_in_background(folder, write, collected, statefuls)
    write(lambda: collected.contents([source.part() for source in collected.sources]), host_group)
    return None


def require_agreement(host_group: HostGroup, call: str, path: PathLike, **options: Any) -> None:
    """Collective. Ranks that disagree on these would wait for each other's files or messages until they time out."""
    place = locate(path)
    names = [str(place)] * 2 if isinstance(place, ObjectPath) else [str(path), os.path.realpath(place)]
    calls = host_group.exchange([*names, repr(options)])
    for rank, (given, resolved, chosen) in enumerate(calls):
        if chosen != calls[0][2] or (given != calls[0][0] and resolved != calls[0][1]):
            raise CheckpointError(
                f"Rank 0 called {call} with {calls[0][0]} and {calls[0][2]}, but rank {rank} with {given} and "
                f"{chosen}. Pass the same path and options on every rank."
            )


def _save_in_background(
    folder: AnyPath,
    write: Callable[[Callable[[], Contents], HostGroup], None],
    collected: Collected,
    statefuls: Statefuls,
) -> SaveFuture:
    host_group, doing = statefuls.host_group.fork("checkpoint"), f"Could not save to {folder}"
    snapshot = None
    try:
        with statefuls.host_group.raise_on_all_ranks(CheckpointError, doing):
            snapshot = Snapshot(statefuls.modules[0], collected.sources)
        contents = collected.contents(snapshot.parts)

        def work() -> None:
            with host_group.raise_on_all_ranks(CheckpointError, doing):
                snapshot.complete()
            write(lambda: contents, host_group)

        return SaveFuture(folder, work)
    except BaseException:
        # No thread will make the copy, so the next update must not wait for one.
        if snapshot is not None:
            snapshot.abandon()
        raise
