"""What the parameters and units of one model share. FSDP2's counterpart is `FSDPCommContext`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from shardwise.comm import BufferPool, CommStream, ComputeStream, Mesh, ParallelGroup, host_empty
from shardwise.engine.spec.options import Options
from shardwise.engine.storage.samples import Samples, is_enabled
from shardwise.errors import ShardwiseError
from shardwise.weights.wrappers import is_param_wrapper

_F = TypeVar("_F", bound=Callable[..., Any])
_NO_CONTEXT = nullcontext()
_numbers = count()


@dataclass(eq=False)
class Collective:
    """An operation that one rank may ask all to run, other than a gather or a reduce."""

    description: str
    run: Callable[[], None]
    operation: int = -1


class Cast(NamedTuple):
    """A parameter's `dtype` has changed, and its flat's compute dtype has not."""

    original: torch.dtype
    compute: torch.dtype
    version: int
    """That of the parameter when it was cast."""


class CopyChecker(Protocol):
    """What a unit tells of its gathered copies. `Checksums` implements it."""

    def note_arrival(self, buffers: dict[Any, torch.Tensor], versions: list[Any]) -> None: ...
    def note_use(self, buffers: dict[Any, torch.Tensor], versions: list[Any]) -> None: ...


class ModelContext(ABC):
    """The part of a `ShardedModel` that the layers below it may use."""

    def __init__(self, module: nn.Module, mesh: Mesh, options: Options) -> None:
        self.module, self.mesh, self.device, self.options = module, mesh, mesh.device, options
        self.has_parts = False
        """Tensor or expert parallelism divides some of its weights."""
        self.pool = BufferPool(self.device)
        self.compute_stream = ComputeStream(self.device)
        self.gather_stream, self.reduce_stream = CommStream(self.device), CommStream(self.device)
        self._upload_stream, self._post_reduce_stream = CommStream(self.device), CommStream(self.device)
        self.on_host = options.offload
        """Whether shards, gradients and optimizer state are kept on the host."""
        self.ended: str | None = None
        """The call that ended the sharding, if one has."""
        self.is_compiled = False
        wrappers: Iterable[Any] = filter(is_param_wrapper, module.modules())
        self.parametrized = {each for wrapper in wrappers for each in wrapper.get_base_layer().parameters()}
        """Weights that PEFT takes out of their module and puts back in each forward. They must pass for parameters."""
        self.ran_since_step = False
        """The model has run since its last step, so a loss or a metric may read its weights."""
        self.may_have_views = False
        """It has been unsharded since its weights last changed."""
        self.raw_aliases: dict[Any, WeakValueDictionary[int, torch.Tensor | torch.UntypedStorage]] = {}
        """By flat, what `local` has handed out of its weights. A native kernel writes there and counts no version."""
        self.lent: WeakValueDictionary[tuple[Any, int], torch.UntypedStorage] = WeakValueDictionary()
        """By flat and `id`, what the user has from `local`, outside an optimizer's step. Gradients do not count."""
        self.samples = Samples(self.device, self.compute_stream) if is_enabled() else None
        self.checksums: CopyChecker | None = None
        self.watches_reads = False
        """It reads weights on a stream that only a `WeightView` can notice."""
        self.has_ignored = False
        """Some rank has parameters from `shard(ignore=...)`."""
        self.casts: dict[Any, Cast] = {}
        """The parameters that have been cast since they were sharded."""
        self.number = next(_numbers)
        """Ranks shard their models in one order, so they agree on the order of these."""
        self.no_sync_depth = self.num_backwards = self.num_backwards_last_step = 0

    @abstractmethod
    def is_at_rest(self) -> bool:
        """Whether it is sharded, and no pass or `gathered` context has put other tensors into its modules."""

    @abstractmethod
    def before_forward(self, module: nn.Module) -> None:
        """Call first in any forward. It may shard the model again, which replaces this context."""

    @abstractmethod
    def meet(self, call: str) -> bool:
        """Whether all ranks are making this same `call`."""

    @abstractmethod
    def refuse_lone_change(self) -> None:
        """Raise on every rank if another is training this model without the change that this rank has made."""

    @abstractmethod
    def showing_added(self) -> AbstractContextManager[None]:
        """Around an outermost forward, so that parameters which have not been taken in yet compute like the rest."""

    @abstractmethod
    def note_resized(self) -> None:
        """Call when a parameter has become a plain one."""

    @abstractmethod
    def begin_forward(self, module: nn.Module) -> Collective | None:
        """Call as an outermost forward starts. Returns what must run before it."""

    @abstractmethod
    def groups_for(self, module: nn.Module, args: Any, kwargs: Any) -> dict[ParallelGroup, bool]:
        """For an outermost call of a module around some of this model's: its groups, and whether each is to join."""

    @abstractmethod
    def describe_state(self) -> str:
        """Which model it is, and how its adapters are set. Ranks that compute a forward together must agree on it."""

    @abstractmethod
    def before_update(self) -> None:
        """Call before any change to the shards or to their optimizer state."""

    @abstractmethod
    def before_moving(self) -> None:
        """Call before a shard's values go to new memory."""

    @abstractmethod
    def before_lending(self, flat: Any) -> None:
        """Call before the user may write to a flat's shard, or to state that goes with it. It works in a pass too."""

    @property
    def expects_more_backwards(self) -> bool:
        """Whether the last step had more backward passes than this one has begun."""
        return self.num_backwards + 1 < self.num_backwards_last_step

    @property
    def is_staged(self) -> bool:
        """Whether weights and gradients are copied between the host and the device."""
        return self.on_host and self.device.type == "cuda"

    @property
    def upload_stream(self) -> CommStream | None:
        """The stream on which an offloaded shard goes to the device, where that can overlap an earlier all-gather."""
        return self._upload_stream if self.is_staged and self.mesh.shards > 1 else None

    @property
    def post_reduce_stream(self) -> CommStream | None:
        """The stream for a reduce's second stage, where its transfers can overlap the next reduce-scatter."""
        has_transfers = self.on_host or (self.mesh.replicas > 1 and self.mesh.shards > 1)
        return self._post_reduce_stream if has_transfers and self.device.type == "cuda" else None

    def require_sharded(self) -> None:
        if self.ended == "free":
            refuse_freed()
        if self.ended:
            change = "sharded again" if self.ended == "shard" else "unsharded"
            raise ShardwiseError(f"This comes from a model that has since been {change}. Compute it again.")

    @torch.inference_mode(False)
    def new_shard(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Uninitialised memory where the shards are kept."""
        if self.on_host:
            return host_empty(numel, dtype, self.device)
        return torch.empty(numel, dtype=dtype, device=self.device)


def refuse_freed(*_: object) -> NoReturn:
    raise ShardwiseError("This model's memory was given back by shardwise.free. Build or load it again.")


def profiled(phase: str, name: str) -> AbstractContextManager[object]:
    """A label in torch's profiler. It is skipped while nothing records, as it costs microseconds even then."""
    is_recording = torch.autograd._profiler_enabled()
    return torch.profiler.record_function(f"shardwise::{phase} ({name})") if is_recording else _NO_CONTEXT


def outside_transforms() -> AbstractContextManager[object]:
    """torch.func's transforms apply to the model's computation, and must not wrap the engine's own tensors."""
    return temporarily_clear_interpreter_stack() if torch._C._are_functorch_transforms_active() else _NO_CONTEXT


def outside_inference_mode() -> AbstractContextManager[object]:
    """`torch.inference_mode(False)`, without its Python layers. It turns grad mode on, and restores that at its end."""
    return torch._C._InferenceMode(False)


def uncompiled(function: _F) -> _F:
    """As `torch.compiler.disable` for a function that compiled code only calls back, without that wrapper's cost."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
