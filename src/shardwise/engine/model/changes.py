"""Noticing that parameters were added to a sharded model, removed from it, or cast.

The change itself is local, so one rank may make it alone in order to save or evaluate. The model *takes it in*, by
being sharded again, only where all ranks must be anyway: at a training forward, a step, or a collective call.
"""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import compress
from typing import Any, NoReturn
from weakref import WeakSet, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise.engine.modules.libraries import patch_peft
from shardwise.engine.modules.tables import is_sharded_module, registrations
from shardwise.engine.storage.context import ModelContext, uncompiled
from shardwise.engine.tensor.parameter import ShardedParameter
from shardwise.engine.tensor.scope import Caller, running_as
from shardwise.engine.tensor.sharded import Role, ShardedTensor, full_copy, read_full
from shardwise.engine.tensor.views import checksum
from shardwise.engine.tensor.weight import sharded_param_of
from shardwise.errors import ShardwiseError
from shardwise.weights.wrappers import is_a

Place = tuple[nn.Module, str]
"""A module, and the name of a parameter in it."""

LateGradients = dict[Tensor, Callable[[Tensor | None], None]]
"""For a new parameter, what takes the gradient of a graph that was recorded while it was a plain one."""

_watched: "WeakSet[Changes]" = WeakSet()
_wrappers: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
"""Plain modules that were given a sharded one as a child, or such a wrapper.

By `id`, since a weak set would use `==`, by which a metric of torchmetrics makes yet another wrapper.
"""


