"""Keeping the journal's records of weights and optimizer state current, through steps and loads."""

import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor
from torch.optim import Optimizer

from shardwise.engine.model.optimizer_state import SegmentedState, as_sharded, is_per_block, lines_up, state_segments
from shardwise.engine.model.per_tensor.ownership import ownership_of
from shardwise.engine.spec.optimizers import by_saved_id, stepped_by
from shardwise.engine.storage.flat import ShardedParam, ShardSpec
from shardwise.engine.storage.journal import Journal
from shardwise.engine.storage.values import Memory, Record, Value
from shardwise.engine.tensor.sharded import ShardedTensor
from shardwise.engine.tensor.weight import sharded_param_of

_segmented: WeakKeyDictionary[Optimizer, dict[tuple[int, str], Record]] = WeakKeyDictionary()
"""The records of `SegmentedState`, by the parameter's key and the state's name. A tensor holds its own."""
newly_loaded: WeakSet[Optimizer] = WeakSet()
"""Those that have loaded state since their last step. If only some ranks' have, their shards no longer fit together."""


def state_records(optimizer: Optimizer) -> Iterator[tuple[ShardedParam, Record]]:
    """The journal's records of the state that is sharded. State that had none gets one, with no value."""
    for parameter, state in optimizer.state.items():
        param = sharded_param_of(parameter)
        if param is None or param.record is None or not isinstance(state, dict):
            continue
        for name, value in state.items():
            if type(value) is ShardedTensor and lines_up(value, param):
                record = value._record
                if record is None or record.key == param.key or record.memory.segments[0] is not value._local:
                    record = value._record = _record_for(param, value._spec, name, (value._local,), record)
                yield param, record
            elif not isinstance(value, Tensor) and isinstance(value, SegmentedState):
                known, segments = _segmented.setdefault(optimizer, {}), value.segments()
                if sum(map(len, segments)) == len(param.values):
                    record = _record_for(param, param.spec, name, segments, known.get((param.key, name)))
                    known[param.key, name] = record
                    yield param, record


def records_by_journal(
    params: Iterable[ShardedParam], optimizers: Sequence[Optimizer], more: Iterable[tuple[ShardedParam, Record]] = ()
) -> dict[Journal, list[Record]]:
    pairs = [(param, param.record) for param in params if param.record is not None]
    grouped: dict[Journal, list[Record]] = {}
    pairs += [pair for each in optimizers for pair in state_records(each)] if pairs else []
    for param, record in (*pairs, *more):
        grouped.setdefault(param.flat.runtime.journal, []).append(record)
    return grouped


def publish(
    params: Iterable[ShardedParam], optimizers: Sequence[Optimizer], more: Iterable[tuple[ShardedParam, Record]] = ()
) -> None:
    """Let other ranks read what this one has just written. Every rank calls it, and none waits."""
    for journal, records in records_by_journal(params, optimizers, more).items():
        journal.renew(records)
    for optimizer in optimizers:
        if ownership := ownership_of(optimizer):
            ownership.publish(optimizer)
    newly_loaded.difference_update(optimizers)


def _record_for(
    param: ShardedParam, spec: ShardSpec, name: str, segments: tuple[Tensor, ...], known: Record | None
) -> Record:
    is_current = known is not None and all(map(operator.is_, known.memory.segments, segments))
    record = known if is_current else param.new_record(spec, Memory(segments))
    assert record is not None
    if record.key == param.key:
        record.key = hash((param.key, zlib.crc32(str(name).encode())))
    return record


def joined_state(optimizer: Optimizer, parameter: Tensor, name: str, values: Tensor) -> Tensor:
    """`values`, a copy of this rank's `SegmentedState` in one piece, as a tensor for the optimizer's `state_dict`."""
    tensor, param = as_sharded(values, parameter), sharded_param_of(parameter)
    if param and isinstance(tensor, ShardedTensor) and (source := _segmented.get(optimizer, {}).get((param.key, name))):
        journal, record = param.flat.runtime.journal, param.new_record(param.spec, Memory((tensor._local,)))
        if record and (reading := journal.reader.reading(source)):
            tensor._record = record
            journal.assign_copy(record, reading, values.dtype)
    return tensor


def loading_shards(load: Callable[..., None]) -> Callable[..., None]:
    """For `Optimizer.load_state_dict`, which would put whole state on the device."""

    @wraps(load)
    def loaded(optimizer: Optimizer, state_dict: Any) -> None:
        if not any(map(sharded_param_of, stepped_by(optimizer))):
            return load(optimizer, state_dict)
        if ownership := ownership_of(optimizer):
            if type(optimizer).load_state_dict is not loaded:  # An override may go on to use all the state.
                return load(optimizer, state_dict)
            with optimizer.register_load_state_dict_pre_hook(ownership.without_other_ranks_state):
                load(optimizer, state_dict)
            return ownership.keep_owned(optimizer)
        with optimizer.register_load_state_dict_pre_hook(_keep_own_parts):
            load(optimizer, state_dict)
        for param, record in state_records(optimizer):
            newly_loaded.add(optimizer)
            if record.value is None:
                journal = param.flat.runtime.journal
                journal.assign(record, Value(journal.name("load_state_dict", record.key, is_repeatable=False)))
        return None

    return loaded


def _keep_own_parts(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    states = dict(saved["state"])
    for key, parameter in by_saved_id(optimizer, saved).items():
        if (param := sharded_param_of(parameter)) and isinstance(state := states.get(key), dict):
            plain = {name: value for name, value in state.items() if type(value) is Tensor}
            parts = {name: state_segments(parameter, name, value) for name, value in plain.items()}
            own = {name: part[0].to(param.values.device, copy=True) for name, part in parts.items() if part}
            states[key] = state | {
                name: as_sharded(values, parameter, per_block=is_per_block(state[name], parameter))
                for name, values in own.items()
            }
    return saved | {"state": states}
