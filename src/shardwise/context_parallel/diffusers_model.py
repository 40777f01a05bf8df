"""Splitting a diffusers transformer where its own `_cp_plan` says.

The plan names the inputs to cut and the outputs to gather. Between those, all tensors are plain parts. A processor
passes its `_parallel_config` to the attention calls that cross ranks, so we put a `_Marker` there, and catch it.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import ContextGroup, digest_of
from shardwise.context_parallel.exchange import bounds_of, gather
from shardwise.context_parallel.kernels import Scoring
from shardwise.context_parallel.masks import Mask
from shardwise.context_parallel.probe import Watch, label, tracing_nans, unnoticed
from shardwise.context_parallel.split_model import CannotSplitError, Run, SplitModel, setting
from shardwise.context_parallel.split_tensor import Cut
from shardwise.context_parallel.ulysses import split_attention

_MASKED_BELOW = -1000.0  # An additive mask's value whose exponential is zero in any dtype.


class _TooShortError(Exception):
    """An input has fewer tokens than the group has ranks."""


@dataclass
class _Probe:
    """A forward in which the first token of each rank's hidden states is NaN, and attention keeps tokens apart."""

    attends: bool = False
    has_mixed: bool = False
    has_kept_apart: bool = False
    """A part of one token shows neither."""


@dataclass(frozen=True)
class _Marker:
    model: "DiffusersModel"