class Changes:
    """How one model differs from what was sharded."""

    def __init__(self, context: ModelContext, ignored: Collection[object], take_in: Callable[[], None]) -> None:
        self.context, self.root, self.take_in = context, context.module, take_in
        self.added: dict[Tensor, list[Place]] = {}
        """The plain parameters that the model has gained."""
        self.places: dict[Place, int] = {}
        """Where it has its sharded ones, with their `id`s."""
        self._ignored, self._registrations = ignored, -1
        self._children: dict[nn.Module, dict[str, nn.Module | None]] = {}
        self._checksums: dict[Tensor, str] = {}
        """Of the added parameters that have had a gradient of this rank's own."""
        self._sharded_places: dict[Place, int] | None = None
        self._wrapper_hook: RemovableHandle | None = None
        self.is_rearranged = False
        """Some sharded parameter has left its place, or has got another."""
        self.refresh()
        _watched.add(self)

    @property
    def affects_gradients(self) -> bool:
        """Whether training on would be wrong. A frozen addition that replaces nothing may stay as it is."""
        if self.added and (self.is_rearranged or any(each.requires_grad for each in self.added)):
            return True
        return bool(self.context.casts)

    def _is_current(self, *, thorough: bool = True) -> bool:
        """Some containers add and remove children with no registration, which only a `thorough` look shows."""
        if self._registrations != registrations.count:
            return False
        return not thorough or [module._modules for module in self._children] == list(self._children.values())

    def has(self, module: nn.Module) -> bool:
        return module in self._children

    def has_gained(self, plain: set[Tensor]) -> bool:
        return not plain.isdisjoint(self.added if self._is_current() else self.root.parameters())

    def refresh(self, *, thorough: bool = True) -> None:
        if self._is_current(thorough=thorough):
            return
        self._registrations = registrations.count
        self._children = {module: dict(module._modules) for module in self.root.modules()}
        self.added, self.places = {}, {}
        for module in self._children:
            for name, parameter in module._parameters.items():
                if param := sharded_param_of(parameter):
                    if param.context is self.context:
                        self.places[module, name] = id(parameter)
                elif parameter is not None and module not in self._ignored and parameter not in self._ignored:
                    self.added.setdefault(parameter, []).append((module, name))
        if self._sharded_places is None:
            self._sharded_places = self.places
        self.is_rearranged = self.places != self._sharded_places

    def before_forward(self, module: nn.Module) -> None:
        """One rank may evaluate alone, even with gradients on. So eval mode waits only briefly for the rest."""
        may_differ = self.added or self.context.casts or self._registrations != registrations.count
        if not (may_differ or module is self.root) or not self.context.is_at_rest():
            return
        self.refresh(thorough=module is self.root)
        if not (torch.is_grad_enabled() and module.training) and self._would_round_edits():
            if not self.context.meet("a forward after a cast and an edit"):
                raise ShardwiseError(
                    "This rank alone has cast the model to a wider dtype and then changed its weights, which a forward "
                    "would round. Run copy.deepcopy(model) instead, or do the same on every rank."
                )
            self.take_in()
        if not (torch.is_grad_enabled() and self.affects_gradients):
            return
        if module.training or self._checksums:
            self.context.refuse_lone_change()
            self.take_in()
        elif any(each.requires_grad for each in self.added) and self.context.meet("a forward with new parameters"):
            self.take_in()

    def _would_round_edits(self) -> bool:
        """Until a cast is taken in, weights are gathered in their old dtype."""
        return any(
            cast.compute.itemsize > param.flat.compute_dtype.itemsize and cast.version != param.values._version
            for param, cast in self.context.casts.items()
        )

    def is_surely_unchanged(self) -> bool:
        """It can be asked during a pass."""
        return self._is_current() and not self.affects_gradients

    @contextmanager
    def showing_added(self) -> Iterator[None]:
        """Modules see their new parameters in the dtype, and on the device, that those will have once taken in."""
        shown = self.added if self.affects_gradients else {}
        with running_as(Caller.MODEL):
            dtypes = self.context.options.precision.compute_dtypes(self.root) if shown else {}
        tables: list[Any] = [
            (module._parameters, name, each) for each, places in shown.items() for module, name in places
        ]
        views = {each: each.to(self.context.device, dtypes[each]).view_as(each) for each in shown}  # type: ignore[index]
        for parameter, view in views.items():
            if view.requires_grad and view.grad_fn is not None:
                view.register_hook(partial(self._note_gradient, parameter))
        try:
            for table, name, parameter in tables:
                dict.__setitem__(table, name, views[parameter])
            yield
        finally:
            for table, name, parameter in tables:
                dict.__setitem__(table, name, parameter)

    def _note_gradient(self, parameter: Tensor, grad: Tensor) -> None:
        self._checksums.setdefault(parameter, checksum(parameter.detach()))

    def check_early_gradients(self) -> LateGradients:
        """A gradient from before the change is taken in counts only if it was computed with rank 0's values.

        Collective, once the ranks are known to have the same parameters. Returns hooks for those still to come.
        """
        host_group, trained = self.context.mesh.host_group, [p for p in self.added if p.requires_grad and not p.is_meta]
        now = {parameter: checksum(parameter.detach()) for parameter in trained}
        digests = np.array([zlib.crc32(each.encode()) for each in now.values()], dtype=np.int64)
        lowest = host_group.combine(np.array([0, *digests, *-digests]), np.minimum, "to compare new parameters")[1:]
        differing = set(compress(trained, lowest[: len(trained)] != -lowest[len(trained) :]))
        with host_group.raise_on_all_ranks():
            for parameter in trained:
                is_updated = self._checksums.get(parameter, now[parameter]) != now[parameter]
                if is_updated or (parameter in differing and parameter.grad is not None):
                    _refuse_early_use()
        return {each: _refuse_early_use if each in differing else partial(_receive, each) for each in trained}

    def is_due(self) -> bool:
        if not self.context.is_at_rest():
            return False
        self.refresh()
        return self.affects_gradients or self.is_rearranged

    def widen_to(self, wrapper: nn.Module) -> None:
        """Make a module around the model its root. It may use its own parameters before it calls the model."""
        self.root, self._registrations = wrapper, -1
        self._wrapper_hook = wrapper.register_forward_pre_hook(_before_wrapper)

    def stop(self) -> None:
        if self._wrapper_hook is not None:
            self._wrapper_hook.remove()
        _watched.discard(self)


