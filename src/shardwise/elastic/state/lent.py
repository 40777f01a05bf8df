"""Tensors from `shardwise.local` that the user keeps. A write to one gives no warning, and a recovery moves shards."""

import weakref

import torch
from torch import Tensor, UntypedStorage

from shardwise.elastic.state.tracked import TrackedState
from shardwise.errors import ShardwiseError


class LentTensors:
    def __init__(self, tracked: TrackedState) -> None:
        self._tracked = tracked
        self._orphans: list[tuple[weakref.ref[UntypedStorage], Tensor]] = []
        """Those from before a recovery, each with a copy of its bytes."""

    def expect_writes(self) -> None:
        """Before the user's code runs: do what `local` would, for each that is still held."""
        for model in self._tracked.models:
            for flat in {flat for flat, _ in model.lent}:
                model.before_lending(flat)

    def orphan(self) -> None:
        """When the models let go of their memory."""
        for model in self._tracked.models:
            self._orphans += [(weakref.ref(memory), _bytes_of(memory).clone()) for memory in model.lent.values()]
            model.lent.clear()

    def refuse_lost_writes(self) -> None:
        self._orphans = [(memory, before) for memory, before in self._orphans if memory() is not None]
        for memory, before in self._orphans:
            if (now := memory()) is not None and not torch.equal(_bytes_of(now), before):
                raise ShardwiseError(
                    "A tensor that shardwise.local gave before a recovery has been written to. The shards have moved "
                    "since, so the model does not have that change. Under Elastic, call shardwise.local at each use."
                )


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu()
