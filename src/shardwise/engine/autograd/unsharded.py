"""A unit's unsharded weights: views of its gathered buffers, which autograd follows back to one node for each flat."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardwise.engine.storage.context import outside_inference_mode
from shardwise.engine.storage.flat import FlatParam, ShardedParam
from shardwise.engine.tensor.parameter import user_attributes
from shardwise.engine.tensor.views import UnshardedWeight, mark_grad_observed
from shardwise.errors import ShardwiseError


class UnshardedWeights:
    """With `no_subclass` they are of no subclass, as torch.compile wants."""

    def __init__(self, buffers: dict[FlatParam, Tensor], *, no_subclass: bool) -> None:
        self._params = [param for flat in buffers for param in flat.params]
        self._trainable = self._find_trainable()
        self._casts = self._params[0].context.casts.copy()
        self.views: dict[ShardedParam, Tensor] = {}
        # Forward may turn gradients on further in, as reentrant checkpointing does, so no_grad is no reason to skip.
        with outside_inference_mode():
            for flat, buffer in buffers.items():
                if trainable := [param for param in self._trainable if param.flat is flat]:
                    views = PostBackward.apply_to_sharded(trainable, [buffer], *(p.parameter for p in trainable))
                    self.views.update(zip(trainable, views, strict=True))
                if len(trainable) < len(flat.params):
                    frozen = [param for param in flat.params if param not in self.views]
                    self.views.update(zip(frozen, views_in(buffer, frozen), strict=True))
        self.tensors = self.views.copy()
        """What the modules see."""
        for param, view in self.views.items():
            if attributes := user_attributes(param):
                vars(view).update(attributes)
            if no_subclass and param.parameter not in param.context.parametrized:
                mark_grad_observed(view)
            else:
                view.__class__, view._is_param = UnshardedWeight, True
            if self._casts and param.whole in self._casts:
                with torch.inference_mode(False), torch.enable_grad():
                    self.tensors[param] = view.to(self._casts[param.whole].compute)

    def _find_trainable(self) -> list[ShardedParam]:
        if torch.is_inference_mode_enabled():
            return []
        with torch._C.DisableTorchFunctionSubclass():
            return [param for param in self._params if param.parameter.requires_grad]

    def is_valid(self) -> bool:
        return self._trainable == self._find_trainable() and self._casts == self._params[0].context.casts

    def find_edited(self) -> ShardedParam | None:
        for param, view in self.views.items():
            if view._version:
                return param
        return None


def views_in(buffer: Tensor, params: Iterable[ShardedParam]) -> list[Tensor]:
    """The parameters within a buffer for their whole flat. Autograd does not take them for views, which is cheaper.

    Each has a version counter of its own, so that an edit names the weight, and refilling the buffer is no edit.
    """
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return [buffer.as_strided(param.shape, param.strides, param.offset) for param in params]


class PendingGradBucket:
    """A flat's gradient bucket, which one backward pass begins to fill before all its gradients are there."""

    def __init__(self) -> None:
        self._buffer: Tensor | None = None
        self._task = -1
        self._claimed: set[ShardedParam] = set()

    def claim(self, param: ShardedParam) -> Tensor | None:
        """The place of `param`'s gradient. Only a weight's first use gets it, as a second would overwrite the first."""
        # Nothing orders a side stream of the model's after the earlier users of this memory.
        if not param.context.compute_stream.is_current():
            return None
        task = torch._C._current_graph_task_id()
        if self._buffer is None or task != self._task:
            # The weights are still gathered, so a pool that grew here would keep the largest unit twice over.
            self._buffer, self._task, self._claimed = param.flat.new_grad_bucket(keep_large=False), task, set()
        if param in self._claimed:
            return None
        self._claimed.add(param)
        return param.view_in(self._buffer)

    def take(self) -> Tensor | None:
        buffer, self._buffer = self._buffer, None
        return buffer if self._task == torch._C._current_graph_task_id() else None


class PostBackward(torch.autograd.Function):
    """Made as a unit's forward starts, so autograd runs it as soon as that unit's backward is over."""

    @classmethod
    def apply_to_sharded(cls, *args: Any) -> tuple[Tensor, ...]:
        """`apply`, past the patch that gathers the weights of every other function."""
        return vars(torch._C._FunctionBase)["apply"].__get__(None, cls)(*args)

    @staticmethod
    def forward(ctx: Any, params: list[ShardedParam], buffer: list[Tensor], *parameters: Tensor) -> tuple[Tensor, ...]:
        # `buffer` comes in a list, so that autograd does not take it for an input.
        ctx.set_materialize_grads(False)
        ctx.params, ctx.grad_is_observed, ctx.bucket = params, False, PendingGradBucket()
        ctx.rows = {}  # By backward pass, so that those of one that failed are never counted.
        return tuple(views_in(buffer[0], params))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with torch._C.DisableTorchFunctionSubclass():
            wanted = {
                param: grad
                for param, grad in zip(ctx.params, grads, strict=True)
                if grad is not None and param.parameter.requires_grad
            }
            if rows := ctx.rows.pop(torch._C._current_graph_task_id(), ()):
                rows = [part for part in rows if part.param.parameter.requires_grad]
        captured = {}
        if not torch.autograd._is_checkpoint_valid():  # Backward has `inputs`, and leaves out the other leaves.
            captured = {param: wanted.pop(param) for param in list(wanted) if param.is_captured}
            if part := next((param for param in captured if param is not param.whole), None):
                raise ShardwiseError(
                    f"torch.autograd.grad cannot return the gradient of {part.name}, of which each rank computes a "
                    "part. Call backward() and read .grad."
                )
            for param, (leaf, _) in zip(ctx.params, ctx.next_functions, strict=True):
                if param in wanted and not torch._C._will_engine_execute_node(leaf):
                    del wanted[param]
        bucket = ctx.bucket.take()
        if wanted and torch.is_grad_enabled():
            raise ShardwiseError(
                "backward(create_graph=True) cannot keep a graph for sharded gradients. For a penalty on the gradient "
                "of an input, use torch.autograd.grad on that input; otherwise work inside shardwise.gathered(model)."
            )
        if wanted or rows:
            flat = ctx.params[0].flat
            flat.runtime.receive_grads(flat, wanted, rows, bucket)
        return None, None, *map(captured.get, ctx.params)

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> NoReturn:
        raise ShardwiseError(
            "Compiled autograd cannot run a sharded model's backward, which gathers and reduces between its blocks. "
            "Turn compiled_autograd off, and call block.compile() on each block, which compiles its backward too."
        )


def grad_is_observed(node: Any, param: ShardedParam) -> bool:
    """Whether the running backward may show `param`'s gradient to a hook or a caller. `node` is its `PostBackward`."""
    return (
        bool(param.hooks)
        or node.grad_is_observed
        or torch.is_grad_enabled()
        or not torch.autograd._is_checkpoint_valid()
    )


def param_behind(node: Any, index: int) -> ShardedParam | None:
    """The parameter that is output `index` of an autograd node, if that is a `PostBackward`."""
    return node.params[index] if type(node) is PostBackward._backward_cls else None