def _receive(parameter: Any, grad: Tensor | None) -> None:
    if grad is not None:
        param = parameter._spec.param
        param.flat.runtime.receive_grads(param.flat, {param: grad}, (), None)


def _refuse_early_use(*_: object) -> NoReturn:
    raise ShardwiseError(
        "A parameter that was added to a sharded model has been trained with values of this rank's own, before the "
        "model could take it in. After adding it, call shardwise.shard(model) with the same options on every rank."
    )


def take_in_changes(parameters: Iterable[Tensor]) -> None:
    """Shard again each changed model that has any of `parameters`. Collective if there is one."""
    if not (changed := [each for each in _watched if each.is_rearranged or not each.is_surely_unchanged()]):
        return
    contexts, plain = set(), set()
    for parameter in parameters:
        if isinstance(parameter, ShardedParameter):
            contexts.add(parameter._spec.param.context)
        else:
            plain.add(parameter)
    for changes in sorted(changed, key=lambda each: each.context.number):
        if (changes.context in contexts or (plain and changes.has_gained(plain))) and changes.is_due():
            changes.take_in()


def wrapped_beside(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The parameters of the plain wrappers around sharded models that have any of `parameters`."""
    given = set(parameters) if _wrappers else set()
    found = (list(each.parameters()) for each in _wrappers.values() if given and not is_sharded_module(each))
    return [parameter for own in found if not given.isdisjoint(own) for parameter in own]


@cache
def watch_registrations() -> None:
    nn.modules.module.register_module_parameter_registration_hook(registrations.note)
    nn.modules.module.register_module_module_registration_hook(_note_child)
    nn.modules.module.register_module_buffer_registration_hook(_whole_if_in_a_model)  # type: ignore[arg-type]


def make_buffers_whole(root: nn.Module) -> None:
    """Every rank has all of a buffer. But one that was made from a sharded weight, as a mask is, is sharded too."""
    for module in root.modules():
        for name, buffer in module._buffers.items():
            if isinstance(buffer, ShardedTensor):
                module._buffers[name] = _as_buffer(name, buffer)


def _whole_if_in_a_model(module: nn.Module, name: str, buffer: Tensor | None) -> Tensor | None:
    """Any other module, such as one that keeps an average, may as well hold only this rank's part."""
    if isinstance(buffer, ShardedTensor) and any(changes.has(module) for changes in _watched):
        return _as_buffer(name, buffer)
    return None


def _as_buffer(name: str, tensor: ShardedTensor) -> Tensor:
    if tensor._role is Role.WEIGHT:
        raise ShardwiseError(
            f"The buffer {name!r} is a view of {tensor._spec.param.name}, which is sharded, and a buffer is whole on "
            "every rank. Take the view in forward, or clone() it if it should keep its present values."
        )
    with torch.no_grad(), torch.inference_mode(False):
        if tensor._spec.param.flat.runtime.in_pass():  # The other ranks may be on other paths.
            return read_full(tensor, doing="Making it a buffer").to(tensor.device)
        return full_copy(tensor)


@uncompiled
def _note_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """This runs in every forward that slices a `ModuleList`, which must not count as a change."""
    if torch.compiler.is_dynamo_compiling():  # A trace of the rest would print, and so gather, every sharded model.
        return
    if any(changes.has(parent) for changes in _watched):
        registrations.count += 1
        if child is not None:
            make_buffers_whole(child)
    elif child is not None and (is_sharded_module(child) or id(child) in _wrappers):
        _wrappers[id(parent)] = parent
        patch_peft()
        if is_a(parent, "peft", "PeftModel"):  # Prompt tuning keeps its parameters here, outside the base model.
            for changes in (each for each in _watched if each.root is child):
                changes.widen_to(parent)


def _before_wrapper(wrapper: nn.Module, args: object) -> None:
    for changes in [each for each in _watched if each.root is wrapper]:
        changes.before_forward(changes.context.module)
