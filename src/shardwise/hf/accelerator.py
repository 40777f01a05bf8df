"""The methods of Accelerate's `Accelerator` that differ for sharded models.

Saving and loading are Accelerate's own: `state_dict` and `load_state_dict` work with whole tensors, on one rank too.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial, wraps
from inspect import signature
from types import MethodType
from typing import Any
from weakref import WeakSet

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType, DynamoBackend, is_compiled_module
from accelerate.utils.other import is_repeated_blocks
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwise.engine import (
    ShardedTensor,
    await_gradients,
    before_collective,
    clip_grad_norm_,
    data_rank,
    data_rank_under,
    is_sharded,
    prepare_step,
    sharded_tensors_in,
    stepped_by,
    with_address,
)
from shardwise.errors import ShardwiseError
from shardwise.hf.context_groups import deal_to_groups, once_per_group, with_whole_tensors
from shardwise.hf.sharding import has_plain, has_shards, keep_own_buffers, options_for, shard_for
from shardwise.hf.uneven import UnevenLoop, overriding_even_batches
from shardwise.hf.wrapper import ShardedDataParallel
from shardwise.object_store import is_url
from shardwise.weights.wrappers import unwrap


def adapt(accelerator: Any) -> None:
    """Make it treat sharded models rightly. It shards none itself unless `shard_options` is then set."""
    if not isinstance(accelerator, ShardedAccelerator):
        own = type(accelerator)
        # Last among the subclasses, so that their own methods still run, and reach ours through super().
        accelerator.__class__ = (
            ShardedAccelerator if own is Accelerator else type(own.__name__, (own, ShardedAccelerator), {})
        )
        accelerator._wrappers = WeakSet()


def _serving_first(name: str) -> Callable[..., Any]:
    @wraps(getattr(Accelerator, name))
    def collective(self: "ShardedAccelerator", *args: Any, **kwargs: Any) -> Any:
        if self.use_distributed:
            if self._place[1] < self.num_processes:
                args, kwargs = with_whole_tensors((args, kwargs))
            before_collective(f"accelerator.{name}")
            if sharded_tensors_in([args, kwargs]):  # Such as a learned temperature, to log.
                args, kwargs = tree_map_only(ShardedTensor, _whole, (args, kwargs))
        return getattr(super(ShardedAccelerator, self), name)(*args, **kwargs)

    return collective


@torch.no_grad()
def _whole(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class ShardedAccelerator(Accelerator):
    """`adapt` puts this under a live accelerator's class."""

    shard_options: dict[str, Any] | None = None
    """What `prepare` shards plain models with. If None, it leaves them to Accelerate."""
    _wrappers: "WeakSet[ShardedDataParallel]"
    _models_place: tuple[int, int] | None = None
    _dealing_as: tuple[int, int] | None = None
    _counts_groups_once = False

    @property
    def _place(self) -> tuple[int, int]:
        """`data_rank`, which a loader needs even if it is prepared before its model."""
        by_options = data_rank_under(self.shard_options) if self.shard_options else None
        places = self._models_place, by_options
        grouped = (place for place in places if place and place[1] < self.state.num_processes)
        return next(grouped, (self.state.process_index, self.state.num_processes))

    def note_groups(self, model: nn.Module) -> None:
        """Of a model that is sharded already."""
        if (place := data_rank(model))[1] < self.state.num_processes:
            self._models_place = place

    @property
    def process_index(self) -> int:
        return self._dealing_as[0] if self._dealing_as else super().process_index

    @property
    def num_processes(self) -> int:
        return self._dealing_as[1] if self._dealing_as else super().num_processes

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepare = partial(super().prepare_data_loader, data_loader, *args, **kwargs)
        if (place := self._place)[1] == self.num_processes or getattr(data_loader, "_is_accelerate_prepared", False):
            return prepare()
        return deal_to_groups(self, prepare, place)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        for model in args:
            if isinstance(model, nn.Module) and has_shards(model):
                self.note_groups(model)
        prepared = super().prepare(*args, **kwargs)
        for optimizer in args:
            if isinstance(optimizer, torch.optim.Optimizer):
                prepare_step(getattr(optimizer, "optimizer", optimizer))  # To refuse now what the first step would.
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if self.shard_options is not None and not evaluation_mode and has_plain(model):
            shard_for(self, unwrap(model), options_for(unwrap(model), {"device": self.device} | self.shard_options))
        elif not evaluation_mode:
            keep_own_buffers(self, unwrap(model))
        evaluation_mode |= next(model.parameters(), None) is None  # DDP refuses a module with nothing to train.
        if not has_shards(model) or getattr(model, "_is_accelerate_prepared", False):
            return super().prepare_model(model, device_placement=device_placement, evaluation_mode=evaluation_mode)

        if self.native_amp and not isinstance(model.forward, MethodType):
            model.forward = _as_method(model)
        # For evaluation, Accelerate records the model and adds autocast, but does not wrap it in DDP.
        compiling = self.state.dynamo_plugin
        self.state.dynamo_plugin = replace(compiling, backend=DynamoBackend.NO)
        try:
            super().prepare_model(model, device_placement=False, evaluation_mode=True)
        finally:
            self.state.dynamo_plugin = compiling
        del model._is_accelerate_prepared  # The mark goes on what is returned.

        if not evaluation_mode and self._would_wrap(model):
            model = ShardedDataParallel(model)
            self._wrappers.add(model)
        if compiling.backend != DynamoBackend.NO and not is_compiled_module(model):
            model = _compiled(model, compiling)
        vars(model)["_is_accelerate_prepared"] = True
        return model

    def _would_wrap(self, model: nn.Module) -> bool:
        if self.multi_device:
            return any(parameter.requires_grad for parameter in model.parameters())
        return self.distributed_type == DistributedType.MULTI_CPU

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        """State stays beside its shard, which with `offload` is not on the accelerator's device."""
        steps_shards = any(map(is_sharded, stepped_by(optimizer)))
        return super().prepare_optimizer(optimizer, device_placement=False if steps_shards else device_placement)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """DDP's last backward of a step waits for all ranks' microbatches, so scripts put collectives after it."""
        super().backward(loss, **kwargs)
        if self.sync_gradients and all(wrapper.require_backward_grad_sync for wrapper in self._wrappers):
            await_gradients()

    # A rank that is in a collective cannot serve one that still runs passes.
    _gather = _serving_first("gather")
    _gather_for_metrics = _serving_first("gather_for_metrics")  # It may gather objects, without `gather`.
    pad_across_processes = _serving_first("pad_across_processes")
    reduce = _serving_first("reduce")

    def gather(self, tensor: Any) -> Any:
        gathered = self._gather(tensor)
        return once_per_group(gathered, self.num_processes, self._place[1]) if self._counts_groups_once else gathered

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Each sample is there once, though all ranks of its context group have it."""
        if (sharers := self.num_processes // self._place[1]) == 1:
            return self._gather_for_metrics(input_data, use_gather_object)
        input_data = with_whole_tensors(input_data)
        use_gather_object |= not all(isinstance(leaf, Tensor) for leaf in tree_leaves(input_data))
        is_repeat = use_gather_object and self.process_index % sharers
        self._counts_groups_once = True
        try:
            return self._gather_for_metrics([] if is_repeat else input_data, use_gather_object)
        finally:
            self._counts_groups_once = False

    @contextmanager
    def trigger_sync_in_backward(self, model: nn.Module) -> Iterator[None]:
        if not isinstance(model, ShardedDataParallel):
            with super().trigger_sync_in_backward(model):
                yield
            return
        before, model.require_backward_grad_sync = model.require_backward_grad_sync, True
        try:
            yield
        finally:
            model.require_backward_grad_sync = before

    def clip_grad_norm_(self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        """With one collective, and for any dtype of the gradients."""
        given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if not any(map(is_sharded, given)):
            return super().clip_grad_norm_(given, max_norm, norm_type)
        self.unscale_gradients()
        return clip_grad_norm_(_holding(given), max_norm, norm_type)

    @contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Iterator[None]:
        """It works on CPU ranks too, where Accelerate's own does nothing."""
        if not any(map(has_shards, self._models)):
            with super().join_uneven_inputs(joinables, even_batches):
                yield
            return
        with overriding_even_batches(self._dataloaders, even_batches), UnevenLoop(self).running():
            yield

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """A script may pass parameters, or their copies, among which Accelerate looks for ties."""
        if safe_serialization and isinstance(obj, dict):
            obj = copy(obj)
            obj.update({name: with_address(value) for name, value in obj.items()})
        super().save(obj, f, safe_serialization)

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if is_url(output_dir or ""):
            raise ShardwiseError(not_a_url("The folder of Accelerate's save_state"))
        return super().save_state(output_dir, *args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Accelerate would read each file onto the GPU, whole."""
        super().load_state(*args, **kwargs | {"map_location": "cpu"})


def not_a_url(what: str) -> str:
    return (
        f"{what} cannot be in a bucket: the files would go to a local folder that is named after the URL. Give a "
        "folder. To keep checkpoints in a bucket, call shardwise.save(url, model, optimizer)."
    )


def _as_method(model: nn.Module) -> MethodType:
    """Accelerate wraps a method in a method, which `deepcopy` binds to the copy. So a copy keeps its autocast."""
    sharded = model.forward
    plain = getattr(getattr(sharded, "__wrapped__", None), "__func__", type(model).forward)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return sharded(*args, **kwargs) if self is model else plain(self, *args, **kwargs)

    forward.__signature__ = signature(plain)  # type: ignore[attr-defined]
    return MethodType(forward, model)


def _holding(parameters: list[Any]) -> nn.Module:
    holder = nn.Module()
    holder._parameters = {str(index): parameter for index, parameter in enumerate(parameters)}
    return holder


def _compiled(model: nn.Module, plugin: Any) -> Any:
    if not plugin.use_regional_compilation:
        return torch.compile(model, **plugin.to_kwargs())
    # Accelerate's own would run copies of the modules, and only the originals are given gathered weights.
    waiting = [model]
    while waiting:
        if is_repeated_blocks(module := waiting.pop()):
            for block in module.children():
                block.compile(**plugin.to_kwargs())
        else:
            waiting += module.children()
    return model
