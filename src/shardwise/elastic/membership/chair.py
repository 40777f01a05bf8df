"""What the chair of a quorum makes of its log."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from shardwise.elastic.membership.admission import Admission
from shardwise.elastic.membership.decision import Decision, Entries
from shardwise.elastic.membership.fence import Fence
from shardwise.elastic.membership.joiners import join_requests
from shardwise.elastic.membership.watchdog import ENDED, Member

_LOOK_SECONDS = 1.0


class Chair:
    def __init__(
        self,
        store: dist.Store,
        generation: int,
        members: list[Member],
        *,
        moved_to: str | None,
        fence: Fence | None,
        timeout: float,
        admission: Admission,
        admitted: int,
        announce: Callable[[dist.Store, Decision], None],
    ) -> None:
        """`moved_to` is the address of `store` if that is not where the last quorum was."""
        self._store, self._generation, self._members, self._moved_to = store, generation, members, moved_to
        self._fence, self._timeout, self._admission, self._admitted = fence, timeout, admission, admitted
        self._announce = announce
        self._complete_at: float | None = None
        self._looked_at = -_LOOK_SECONDS

    def conclude(self, entries: Entries) -> Decision | None:
        gone = [(rank, how) for rank, member in enumerate(self._members) if (how := entries[member.name].get("gone"))]
        present = [entry for member in self._members if "gone" not in (entry := entries[member.name])]
        if self._fence and sum(how != ENDED for _, how in gone) > len(present):
            # More ranks are silent than are here. If they live, they have most of the state, so they get to be first.
            self._complete_at = self._complete_at or time.monotonic()
            if time.monotonic() < self._complete_at + 2 * self._timeout:
                return self.decided_elsewhere()
        newcomers, admitted = self._admit(present, has_lost=bool(gone))
        reports = {json.dumps(entry["report"], sort_keys=True): entry["report"] for entry in present}
        decision = Decision(gone, newcomers, admitted, list(reports.values()), self._moved_to)
        return self._announced(self._fence.record(self._generation, decision) if self._fence else decision)

    def decided_elsewhere(self) -> Decision | None:
        """The other side of a partition may have been first, or the store was lost just after a decision."""
        if self._fence and time.monotonic() > self._looked_at + _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            with suppress(OSError):
                if decision := self._fence.recorded(self._generation):
                    return self._announced(decision)
        return None

    def _admit(self, present: list[dict[str, Any]], *, has_lost: bool) -> tuple[list[Member], int]:
        if self._moved_to:  # Joiners ask again in the new store. Any request that is there already is an old one.
            return [], len(join_requests(self._store))
        # Nobody is taken in during a recovery, which may be in the middle of a step.
        asked = 0 if has_lost else min(entry["joiners"] for entry in present)
        verdicts = map(self._admission.check, join_requests(self._store)[self._admitted : asked] if asked else ())
        return [member for member, refusal in verdicts if member and not refusal], max(self._admitted, asked)

    def _announced(self, decision: Decision) -> Decision:
        """Before the decision is published, so that the chair's death cannot leave it half carried out."""
        if decision.store == self._moved_to:
            self._announce(self._store, decision)
        return decision
