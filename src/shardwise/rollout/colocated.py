"""A `Rollout`'s engine when it shares the trainer's devices: it wakes, is filled and checked, and sleeps."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from torch.optim import Optimizer

from shardwise.checkpoint.live import require_equal_ignored
from shardwise.engine import offloaded, sharded_state
from shardwise.errors import ShardwiseError
from shardwise.rollout import probe
from shardwise.rollout.content import Content, Readable
from shardwise.rollout.engines import choose_engine
from shardwise.rollout.group import EngineGroup
from shardwise.rollout.phases import Phases, log
from shardwise.rollout.protocol import Completion, Sampling
from shardwise.rollout.randomness import preserving_generators
from shardwise.rollout.requests import check_answer
from shardwise.rollout.trainer import Trainer
from shardwise.rollout.transfer import send


class ColocatedEngine:
    """Making one is collective. The arguments are `Rollout`'s."""

    def __init__(
        self,
        trainer: Trainer,
        phases: Phases,
        engine: Any,
        *,
        tp: int | None,
        verify: bool,
        tolerance: float | None,
        offload: bool,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        keep_weights: bool,
    ) -> None:
        self.version = self.transfers = 0
        self._trainer, self._phases = trainer, phases
        self._verify, self._tolerance, self._keep_weights = verify, tolerance, keep_weights
        self._offload, self._optimizer = offload, optimizer
        with trainer.host_group.raise_on_all_ranks():
            self._lease = choose_engine(trainer, engine, tp)
            self.engine = self._lease.engine
            self.require_asleep()
            self.engine.sleep(keep_weights=keep_weights)
            self._lease.empty()
        self.tp = self.engine.tp
        self._require_one_model()
        self._schedule = probe.Schedule()
        self._content = Content(self.engine) if verify and isinstance(self.engine, Readable) else None
        """None for an engine whose weights cannot be compared with those sent, as when it quantizes them."""
        self._has_matched = False

    @property
    def is_synced(self) -> bool:
        return not self._lease.is_empty

    def holds(self, weights: Hashable) -> bool:
        return self._lease.holds(weights)

    def require_asleep(self) -> None:
        if self._lease.is_awake:
            raise ShardwiseError("This engine is already in a Rollout's context. Call sync() to update it there.")

    def update(self, weights: Hashable, exits: ExitStack | None) -> None:
        """Collective. With `exits` the engine is asleep, and closing them puts it to sleep again."""
        trainer, expected = self._trainer, None
        is_stale = not self.holds(weights) or not trainer.counts_every_change()
        own = np.array([is_stale, self.version, self._schedule.is_due or not self._has_matched])
        is_stale, self.version, probes = trainer.host_group.combine(own, np.maximum, "to sync").tolist()
        if self._verify and probes:  # First, while the engine takes no memory.
            with self._phases.measure("probe trainer"):
                expected = probe.Probe(trainer)
        if exits is not None:
            if self._offload:
                with self._phases.measure("offload"):
                    exits.enter_context(offloaded(trainer.module, self._optimizer))
            self._lease.is_awake = True
            exits.callback(self._sleep)
        self._lease.empty()  # Until all has gone well.
        self._fill(wakes=exits is not None, sends=is_stale)
        self._check(expected)
        self._lease.fill(weights)

    def generate(self, prompts: Sequence[list[int]], sampling: Sampling) -> list[Completion]:
        completions = self.engine.generate(prompts, sampling)
        check_answer(completions, len(prompts), sampling.n)
        return [replace(each, version=self.version) for each in completions]

    def close(self) -> None:
        """An engine that sleeps holds nothing that outlives it."""

    def _fill(self, *, wakes: bool, sends: bool) -> None:
        trainer, host_group = self._trainer, self._trainer.host_group
        EngineGroup(trainer, self.tp)  # Its ranks connect now, before any can fail alone.
        with host_group.raise_on_all_ranks():
            converter = self._lease.converter()
            if wakes:
                with self._phases.measure("wake weights"):
                    trainer.return_cached_memory()
                    self.engine.wake_weights()
        if sends:
            self._require_one_model()
            load = self._content.summing(self.engine.load) if self._content else self.engine.load
            with self._phases.measure("transfer"):
                send(trainer, converter, load, verify=self._verify)
            self.transfers += 1
            self.version += 1
        else:
            log.info("transfer: skipped, as nothing has changed")
        with host_group.raise_on_all_ranks(), self._phases.measure("wake cache"):
            trainer.return_cached_memory()
            self.engine.wake_cache()

    def _check(self, expected: probe.Probe | None) -> None:
        if not self._verify:
            return
        host_group = self._trainer.host_group
        if expected is not None:
            # A rank that fails within its group's forward must not wait here for those that it has left in there.
            with (
                self._phases.measure("probe engine"),
                host_group.raise_on_all_ranks() if self.tp == 1 else nullcontext(),
            ):
                completions = self.engine.generate(expected.prompts, probe.SAMPLING)
        with host_group.raise_on_all_ranks():
            if expected is not None:
                check_answer(completions, len(expected.prompts), probe.SAMPLING.n)
                expected.check(completions, self.engine.dtype, self._tolerance)
            if self._content:
                with self._phases.measure("check content"):
                    self._check_content(self._content)
        self._schedule.note(probed=expected is not None)

    def _check_content(self, content: Content) -> None:
        """The first sync, which the probe has passed, shows whether this engine keeps the values as they are sent."""
        if content.matches():
            self._has_matched = True
        elif self._has_matched:
            raise ShardwiseError(
                "The engine does not hold the weights that it was sent: their checksums differ. It has stale weights, "
                "or lost some in its sleep. If it is your own, check that its load writes every tensor."
            )
        else:
            self._content = None

    def _sleep(self) -> None:
        self._lease.is_awake = False
        if not self._keep_weights:
            self._lease.empty()
        with self._phases.measure("sleep"), preserving_generators(self._trainer.device):
            self.engine.sleep(keep_weights=self._keep_weights)
            self._trainer.return_cached_memory()

    def _require_one_model(self) -> None:
        """Collective. A rank's engine gets that rank's ignored tensors, so a shared engine would have a mixture."""
        if self.tp > 1:
            states, why = [sharded_state(self._trainer.module)], f"With tp={self.tp}, ranks share one model. Use tp=1."
            require_equal_ignored(self._trainer.host_group, states, why, buffers=True, frozen=True)