class DiffusersModel(SplitModel):
    def __init__(self, name: str, root: Any) -> None:
        super().__init__(name, root)
        if not getattr(root, "_cp_plan", None):
            raise CannotSplitError(f"{type(root).__name__} has no _cp_plan")
        if getattr(root, "_parallel_config", None) is not None:
            raise CannotSplitError("diffusers splits it already", "Leave out its enable_parallelism")
        self._plans: dict[nn.Module, list[Any]] = {}
        paths = dict(root.named_modules())
        for pattern, plan in root._cp_plan.items():
            depth = pattern.count(".")
            matched = [each for path, each in paths.items() if fnmatchcase(path, pattern) and path.count(".") == depth]
            for module in matched:
                self._plans.setdefault(module, []).append(getattr(plan, "value", plan))
        lists = (module for module in root.modules() if isinstance(module, nn.ModuleList))
        blocks = [block for each in lists for block in each if _processors_in(block)]
        weighted = [module for module in (*self._plans, *blocks) if any(True for _ in module.parameters())]
        self.interceptors = {module: partial(self._run_module, module) for module in weighted} | {root: self._run_model}
        self._probe: _Probe | None = None
        self._probed: set[tuple[object, ...]] = set()
        """The modes, training or not, in which it has passed, each with the classes of its processors then."""

    def regroup(self, group: ContextGroup) -> None:
        super().regroup(group)
        self._probed.clear()

    def runs_whole(self, args: Any, kwargs: Any) -> bool:
        return False

    @torch.compiler.disable(recursive=False)
    def _run_model(self, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return run(partial(self._model_forward, forward), args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _model_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.group.is_together:
            try:
                args, kwargs = self._prepared(forward, args, kwargs)
                return self._split_forward(forward, args, kwargs)
            except _TooShortError:
                pass
        with self._forward(is_split=False):
            return forward(*args, **kwargs)

    @torch.compiler.disable
    def _prepared(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # A model around this one may have drawn the noise.
        self.group.check(f"a batch with the checksum {digest_of((args, kwargs)):x}")
        state = self.root.training, *map(type, _processors_in(self.root))
        if state not in self._probed and self._check_mixing(forward, args, kwargs):
            self._probed.add(state)
        return self._with_whole_gradients((args, kwargs))

    @torch.compiler.disable(recursive=False)
    def _split_forward(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._forward(is_split=True), self._hooking_the_rest():
            return self._run_module(self.root, _call, forward, args, kwargs)

    def _check_mixing(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        """Returns whether it could tell. A plan does not vouch for an adapter or a processor that came later."""
        device = next(each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        probe = _Probe()
        tracing = tracing_nans(self.name, self.root)
        with unnoticed(self.root, device), Watch(), setting([self], "_probe", probe), tracing as suspects:
            self._split_forward(forward, args, kwargs)
        if any(self.group.check("the end of a probe", probe.has_mixed)):
            culprit = suspects[0] if suspects else label(self.name, self.root)
            raise CannotSplitError(f"{culprit} mixes tokens outside the attention that diffusers can split")
        if not probe.attends:
            raise CannotSplitError("none of its attention processors passes on its _parallel_config")
        return any(self.group.check("the end of a probe", probe.has_kept_apart))

    @contextmanager
    def _hooking_the_rest(self) -> Iterator[None]:
        """The engine reaches only modules that have weights, and a rotary embedding has none."""
        with ExitStack() as stack:
            for module in self._plans.keys() - self.interceptors.keys():
                stack.enter_context(module.register_forward_pre_hook(self._cut_inputs, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(lambda own, _, output: self._after(own, output)))
            yield

    @torch.compiler.disable(recursive=False)
    def _run_module(self, module: nn.Module, run: Run, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._is_splitting():
            return run(forward, args, kwargs)
        args, kwargs = self._cut_inputs(module, args, kwargs)
        return self._after(module, run(partial(self._marked, module, forward), args, kwargs))

    @torch.compiler.disable(recursive=False)
    def _marked(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        processors = [each for each in _processors_in(module) if _patch_dispatch(each)]
        with setting(processors, "_parallel_config", _Marker(self)):
            return forward(*args, **kwargs)

    @torch.compiler.disable
    def _cut_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        args, kwargs = list(args), dict(kwargs)
        for plan in (each for each in self._plans.get(module, ()) if isinstance(each, dict)):
            names = list(inspect.signature(type(module).forward).parameters)[1 : len(args) + 1]
            for name, how in plan.items():
                if name in kwargs:
                    kwargs[name] = self._cut(kwargs[name], how, name)
                elif name in names:
                    args[names.index(name)] = self._cut(args[names.index(name)], how, name)
        return tuple(args), kwargs

    @torch.compiler.disable
    def _after(self, module: nn.Module, output: Any) -> Any:
        if not (plans := self._plans.get(module)):
            return output
        values = [output] if isinstance(output, Tensor) else list(output) if type(output) in (tuple, list) else []
        for plan in plans:
            if isinstance(plan, dict):
                for index, how in plan.items():
                    if isinstance(index, int):
                        values[index] = self._cut(values[index], how, "")
            else:
                hows = plan if isinstance(plan, list | tuple) else [plan]
                pairs = zip(values, hows, strict=True)
                values = [each if how is None else self._gather(module, each, how.gather_dim) for each, how in pairs]
        return output if not values else values[0] if isinstance(output, Tensor) else type(output)(values)

    def _cut(self, value: Any, how: Any, name: str) -> Any:
        if isinstance(how, list | tuple):
            return type(value)(self._cut(each, own, name) for each, own in zip(value, how, strict=True))
        if not isinstance(value, Tensor) or how.expected_dims not in (None, value.ndim):
            return value
        dim, length = how.split_dim % value.ndim, value.shape[how.split_dim]
        if length < self.group.size:
            raise _TooShortError
        part = Cut.even(self.group, dim, length).part_of(value).clone(memory_format=torch.contiguous_format)
        if self._probe is not None and name == "hidden_states":
            part.select(dim, 0).fill_(torch.nan)
        return part

    def _gather(self, module: nn.Module, part: Tensor, dim: int) -> Tensor:
        dim, probe = dim % part.ndim, self._probe
        if probe is not None:
            spoiled = int(part.isnan().movedim(dim, 0).flatten(1).any(1).sum())
            probe.has_mixed |= spoiled > 1
            probe.has_kept_apart |= spoiled == 1 and part.shape[dim] > 1
            part = part.nan_to_num()
        event = f"the output of a {type(module).__name__}"
        return gather(self.group, part, dim, bounds_of(self.group.agree(event, part.shape[dim])), event)

    @torch.compiler.disable
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        **_: Any,
    ) -> Tensor:
        """As diffusers' `dispatch_attention_fn`.

        A part may be several inputs' parts end to end, as of a text and an image. The keys then come in another order
        than in one process, which changes nothing as long as each query sees the same ones.
        """
        if is_causal:
            raise CannotSplitError("its attention is causal")
        if self._probe is not None:
            self._probe.attends = True
            return query[..., :1].expand(*query.shape[:3], value.shape[3]).to(value.dtype).contiguous()
        bounds = tuple(bounds_of(self.group.agree("attention", each.shape[1])) for each in (query, key))
        queries, keys = bounds[0][-1], bounds[1][-1]
        mask, order = Mask.plain(queries, keys, causal=False), None
        if attn_mask is not None:
            seen = gather(self.group, _keys_seen(attn_mask, key), 1, bounds[1], "a mask")
            order = seen.logical_not().byte().argsort(dim=1, stable=True)  # Padding goes last, and leaves one span.
            mask = Mask.up_to(seen.sum(1, keepdim=True).cpu().expand(-1, queries).numpy(), keys)
        scoring = Scoring(query.shape[-1] ** -0.5 if scale is None else scale, dropout=dropout_p)
        return split_attention(self.group, (query, key, value), (bounds[0], bounds[1]), mask, scoring, key_order=order)


def _keys_seen(mask: Tensor, key: Tensor) -> Tensor:
    """Rows by this rank's keys. The host waits for the device."""
    rows = mask.reshape(len(mask), -1, mask.shape[-1])
    seen = rows if rows.dtype == torch.bool else rows == 0
    is_plain = rows.dtype == torch.bool or bool((seen | (rows <= _MASKED_BELOW)).all())
    if mask.shape[-1] != key.shape[1] or not is_plain or not bool((seen == seen[:, :1]).all()):
        raise CannotSplitError("its attention mask does more than hide some of each rank's keys")
    return seen[:, 0].expand(len(key), -1)


def _processors_in(module: nn.Module) -> list[Any]:
    return [inner.processor for inner in module.modules() if getattr(inner, "processor", None) is not None]


def _patch_dispatch(processor: Any) -> bool:
    """Returns whether it can be split. Its module has imported the function by name, so the patch goes there."""
    names = vars(sys.modules[type(processor).__call__.__module__])
    if not hasattr(processor, "_parallel_config") or (dispatch := names.get("dispatch_attention_fn")) is None:
        return False
    if not hasattr(dispatch, "catches_markers"):

        @wraps(dispatch)
        def catching(*args: Any, parallel_config: Any = None, **kwargs: Any) -> Any:
            if isinstance(parallel_config, _Marker):
                return parallel_config.model.attend(*args, **kwargs)
            return dispatch(*args, parallel_config=parallel_config, **kwargs)

        names["dispatch_attention_fn"] = catching
        vars(catching)["catches_markers"] = True
    return True


def _call(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)
