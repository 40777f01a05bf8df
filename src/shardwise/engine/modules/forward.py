"""The wrapper around a module's forward, which gives it unsharded weights for as long as it runs."""

import zlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, reduce, update_wrapper
from itertools import count
from typing import Any, NoReturn, cast

import torch
from torch import nn

from shardwise.comm import ParallelGroup, activity, digest_of
from shardwise.context_parallel import Interceptor, Run, common_randomness, with_whole_gradients
from shardwise.diagnosis.recorder import recorder
from shardwise.engine.autograd.offload import InputOffloader
from shardwise.engine.autograd.recompute import checkpointed
from shardwise.engine.autograd.saved import saving_references
from shardwise.engine.autograd.wgrad import keep_rows
from shardwise.engine.modules.inputs import MovedInputs
from shardwise.engine.modules.tables import ParamTable
from shardwise.engine.runtime.coordinator import Coordinator
from shardwise.engine.runtime.schedules import EntryPoint
from shardwise.engine.runtime.unit import Unit
from shardwise.engine.storage.context import ModelContext, outside_transforms, uncompiled
from shardwise.engine.storage.flat import ShardedParam
from shardwise.engine.storage.samples import Seen
from shardwise.engine.tensor.views import WeightView, checksum, refuse_edit
from shardwise.errors import ShardwiseError
from shardwise.model_parallel import Layer

_AUDIT_INTERVAL = 256
_TRACING = torch._C._TorchDispatchModeKey.PROXY
_numbers = count()


class Installer:
    """Puts one unit's unsharded weights into the modules that have them, and takes them out.

    A unit's first forward in each mode, and one in `_AUDIT_INTERVAL` after that, is audited for what costs too much to
    watch always: an edit that no version counter shows, and a read on a stream that was entered past our patches.
    """

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.tables: dict[ParamTable, dict[str, ShardedParam]] = {}
        self.inner_wrappers: list[ForwardWrapper] = []
        """Those of the modules within the unit, which have nothing to do while it is installed."""
        self._depth = 0
        self._forwards: dict[tuple[bool, bool], int] = {}
        self._checksums: dict[ShardedParam, str] = {}
        self._views: dict[ShardedParam, torch.Tensor] = {}

    def install(self, training: bool) -> None:
        if not self._depth:
            weights, context = self.unit.weights(), self.unit.context
            forwards = self._forwards.get(mode := (training, context.is_compiled), 0)
            self._forwards[mode], is_audited = forwards + 1, forwards % _AUDIT_INTERVAL == 0
            # With checksums the step finds any change, and one that is a flipped bit must not pass for an edit.
            is_summed = is_audited and (context.checksums is None or not training)
            self._checksums = {param: checksum(weights.views[param]) for param in self._params()} if is_summed else {}
            if (is_audited or context.watches_reads) and context.device.type == "cuda" and not context.is_compiled:
                for view in weights.views.values():
                    view.__class__ = WeightView
            for table, params in self.tables.items():
                table.install(params, weights.tensors)
            for wrapper in self.inner_wrappers:
                # An embedding's wrapper records the looked-up rows.
                if wrapper.interceptor is None and (context.is_compiled or not wrapper.is_embedding):
                    wrapper.suspend()
            self._views = weights.views
        self._depth += 1
        self.unit.active_forwards += 1

    def _params(self) -> set[ShardedParam]:
        return {param for params in self.tables.values() for param in params.values()}

    def uninstall(self) -> None:
        self._depth -= 1
        self.unit.active_forwards -= 1
        if not self._depth:
            views, self._views = self._views, {}
            for table, params in self.tables.items():
                table.uninstall(params)
            for wrapper in self.inner_wrappers:
                wrapper.resume()
            self.unit.check_unedited()
            if edited := next((p for p, before in self._checksums.items() if checksum(views[p]) != before), None):
                self.unit.discard()
                refuse_edit(edited.name)


