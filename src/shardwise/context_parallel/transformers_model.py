"""Splitting a transformers model at its blocks.

The model's own code makes embeddings, positions and masks for the whole sequence, as it would in one process. Each
block then gets this rank's tokens of them as plain tensors, and what it returns becomes a `SplitTensor`. So the model's
own loss shifts whole labels, and its own head pools over all tokens.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import Cache, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from shardwise.comm import ContextGroup, digest_of
from shardwise.context_parallel.probe import LENGTH, Watch, find_mixing, is_close, label, unnoticed
from shardwise.context_parallel.split_model import CannotSplitError, Run, SplitModel, map_tensors, setting
from shardwise.context_parallel.split_tensor import Cut, SplitTensor
from shardwise.context_parallel.transformers_attention import IMPLEMENTATION, BlockCall, running
from shardwise.errors import ShardwiseError

_logger = logging.getLogger("shardwise")
_OWN_IMPLEMENTATIONS = ("eager", "sdpa", "flex_attention", "shardwise_packed")  # The last is `train`'s.
_CHOICE = "_attn_implementation_internal"  # Unlike the property, it leaves a vision tower's config alone.
_CHECKPOINT = "_gradient_checkpointing_func"
_SHORT = 7


class _Verdict(NamedTuple):
    mixing: str | None
    """Why the block needs the whole sequence, if it does."""
    attends: bool = False


class TransformersModel(SplitModel):
    def __init__(self, name: str, root: Any) -> None:
        super().__init__(name, root)
        if root.config.is_encoder_decoder:
            raise CannotSplitError(f"{type(root).__name__} has an encoder and a decoder")
        kind = type(root.config.get_text_config())
        names = {module: path for path, module in root.named_modules(prefix=name)}
        self._blocks = {block: names[block] for block in _blocks_in(root, root, kind)}
        if not self._blocks:
            raise CannotSplitError(f"{type(root).__name__} has no list of transformer blocks")
        self.entries = [
            module
            for module in names
            if isinstance(module, PreTrainedModel) and not self._blocks.keys().isdisjoint(module.modules())
        ]
        owners = (module for entry in self.entries for module in entry.modules())
        configs = (config for module in owners if isinstance(config := vars(module).get("config"), kind))
        self._configs = list({id(config): config for config in configs}.values())
        self._implementation = self._own_implementation()
        self.interceptors = dict.fromkeys(self.entries, self._run_model)
        self.interceptors |= {block: partial(self._run_block, block) for block in self._blocks}
        self._verdicts: dict[tuple[nn.Module, bool], _Verdict] = {}
        self._is_judged = False
        self._last: tuple[int, Cut] | None = None
        """The rows and the cut of the last block that was split."""

    def regroup(self, group: ContextGroup) -> None:
        super().regroup(group)
        self._verdicts.clear()

    def runs_whole(self, args: Any, kwargs: Any) -> bool:
        if self.root.training and torch.is_grad_enabled():
            return False
        return bool(kwargs.get("use_cache")) or _has_cache(args, kwargs)

    def _own_implementation(self) -> str:
        own = self._configs[0]._attn_implementation or "eager"
        if own not in _OWN_IMPLEMENTATIONS and "flash" not in own:
            raise CannotSplitError(f"what its attention, {own!r}, computes is not known", "Load it with 'sdpa'")
        return own

    # The model.

    @torch.compiler.disable(recursive=False)
    def _run_model(self, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return run(partial(self._model_forward, forward), args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _model_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_forward:
            return self._completed(forward(*args, **kwargs))
        if not self.group.is_together:
            with self._forward(is_split=False):
                return forward(*args, **kwargs)
        args, kwargs = self._prepared(args, kwargs)
        with self._forward(is_split=True), setting(self._configs, _CHOICE, IMPLEMENTATION):
            output = self._completed(forward(*args, **kwargs))
        self._judge()
        return output

    @torch.compiler.disable
    def _prepared(self, args: Any, kwargs: dict[str, Any]) -> Any:
        self._implementation, self._last = self._own_implementation(), None
        if _has_cache(args, kwargs):
            cure = "Train without one, and so without prefix tuning. To generate, call model.eval() first"
            raise CannotSplitError("it is given a cache of keys and values", cure)
        if kwargs.get("output_attentions", self._configs[0].output_attentions):
            raise CannotSplitError("attention weights are length x length", "Leave out output_attentions")
        if "flash" in self._implementation:
            # FlashAttention keeps packed documents apart by itself. transformers' masks do so only without a cache.
            kwargs = kwargs | {"use_cache": False}
            if kwargs.get("cu_seq_lens_q") is not None and kwargs.get("position_ids") is None:
                raise CannotSplitError("it finds documents by their positions", "Pass position_ids too")
        # A model around this one may have drawn these. Its dropout may differ by rank, so other inputs may too.
        tokens = [each for each in tree_leaves((args, kwargs)) if type(each) is Tensor and not each.is_floating_point()]
        self.group.check(f"a batch with the checksum {digest_of(tokens):x}")
        return self._with_whole_gradients((args, kwargs))

    @torch.compiler.disable
    def _completed(self, output: Any) -> Any:
        """transformers collects some outputs from within blocks, where they are plain parts."""
        for leaf in tree_leaves(output):
            if isinstance(leaf, Cache):  # No block has filled it.
                vars(leaf).update(update=_refuse_cache, get_seq_length=_refuse_cache)
        if self._last is None:
            return output
        if isinstance(output, Mapping):
            for name in output.keys() & {"router_logits", "hidden_states"}:
                output[name] = map_tensors(partial(_as_split, *self._last), output[name])  # type: ignore[index]
        elif type(output) is tuple:
            as_split = partial(map_tensors, partial(_as_split, *self._last))
            output = tuple(as_split(each) if type(each) is tuple else each for each in output)
        return output

    @torch.compiler.disable
    def _judge(self) -> None:
        """After the first forward in which blocks were probed, and so before any update."""
        if self._is_judged or not self._verdicts:
            return
        causes = list(dict.fromkeys(each.mixing for each in self._verdicts.values() if each.mixing))
        if not any(each.attends and not each.mixing for each in self._verdicts.values()):
            raise CannotSplitError(causes[0] if causes else "its blocks do not use transformers' attention interface")
        self._is_judged = True
        if causes and self.group.host_group.rank == 0:
            count = f"{len(causes)} of {len(self._blocks)} blocks"
            _logger.warning("%s run on the whole sequence, on each rank of a context group: %s.", count, causes[0])

    # Its blocks.

    @torch.compiler.disable(recursive=False)
    def _run_block(self, block: nn.Module, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._is_splitting():
            return run(forward, args, kwargs)
        call, cut, args, kwargs = self._enter_block(block, run, forward, args, kwargs)
        output = run(partial(self._block_forward, call, forward), args, kwargs)
        return output if cut is None else self._leave_block(call, cut, output)

    @torch.compiler.disable
    def _enter_block(self, block: nn.Module, run: Run, forward: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = _without_caches(args, kwargs)
        call = BlockCall(block, self._blocks[block], None, self._implementation, frozenset(kwargs))
        hidden = args[0] if args else kwargs.get("hidden_states")
        if not isinstance(hidden, Tensor) or hidden.ndim != 3:
            raise CannotSplitError(f"{label(call.name, block)} does not take hidden states of rows x tokens x width")
        if hidden.shape[1] < self.group.size:
            return call, None, args, kwargs
        cut = Cut.even(self.group, 1, hidden.shape[1])
        if (block, block.training) not in self._verdicts:
            with torch.no_grad():
                run(partial(self._probe, replace(call, cut=cut), forward), args, kwargs)
        self._last = len(hidden), cut
        if self._verdicts[block, block.training].mixing:
            return call, cut, args, kwargs
        own = _own_hidden(cut, hidden)
        parts = map_tensors(lambda each: own if each is hidden else _part(cut, each), (args, kwargs))
        return replace(call, cut=cut), cut, *parts

    @torch.compiler.disable(recursive=False)
    def _block_forward(self, call: BlockCall, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The engine's recomputation repeats this. So a block that is not split keeps only a part of its input too."""
        if call.cut is None:
            args, kwargs = _gathered(call.name, (args, kwargs))
        # A block may checkpoint itself within its forward, and then recomputes without coming through its interceptor.
        own = vars(call.block).get(_CHECKPOINT)

        def checkpoint(function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
            return own(partial(self._as_block, call, function), *inputs, **options)  # type: ignore[misc]

        with setting([call.block] if own else [], _CHECKPOINT, checkpoint):
            return self._as_block(call, forward, *args, **kwargs)

    @torch.compiler.disable(recursive=False)
    def _as_block(self, call: BlockCall, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with running(call), setting(self._configs, _CHOICE, IMPLEMENTATION):
            return function(*args, **kwargs)

    @torch.compiler.disable
    def _leave_block(self, call: BlockCall, cut: Cut, output: Any) -> Any:
        assert self._last is not None
        rows = self._last[0]
        if call.cut is None:

            def part(whole: Tensor) -> Tensor:
                is_hidden = whole.ndim == 3 and whole.shape[:2] == (rows, cut.length)
                return SplitTensor.of(_own_hidden(cut, whole), cut) if is_hidden else whole

            return map_tensors(part, output)
        return map_tensors(partial(_as_split, rows, cut), output)

    @torch.compiler.disable
    def _probe(self, call: BlockCall, forward: Any, /, *args: Any, **kwargs: Any) -> None:
        assert call.cut is not None
        block, cut, hidden, watch = call.block, call.cut, args[0] if args else kwargs["hidden_states"], Watch()
        calls: list[BlockCall] = []

        def run_on(given: Tensor) -> list[Tensor]:
            """Each other input that has tokens is its first token, repeated."""
            rows, length, _ = given.shape
            calls.append(replace(call, watch=watch, probed=[]))
            inputs = _copied((args, kwargs))
            inputs = map_tensors(lambda each: given if each is hidden else _repeated(cut, each, length), inputs)
            output = self._block_forward(calls[-1], forward, *inputs[0], **inputs[1])
            tensors = [each for each in tree_leaves(output) if isinstance(each, Tensor)]
            by_token = [each.unflatten(0, (rows, -1)) if _is_flat(each, rows * length) else each for each in tensors]
            if any(each.shape[:2] != (rows, length) for each in (*by_token, *calls[-1].probed)):
                raise ValueError("it computes something that is not one value for each token")
            return by_token + calls[-1].probed

        try:
            mixing = find_mixing(call.name, block, run_on, hidden, watch)
            counts = calls[0].counts_tokens if calls[0].probed else watch.has_counted
            if not mixing and (counts or not _is_alike_when_short(block, run_on, calls, hidden)):
                mixing = f"{label(call.name, block)} counts the tokens itself"
        except (ShardwiseError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A block may depend on its sequence in any way, and fails in a way of its own.
            mixing = f"{label(call.name, block)} fails on a part of the sequence ({type(error).__name__}: {error})"
        self._verdicts[block, block.training] = _Verdict(mixing, any(each.probed for each in calls))


def _is_alike_when_short(block: nn.Module, run_on: Any, calls: list[BlockCall], like: Tensor) -> bool:
    """Whether queries, keys and values are the same at two lengths. Outputs may not be, as a near tie moves experts."""
    token = torch.randn(like.shape[2], generator=torch.Generator().manual_seed(0), device="cpu")
    token = token.to(like.device, like.dtype)
    for length in (_SHORT, LENGTH):
        with unnoticed(block, like.device), setting(list(block.modules()), "training", False), Watch():
            run_on(token.repeat(len(like), length, 1))
    pairs = zip(calls[-2].probed[:3], calls[-1].probed[:3], strict=True)
    return all(not long.isfinite().all() or is_close(short[:, 0], long[:, 0]) for short, long in pairs)


def _blocks_in(module: nn.Module, owner: Any, kind: type, *, is_listed: bool = False) -> Iterator[nn.Module]:
    """Those of the models within `module` that have a config of this `kind`. A wrapper may lie around each."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    is_listed |= isinstance(module, nn.ModuleList)
    for child in module.children():
        is_named = type(child).__name__ in (owner._no_split_modules or ())
        if is_listed and (is_named or isinstance(child, GradientCheckpointingLayer)):
            if isinstance(owner.config, kind):
                yield child
        else:
            yield from _blocks_in(child, owner, kind, is_listed=is_listed)


def _token_dim(tensor: Tensor, length: int) -> int | None:
    """Tokens come after the rows, but for rotary tables that have axes before those, or no rows."""
    dims = {1: (0,), 2: (1, 0)}.get(tensor.ndim, (1, 2) if tensor.ndim else ())
    return next((dim for dim in dims if tensor.shape[dim] == length), None)


def _part(cut: Cut, tensor: Tensor) -> Tensor:
    if isinstance(tensor, SplitTensor):
        return tensor.part() if tensor.cut.bounds == cut.bounds else _part(cut, tensor.whole("a block's use"))
    dim = _token_dim(tensor, cut.length)
    return tensor if dim is None else tensor.narrow(dim, cut.own.start, len(cut.own)).contiguous()


def _own_hidden(cut: Cut, hidden: Tensor) -> Tensor:
    """A view of whole hidden states would keep all of them alive until backward."""
    part = _part(cut, hidden)
    return part.clone() if part._is_view() else part


def _repeated(cut: Cut, tensor: Tensor, length: int) -> Tensor:
    dim: int | None
    if isinstance(tensor, SplitTensor):
        dim, tensor = tensor.cut.dim, tensor.part()
    elif (dim := _token_dim(tensor, cut.length)) is None and tensor.ndim == 4 and tensor.shape[2] == len(cut.own):
        dim = 2  # Keys and values that an earlier block has left for this one.
    return tensor if dim is None else tensor.narrow(dim, 0, 1).repeat_interleave(length, dim)


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping) and not isinstance(value, Tensor):
        return {key: _copied(each) for key, each in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (tuple, list) else value


@torch.compiler.disable
def _gathered(name: str, arguments: Any) -> Any:
    return map_tensors(lambda each: each.whole(f"{name}'s use") if isinstance(each, SplitTensor) else each, arguments)


def _as_split(rows: int, cut: Cut, part: Tensor) -> Tensor:
    if type(part) is SplitTensor:
        return part
    if _is_flat(part, rows * len(cut.own)):
        return SplitTensor.of(part, replace(cut, dim=0, rows=rows))
    return SplitTensor.of(part, cut) if part.ndim > 2 and part.shape[:2] == (rows, len(cut.own)) else part


def _is_flat(tensor: Tensor, tokens: int) -> bool:
    return tensor.ndim == 2 and len(tensor) == tokens


def _has_cache(args: Any, kwargs: Any) -> bool:
    return any(isinstance(each, Cache) for each in (*args, *kwargs.values()))


def _without_caches(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A model makes one unless it is told not to. It would hold only this rank's tokens."""

    def kept(value: Any) -> Any:
        return None if isinstance(value, Cache) else value

    return tuple(map(kept, args)), {name: kept(value) for name, value in kwargs.items()}


def _refuse_cache(*_: Any, **__: Any) -> NoReturn:
    raise ShardwiseError(
        "This cache is empty, as its forward was split over a context group. To fill one, pass use_cache=True, in "
        "eval mode or without gradients. Each rank then runs the whole sequence."
    )
