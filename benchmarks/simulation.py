"""One real rank of a job of any size: torch's fake process group, meta tensors, and peers that always agree with it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # Meta kernels for the collectives.
import torch.testing._internal.distributed.fake_pg  # Registers the back end "fake".
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.collectives import bytes_sent, is_collective, share_between_hosts, sizes_of
from shardwise.comm import HostGroup, ShardServer
from shardwise.comm.communicators import Communicator

META = torch.device("meta")
RANKS_PER_HOST = 8
# No tensor on the host is this large unless it stands for device memory.
_DEVICE_SIZED = 2**16


@dataclass(frozen=True)
class Shape:
    width: int
    hidden: int
    depth: int
    key_width: int = 1024
    vocabulary: int = 128256


class _Touch(torch.autograd.Function):
    """In place of a layer's arithmetic: it saves the weights for backward, and gives each a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)
        return x.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *(weight.new_empty(weight.shape) for weight in ctx.saved_tensors)


class Layer(nn.Module):
    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.names = list(shapes)
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device=META)))

    def forward(self, x: Tensor) -> Tensor:
        return _Touch.apply(x, *(getattr(self, name) for name in self.names))


def llama(shape: Shape) -> nn.Sequential:
    """A Llama's parameters. Each member is a unit: the embedding, the blocks, and the last norm with the head."""
    width, hidden, keys = shape.width, shape.hidden, shape.key_width
    attention = {"q_proj": (width, width), "k_proj": (keys, width), "v_proj": (keys, width), "o_proj": (width, width)}
    mlp = {"gate_proj": (hidden, width), "up_proj": (hidden, width), "down_proj": (width, hidden)}
    block = attention | mlp | {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    table = (shape.vocabulary, width)
    return nn.Sequential(
        *map(Layer, [{"embed_tokens": table}, *[block] * shape.depth, {"norm": (width,), "lm_head": table}])
    )


class Device(TorchDispatchMode):
    """A device whose kernels take no time. It counts what it is asked to do."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts
        self._shares: dict[tuple[str, Any], float] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        kwargs = kwargs or {}
        first = args[0][0] if args and isinstance(args[0], list | tuple) and args[0] else args[0] if args else None
        is_meta = isinstance(first, Tensor) and first.is_meta
        if is_collective(func):
            self._count_collective(func.__name__, args)
        elif is_meta and func is torch.ops.aten.is_set_to.default:  # It has no kernel for the meta device.
            places = (
                (each.untyped_storage()._cdata, each.storage_offset(), each.shape, each.stride()) for each in args
            )
            return len(set(places)) == 1
        elif is_meta and func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            self._counts["operations"] += 1
            return kwargs.get("out", args[0]) if func._schema.returns else None
        elif "device" in kwargs and (is_meta or _is_device_sized(args)):  # FSDP2 takes the CPU for its device.
            kwargs = kwargs | {"device": META}
        result = func(*args, **kwargs)
        made = result if isinstance(result, list) else [result]
        self._counts["operations"] += sum(isinstance(tensor, Tensor) and tensor.is_meta for tensor in made)
        return result

    def _count_collective(self, name: str, args: Any) -> None:
        """Bytes between hosts are the mean of a host's ranks, as in a ring only one of them sends there."""
        boxed = next((arg for arg in args if isinstance(arg, torch.ScriptObject)), None)
        group = dist.group.WORLD if boxed is None else dist.ProcessGroup.unbox(boxed)
        if (name, group) not in self._shares:
            self._shares[name, group] = share_between_hosts(name, _hosts(dist.get_process_group_ranks(group)))
        sent = bytes_sent(name, args, group.size())
        between = round(sent * self._shares[name, group])
        if name.startswith("alltoall_base") and (sizes := sizes_of(args)):
            between = sum(
                size for size, host in zip(sizes, _hosts(dist.get_process_group_ranks(group)), strict=True) if host
            )
        self._counts.update(collectives=1, bytes=sent, bytes_between_hosts=between)


def _hosts(ranks: Sequence[int]) -> list[int]:
    return [rank // RANKS_PER_HOST for rank in ranks]


def _is_device_sized(args: Any) -> bool:
    return bool(args) and isinstance(args[0], list) and torch.Size(args[0]).numel() >= _DEVICE_SIZED


class _Echo:
    """The host-side communicator, where every peer says what this rank says."""

    def __init__(self, counts: Counter[str], *args: Any) -> None:
        self._counts = counts

    def recv(self, tensors: list[Tensor], *args: Any) -> "_Echo":
        self._inbox = tensors[0]
        return self

    def send(self, tensors: list[Tensor], *args: Any) -> "_Echo":
        self._inbox.numpy()[:] = tensors[0].numpy()
        self._counts.update(messages=1, message_bytes=tensors[0].nbytes)
        return self

    def allgather(self, rows: list[list[Tensor]], own: list[Tensor]) -> "_Echo":
        for row in rows[0]:
            row.numpy()[:] = own[0].numpy()
        self._counts.update(messages=len(rows[0]) - 1, message_bytes=own[0].nbytes * (len(rows[0]) - 1))
        return self

    def broadcast(self, tensors: list[Tensor], options: Any) -> "_Echo":
        self._counts.update(messages=1, message_bytes=tensors[0].nbytes)
        return self

    def wait(self, timeout: Any) -> None:
        pass


@contextmanager
def simulated(ranks: int) -> Iterator[Counter[str]]:
    """Be rank 0 of `ranks`, and yield the counts. The process must have no process group."""
    counts: Counter[str] = Counter()

    def communicator(host_group: HostGroup, members: Any, *args: Any, **kwargs: Any) -> Communicator:
        """The kind that NCCL gets, on a fake group."""
        group = dist.group.WORLD if len(members) == ranks else dist.new_group(list(members))
        return Communicator(group, host_group, 0, len(members), on_stream=True)

    # The meta device stands for a GPU: its parameters count as having values, and its allocator needs no pool.
    start = mock.Mock(summary="", supplies=lambda param: False, pieces=lambda *args, **kwargs: {})
    start.given_values = lambda param, first, stop: torch.empty(stop - first, dtype=param.dtype, device=META)
    patches = {
        "torch.distributed.ProcessGroupGloo": lambda *args: _Echo(counts),
        "shardwise.comm.monitoring.RankMonitor.barrier": lambda *args: None,
        "shardwise.comm.ShardServer.of": lambda host_group: ShardServer(HostGroup.alone()),
        "shardwise.comm.exchanges.Endpoint": mock.Mock(),
        "shardwise.comm.mesh.open_communicator": communicator,
        "shardwise.comm.mesh.hosts_of": lambda host_group: _hosts(host_group.ranks),
        "shardwise.comm.buffers.stream_api": lambda device: torch.cuda,
        "shardwise.engine.api.shard._resolve": lambda *args: META,
        "shardwise.engine.init.building.Materializer": lambda *args: start,
        "shardwise.engine.modules.forward.checksum": lambda tensor: "",
        "shardwise.engine.init.building.trim_heap": lambda: None,
        "torch.nn.utils.clip_grad._has_foreach_support": lambda *args: True,
        "torch.nn.utils.clip_grad._device_has_foreach_support": lambda *args: True,
        "torch.optim.adam._device_dtype_check_for_fused": lambda *args: None,
        "torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup._validate_no_meta_params": mock.Mock(),
    }
    with ExitStack() as stack:
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        for target, replacement in patches.items():
            stack.enter_context(mock.patch(target, replacement))
        yield counts
