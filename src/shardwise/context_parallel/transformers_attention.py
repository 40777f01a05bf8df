"""Split attention behind transformers' attention and mask interfaces."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from transformers import AttentionInterface, AttentionMaskInterface

from shardwise.context_parallel.kernels import Scoring
from shardwise.context_parallel.masks import FunctionMask, Mask, Visible
from shardwise.context_parallel.probe import Watch, is_close, label, stand_in_attention
from shardwise.context_parallel.split_model import CannotSplitError, setting
from shardwise.context_parallel.split_tensor import Cut
from shardwise.context_parallel.ulysses import split_attention, whole_attention

_IMPLEMENTATION = "shardwise_context"
_OWN_IMPLEMENTATIONS = ("eager", "sdpa", "flex_attention", "shardwise_packed")  # The last is `train`'s.
_CHOICE = "_attn_implementation_internal"  # Unlike the property, it leaves a vision tower's config alone.

# Under each of transformers' own rules with these names, a query sees one span of keys, and itself among them.
_LOCAL_RULES = {
    *("and_masks", "causal_mask_function", "bidirectional_mask_function", "packed_sequence_mask_function"),
    *("sliding_window_overlay", "sliding_window_bidirectional_overlay", "chunked_overlay"),
}
_SCORE_CHANGES = {"position_bias", "head_mask", "alibi", "indices", "block_indices", "sinks"}


class MaskHandle:
    """What the model passes around in place of a mask of length x length."""

    def __init__(self, mask: Mask) -> None:
        self.mask = mask

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        where = f"{_calls[-1].name} reads" if _calls else "it reads"
        raise CannotSplitError(
            f"{where} its attention mask outside transformers' attention interface, or is checkpointed in parts"
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        cls(Mask.plain(0, 0, causal=False))._refuse()

    def __getitem__(self, index: Any) -> "MaskHandle":
        if any(each not in (slice(None), slice(0, None), ...) for each in (index if type(index) is tuple else [index])):
            self._refuse()
        return self

    __invert__ = __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = __lt__ = _refuse


@dataclass
class BlockCall:
    """The block that is running."""

    name: str
    cut: Cut | None
    """None if it has the whole sequence."""
    passed_on: frozenset[str]
    """The names of the block's own keyword arguments, which reach attention whether they matter there or not."""
    watch: Watch | None = None
    """Only in a probe."""
    probed: list[Tensor] = field(default_factory=list)
    """The queries, keys and values that a probe has seen."""
    counts_tokens: bool = False
    is_eager: bool = False
    """Whether that is the model's own implementation."""


_calls: list[BlockCall] = []


class SplitAttention:
    """Switches one model's configs to this module's functions, only for as long as it runs split."""

    def __init__(self, configs: list[Any]) -> None:
        self.configs = configs
        self.check_implementation()

    def check_implementation(self) -> None:
        own = self.implementation = self.configs[0]._attn_implementation or "eager"
        if own not in _OWN_IMPLEMENTATIONS and "flash" not in own:
            raise CannotSplitError(f"what its attention, {own!r}, computes is not known", "Load it with 'sdpa'")

    def chosen(self) -> AbstractContextManager[None]:
        return setting(self.configs, _CHOICE, _IMPLEMENTATION)

    @contextmanager
    def running(self, call: BlockCall) -> Iterator[None]:
        call.is_eager = self.implementation == "eager"
        _calls.append(call)
        try:
            with self.chosen():
                yield
        finally:
            _calls.pop()


@torch.compiler.disable
def _describe_mask(
    *, batch_size: int, q_length: int, kv_length: int, mask_function: Any, attention_mask: Tensor | None, **options: Any
) -> MaskHandle:
    device = torch.device(options["device"])
    visible = _mapped(mask_function) if options.get("use_vmap") else _broadcast(mask_function)
    is_local = q_length == kv_length and _is_local(mask_function)
    shape = batch_size, q_length, kv_length
    return MaskHandle(FunctionMask(visible, attention_mask, shape, device, local=is_local))


def _broadcast(function: Callable[..., Tensor]) -> Visible:
    return lambda rows, queries, keys: function(rows, rows.new_zeros(()), queries, keys)


