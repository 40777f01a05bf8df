"""Filling the shards that ranks want from those that ranks hold. Every rank works out its own part of the one plan."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.checkpoint.schema import plain
from shardwise.comm import HostGroup
from shardwise.comm.regrouping import PeerTensor, send_recv
from shardwise.elastic.state.shards import Field, StateShard, dtype_of, read
from shardwise.elastic.state.tracked import TrackedState
from shardwise.elastic.state.whole_state import send_states
from shardwise.engine import PackedState, ShardedParam, ownership_of
from shardwise.layout.flat import FlatLayout
from shardwise.layout.transfers import Move, ShardLocation, moves_of

Coords = Sequence[Sequence[int]]
"""`StateShard.coords`."""


@dataclass
class StateSchema:
    """What the shards consist of, by parameter. It is the same on all ranks."""

    dtypes: list[dict[Field, torch.dtype]]
    scalars: list[dict[Field, Any]]
    whole: dict[tuple[int, int], list[tuple[int, int]]]
    """For each key of `StateShard.whole`, the ranks that have it, each with the index of that shard among its own."""
    whole_bytes: int
    """The size of all that state, counted once."""

    def merge(self, data: bytes) -> None:
        for index, dtypes, scalars in plain.loads(data, "Another rank's state"):
            for ours, theirs in ((self.dtypes, dtypes), (self.scalars, scalars)):
                ours[index].update({Field(*key): value for key, value in theirs.items() if key not in ours[index]})

    def encode_missing(self, shards: Sequence[StateShard]) -> bytes:
        rows = []
        for shard in shards:
            for index, (tensors, scalars) in enumerate(zip(shard.tensors, shard.scalars, strict=True)):
                dtypes = {
                    tuple(key): dtype_of(value) for key, value in tensors.items() if key not in self.dtypes[index]
                }
                others = {tuple(key): value for key, value in scalars.items() if key not in self.scalars[index]}
                if dtypes or others:
                    rows.append((index, dtypes, others))
        return plain.dumps(rows)


def agree_on_schema(host_group: HostGroup, param_count: int, shards: Sequence[StateShard]) -> StateSchema:
    """Rank 0's, and whatever it lacks: an optimizer may keep nothing for a parameter of which a rank has nothing."""
    schema = StateSchema([{} for _ in range(param_count)], [{} for _ in range(param_count)], {}, 0)
    schema.merge(host_group.broadcast_bytes(schema.encode_missing(shards[:1]) if host_group.rank == 0 else None))
    for data in dict.fromkeys(host_group.exchange_bytes(schema.encode_missing(shards))):
        schema.merge(data)
    listing = [[at, *key, state.nbytes] for at, shard in enumerate(shards) for key, state in shard.whole.items()]
    if host_group.any(bool(listing), "to list the optimizers' state"):
        for rank, rows in enumerate(host_group.exchange(listing)):
            for at, optimizer, index, nbytes in rows:
                schema.whole_bytes += nbytes * ((optimizer, index) not in schema.whole)
                schema.whole.setdefault((optimizer, index), []).append((rank, at))
    return schema


class Target(NamedTuple):
    """A shard to be filled on this rank."""

    allocate: Callable[[ShardedParam, Field, torch.dtype], Tensor]
    """Where the parameter's range of that field is to land."""
    take_whole: Callable[[tuple[int, int], PackedState], None]
    """Given an entry of `StateShard.whole`, from any device, to keep."""
    done: Callable[[list[ShardedParam]], None] = lambda params: None
    """Told when the parameters of one flat have landed."""


def is_covered(tracked: TrackedState, held: Sequence[Sequence[Coords]]) -> bool:
    """Whether the shards that the ranks hold make up every model."""
    return all(
        len({coords[index][1] for shards in held for coords in shards})
        == next((coords[index][0] for shards in held for coords in shards), None)
        for index in range(len(tracked.models))
    )