class ForwardWrapper(EntryPoint):
    """Any module with parameters in or below it is a way into the model, so each has one.

    A wrapper is suspended while it has nothing to do. The modules within a running unit then cost nothing, and
    torch.compile sees them as they were, so that equal blocks share one graph.
    """

    def __init__(self, module: nn.Module, installers: list[Installer], below: list[Unit], *, is_unit: bool) -> None:
        super().__init__(below[0].context, module, next(_numbers), [each.unit for each in installers], below)
        self.installers, self.is_unit = installers, is_unit
        self.recomputes = False
        self.offloader: InputOffloader | None = None
        self.interceptor: Interceptor | None = None
        """It splits the module's tokens or its weights over a group, or its tokens into tiles."""
        self.layer: Layer | None = None
        """The divided layer that the module is, or is within. While that is active, it uses `with_parts`."""
        self.with_parts = installers
        self.unless_divided: dict[Installer, Layer] = {}
        """Those of its installers that have whole weights of layers below it, each with one such layer."""
        self.parallel_models: list[ModelContext] = []
        """The sharded models, in or below the module, whose groups may compute its forward together."""
        self.output_label: tuple[Seen, str] | None = None
        """What its output is to the search for a NaN, if anything."""
        if module is self.context.module:
            self.output_label = Seen.MODEL_OUTPUT, type(module).__name__
        elif is_unit and installers:
            self.output_label = Seen.UNIT_OUTPUT, installers[-1].unit.name
        self.is_embedding = isinstance(module, nn.Embedding)
        self.methods: dict[str, Callable[..., Any]] = {}
        """The wrappers of the module's other methods, which compiled code must not see either."""
        self.is_bypassed = False
        """The module is a plain one, but the wrapper could not be removed: another has since gone around it."""
        self.successor: ForwardWrapper | None = None
        """The module's wrapper since its model was sharded again."""
        self._attributes = vars(module)
        self._wrapper: Callable[..., Any] | None = None
        self._wrapped: Callable[..., Any] | None = None
        """The instance's own `forward`, if it had one."""
        self._suspended: dict[str, Any] = {}

    @property
    def coordinator(self) -> Coordinator:
        return cast(Coordinator, self.below[0].flats[0].runtime)

    def wrap(self, inner: Callable[..., Any]) -> Callable[..., Any]:
        return update_wrapper(partial(_enter, self, inner), inner)

    def wrap_forward(self) -> Callable[..., Any]:
        self._wrapper, self._wrapped = self.wrap(self.module.forward), self._attributes.get("forward")
        return self._wrapper

    def is_in_place(self) -> bool:
        """False if the wrapper is suspended, or if another library has wrapped it in turn."""
        return self._wrapper is not None and self._attributes.get("forward") is self._wrapper

    def suspend(self) -> bool:
        """Returns whether this call did it, and so `resume` is due."""
        attributes, suspended = self._attributes, self._suspended
        if suspended:
            return False
        if attributes.get("forward", self) is self._wrapper:
            suspended["forward"] = attributes.pop("forward")
            if self._wrapped is not None:
                attributes["forward"] = self._wrapped
        if self.context.is_compiled:
            suspended |= {
                name: attributes.pop(name) for name, own in self.methods.items() if attributes.get(name) is own
            }
        return True

    def resume(self) -> None:
        self._attributes |= self._suspended
        self._suspended = {}

    @uncompiled
    def current(self) -> "ForwardWrapper | None":
        """The wrapper that is to run this call, once the model has taken in any change. It may have none by then."""
        self.context.before_forward(self.module)
        if self.context.ended != "shard":
            return self
        return self.successor and self.successor.current()

    @uncompiled
    def move_inputs(self, args: Any, kwargs: Any) -> MovedInputs | None:
        """Only those of the outermost call. What a forward passes between modules is where the model wants it."""
        return None if self.coordinator.in_pass() else MovedInputs(args, kwargs, self.context.device)

    @uncompiled
    def note_inputs(self, args: Any, kwargs: Any) -> None:
        if not self.coordinator.in_pass():
            recorder.note_inputs([*args, *kwargs.values()])

    @torch.compiler.disable
    def _batches(self, args: Any, kwargs: Any, *, is_transformed: bool) -> dict[ParallelGroup, str]:
        """For each group, what its ranks must have in common to join this forward. That is empty if it is not to."""
        groups: dict[ParallelGroup, bool] = {}
        models = [each for each in self.parallel_models if each.mesh.host_group is self.context.mesh.host_group]
        for model in models:
            for group, joins in model.groups_for(self.module, args, kwargs).items():
                groups[group] = (joins or groups.get(group, False)) and not is_transformed
        kind = "a forward" if torch.is_grad_enabled() else "a forward without gradients"
        device = self.context.device.type
        autocast = device != "meta" and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        state = repr([self.module.training, autocast, *(model.describe_state() for model in models)])
        event = with_batch = f"{kind} of a {type(self.module).__name__} in the state {zlib.crc32(state.encode()):x}"
        if any(joins and group.shares_batch for group, joins in groups.items()):
            with_batch = f"{event} on a batch with the checksum {digest_of((args, kwargs)):x}"
        return {group: (with_batch if group.shares_batch else event) * joins for group, joins in groups.items()}

    @uncompiled
    def open(self, args: Any, kwargs: Any) -> tuple[ExitStack, Any, Any]:
        """With the arguments for the module's own forward."""
        coordinator = self.coordinator
        is_transformed = torch._C._are_functorch_transforms_active()
        if is_transformed or torch._C._get_dispatch_mode(_TRACING):
            _check_transforms(self)
        with outside_transforms(), ExitStack() as stack:
            if not coordinator.in_pass():
                if torch._C._get_tracing_state():
                    refuse_tracing()
                stack.enter_context(self.context.showing_added())
                if self.layer is not None and torch.is_grad_enabled():  # Called by itself, a layer runs whole.
                    self.layer.mode.was_enabled.begin(False)
                batches = self._batches(args, kwargs, is_transformed=is_transformed) if self.parallel_models else {}
                stack.enter_context(coordinator.forward(self, self.context.begin_forward(self.module), batches))
                for group in (each for each in batches if each.shares_batch and each.is_together):
                    stack.enter_context(common_randomness(group))
                    if group.kind != "context":  # A model that is split by context alone sees to its inputs itself.
                        args, kwargs = with_whole_gradients(group, (args, kwargs))
            for installer in self.with_parts if self.layer is not None and self.layer.is_active else self.installers:
                if installer in self.unless_divided and self.unless_divided[installer].group:
                    continue
                coordinator.unshard(installer.unit)
                installer.install(self.module.training)
                stack.callback(installer.uninstall)
            if self.suspend():
                stack.callback(self.resume)
            stack.enter_context(saving_references(is_unit=self.is_unit))
            return stack.pop_all(), args, kwargs