def _mapped(function: Callable[..., Tensor]) -> Visible:
    """For a model's own rule, which may be written for single indices."""

    def visible(*indices: Tensor) -> Tensor:
        spread = torch.broadcast_tensors(*indices)
        with TransformGetItemToIndex():
            return torch.vmap(_broadcast(function))(*(each.flatten() for each in spread)).view(spread[0].shape)

    return visible


def _is_local(function: Any) -> bool:
    name = getattr(function, "__qualname__", "").partition(".")[0]
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return False
    held = inspect.getclosurevars(function).nonlocals
    if name == "remap_positions_for_packed_sequence":  # Within a document, positions rise as indices do.
        return _is_local(held["mask_function"])
    return name in _LOCAL_RULES and all(map(_is_local, held.get("mask_functions", ())))


@torch.compiler.disable
def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """Takes rows by heads by tokens, and returns rows by tokens by heads, as transformers has it."""
    if not _calls:
        raise CannotSplitError(f"a {type(module).__name__} attends outside the model's blocks")
    call, tensors = _calls[-1], (query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    _check_options(call, module, attention_mask, options)
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    scoring = Scoring(scale, options.get("softcap"), options.get("dropout") or 0.0)
    if call.watch is not None:
        return _probe(call, module, tensors, scoring, options), None
    if call.cut and not query.shape[2] == key.shape[2] == len(call.cut.own):
        raise CannotSplitError(f"{call.name} attends to other tokens than those of its own sequence")
    lengths = (call.cut.length,) * 2 if call.cut else (query.shape[2], key.shape[2])
    if attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        mask = Mask.plain(*lengths, causal=is_causal and not call.is_eager)
    elif (mask := attention_mask.mask).queries != lengths[0] or mask.keys != lengths[1]:
        raise CannotSplitError(f"{call.name} attends over other tokens than its mask is for")
    if call.cut is None:
        return whole_attention(tensors, mask, scoring, options.get("s_aux")), None
    bounds = call.cut.bounds, call.cut.bounds
    return split_attention(call.cut.group, tensors, bounds, mask, scoring, options.get("s_aux")), None


def _check_options(call: BlockCall, module: nn.Module, mask: Any, options: dict[str, Any]) -> None:
    where = f"the {type(module).__name__} of {call.name}"
    if mask is not None and not isinstance(mask, MaskHandle):
        cure = "If that is the caller's, pass a 2-D attention_mask, or position_ids that start again at each document"
        raise CannotSplitError(f"{where} is given a mask of length x length", cure)
    harmless = (call.passed_on - _SCORE_CHANGES) | {"s_aux", "position_ids", "cache_position"}
    if unknown := [name for name, each in options.items() if isinstance(each, Tensor) and name not in harmless]:
        raise CannotSplitError(f"{where} changes its scores by `{unknown[0]}`")


def _probe(
    call: BlockCall, module: nn.Module, tensors: tuple[Tensor, Tensor, Tensor], scoring: Scoring, options: Any
) -> Tensor:
    assert call.watch is not None
    if not call.probed:
        call.counts_tokens = call.watch.has_counted
        if call.is_eager:
            _check_eager(call, module, tensors, scoring, options)
    call.probed += tensors
    return stand_in_attention(*tensors)


def _check_eager(call: BlockCall, module: nn.Module, like: tuple[Tensor, ...], scoring: Scoring, options: Any) -> None:
    """A family's own function may do more than its arguments tell."""
    functions = (
        getattr(sys.modules[kind.__module__], "eager_attention_forward", None) for kind in type(module).__mro__
    )
    if (eager := next(filter(None, functions), None)) is None:
        return
    query, key, value = (torch.randn(1, 5, *each.shape[2:], device=each.device).to(like[2].dtype) for each in like)
    theirs, _ = eager(
        module, *(each.transpose(1, 2) for each in (query, key, value)), None, **options | {"dropout": 0.0}
    )
    mask, plain = Mask.plain(5, 5, causal=False), Scoring(scoring.scale, scoring.softcap)
    ours = whole_attention((query, key, value), mask, plain, options.get("s_aux"))
    if theirs.isfinite().all() and not is_close(ours, theirs.to(ours.dtype), roundings=16):
        raise CannotSplitError(f"the attention in {label(call.name, module)} is no plain softmax over its scores")


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, _describe_mask)
