"""The two halves of an optimizer's step: what needs other ranks, and what must not."""

import torch

from shardwise.elastic.standby import Standby
from shardwise.elastic.tracked import Tracked
from shardwise.engine.flat import Slot
from shardwise.engine.stepping import meet_for_step, prepare_step


def agree_on_update(tracked: Tracked) -> list[Slot]:
    """Collective. Returns the parameters that have gradients, which are the same on all ranks."""
    found: dict[Slot, None] = {}
    for optimizer in tracked.stepped:
        if slots := prepare_step(optimizer):
            meet_for_step(optimizer, slots)
            found |= dict.fromkeys(slots)
    if not found:
        tracked.models[0].coordinator.meet("the commit of a step")
    return [slot for slot in found if slot.grad is not None]


def make_update(tracked: Tracked, slots: list[Slot], standbys: list[Standby]) -> None:
    """Local, so that a rank can finish a committed step whoever has gone since."""
    coordinator = tracked.models[0].coordinator
    coordinator.is_committed = True
    try:
        for owner, optimizer in enumerate(tracked.stepped):
            with torch.no_grad():
                for standby in standbys:  # First, as an optimizer may count its steps in attributes of its own.
                    standby.update(owner, set(slots))
            optimizer.step()
    finally:
        coordinator.is_committed = False
    for scheduler in tracked.schedulers:
        scheduler.step()