def chained(interceptors: list[Interceptor]) -> Interceptor | None:
    """One that goes through all of them, the first outermost."""
    return reduce(lambda outer, inner: partial(_through_both, outer, inner), interceptors) if interceptors else None


@torch.compiler.disable(recursive=False)
def _through_both(outer: Interceptor, inner: Interceptor, run: Run, forward: Any, args: Any, kwargs: Any) -> Any:
    return outer(partial(inner, run), forward, args, kwargs)


def without_wrapper(function: Any) -> Any:
    """What a `ForwardWrapper` has wrapped, if `function` is its wrapper or wraps that in turn. Otherwise `function`."""
    found = inner = function
    while callable(inner) and not isinstance(inner, nn.Module):
        if isinstance(inner, partial) and inner.func is _enter:
            found = inner.args[1]
        inner = getattr(inner, "__dict__", {}).get("__wrapped__")
    return found


def refuse_tracing() -> NoReturn:
    raise ShardwiseError(
        "torch.export, torch.jit, make_fx, torch.func.linearize and functionalize cannot trace a sharded model, whose "
        "forward has collectives. Give them copy.deepcopy(model), or use them inside shardwise.gathered(model)."
    )


def _check_transforms(wrapper: ForwardWrapper) -> None:
    kinds = {interpreter.key().name for interpreter in torch._C._functorch.get_interpreter_stack() or ()}
    if "Functionalize" in kinds or torch._C._get_dispatch_mode(_TRACING):
        refuse_tracing()
    if wrapper.context.options.recompute and torch.is_grad_enabled():
        raise ShardwiseError("torch.func's transforms cannot go around a model with recompute. Leave that option out.")


# Under torch.compile of the whole model, these three run as they are and what they call is compiled.


@torch.compiler.disable(recursive=False)
def _enter(wrapper: ForwardWrapper, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if wrapper.is_bypassed or (current := wrapper.current()) is None:
        return inner(*args, **kwargs)
    wrapper = current
    if torch._C._dynamo.eval_frame.get_eval_frame_callback():
        wrapper.context.is_compiled = True
    if activity.timeline is not None:
        wrapper.note_inputs(args, kwargs)
    if moved := wrapper.context.device.type == "cuda" and wrapper.move_inputs(args, kwargs):
        args, kwargs = moved.args, moved.kwargs
    if wrapper.interceptor is not None:
        output = wrapper.interceptor(partial(_run_or_recompute, wrapper), inner, args, kwargs)
    elif wrapper.recomputes:
        output = _run_or_recompute(wrapper, inner, args, kwargs)
    else:
        output = _run(wrapper, inner, args, kwargs)
    if moved:
        moved.write_back()
    return output


@torch.compiler.disable(recursive=False)
def _run_or_recompute(wrapper: ForwardWrapper, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if wrapper.recomputes and torch.is_grad_enabled():
        return checkpointed(wrapper.module, partial(_run, wrapper, inner), args, kwargs, wrapper.offloader)
    return _run(wrapper, inner, args, kwargs)


@torch.compiler.disable(recursive=False)
def _run(wrapper: ForwardWrapper, inner: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    opened, args, kwargs = wrapper.open(args, kwargs)
    try:
        output = inner(*args, **kwargs)
    except BaseException as error:
        _close(opened, error)
        raise
    _close(opened, None)
    if wrapper.output_label is not None:
        _sample(wrapper, output)
    if wrapper.is_embedding and not wrapper.context.is_compiled:
        keep_rows(output)
    return output


@uncompiled
def _sample(wrapper: ForwardWrapper, output: Any) -> None:
    if wrapper.context.samples is not None and wrapper.output_label is not None:
        wrapper.context.samples.take_output(*wrapper.output_label, output)


@uncompiled
def _close(opened: ExitStack, error: BaseException | None) -> None:
    with outside_transforms():
        opened.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
    if type(error) is RuntimeError and "support saved tensor hooks" in str(error):
        raise ShardwiseError(
            "torch.func.grad, vjp, jacrev and hessian cannot run within a sharded or recomputed forward. Use "
            "torch.autograd.grad there, or apply the transform around the model's call, with recompute=False."
        ) from error
