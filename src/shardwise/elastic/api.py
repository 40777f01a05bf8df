"""`Elastic`, which checks its options and runs a `Loop`."""

from collections.abc import Callable, Mapping
from typing import Any

from shardwise import comm
from shardwise.checkpoint import Checkpoints
from shardwise.checkpoint.live import Models, Optimizers, Stateful
from shardwise.elastic.loop import Limits, Loop
from shardwise.elastic.membership.eviction import Eviction
from shardwise.elastic.membership.quorum import membership
from shardwise.elastic.state.checkpointer import Checkpointer
from shardwise.elastic.state.recovery_point import RecoveryPoint
from shardwise.elastic.state.tracked import TrackedState
from shardwise.elastic.step import Result, Step
from shardwise.elastic.stepper import UserFunctions
from shardwise.errors import ShardwiseError
from shardwise.object_store import PathLike

_LONGEST_SILENCE = 30.0


class Elastic:
    """A training loop that outlives the loss of ranks, and takes in new ones. See docs/recovery.md.

    Args:
        model, optimizer, scheduler: One, or a sequence of them. The models are sharded over all ranks.
        state: As in `save`. It is restored before a redo, sent to joiners and saved.
        copies: How many ranks hold each shard. With 1, a lost rank costs the steps since the last checkpoint.
        checkpoint_dir: Where to resume from, and to save to: every `save_every` steps, and whenever a run ends.
        keep: As in `Checkpoints`, which is what `.checkpoints` is.
        min_ranks: With fewer ranks than this, the job saves a checkpoint and ends.
        max_evictions: How many times in all a rank that is steadily slow is made to leave the job.
        copies_on_host: Whether shard replicas are kept in host memory. By default they do if anything is offloaded.
        timeout: After how many seconds a silent rank is dropped. By default 30, or the model's timeout if that is less.
        trainable_only: Leave frozen parameters out of checkpoints.
        fingerprint: Any text that identifies the data. A joiner with another is refused.
    """

    def __init__(
        self,
        model: Models,
        optimizer: Optimizers,
        *,
        scheduler: Any = None,
        state: Mapping[str, Stateful] | None = None,
        copies: int = 2,
        checkpoint_dir: PathLike | None = None,
        save_every: int | None = None,
        keep: int = 3,
        min_ranks: int = 1,
        max_evictions: int = 0,
        copies_on_host: bool | None = None,
        timeout: float | None = None,
        trainable_only: bool = False,
        fingerprint: str = "",
    ) -> None:
        counts = {"copies": copies, "keep": keep, "min_ranks": min_ranks}
        for name, count in (counts if save_every is None else counts | {"save_every": save_every}).items():
            _require_count(name, count, least=1)
        _require_count("max_evictions", max_evictions, least=0)
        self._eviction = Eviction(max_evictions, copies=copies, min_ranks=min_ranks)
        if save_every and checkpoint_dir is None:
            raise ShardwiseError("save_every needs a place to save to. Pass checkpoint_dir too.")
        self._tracked = tracked = TrackedState(model, optimizer, scheduler, state)
        if copies_on_host is None:
            offloads = [each.options.offload for each in tracked.models]
            copies_on_host = any(offloads) or any(tracked.host_shares)
        self._copies, self._on_host = copies, copies_on_host
        self._save_every, self._min_ranks = save_every, min_ranks
        self._timeout = comm.as_seconds(min(comm.world().timeout, _LONGEST_SILENCE) if timeout is None else timeout)
        self.checkpoints = None if checkpoint_dir is None else Checkpoints(checkpoint_dir, keep=keep)
        self._checkpointer = (
            Checkpointer(self.checkpoints, tracked, trainable_only=trainable_only) if self.checkpoints else None
        )
        self._fingerprint = str(fingerprint)
        self._step: int | None = None

    def run(
        self,
        gradients: Callable[[Step], Any],
        *,
        steps: int | None = None,
        first_step: int | None = None,
        after_step: Callable[[Step], Any] | None = None,
        on_resize: Callable[[Step], Any] | None = None,
        on_start: Callable[[Step], Any] | None = None,
        on_finish: Callable[[Step], Any] | None = None,
    ) -> Result:
        """Train until `steps` are committed in all, or until something stops the job. Collective.

        Args:
            gradients: Runs forward, backward and clipping. It is called again if a fault cuts the step short.
            first_step: How many steps are done, for a caller that has resumed by itself.
            after_step: Called after the update, for logging, evaluation or an EMA.
            on_resize: Called on every rank, joiners too, after the ranks have changed.
            on_start: Called once before the first step, after any resume. A joiner does not call it.
            on_finish: Called after the last step and its checkpoint, for an export. It is called again after a fault.
        """
        functions = UserFunctions(gradients, after_step, on_resize, on_start, on_finish)
        for name, function in functions._asdict().items():
            if not callable(function) and (function is not None or name == "gradients"):
                raise ShardwiseError(f"{name} must be a function that takes the step, not {type(function).__name__}.")
        if steps is not None:
            _require_count("steps", steps, least=0)
        if first_step is not None:
            _require_count("first_step", first_step, least=0)
            self._step = first_step
        if any(model.ended == "shard" for model in self._tracked.models):
            raise ShardwiseError("The model has been sharded again since this Elastic was made. Make a new one.")
        members = membership(self._timeout)
        members.admission.fingerprint = self._fingerprint
        recovery = RecoveryPoint(self._tracked, self._copies, on_host=self._on_host)
        limits = Limits(steps, self._save_every, self._min_ranks, self._timeout, self._eviction)
        result = Loop(self._tracked, recovery, members, self._checkpointer, functions, limits).run(self._step)
        self._step = result.step
        return result


def _require_count(name: str, count: Any, *, least: int) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or count < least:
        raise ShardwiseError(f"{name} is a whole number, {least} or more, not {count!r}.")
