"""Splitting a diffusers transformer where its own `_cp_plan` says.

The plan names the inputs to cut and the outputs to gather. Between those, all tensors are plain parts.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from shardwise.comm import ParallelGroup, digest_of
from shardwise.context_parallel.diffusers_attention import Marker, Probe, patch_dispatch
from shardwise.context_parallel.exchange import bounds_of, gather
from shardwise.context_parallel.hooks import changing_hooks, watching_new_hooks
from shardwise.context_parallel.probe import Watch, evaluating, is_close, label, tracing_nans, unnoticed
from shardwise.context_parallel.randomness import common_randomness
from shardwise.context_parallel.split_model import CannotSplitError, Run, SplitModel, setting, with_whole_gradients
from shardwise.context_parallel.split_tensor import Cut
from shardwise.errors import ShardwiseError

_COMPARED = 2  # Blocks of each list.
_KNOWN = "WanTransformer3DModel", "WanAttnProcessor"
"""The tests compare it with one process. So it is spared a run on the whole sequence, which may not fit a device."""


class _TooShortError(Exception):
    """An input has fewer tokens than the group has ranks."""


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
        self._lists = [each for each in root.modules() if isinstance(each, nn.ModuleList) and _processors_in(each)]
        blocks = [block for each in self._lists for block in each]
        weighted = [module for module in (*self._plans, *blocks) if any(True for _ in module.parameters())]
        self.interceptors = {module: partial(self._run_module, module) for module in weighted} | {root: self._run_model}
        self._probe: Probe | None = None
        self._probed: set[tuple[object, ...]] = set()
        """The kinds of call that have passed."""

    def regroup(self, group: ParallelGroup) -> None:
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
            with common_randomness(self.group), suppress(_TooShortError):
                self._check_call(forward, args, kwargs)
                with watching_new_hooks(self.root):
                    output = self._split_forward(forward, *with_whole_gradients(self.group, (args, kwargs)))
                self._probe_if_new(forward, args, kwargs)  # A hook may just have shown that it changes values.
                return output
        with self._forward(is_split=False):
            return forward(*args, **kwargs)

    @torch.compiler.disable
    def _check_call(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        # A model around this one may have drawn the noise.
        self.group.check(f"a batch with the checksum {digest_of((args, kwargs)):x}")
        for registry in filter(None, (vars(module).get("_diffusers_hook") for module in self.root.modules())):
            if cache := next((hook for hook in registry.hooks.values() if hook._is_stateful), None):
                cause = f"{type(cache).__name__} keeps results between steps, and would judge by one rank's tokens"
                raise CannotSplitError(cause, "Leave out enable_cache")
        self._probe_if_new(forward, args, kwargs)

    @torch.compiler.disable
    def _probe_if_new(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """A plan does not vouch for every option of a call, nor for an adapter or a processor that came later."""
        processors = tuple(map(type, _processors_in(self.root)))
        kind = self.root.training, processors, changing_hooks(self.root), _outline(dict(enumerate(args)) | kwargs)
        if not any(self.group.check("the start of a probe", kind not in self._probed)):
            return
        is_known = (type(self.root).__name__, *{each.__name__ for each in processors}) == _KNOWN
        with unnoticed(self.root, self.group.device), Watch():
            expected = None if is_known else self._on_first_blocks(partial(forward, *args, **kwargs), is_split=False)
            try:
                is_conclusive = self._check_mixing(forward, args, kwargs)
                if expected is not None:
                    self._compare(expected, partial(self._split_forward, forward, args, kwargs))
            except RuntimeError as error:
                if expected is None or isinstance(error, ShardwiseError | torch.OutOfMemoryError):
                    raise
                raise CannotSplitError(f"its _cp_plan does not cover these inputs ({error})") from error
        if is_conclusive:
            self._probed.add(kind)

    def _on_first_blocks(self, call: Callable[[], Any], *, is_split: bool) -> list[Tensor]:
        """The model's outputs in eval mode, if each of its lists of blocks ended early."""
        with ExitStack() as stack:
            stack.enter_context(evaluating(self.root))
            stack.enter_context(self._forward(is_split=is_split))
            for blocks in self._lists:
                stack.enter_context(setting([blocks], "_modules", dict(islice(blocks._modules.items(), _COMPARED))))
            return [each for each in tree_leaves(call()) if isinstance(each, Tensor)]

    def _compare(self, expected: list[Tensor], split_forward: Callable[[], Any]) -> None:
        """Code that goes by a token's place or by their number mixes no tokens, so only the whole sequence shows it."""
        found = self._on_first_blocks(split_forward, is_split=True)
        pairs = [pair for pair in zip(found, expected, strict=True) if pair[1].isfinite().all()]
        differs = any(ours.shape != theirs.shape or not is_close(ours, theirs) for ours, theirs in pairs)
        if any(self.group.check("the end of a comparison", differs)):
            raise CannotSplitError(
                "with these arguments, its _cp_plan gives other results than the whole sequence does"
            )

    @torch.compiler.disable(recursive=False)
    def _split_forward(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._forward(is_split=True), self._hooking_the_rest():
            return self._run_module(self.root, _call, forward, args, kwargs)

    def _check_mixing(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        """Returns whether it could tell."""
        probe = Probe()
        with setting([self], "_probe", probe), tracing_nans(self.name, self.root) as suspects:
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
        processors = [each for each in _processors_in(module) if patch_dispatch(each)]
        with setting(processors, "_parallel_config", Marker(self.group, self._probe)):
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


def _outline(value: Any) -> object:
    """What of an argument may choose the model's path. Sizes in a list, and fractions such as a scale, do not."""
    if isinstance(value, dict):
        return frozenset((name, _outline(each)) for name, each in value.items())
    if isinstance(value, tuple | list):
        return tuple(_outline(each) if isinstance(each, Tensor) else type(each) for each in value)
    return (Tensor, value.ndim) if isinstance(value, Tensor) else value if isinstance(value, int | str) else type(value)


def _processors_in(module: nn.Module) -> list[Any]:
    return [inner.processor for inner in module.modules() if getattr(inner, "processor", None) is not None]


def _call(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)
