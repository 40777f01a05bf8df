"""One block of a transformers model, run on this rank's tokens as plain tensors."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import Cache

from shardwise.comm import ParallelGroup
from shardwise.context_parallel.exchange import even_bounds, part_of_input
from shardwise.context_parallel.hooks import changing_hooks, watching_new_hooks
from shardwise.context_parallel.probe import LENGTH, Watch, evaluating, find_mixing, is_close, label, unnoticed
from shardwise.context_parallel.randomness import own_randomness
from shardwise.context_parallel.split_model import CannotSplitError, Run, map_tensors, setting, with_whole_tensors
from shardwise.context_parallel.split_tensor import Cut, SplitTensor
from shardwise.context_parallel.transformers_attention import BlockCall, SplitAttention
from shardwise.errors import ShardwiseError

_CHECKPOINT = "_gradient_checkpointing_func"
_SHORT = 7


class Verdict(NamedTuple):
    mixing: str | None
    """Why the block needs the whole sequence, if it does."""
    attends: bool


class Block:
    def __init__(self, name: str, module: nn.Module, attention: SplitAttention) -> None:
        self.name, self.module, self._attention = name, module, attention
        self.verdicts: dict[object, Verdict] = {}
        """By all that may change what it does: its mode, the kinds of its inputs, and its hooks."""

    @torch.compiler.disable(recursive=False)
    def run(self, cut: Cut | None, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """With a `cut`, what it returns is split there, even if it has to compute on the whole sequence."""
        args, kwargs = _without_caches(args, kwargs)
        call = BlockCall(self.name, cut, frozenset(kwargs))
        if cut is None:
            return run(partial(self._forward, call, forward), args, kwargs)
        rows = len(hidden_states_in(self, args, kwargs))
        if self._verdict(call, run, forward, args, kwargs).mixing:
            output = run(partial(self._forward, replace(call, cut=None), forward), args, kwargs)
            return _split_again(rows, cut, output)
        parts = self._parts(cut, args, kwargs)
        with watching_new_hooks(self.module):
            output = run(partial(self._forward, call, forward), *parts)
        if mixing := self._verdict(call, run, forward, args, kwargs).mixing:
            raise CannotSplitError(f"with a forward hook that has just run, {mixing}", "Make that hook a module")
        return as_split(rows, cut, output)

    @torch.compiler.disable
    def _parts(self, cut: Cut, args: Any, kwargs: Any) -> Any:
        hidden = hidden_states_in(self, args, kwargs)
        own = _part(cut, hidden) if isinstance(hidden, SplitTensor) else part_of_input(cut.group, hidden, 1, cut.bounds)
        return map_tensors(lambda each: own if each is hidden else _part(cut, each), (args, kwargs))

    @torch.compiler.disable(recursive=False)
    def _forward(self, call: BlockCall, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The engine's recomputation repeats this. So a block that is not split keeps only a part of its input too."""
        if call.cut is None:
            args, kwargs = with_whole_tensors(self.name, (args, kwargs))
        # A block may checkpoint itself within its forward, and then recomputes without coming here.
        own: Any = vars(self.module).get(_CHECKPOINT)

        def checkpoint(function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
            return own(partial(self._as_block, call, function), *inputs, **options)

        draws = call.cut if self.module.training and not call.watch else None
        randomness = own_randomness(draws.group, self.name) if draws else nullcontext()
        with randomness, setting([self.module] if own else [], _CHECKPOINT, checkpoint):
            return self._as_block(call, forward, *args, **kwargs)

    @torch.compiler.disable(recursive=False)
    def _as_block(self, call: BlockCall, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._attention.running(call):
            return function(*args, **kwargs)

    @torch.compiler.disable
    def _verdict(self, call: BlockCall, run: Run, forward: Any, args: Any, kwargs: Any) -> Verdict:
        assert call.cut is not None
        inputs = (each for each in (*enumerate(args), *kwargs.items()) if isinstance(each[1], Tensor))
        kinds = frozenset((name, _token_dim(tensor, call.cut.length)) for name, tensor in inputs)
        key = self.module.training, kinds, changing_hooks(self.module)
        if key not in self.verdicts:
            with torch.no_grad():
                self.verdicts[key] = run(partial(self._probe, call, forward), args, kwargs)
        return self.verdicts[key]

    @torch.compiler.disable
    def _probe(self, call: BlockCall, forward: Any, /, *args: Any, **kwargs: Any) -> Verdict:
        assert call.cut is not None
        cut, hidden, watch = call.cut, hidden_states_in(self, args, kwargs), Watch()
        calls: list[BlockCall] = []

        def run_on(given: Tensor) -> list[Tensor]:
            """Each other input that has tokens is its first token, repeated."""
            rows, length, _ = given.shape
            calls.append(replace(call, watch=watch, probed=[]))
            inputs = _copied((args, kwargs))
            inputs = map_tensors(lambda each: given if each is hidden else _repeated(cut, each, length), inputs)
            output = self._forward(calls[-1], forward, *inputs[0], **inputs[1])
            tensors = [each for each in tree_leaves(output) if isinstance(each, Tensor)]
            by_token = [each.unflatten(0, (rows, -1)) if _is_flat(each, rows * length) else each for each in tensors]
            if any(each.shape[:2] != (rows, length) for each in (*by_token, *calls[-1].probed)):
                raise ValueError("it computes something that is not one value for each token")
            return by_token + calls[-1].probed

        name = label(self.name, self.module)
        try:
            mixing = find_mixing(self.name, self.module, run_on, hidden, watch)
            counts = calls[0].counts_tokens if calls[0].probed else watch.has_counted
            if not mixing and (counts or not self._is_alike_when_short(run_on, calls, hidden)):
                mixing = f"{name} counts the tokens itself"
        except (ShardwiseError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A block may depend on its sequence in any way, and fails in a way of its own.
            mixing = f"{name} fails on a part of the sequence ({type(error).__name__}: {error})"
        return Verdict(mixing, any(each.probed for each in calls))

    def _is_alike_when_short(self, run_on: Any, calls: list[BlockCall], like: Tensor) -> bool:
        """Whether queries, keys and values are the same at two lengths. Outputs may not be, as a tie moves experts."""
        token = torch.randn(like.shape[2], generator=torch.Generator().manual_seed(0), device="cpu")
        token = token.to(like.device, like.dtype)
        for length in (_SHORT, LENGTH):
            with unnoticed(self.module, like.device), evaluating(self.module), Watch():
                run_on(token.repeat(len(like), length, 1))
        pairs = zip(calls[-2].probed[:3], calls[-1].probed[:3], strict=True)
        return all(not long.isfinite().all() or is_close(short[:, 0], long[:, 0]) for short, long in pairs)


@torch.compiler.disable
def hidden_states_in(block: Block, args: Any, kwargs: Any) -> Tensor:
    hidden = args[0] if args else kwargs.get("hidden_states")
    if not isinstance(hidden, Tensor) or hidden.ndim != 3:
        raise CannotSplitError(f"{label(block.name, block.module)} takes no hidden states of rows x tokens x width")
    return hidden


@torch.compiler.disable
def cut_for(group: ParallelGroup, hidden: Tensor) -> Cut | None:
    """None if some rank would get no token, here or in its tensor group."""
    return Cut.even(group, 1, hidden.shape[1]) if hidden.shape[1] >= group.outer.size else None


@torch.compiler.disable
def as_split(rows: int, cut: Cut, value: Any) -> Any:
    """With each plain tensor that has this rank's tokens of these `rows` as a split one."""

    def split(part: Tensor) -> Tensor:
        if type(part) is SplitTensor:
            if part.cut.group is cut.group or part.cut.group is cut.group.outer:
                return part
            if part.cut == Cut.even(part.cut.group, 1, len(cut.own)) and part.ndim == 3:
                return SplitTensor.of(part.part(), _finer(cut))
            part = part.whole("the end of a block")
        if _is_flat(part, rows * len(cut.own)):
            return SplitTensor.of(part, replace(cut, dim=0, rows=rows))
        return SplitTensor.of(part, cut) if part.ndim > 2 and part.shape[:2] == (rows, len(cut.own)) else part

    return map_tensors(split, value)


def _finer(cut: Cut) -> Cut:
    """Each rank's tokens, split again over its tensor group, as they are between the layers of that group."""
    outer, ranks = cut.group.outer, cut.group.outer.size // cut.group.size
    ends = [start + end for start, stop in pairwise(cut.bounds) for end in even_bounds(stop - start, ranks)[1:]]
    return Cut(outer, 1, (0, *ends))


@torch.compiler.disable
def _split_again(rows: int, cut: Cut, output: Any) -> Any:
    def split(whole: Tensor) -> Tensor:
        whole = whole.whole("the end of a block") if isinstance(whole, SplitTensor) else whole
        is_hidden = whole.ndim == 3 and whole.shape[:2] == (rows, cut.length)
        # A view would keep all tokens alive until backward.
        return SplitTensor.of(cut.part_of(whole).clone(), cut) if is_hidden else whole

    return map_tensors(split, output)


def _token_dim(tensor: Tensor, length: int) -> int | None:
    """Tokens come after the rows, but for rotary tables that have axes before those, or no rows."""
    dims = {1: (0,), 2: (1, 0)}.get(tensor.ndim, (1, 2) if tensor.ndim else ())
    return next((dim for dim in dims if tensor.shape[dim] == length), None)


def _part(cut: Cut, tensor: Tensor) -> Tensor:
    if isinstance(tensor, SplitTensor):
        if tensor.cut.group is not cut.group and tensor.cut == _finer(cut):
            return SplitTensor.of(tensor.part(), Cut.even(cut.group.inner[0], 1, len(cut.own)))
        return (
            tensor.part()
            if tensor.cut.group is cut.group and tensor.cut.bounds == cut.bounds
            else _part(cut, tensor.whole("a block's use"))
        )
    dim = _token_dim(tensor, cut.length)
    return tensor if dim is None else tensor.narrow(dim, cut.own.start, len(cut.own)).contiguous()


def _repeated(cut: Cut, tensor: Tensor, length: int) -> Tensor:
    dim: int | None
    if isinstance(tensor, SplitTensor):
        dim, tensor = tensor.cut.dim, tensor.part()
    elif (dim := _token_dim(tensor, cut.length)) is None and tensor.ndim == 4 and tensor.shape[2] == len(cut.own):
        dim = 2  # Keys and values that an earlier block has left for this one.
    return tensor if dim is None else tensor.narrow(dim, 0, 1).repeat_interleave(length, dim)


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(each) for key, each in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (tuple, list) else value


def _is_flat(tensor: Tensor, tokens: int) -> bool:
    return tensor.ndim == 2 and len(tensor) == tokens


@torch.compiler.disable
def _without_caches(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A model makes one unless it is told not to. It would hold only this rank's tokens."""

    def kept(value: Any) -> Any:
        return None if isinstance(value, Cache) else value

    return tuple(map(kept, args)), {name: kept(value) for name, value in kwargs.items()}
