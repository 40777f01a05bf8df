"""Evaluations: forwards that a rank can run alone, with weights that it reads from the other ranks' server threads."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardwise.comm import Channel, Phase, available_host_memory
from shardwise.engine.runtime.schedules import Pass
from shardwise.engine.runtime.unit import Unit, UnshardCache
from shardwise.engine.spec.residual import split_master
from shardwise.engine.storage.flat import FlatParam, Versions
from shardwise.engine.tensor.sharded import read_full


class Evaluations:
    """Says which forwards are evaluations, and gathers for those that the channel has left alone."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.host_copies: WeakKeyDictionary[FlatParam, tuple[Versions, Tensor]] = WeakKeyDictionary()
        """They are kept while there is room, so that each token or denoising step does not read the model again."""
        self._has_raw_edits = self._has_trained = False
        """Since the last call, weights may have been written through `local`, and buffers by a forward."""

    def begin_forward(
        self,
        units: Sequence[Unit],
        cache: UnshardCache,
        *,
        is_training: bool,
        syncs_buffers: bool = False,
        is_split: bool = False,
    ) -> Phase:
        """The phase of a forward that may need `units`. One that `is_split` may not fit a rank alone, so it waits."""
        # Under lockstep each rank works out the schedules by itself. So an evaluation must leave nothing that they
        # depend on: no graph, and no change to which units are held.
        channel, has_trained = self._channel, self._has_trained
        self._has_trained |= is_training
        if torch.is_grad_enabled() and (is_training or channel.lockstep):
            cache.unpin()
            return Phase.FORWARD
        if channel.lockstep:
            cache.pin()
        is_reluctant = is_split or self._has_raw_edits or (syncs_buffers and has_trained)
        channel.begin_tentative(sum(unit.nbytes for unit in units), is_reluctant=is_reluctant)
        return Phase.EVALUATION

    def is_alone(self, running: Pass) -> bool:
        return running.phase == Phase.EVALUATION and self._channel.is_alone

    @torch.inference_mode(False)
    @torch.no_grad()
    def gather(self, unit: Unit) -> None:
        unit.gather_alone({flat: self._host_copy(flat, is_kept=not unit.is_resident) for flat in unit.flats})

    def discard(self, flat: FlatParam) -> None:
        self.host_copies.pop(flat, None)
        self._has_raw_edits |= flat in flat.context.raw_aliases

    def on_sync_point(self, phase: Phase) -> None:
        self.host_copies.clear()
        if phase == Phase.CALL:
            self._has_raw_edits = self._has_trained = False

    def _host_copy(self, flat: FlatParam, *, is_kept: bool) -> Tensor:
        copies, versions = self.host_copies, flat.versions()
        if flat in copies and copies[flat][0] == versions:
            return copies[flat][1]
        copies.pop(flat, None)
        full = _read(flat)
        # The copies leave at least as much memory as they take. None makes way, as each is needed in its turn.
        if is_kept and full.nbytes + sum(kept.nbytes for _, kept in copies.values()) <= (available_host_memory() or 0):
            copies[flat] = versions, full
        return full


def _read(flat: FlatParam) -> Tensor:
    """The values that a gather would give, in host memory."""
    full = torch.empty(flat.layout.numel, dtype=flat.compute_dtype, device="cpu")
    for param in flat.params:
        doing, weight = "A forward on one rank alone", param.view_in(full)
        if flat.residual is None:
            weight.copy_(read_full(param.parameter, flat.compute_dtype, doing=doing))
        else:  # A cast would round ties another way than the shards' high halves do.
            master = read_full(param.parameter, torch.float32, doing=doing)
            split_master(master, weight, torch.empty_like(weight, dtype=torch.int16))
    return full
