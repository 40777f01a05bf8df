"""`Checkpoints`: a folder of numbered checkpoints, of which the newest few stay."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

import torch.distributed as dist

from shardwise.checkpoint.formats.registry import format_in
from shardwise.checkpoint.live.background import finish_earlier_saves
from shardwise.checkpoint.live.finite import Finiteness, finiteness
from shardwise.checkpoint.live.loading import Loaded, load
from shardwise.checkpoint.live.saving import require_agreement, save_statefuls
from shardwise.checkpoint.live.statefuls import Models, Optimizers, Stateful, Statefuls
from shardwise.checkpoint.live.step_folders import BucketSteps, DiskSteps, StepFolders
from shardwise.checkpoint.storage import lock_for
from shardwise.comm import HostGroup, joining
from shardwise.engine import sync_point, verify_checksums
from shardwise.errors import CheckpointError, DamagedError
from shardwise.object_store import AnyPath, ObjectPath, PathLike, locate

_logger = logging.getLogger("shardwise")


@dataclass(frozen=True)
class Resumed(Loaded):
    """What `Checkpoints.resume` returns."""

    step: int


class Checkpoints:
    """The checkpoints `step-NNNNNNNN` in `folder`, which may be a URL. See docs/checkpoints.md.

    From its first `resume` or `save` until `close`, it keeps other jobs out of the folder. Rank 0 alone lists, renames
    and deletes. Each checkpoint is complete or absent.

    Args:
        keep: How many of the newest stay. So does the newest from which training is known to have gone on soundly.
    """

    def __init__(self, folder: PathLike, *, keep: int = 3) -> None:
        if isinstance(keep, bool) or not isinstance(keep, int) or keep < 1:
            raise CheckpointError(f"keep is a whole number, 1 or more, not {keep!r}.")
        self.folder, self.keep = locate(folder), keep
        self._guard = _Guard(self.folder)
        kind: Any = BucketSteps if isinstance(self.folder, ObjectPath) else DiskSteps
        self._folders: StepFolders[Any] = kind(self.folder, self._guard.confirm)
        self._found: list[int] | None = None
        """The steps that were there before this object saved any."""
        self._latest = self._sound = -1
        self._is_told = self._was_finite = False
        self._diverged: AnyPath | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Wait for a save in the background, and let other jobs have the folder."""
        try:
            finish_earlier_saves()
        finally:
            self.release()

    def release(self) -> None:
        """Let other jobs have the folder at once. Local."""
        self._guard.lock.close()
        self._found, self._guard.fence = None, lambda: None

    def set_fence(self, fence: Callable[[], None]) -> None:
        """It is called before each rename or deletion. `Elastic` stops a rank there that the others have dropped."""
        self._guard.fence = fence

    def path(self, step: int) -> AnyPath:
        return self._folders.path(step)

    def steps(self) -> list[int]:
        """Those of the complete checkpoints, newest first. Local."""
        return [step for step in self._folders.numbered() if format_in(self.path(step))]

    def resume(
        self,
        model: Models,
        optimizer: Optimizers = None,
        *,
        state: Mapping[str, Stateful] | None = None,
        strict: bool = True,
        trainable_only: bool = False,
    ) -> Resumed | None:
        """Load the newest sound checkpoint, or return None if there is none. Collective, with the options of `load`.

        A checkpoint whose bytes are wrong is passed over, and renamed once an older one has loaded. Any other failure
        raises `CheckpointError` and changes nothing in the folder.
        """
        statefuls = Statefuls(model, optimizer, state)
        host_group, doing = statefuls.host_group, f"Could not resume from {self.folder}"
        sync_point(statefuls.modules, "resume")
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            finish_earlier_saves()
        self.claim(host_group)
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            begun, complete = [], []
            if host_group.rank == 0:
                begun, complete = list(filter(self._folders.is_ours, self._folders.numbered())), self.steps()
        begun, complete = host_group.exchange([begun, complete])[0]
        damaged: dict[int, str] = {}
        for step in begun:
            if step not in complete:
                damaged[step] = f"{self.path(step)} lacks its manifest."
                continue
            try:
                loaded = load(
                    self.path(step), model, optimizer, state=state, strict=strict, trainable_only=trainable_only
                )
            except DamagedError as error:
                damaged[step] = str(error)
                continue
            with host_group.raise_on_all_ranks(CheckpointError, doing):
                for each, reason in damaged.items() if host_group.rank == 0 and not joining() else ():
                    aside = self._folders.set_aside(self.path(each), each, "damaged")
                    _logger.warning("The checkpoint of step %d is damaged, and is now %s: %s", each, aside.name, reason)
            self._found = [each for each in complete if each <= step]
            self._was_finite = max(host_group.exchange(_finiteness_of(statefuls)[0])) == Finiteness.FINITE
            self._latest, self._sound = step, min(self._sound, step - 1)
            return Resumed(**vars(loaded), step=step)
        if damaged:
            raise CheckpointError(
                f"No checkpoint in {self.folder} loads, and none was touched. Put back a sound copy of one, or start "
                f"again in another folder. The newest says: {damaged[begun[0]]}"
            )
        return None

    def save(
        self,
        step: int,
        model: Models,
        optimizer: Optimizers = None,
        *,
        state: Mapping[str, Stateful] | None = None,
        extra: Any = None,
        per_rank: Any = None,
        trainable_only: bool = False,
        format: str = "native",
        wait: bool = True,
        prune: bool = True,
    ) -> Future[None] | None:
        """Save the checkpoint of `step`, and once it is complete, prune. Collective, with the options of `save`.

        Trained weights that are no longer finite go to `step-NNNNNNNN.diverged`, which is never resumed, and nothing
        is pruned.
        """
        statefuls = Statefuls(model, optimizer, state)
        host_group, doing = statefuls.host_group, f"Could not save to {self.folder}"
        options: dict[str, Any] = {"extra": extra, "per_rank": per_rank, "trainable_only": trainable_only}
        if joining():  # It writes nothing.
            return save_statefuls(self.folder, statefuls, format=format, wait=wait, **options)
        sync_point(statefuls.modules, "save")
        verify_checksums(statefuls.modules)  # Or a flip that made a NaN would pass for divergence.
        require_agreement(host_group, "Checkpoints.save", self.folder, step=step)
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            finish_earlier_saves()
        self.claim(host_group)
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            own = _finiteness_of(statefuls)
            if host_group.rank == 0:
                self._check_step(step)
            if host_group.rank == 0 and prune:
                # With a plain model each rank of a job saves alone, so a draft of this step may be another rank's.
                is_shared = host_group.size == 1 and dist.is_initialized() and dist.get_world_size() > 1
                self._folders.delete_drafts(step if is_shared else None)
            is_saved = host_group.rank == 0 and format_in(self.path(step)) is not None
        reports = host_group.exchange([*own, is_saved])
        weights, buffers, is_saved = (max(report[index] for report in reports) for index in range(3))
        # A weight that has been infinite from the start is meant to be so.
        has_diverged = weights == Finiteness.NAN or (weights == Finiteness.INFINITE and self._was_finite)
        in_place = is_saved and not has_diverged  # `save` replaces a checkpoint at one instant.
        with host_group.raise_on_all_ranks(CheckpointError, doing):
            name = self.path(step).name
            if host_group.rank == 0 and not in_place:
                name = self._folders.draft(step, has_diverged=has_diverged, is_spared=not prune)
        written = self.folder / host_group.exchange(name)[0]
        self._was_finite |= weights == Finiteness.FINITE
        if weights == Finiteness.FINITE and buffers != Finiteness.NAN and not self._is_told:
            self._sound = step - 1
        self._latest = max(self._latest, step)

        def publish() -> None:
            if has_diverged:
                self._keep_diverged(written, step)
                return
            if not in_place:
                self._folders.publish(written, step)
            if prune:
                self.prune()

        # Under the lock, a quicker save is this job's own: that of a rank that saves alone, or that is cut off.
        return save_statefuls(written, statefuls, format=format, wait=wait, then=publish, may_lose=True, **options)

    def mark_sound(self, step: int) -> None:
        """Say that training went on soundly from `step`. Local; call it on every rank.

        Until the first call, a save of finite weights counts as proof for the steps before it. A loop that also
        judges its loss knows better.
        """
        self._sound, self._is_told = step, True

    def claim(self, host_group: HostGroup) -> None:
        """Collective. Take the folder, or keep it after the ranks have changed. `resume` and `save` call this."""
        if joining():
            return
        self._guard.lock.acquire(host_group)
        with host_group.raise_on_all_ranks(CheckpointError, f"Could not use {self.folder} for checkpoints"):
            found = self._found
            if host_group.rank == 0 and found is None:
                found = self.steps()
                self._folders.note_leftovers()
        self._found, latest = host_group.exchange([found, self._latest])[0]
        self._latest = max([latest, *(self._found or ())])

    def prune(self) -> None:
        """For rank 0. Delete all but the newest `keep`, and the newest from which training went on soundly."""
        steps, found = self.steps(), self._found or []
        kept = {*steps[: self.keep], *[step for step in steps if step <= self._sound][:1]}
        if self._sound < max(found, default=-1):  # An earlier job knew which of these is sound, and this one does not.
            kept.update(found)
        earlier = [step for step in self._folders.numbered() if step < max(steps, default=0) and step not in steps]
        cut_short = filter(self._folders.is_cut_short, earlier)
        self._folders.delete(map(self.path, {*steps, *cut_short} - kept))

    def retire_unproven(self) -> list[AnyPath]:
        """For rank 0, once training has diverged. Set aside what this job saved after its last sound step."""
        found = self._found or []
        unproven = [step for step in self.steps() if step > self._sound and step not in found]
        return [self._folders.set_aside(self.path(step), step, "diverged") for step in unproven]

    def _check_step(self, step: int) -> None:
        if isinstance(step, bool) or not isinstance(step, int) or step < 0:
            raise CheckpointError(f"A checkpoint's step is a whole number, 0 or more, not {step!r}.")
        if later := [each for each in self.steps() if step < each <= self._latest]:
            raise CheckpointError(
                f"{self.folder} holds step {later[0]}, so step {step} would be pruned first and never resumed. "
                "Call resume and count on from its step, or save to another folder."
            )
        if self._folders.files_in(step) and not self._folders.is_ours(step):
            raise CheckpointError(f"{self.path(step)} holds files that are no checkpoint. Move them away.")

    def _keep_diverged(self, draft: AnyPath, step: int) -> None:
        earlier, self._diverged = self._diverged, self._folders.set_aside(draft, step, "diverged")
        self._folders.delete([earlier] if earlier else [])
        _logger.error(
            "The weights of step %d are not finite. They are in %s, which is never resumed.", step, self._diverged
        )


class _Guard:
    """The lock and the fence, which must both allow a rename or a deletion.

    They are apart from `Checkpoints` so that no cycle refers to that, and dropping it frees the folder at once.
    """

    def __init__(self, folder: AnyPath) -> None:
        self.lock = lock_for(folder)
        self.fence: Callable[[], None] = lambda: None

    def confirm(self) -> None:
        self.fence()
        self.lock.confirm()


def _finiteness_of(statefuls: Statefuls) -> tuple[Finiteness, Finiteness]:
    """That of this rank's trained weights, and of its buffers."""
    models = statefuls.models.values()
    weights = (piece.values for each in models for piece in each.pieces if piece.parameter.requires_grad)
    return finiteness(weights), finiteness(buffer for each in models for buffer in each.buffers.values())
