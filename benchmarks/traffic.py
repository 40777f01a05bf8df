"""Bytes that a rank sends in a step, with bf16 compute and fp32 sums, and on GPUs the step's time.

Bytes are counted at each call to the back end, for the rank that sends the most. A collective counts as a ring would
send it, which is the least that it can. Gloo's reduce-scatter sends more, so on the CPU this favours FSDP2, and what
the process really wrote to its sockets is among the samples. Only that has the norm's bytes and the agreement.

Time is the median of the steps after the warm-up, in which nothing is counted. With several GPUs it compares the
all-to-all with NCCL's reduce-scatter. The learning rate is 0, so all must find the same gradient norm in the last step.
"""

import gc
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise as sw
from benchmarks.collectives import bytes_sent, is_collective
from benchmarks.contenders import ADAMW, MAX_NORM, shard_with_fsdp2
from benchmarks.meters import Stopwatch, bytes_written, slowest
from benchmarks.processes import run_ranks
from benchmarks.settings import Settings, batch, build_model
from benchmarks.table import Table, megabytes, ratio, seconds
from shardwise.comm import world
from shardwise.comm.communicators import Communicator

NORM_TOLERANCE = 0.01
_AMPLE = 2**60
_NORM_BYTES = 16


@dataclass(frozen=True)
class Sharded:
    clip: Callable[[], Tensor]
    announce: Callable[[bool], None] = lambda is_last: None
    """Called before each microbatch."""


def _shardwise(model: nn.Module, device: torch.device, **options: Any) -> Sharded:
    sw.shard(model, device=device, precision=sw.Precision(compute=torch.bfloat16), **options)
    return Sharded(lambda: sw.clip_grad_norm_(model, MAX_NORM))


def _fsdp2(model: Any, device: torch.device, *, keeps: bool = False) -> Sharded:
    """With `keeps`, it neither reshards nor reduces until the step's last microbatch."""
    options: dict[str, Any] = {"reshard_after_forward": False} if keeps else {}
    shard_with_fsdp2(model, device, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32), **options)

    def announce(is_last: bool) -> None:
        model.set_requires_gradient_sync(is_last or not keeps)
        model.set_reshard_after_backward(is_last or not keeps)

    return Sharded(lambda: nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).full_tensor(), announce)


OURS, OURS_KEEPING = "Shardwise", "Shardwise, with room in `keep_bytes`"
PEER, PEER_KEEPING = "FSDP2", "FSDP2, with no resharding, and no sync until the last"
CONTENDERS: dict[int, dict[str, Callable[..., Sharded]]] = {
    1: {OURS: _shardwise, "Shardwise, `all_to_all=False`": partial(_shardwise, all_to_all=False), PEER: _fsdp2},
    4: {
        OURS: _shardwise,
        OURS_KEEPING: partial(_shardwise, keep_bytes=_AMPLE),
        PEER: _fsdp2,
        PEER_KEEPING: partial(_fsdp2, keeps=True),
    },
}
"""By the number of microbatches."""
LIMITS = {(OURS, PEER): 0.76, (OURS_KEEPING, PEER): 0.25, (OURS_KEEPING, PEER_KEEPING): 1.0}


def _count(counts: Counter[str], sent: int) -> None:
    counts["sent"] += sent if sent > _NORM_BYTES else 0


class _CountingOperators(TorchDispatchMode):
    """For the collectives of torch.distributed's default group."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        if is_collective(func):
            _count(self._counts, bytes_sent(func.__name__, args, dist.get_world_size()))
        return func(*args, **(kwargs or {}))


class _CountingBackend:
    """For Shardwise's communicators, which call their back ends past the dispatcher."""

    def __init__(self, backend: Any, counts: Counter[str]) -> None:
        self._backend, self._counts = backend, counts

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            _count(self._counts, bytes_sent(name, args, self._backend.size(), self._backend.rank()))
            return getattr(self._backend, name)(*args)

        return call


@contextmanager
def _counting() -> Iterator[Counter[str]]:
    counts = Counter(written=-bytes_written())
    with ExitStack() as stack:
        stack.enter_context(_CountingOperators(counts))
        for each in world().shared.values():
            if isinstance(each, Communicator):
                stack.enter_context(mock.patch.object(each, "_backend", _CountingBackend(each._backend, counts)))
        yield counts
    counts["written"] += bytes_written()


def _train(settings: Settings, device: torch.device, microbatches: int, name: str) -> dict[str, Any]:
    model, watch = build_model(settings), Stopwatch(device)
    sharded = CONTENDERS[microbatches][name](model, device)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW | {"lr": 0.0})
    batches = [batch(settings.tokens[0], index, dist.get_rank(), device) for index in range(microbatches)]

    def step() -> Tensor:
        for tokens in batches:
            sharded.announce(tokens is batches[-1])
            model(input_ids=tokens, labels=tokens).loss.backward()
        norm = sharded.clip()
        optimizer.step()
        optimizer.zero_grad()
        return norm

    for _ in range(settings.warmup + settings.steps):
        with watch.time("step"):
            step()
    with _counting() as counts:
        norm = step().item()
    return {**counts, "norm": norm, "seconds": watch.seconds["step"][settings.warmup :]}


def _train_all(settings: Settings, device: torch.device, microbatches: int) -> dict[str, dict[str, Any]]:
    results = {}
    for name in CONTENDERS[microbatches]:
        results[name] = _train(settings, device, microbatches, name)
        gc.collect()
    return results


def run(settings: Settings) -> Iterator[Table]:
    is_timed = settings.device == "cuda"
    table = Table("Bytes sent in a step", ["Microbatches", "", "Sent", "Against FSDP2", *["Time"] * is_timed])
    for microbatches, contenders in CONTENDERS.items():
        by_rank = run_ranks(f"traffic of {microbatches} microbatches", _train_all, settings, microbatches)
        samples = table.samples[str(microbatches)] = {name: [own[name] for own in by_rank] for name in contenders}
        sent = {name: max(each.get("sent", 0) for each in results) for name, results in samples.items()}
        for name, results in samples.items():
            time = [seconds(median(slowest([each["seconds"] for each in results])))] * is_timed
            table.rows.append([str(microbatches), name, megabytes(sent[name]), ratio(sent[name], sent[PEER]), *time])
            ours, theirs = results[0]["norm"], samples[PEER][0]["norm"]
            if not math.isclose(ours, theirs, rel_tol=NORM_TOLERANCE):
                table.failures.append(f"traffic: the gradient norm of {name}, {ours}, is not that of FSDP2, {theirs}")
        for (name, peer), limit in LIMITS.items():
            table.limit(f"{name} against {peer}", sent.get(name), sent.get(peer), limit)
    table.notes.append(f"Gradient norms {'DISAGREE' if table.failures else f'agree within {NORM_TOLERANCE:.0%}'}.")
    yield table
