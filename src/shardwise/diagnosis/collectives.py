"""Wrappers for the program's own uses of `torch.distributed`, in which it waits for other ranks too."""

from collections.abc import Callable
from functools import wraps
from threading import get_ident
from typing import Any

import torch.distributed as dist

from shardwise.comm.activity import Work, activity, operations_in
from shardwise.diagnosis.recorder import recorder

BLOCKING = (
    *("all_reduce", "all_reduce_coalesced", "all_gather", "all_gather_into_tensor", "all_gather_single", "reduce"),
    *("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single", "all_to_all", "all_to_all_single"),
    *("broadcast", "gather", "scatter", "send", "recv"),
)
"""Beside `barrier`. Those for objects call these, and not every torch has them all."""
PAIRWISE = ("send", "recv", "recv_anysource", "monitored_barrier")
"""Methods of a process group."""


def timed_as_waiting(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Or the ranks that wait there for a slow one would seem to work as long as it does."""

    @wraps(collective)
    def timed(*args: Any, **kwargs: Any) -> Any:
        if (timeline := activity.timeline) is None or get_ident() != recorder.thread:
            return collective(*args, **kwargs)
        before = timeline.switch(Work.WAITING)
        try:
            return collective(*args, **kwargs)
        finally:
            timeline.switch(before)

    return timed


def not_counted(transfer: Callable[..., Any]) -> Callable[..., Any]:
    """Gloo numbers these as it does collectives. A rank with more of them would seem to wait for the others forever."""

    @wraps(transfer)
    def discounted(group: Any, *args: Any, **kwargs: Any) -> Any:
        if group is not dist.group.WORLD:
            return transfer(group, *args, **kwargs)
        before = operations_in(group)
        try:
            return transfer(group, *args, **kwargs)
        finally:
            activity.pairwise[group] = activity.pairwise.get(group, 0) + operations_in(group) - before

    return discounted