def transfer(
    tracked: TrackedState,
    host_group: HostGroup,
    schema: StateSchema,
    *,
    held: Sequence[Sequence[Coords]],
    wanted: Sequence[Sequence[Coords]],
    sources: Sequence[StateShard],
    targets: Sequence[Target],
) -> None:
    """Collective. `held` and `wanted` list every rank's shards; `sources` and `targets` are this rank's."""
    for index, model in enumerate(tracked.models):
        held_at, wanted_at = _locations(held, index), _locations(wanted, index)
        plans: dict[FlatLayout, list[Move]] = {}  # Repeated blocks have flats of one layout.
        for flat in model.flats:
            if (layout := flat.layout) not in plans:
                plans[layout] = moves_of(host_group.rank, layout.used, held_at, wanted_at, layout.block)
            _fill(tracked, host_group, schema, flat.params, plans[layout], sources, targets)
            for target in targets:
                target.done(flat.params)
    if schema.whole:
        _transfer_whole(tracked, host_group, schema, wanted, sources, targets)


def _transfer_whole(
    tracked: TrackedState,
    host_group: HostGroup,
    schema: StateSchema,
    wanted: Sequence[Sequence[Coords]],
    sources: Sequence[StateShard],
    targets: Sequence[Target],
) -> None:
    """A per-tensor optimizer's state goes to every wanted shard that is its parameter's owner in the new layout."""
    locations: dict[tuple[object, int], list[ShardLocation]] = defaultdict(list)
    for number, model in enumerate(tracked.models):
        for location in _locations(wanted, number):
            locations[model, location.shard].append(location)
    outgoing: dict[int, dict[tuple[int, ...], PackedState]] = defaultdict(dict)
    senders = set()
    for number, ownership in enumerate(map(ownership_of, tracked.optimizers)):
        keys = sorted(key for key in schema.whole if key[0] == number)
        if ownership is None:
            continue
        ownership.assign(tracked.params[index] for _, index in keys)
        for key in keys:
            param, holders = tracked.params[key[1]], schema.whole[key]
            for target in locations[param.context, ownership.owner_of(param.parameter) or 0]:
                rank, at = next(
                    (each for each in holders if each[0] == target.rank), holders[target.rank % len(holders)]
                )
                if rank == target.rank == host_group.rank:  # A copy, as the sources must outlast another fault.
                    targets[target.index].take_whole(key, sources[at].whole[key].to(torch.device("cpu"), copy=True))
                elif rank == host_group.rank:
                    outgoing[target.rank][*key, target.index] = sources[at].whole[key]
                elif target.rank == host_group.rank:
                    senders.add(rank)
    for states in send_states(tracked, host_group, outgoing, sorted(senders), to_host=True).values():
        for (optimizer, index, at), state in states.items():
            targets[at].take_whole((optimizer, index), state)


def _locations(layout: Sequence[Sequence[Coords]], model: int) -> list[ShardLocation]:
    return [ShardLocation(rank, i, *coords[model]) for rank, own in enumerate(layout) for i, coords in enumerate(own)]


def _fill(
    tracked: TrackedState,
    host_group: HostGroup,
    schema: StateSchema,
    params: list[ShardedParam],
    moves: list[Move],
    sources: Sequence[StateShard],
    targets: Sequence[Target],
) -> None:
    sends: list[PeerTensor] = []
    receives: list[PeerTensor] = []
    for param in params:
        index = tracked.indices[param]
        for field, dtype in schema.dtypes[index].items():
            buffers = [target.allocate(param, field, dtype) for target in targets]
            for move, in_source, in_target in _within(param, field, moves):
                if move.source.rank != host_group.rank:
                    receives.append((move.source.rank, buffers[move.target.index][in_target]))
                    continue
                values = read(sources[move.source.index].tensors[index][field])[in_source]
                if move.target.rank == host_group.rank:
                    buffers[move.target.index][in_target].copy_(values)
                else:
                    sends.append((move.target.rank, values.to(dtype)))
    send_recv(host_group, sends, receives, f"for the state of {params[0].flat.unit_name}")


def _within(param: ShardedParam, field: Field, moves: list[Move]) -> Iterator[tuple[Move, slice, slice]]:
    """The moves of a flat that touch `param`, with where they lie in the source's and the target's range of it."""
    for move in moves:
        start, stop = max(move.start, param.offset), min(move.stop, param.offset + param.shape.numel())
        if start < stop:
            source, target = (max(first, param.offset) for first in (move.source_start, move.target_start))
            in_source, in_target = (
                slice(field.length(first, start), field.length(first, stop)) for first in (source, target)
            )
            yield move, in_source, in_target
