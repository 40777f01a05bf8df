"""Passes and sync points: when this rank asks for collectives, and when it waits to serve the others."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import cast

import torch
from torch import Tensor

from shardwise.comm import HostGroup, InBarrierError, ParallelGroup, Phase, activity
from shardwise.diagnosis.recorder import recorder
from shardwise.diagnosis.watcher import watch
from shardwise.engine.runtime.executor import Executor
from shardwise.engine.runtime.reducer import GradReducer
from shardwise.engine.runtime.roll_call import RollCall, RollCalls
from shardwise.engine.runtime.schedules import EntryPoint, Pass, Schedules, Target
from shardwise.engine.runtime.unit import MOST_PREFETCHED, Unit, UnshardCache
from shardwise.engine.storage.context import (
    Collective,
    ModelContext,
    outside_transforms,
    profiled,
)
from shardwise.engine.storage.flat import FlatParam, GradRows, ShardedParam, Versions, flats_of
from shardwise.engine.tensor.scope import scope
from shardwise.errors import ShardwiseError


class Coordinator:
    """One for each set of ranks, shared by all their models. It is the flats' `Runtime`.

    It only asks its channel for operations. The `Executor` runs them, once the ranks agree.
    """

    def __init__(self, host_group: HostGroup) -> None:
        self.host_group = host_group
        self._targets: weakref.WeakValueDictionary[int, Target] = weakref.WeakValueDictionary()
        self._executor = executor = Executor(host_group, self._targets)
        self.channel, self.reducer, self.journal = executor.channel, executor.reducer, executor.journal
        self.consistency, self.finite = executor.consistency, executor.finite
        self._cache, self._evaluations = executor.cache, executor.evaluations
        self.backward_pending = False
        """A forward has recorded a graph that has not been used yet, so a loss may be about to read weights."""
        self.may_defer = True
        """Whether the running backward may leave gradients in their buckets."""
        self.is_committed = False
        """The ranks have agreed on an update, which each must now be able to make without the others."""
        self._numbers = count()
        self._schedules = Schedules(self._targets.get)
        self._pass: Pass | None = None
        self._ran_backward, self._may_owe_gradients = False, True
        self._models_not_in_lockstep = 0
        self._roll_calls = RollCalls(self.models)
        self._average = Collective("the replicas' gradients", self._average_replicas)
        self.register(self._average)
        watch(self.channel)

    @classmethod
    def of(cls, host_group: HostGroup) -> "Coordinator":
        return host_group.once(cls)

    def register(self, target: Target) -> None:
        """Number an operation. Ranks shard equal models in one order, so their numbers agree."""
        if isinstance(target, FlatParam):
            # In backward the higher number wins, and that should be the wide reduce, which serves every rank.
            target.narrow_operation = next(self._numbers)
            self._targets[target.narrow_operation] = target
        target.operation = next(self._numbers)
        self._targets[target.operation] = target

    def register_group(self, group: ParallelGroup) -> None:
        if group not in self._roll_calls:
            roll_call = self._roll_calls[group] = RollCall(group, self.channel)
            group.assemble = partial(self._assemble, roll_call)
            for collective in roll_call.operations.values():
                self.register(collective)

    def unregister(self, targets: Iterable[Target]) -> None:
        for target in targets:
            self._targets.pop(target.operation, None)
            if isinstance(target, FlatParam):
                self._targets.pop(target.narrow_operation, None)
                self.reducer.buckets.pop(target, None)
                self.consistency.resident.pop(target, None)

    def abandon(self) -> None:
        """Drop what is in flight, as these ranks will never meet again."""
        self._cache = self._executor.cache = UnshardCache()
        self.reducer = self._executor.reducer = GradReducer(self.host_group)
        self._pass = None
        self._ran_backward = self._may_owe_gradients = self.backward_pending = False

    def models(self) -> set[ModelContext]:
        return {target.context for target in self._targets.values() if isinstance(target, Unit)}

    def count_model(self, *, lockstep: bool, change: int) -> None:
        """Exchanges stop only if every model has promised lockstep."""
        self._models_not_in_lockstep += 0 if lockstep else change
        self.channel.lockstep = not self._models_not_in_lockstep

    # What forward and backward ask for.

    def in_pass(self) -> bool:
        """Whether the caller is within a forward or a backward."""
        if torch._C._current_graph_task_id() != -1:
            return True
        self._abandon_failed_backward()
        return self._pass is not None

    @contextmanager
    def forward(self, entry: EntryPoint, first: Collective | None, batches: dict[ParallelGroup, str]) -> Iterator[None]:
        """Around an outermost forward. After an exception no operation runs, so that the error spreads at once.

        `batches` has the groups of the models below, each with what its ranks must have in common to compute this
        forward together. That is empty if each is to run it whole.
        """
        scope.leave_step()
        phase = self._evaluations.begin_forward(
            entry.below,
            self._cache,
            is_training=entry.module.training,
            syncs_buffers=first is not None,
            is_split=any(batches.values()),
        )
        started, schedule = self._schedules.forward(entry, phase)
        recorder.enter("forward" if phase == Phase.FORWARD else "evaluation")
        with self._running(started):
            if first is not None:
                self.channel.need(phase, first.operation)
            try:
                for group, batch in batches.items():
                    self._roll_calls[group].begin_forward(started, batch)
                    schedule = self._predict_again(entry, started)
                while not self._propose(phase, schedule):
                    schedule = self._predict_again(entry, started)
            except InBarrierError:  # The forward itself needs no other rank. Its backward would.
                started.phase, self.channel.is_alone = Phase.EVALUATION, True
            yield
            for unit in self._cache.held:  # Some may have been read without being entered.
                unit.check_unedited()
            started.keep_together("the end of a forward pass")
            if entry.context.options.gathers or schedule or started.trace or first:
                self._end_forward(started, "the end of a forward pass")
            for unit in () if torch.is_grad_enabled() else entry.below:
                self._cache.reshard(unit)
        self._schedules.remember(started)
        self.backward_pending |= torch.is_grad_enabled()
        if not self.backward_pending:  # Otherwise the loss comes next, which is compute too.
            recorder.enter("data")

    def unshard(self, unit: Unit) -> None:
        """Make sure that `unit.gathered` has the current weights."""
        unit.context.require_sharded()
        unit.context.ran_since_step = unit.context.may_have_views = True
        activity.moves += 1
        running = self._current_pass(unit)
        if unit not in self._cache.held:
            self._cache.make_room_for(unit)
            if running is not None:
                running.used.append(unit.operation)
        if unit.is_current(alone=running is None or self._evaluations.is_alone(running)):
            unit.wait()
        elif not unit.context.options.gathers:
            with torch.inference_mode(False), torch.no_grad():
                unit.accept(unit.start_gather())
        elif running is not None:
            self._fetch(unit, running)
        else:
            phase = self._evaluations.begin_forward([unit], self._cache, is_training=False)
            with self._running(Pass(phase, None)) as running:
                self._fetch(unit, running)
                self._end_forward(running, f"a use of {unit.name} outside forward")
        self._cache.held[unit] = None
        if running is not None and running.phase == Phase.BACKWARD:
            running.last_unsharded = unit

    def unsharded_weight(self, param: ShardedParam) -> Tensor:
        with outside_transforms():
            self.unshard(unit := self._unit_of(param.flat))
            return unit.weights().tensors[param]

    def unsharded_buffer(self, flat: FlatParam) -> tuple[Tensor, Versions]:
        """For a saved weight. Backward asks for a unit's weights in a row, and they cannot change in between."""
        unit = self._pass.last_unsharded if self._pass and self._pass.end_callback() else None
        if unit and unit.operation == flat.gather_operation and unit.gathered:
            unit.wait()
        else:
            self.unshard(unit := self._unit_of(flat))
        assert unit.gathered is not None
        return unit.gathered.buffers[flat], unit.gathered.versions[unit.flats.index(flat)]

    def before_read(self, flat: FlatParam) -> None:
        """The current stream is about to read the flat's gathered copy."""
        if (unit := self._unit_of(flat)).gathered is not None and not unit.gathered.pending.is_readable():
            flat.context.watches_reads = True
            unit.wait()

    def discard_unsharded(self, flat: FlatParam) -> None:
        for each in (flat, flat.part) if flat.part else (flat,):
            self._unit_of(each).discard()
        self._evaluations.discard(flat)

    def has_grad_bucket(self, flat: FlatParam) -> bool:
        return flat in self.reducer.buckets

    def receive_grads(
        self, flat: FlatParam, grads: dict[ShardedParam, Tensor], rows: Sequence[GradRows], bucket: Tensor | None
    ) -> None:
        """Take this rank's full gradients from autograd."""
        running = self._current_pass(unit := self._unit_of(flat))
        assert running is not None
        self._cache.reshard(unit)  # First, so that the bucket can have its memory.
        self._ran_backward = True
        running.touched += [*grads, *(part.param for part in rows)]
        if not (ready := running.apply_hooks(grads)) and not rows:
            return
        was_put_off = flat in self.reducer.buckets
        self.reducer.accumulate(flat, ready, rows, bucket)
        if not flat.defers_reduce:
            running.keep_together(f"the gradients of {flat.unit_name}")
            operations = self.reducer.operations_for(flat)
            running.trace.append(operations[0])
            # If another rank's schedule has the narrow reduce, asking for the wide one now would run all that schedule
            # too early. A bucket that has waited so far can as well wait for the end of the pass.
            self.channel.need(running.phase, *operations, *[flat.narrow_operation] * was_put_off)
            self._prefetch(MOST_PREFETCHED)

    def receive_plain_grads(self, flat: FlatParam, grads: dict[ShardedParam, Tensor]) -> None:
        """Take full gradients that were computed on a plain module. They are reduced when first needed."""
        self.reducer.accumulate(flat, grads)
        self._ran_backward = True

    def _unit_of(self, flat: FlatParam) -> Unit:
        flat.context.require_sharded()
        return cast(Unit, self._targets[flat.gather_operation])

    def _fetch(self, unit: Unit, running: Pass) -> None:
        running.keep_together(f"the weights of {unit.name}")
        running.trace.append(unit.operation)
        if self._cache.is_coming(unit) or self.channel.need(running.phase, unit.operation):
            self._cache.claim(unit)
            # With offload, forward uploads one unit while it gathers the one before. It has the room of backward.
            is_uploading = running.phase != Phase.BACKWARD and unit.context.upload_stream
            # A block's divided weights are a second unit, which it needs right after its first.
            self._prefetch(2 if is_uploading or unit.context.has_parts else 1)
        else:
            self._cache.decline_all()
            self._evaluations.gather(unit)

    def _predict_again(self, entry: EntryPoint, started: Pass) -> list[int]:
        """This rank may have served other passes while it waited to start, and their units may have stayed."""
        self._cache.decline_all()
        again, schedule = self._schedules.forward(entry, started.phase)
        started.key = again.key
        return schedule

    def _end_forward(self, ended: Pass, call: str) -> None:
        if self._evaluations.is_alone(ended):
            ended.key = None  # Its trace says nothing of a pass with the others.
        self.channel.sync_point(Phase.FORWARD_END if ended.phase == Phase.FORWARD else Phase.EVALUATION_END, call)
        self._cache.decline_all()

    def _propose(self, phase: Phase, schedule: Sequence[int]) -> bool:
        if schedule:
            if not self.channel.propose(phase, schedule):
                return False
            self._prefetch(1)
        return True

    def _prefetch(self, depth: int) -> None:
        while self.channel.agreed and len(self._cache.prefetched) < depth:
            target = self._targets.get(self.channel.agreed[0])
            if not isinstance(target, Unit) or not target.context.options.prefetch:
                return
            self.channel.run_next()

    @contextmanager
    def _running(self, started: Pass) -> Iterator[Pass]:
        self._pass = started
        try:
            yield started
        except Exception as error:
            # The rest of its group would wait for this rank until the timeout, if the program catches the error.
            with suppress(ShardwiseError):
                if not isinstance(error, ShardwiseError):
                    started.keep_together(f"an error ({type(error).__name__}: {error})")
            raise
        finally:
            started.leave_groups()
            self._pass = None

    def _assemble(self, roll_call: RollCall, event: str) -> None:
        """Before a group's collective that is in none of its passes, as for a loss on split logits."""
        if self.in_pass():
            if self._pass is None:
                self._roll_calls.attend_backward(roll_call)
            elif self._pass.phase == Phase.BACKWARD and self._roll_calls.attend_late(roll_call):
                self._pass.join(roll_call.group)
        else:
            self.channel.begin_tentative()
            roll_call.attend(Phase.EVALUATION, event, needs_all=True)
            self._cache.decline_all()

    # Backward has no entry point of ours. It starts when autograd first needs us, and ends in a callback.

    def _current_pass(self, unit: Unit) -> Pass | None:
        self._abandon_failed_backward()
        if self._pass is None and torch._C._current_graph_task_id() != -1:
            roll_calls = self._roll_calls.attend_backward()
            # A group takes one path, so a reduce that some of its ranks are to make is put off by none.
            self.may_defer = all(each.defers_alike for each in roll_calls)
            self._cache.unpin()
            started, schedule = self._schedules.backward(unit, list(self._cache.held), self.reducer.buckets)
            for roll_call in roll_calls:
                started.join(roll_call.group)

            def end() -> None:
                self._end_backward(started)

            # Reentrant checkpointing recomputes before it nests a backward, so this is the outermost one.
            torch.autograd.Variable._execution_engine.queue_callback(end)
            started.end_callback = weakref.ref(end)
            self._pass, self._ran_backward = started, True
            recorder.enter("backward")
            self._propose(Phase.BACKWARD, schedule)
        return self._pass

    def _end_backward(self, ended: Pass) -> None:
        for flat, params in flats_of(list(ended.awaiting_hooks)).items():
            self.reducer.accumulate(
                flat, {param: ended.hooked(param, ended.awaiting_hooks.pop(param)) for param in params}
            )
        ended.keep_together("the end of a backward pass")
        ended.leave_groups()
        contexts = {param.context for param in ended.touched}
        self._flush([f for f in self.reducer.buckets if f.context in contexts and not f.defers_reduce])
        self.channel.sync_point(Phase.BACKWARD_END, "the end of a backward pass")
        self._schedules.remember(ended)
        self._pass = None
        self.backward_pending &= not contexts
        recorder.enter("data")
        for context in contexts:
            context.num_backwards += 1

    def _abandon_failed_backward(self) -> None:
        failed = self._pass
        if failed is None or failed.phase != Phase.BACKWARD:
            return
        if failed.end_callback() is None or torch._C._current_graph_task_id() == -1:
            self._pass = None
            failed.leave_groups()
            for param in failed.touched:
                param.whole.grad_is_partial = True

    def _flush(self, flats: list[FlatParam]) -> None:
        """Reduce gradients that were put off."""
        self._propose(Phase.BACKWARD, [self.reducer.operations_for(flat)[0] for flat in flats])
        for flat in flats:
            if flat in self.reducer.buckets:
                self.channel.need(Phase.BACKWARD, *self.reducer.operations_for(flat))

    # Between passes.

    def sync_point(self, call: str, *, params: Sequence[ShardedParam] = (), plain: Sequence[Tensor] = ()) -> None:
        """Serve the others until all make this same `call`. They must agree on the parameters' gradients."""
        if self.in_pass():
            raise ShardwiseError(f"Shardwise cannot do {call} during a forward or backward pass. Do it between them.")
        if self.is_committed:
            raise ShardwiseError(
                f"The optimizer's step needs other ranks, for {call}. Under Elastic each rank must be able to finish "
                "it alone. Use an element-wise optimizer that makes its state with zeros_like, and do other work in "
                "the function given to Elastic.run."
            )
        self.consistency.params, self.consistency.plain = params, plain
        try:
            self._serve_until(Phase.CALL, call)
        finally:
            self.consistency.params = self.consistency.plain = ()
        self._schedules.forget_forwards()
        self.backward_pending = False
        self._roll_calls.forget_forwards()

    def meet(self, call: str) -> bool:
        """Whether all ranks are making this same `call`. If so it is a sync point, and if not it is nothing to them."""
        if self.in_pass() or self.is_committed or self.channel.meet(call):
            self.sync_point(call)
            return True
        self._cache.decline_all()
        return False

    def barrier(self, call: str) -> None:
        """Serve the others until all are at `call`. Gradients, gathered weights and edits stay as they are."""
        if not self.in_pass() and not self.is_committed:
            self.channel.barrier(call)
            self._cache.decline_all()

    def await_gradients(self, *, on_every_rank: bool = False) -> None:
        """Before a use of a gradient: other ranks may have more microbatches to add to it."""
        if self.is_committed or not (self._ran_backward or (self._may_owe_gradients and on_every_rank)):
            return
        if not self.in_pass():
            self._serve_until(Phase.GRADIENTS, "a use of .grad after backward")
        elif self.reducer.unaveraged and self._pass is not None and self._pass.phase != Phase.BACKWARD:
            # A pass has no sync point, but it can ask. This is one thing that an evaluation cannot do alone.
            any(self.channel.need(phase, self._average.operation) for phase in (self._pass.phase, Phase.FORWARD))

    def note_edit(self, params: Sequence[ShardedParam], scalars: Sequence[Tensor] = ()) -> None:
        self.consistency.note_edit(params, scalars)

    def note_weights_written(self, params: Sequence[ShardedParam]) -> None:
        self.consistency.note_weights_written(params)

    def note_cleared(self, param: ShardedParam) -> None:
        param.reduces_in_grad, param.grad_is_partial, self._may_owe_gradients = 0, False, True

    def drop_prefetches(self) -> None:
        self._cache.decline_all()

    def _serve_until(self, phase: Phase, call: str) -> None:
        self._ran_backward, self._may_owe_gradients = False, phase == Phase.CALL
        with profiled("wait for ranks", call):
            self._flush(list(self.reducer.buckets))
            if phase == Phase.CALL:
                self.finite.collect()
            self.channel.sync_point(phase, call)

    def _average_replicas(self) -> None:
        self.reducer.average_replicas()
        self.reducer.await_reduces()
