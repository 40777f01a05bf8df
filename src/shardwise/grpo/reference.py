"""The model that the KL term keeps the policy near: the one that the run began with."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import nn

from shardwise import comm
from shardwise.engine import release_buffers
from shardwise.train.data import Sample
from shardwise.train.loss import TokenLoss
from shardwise.train.pretrained import Pretrained
from shardwise.train.train_state import TrainState


class WithoutAdapters:
    """The trained model itself. Fresh adapters add nothing, so without them it is as it began."""

    def __init__(self, train_state: TrainState) -> None:
        self._train_state = train_state

    def logprobs(self, samples: Sequence[Sample], rank: int, world_size: int) -> list[np.ndarray]:
        with _adapters_off(self._train_state.model):
            return self._train_state.logprobs(samples, rank, world_size)


class FrozenCopy:
    """A second sharded model. It never changes, so MODEL's files stand in for its checkpoints and its replicas."""

    def __init__(self, pretrained: Pretrained, train_state: TrainState) -> None:
        self._pretrained, self._train_state = pretrained, train_state
        self._copy: TokenLoss | None = None
        self._sharded_over: comm.HostGroup | None = None
        # An engine that measures the free memory must find the copy there. But `Elastic` may change the ranks before
        # the first step, and a rank that is about to join is still alone.
        if train_state.settings.copies == 1:
            self._on_present_ranks()

    def logprobs(self, samples: Sequence[Sample], rank: int, world_size: int) -> list[np.ndarray]:
        copy = self._on_present_ranks()
        logprobs = self._train_state.logprobs(samples, rank, world_size, of=copy)
        release_buffers(copy.model)  # They would lie idle through backward, when memory is shortest.
        return logprobs

    def _on_present_ranks(self) -> TokenLoss:
        """Collective. Every recovery makes a new host group, so all ranks read the files again at the same step."""
        if self._copy is not None and self._sharded_over is not comm.world():
            self._copy = None  # `shardwise.free` would wait for ranks that are gone.
            gc.collect()
        if self._copy is None:
            self._copy, self._sharded_over = self._train_state.frozen_start(self._pretrained), comm.world()
        return self._copy


def reference_of(pretrained: Pretrained, train_state: TrainState) -> WithoutAdapters | FrozenCopy:
    """Collective. An adapter that came with MODEL is part of the start, and would be switched off with the others."""
    if train_state.settings.lora_rank and not (pretrained.folder / "adapter_config.json").exists():
        return WithoutAdapters(train_state)
    return FrozenCopy(pretrained, train_state)


@contextmanager
def _adapters_off(model: nn.Module) -> Iterator[None]:
    """PEFT's `disable_adapter` also freezes the adapters, and a sharded model would follow that change at each step."""
    switches = [vars(layer) for layer in model.modules() if vars(layer).get("_disable_adapters") is False]
    assert switches, "PEFT keeps this switch on each layer that has an adapter."
    for switch in switches:
        switch["_disable_adapters"] = True
    try:
        yield
    finally:
        for switch in switches:
            switch["_disable_adapters"] = False
