"""Bytes of weights, gradients and optimizer state per parameter, for each option. Nothing is timed.

A random Llama takes two AdamW steps. After the second, with its gradients still there, every storage that a live tensor
views is counted, once. Idle buffers that wait for reuse are not. The figure is the sum over ranks, per parameter.

Without a GPU, "host" is the memory that would be on the host with one, and "device" is the rest.
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import shardwise as sw
from benchmarks.processes import run_ranks
from benchmarks.settings import TINY, Settings, batch, llama_config
from benchmarks.table import Table
from shardwise.comm import BufferPool
from shardwise.engine import own_part

_BF16 = sw.Precision(compute=torch.bfloat16)
_RESIDUAL, _GRAD = replace(_BF16, residual=True), replace(_BF16, grad=torch.bfloat16)
OPTIONS: dict[str, dict[str, Any]] = {
    "fp32": {},
    "bf16": {"precision": _BF16},
    "bf16, `residual=True`": {"precision": _RESIDUAL},
    "bf16, `grad=torch.bfloat16`": {"precision": _GRAD},
    "bf16, both": {"precision": replace(_GRAD, residual=True)},
    "bf16, `offload_state=0.5`": {"precision": _BF16, "offload_state": 0.5},
    "bf16, `offload_state=1.0`": {"precision": _BF16, "offload_state": 1.0},
    "bf16, `offload=True`": {"precision": _BF16, "offload": True},
    "Frozen bf16": {"frozen": True},
    "Frozen bf16, `offload=True`": {"frozen": True, "offload": True},
}
STRATEGIES = ("full", "grads", "optimizer", "none")


def run(settings: Settings) -> Iterator[Table]:
    by_rank = run_ranks("state", _measure_all, settings)
    table = Table(
        f"Bytes per parameter, over all {settings.ranks} ranks: device + host",
        ["", *(f'`"{strategy}"`' for strategy in STRATEGIES)],
    )
    for label in OPTIONS:
        totals = [[sum(rank[label, strategy][i] for rank in by_rank) for i in (0, 1)] for strategy in STRATEGIES]
        table.samples[label] = totals
        table.rows.append([label, *(f"{device:.2f}" + f" + {host:.2f}" * (host >= 0.005) for device, host in totals)])
    yield table


def _measure_all(settings: Settings, device: torch.device) -> dict[tuple[str, str], list[float]]:
    config = llama_config(32, 2) if settings.model == TINY else llama_config(256, 4)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    gc.freeze()  # Each count walks all objects, and need not walk the imports.

    def measure(*, frozen: bool = False, **options: Any) -> list[float]:
        def build() -> nn.Module:
            dtype = torch.bfloat16 if frozen else torch.float32
            return AutoModelForCausalLM.from_config(config, dtype=dtype).requires_grad_(not frozen)

        return [count / parameters for count in state_bytes(build, device, **options)]

    return {
        (label, strategy): measure(strategy=strategy, **options)
        for label, options in OPTIONS.items()
        for strategy in STRATEGIES
    }


def state_bytes(
    build: Callable[[], nn.Module], device: torch.device, *, offload_state: float = 0.0, **options: Any
) -> tuple[int, int]:
    """This rank's bytes on the device and on the host, for a causal language model and `shard`'s `options`."""
    before = _live_storages()
    with _noting_host_memory() as for_host:
        model = sw.shard(build(), device=device, **options)
        optimizer = sw.AdamW([p for p in model.parameters() if p.requires_grad], offload_state=offload_state)
        for step in range(2):
            optimizer.zero_grad()
            _backward(model, batch(4, step, 0, device))
            optimizer.step()

    held = _live_storages() - before
    if device.type == "cuda":
        host = {storage for storage in held if storage.device.type == "cpu"}
    else:
        pools = [each for each in gc.get_objects() if type(each) is BufferPool and each._on_host]
        host = held & {*for_host, *(storage for pool in pools for storage in pool._storages)}
        for param, state in optimizer.state.items():  # Torch makes it on the device of its weight.
            if own_part(param).untyped_storage() in host:
                host |= {own_part(value).untyped_storage() for value in state.values()}
    counts = sum(storage.nbytes() for storage in held - host), sum(storage.nbytes() for storage in host)
    sw.free(model)
    return counts


@contextmanager
def _noting_host_memory() -> Iterator[weakref.WeakSet[torch.UntypedStorage]]:
    """The storages that are asked for as host memory."""
    noted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
    real_empty = torch.empty

    def empty(*args: Any, **kwargs: Any) -> Tensor:
        tensor = real_empty(*args, **kwargs)
        if "pin_memory" in kwargs:
            noted.add(tensor.untyped_storage())
        return tensor

    with patch("torch.empty", empty):
        yield noted


def _backward(model: nn.Module, tokens: Tensor) -> None:
    with torch.set_grad_enabled(any(param.requires_grad for param in model.parameters())):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    if loss.requires_grad:
        loss.backward()


def _live_storages() -> set[torch.UntypedStorage]:
    gc.collect()
    with torch._C.DisableTorchFunctionSubclass():
        # By type, since isinstance would wake lazy proxies.
        tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
        return {tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided and not tensor.is_meta}
