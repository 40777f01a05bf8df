"""Where the ranks compare checksums, and all raise if one of them has a flipped bit."""

import socket
from collections.abc import Iterable
from contextlib import suppress
from itertools import product
from typing import cast

import torch

from shardwise.engine.model.sharded_model import ShardedModel
from shardwise.engine.runtime.coordinator import Coordinator
from shardwise.errors import CorruptionError, ShardwiseError

_AT_REST = (
    "{where} has a corrupt shard of {name}: its bits changed while nothing was writing to it. Suspect that rank's "
    "memory, or a kernel that writes out of bounds."
)
_GATHERED = (
    "{where} computed with a corrupt copy of {name}: it was not what the owners had sent, so this step's gradients are "
    "wrong. Suspect that rank's memory or links, or a kernel that writes to a weight."
)
_CURE = "No weight has been updated or saved since. Resume from a checkpoint, or train under Elastic, which mends this."


@torch.no_grad()
def require_intact(models: Iterable[ShardedModel]) -> None:
    """Collective, after a sync point, if any of `models` has checksums. So are all others on their ranks checked."""
    for coordinator in dict.fromkeys([model.coordinator for model in models if model.checksums is not None]):
        host_group, checked = coordinator.host_group, _checked_models(coordinator)
        found = [fault for model in checked for fault in _faults_of(model)]
        where = f"Rank {host_group.ranks[host_group.rank]} (host {socket.gethostname()})"
        for kind in (_AT_REST, _GATHERED) if host_group.any(bool(found), "to compare checksums") else ():
            own = next((kind.format(where=where, name=name) for each, name in found if each is kind), None)
            if first := host_group.first_message(own, "to compare checksums"):
                with suppress(ShardwiseError):  # Under Elastic, the first rank to raise ends the others' waits.
                    host_group.barrier()
                for unit in (unit for model in checked for unit in model.units):
                    unit.discard()  # On all ranks alike. A resident copy would stay as it is.
                raise CorruptionError(first[1], _CURE)


def seal_shards(models: Iterable[ShardedModel]) -> None:
    """Local. From now on a flip shows, also in what was edited since the last forward."""
    for model in models:
        if model.checksums is not None:
            model.checksums.seal()


def inherit_damage(models: Iterable[ShardedModel], absorbed: Iterable[ShardedModel]) -> None:
    """Local. Sharding a model again copies its values, and any flip with them."""
    for model, old in product(models, absorbed):
        if model.checksums is not None and old.checksums is not None:
            model.checksums.inherit(old.checksums)


def has_corrupt_shard(models: Iterable[ShardedModel]) -> bool:
    """Local."""
    checked = [model.checksums for model in models if model.checksums is not None]
    for checksums in checked:
        checksums.verify()
    return any(checksums.damaged for checksums in checked)


def _checked_models(coordinator: Coordinator) -> list[ShardedModel]:
    """Collective. One rank's garbage collector may have freed a model before another's."""
    models = cast(set[ShardedModel], coordinator.models())
    own = {model.flats[0].operation: model for model in models if model.checksums is not None}
    return [own[key] for key in sorted(set(own).intersection(*coordinator.host_group.exchange(list(own))))]


def _faults_of(model: ShardedModel) -> list[tuple[str, str]]:
    assert model.checksums is not None
    for unit in model.units:
        unit.note_use()
    model.checksums.verify()
    gathered = model.checksums.compare_gathered()
    return [(kind, name) for kind, name in ((_AT_REST, model.checksums.damaged), (_GATHERED, gathered)) if name]
