"""What a constructor may do to tensors, as far as the names in its code tell. Nothing is run."""

import dis
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from shardwise.weights.defaults import RESETS

_CONSTRUCTORS = ("__init__", "configure_model", "setup")  # Lightning builds models in the last two.
_TRUSTED = {"torch", "transformers", "peft", "lightning", "pytorch_lightning", "numpy", *sys.stdlib_module_names}
_IN_PLACE = {name for name in (*dir(Tensor), *dir(nn.init)) if name[-1] == "_" != name[0]}
_IN_PLACE -= {"requires_grad_", "detach_", "share_memory_"}
_IDLE_ON_META = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}


@dataclass(frozen=True)
class Constructor:
    names: set[str]
    """All that it and the functions that it reaches mention."""
    writes: bool
    writes_unseen: bool
    """Whether it writes in a way that a meta tensor's version does not count."""

    def may_reach(self, tensor_name: str) -> bool:
        return not self.names.isdisjoint((tensor_name, "parameters", "named_parameters", "_parameters"))


def constructor_of(module: nn.Module, *, is_transformers: bool) -> Constructor:
    """Without the code of libraries whose initialisation is known, and without the initialisers that are run again."""
    kinds = [base for base in type(module).__mro__ if not _is_trusted(base)]
    waiting = [function for kind in kinds for name in _CONSTRUCTORS for function in _own(vars(kind).get(name))]
    within = {base for inner in module.modules() for base in type(inner).__mro__} if waiting else set()
    skipped = {*RESETS, *_CONSTRUCTORS, *(["_init_weights"] if is_transformers else [])}
    seen, names, through_data = set(waiting), set(), False
    while waiting:
        function = waiting.pop()
        steps = list(_instructions(function.__code__))
        if is_transformers:  # post_init runs _init_weights over whatever was done before it.
            steps = list(takewhile(lambda step: step.argval != "post_init", reversed(steps)))[::-1]
        mentioned = {step.argval for step in steps if isinstance(step.argval, str)}
        names |= mentioned
        if "getattr" in mentioned:  # A method's name may be put together from a prefix.
            prefixes = tuple(name for name in mentioned if name.endswith("_"))
            mentioned |= {name for kind in kinds for name in vars(kind) if name.startswith(prefixes)}
        through_data |= _writes_through_data(steps, mentioned, function.__code__)
        callees = list(_callees(function, mentioned - skipped, within))
        if _applies_unknown(function.__code__, {*skipped, *(callee.__name__ for callee in callees)}):
            through_data = True
            names.add("parameters")
        for callee in callees:
            if callee not in seen:
                seen.add(callee)
                waiting.append(callee)
    unseen = through_data or bool(names & _IDLE_ON_META)
    return Constructor(names, unseen or bool(names & _IN_PLACE), unseen)


def _is_trusted(thing: Any) -> bool:
    return (thing.__module__ or "").partition(".")[0] in _TRUSTED


def _own(thing: Any) -> list[FunctionType]:
    """The function behind `thing` and its decorators, if it is one and no trusted library's."""
    if not isinstance(thing, FunctionType | staticmethod | classmethod):
        return []
    function = inspect.unwrap(thing)  # type: ignore[arg-type]
    return [function] if isinstance(function, FunctionType) and not _is_trusted(function) else []


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        elif step.opname != "EXTENDED_ARG":
            yield step


def _applies_unknown(code: CodeType, known: set[str]) -> bool:
    """Whether it hands `Module.apply` a function whose code is out of sight, such as one of its arguments."""
    steps = list(dis.get_instructions(code))
    for at, step in enumerate(steps):
        if step.argval == "apply" and step.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            argument = takewhile(lambda each: "CALL" not in each.opname, steps[at + 1 :])
            visible = known | {each.co_name for each in code.co_consts if isinstance(each, CodeType)}
            if not any(getattr(each.argval, "co_name", each.argval) in visible for each in argument):
                return True
    return False


def _writes_through_data(steps: list[dis.Instruction], mentioned: set[str], code: CodeType) -> bool:
    uses = {step.opname for owner, step in pairwise(steps) if step.argval == "data" and owner.argval != "self"}
    stores = any(step.opname in ("STORE_SUBSCR", "STORE_SLICE") for step in steps)
    stores |= any(isinstance(keywords, tuple) and "out" in keywords for keywords in code.co_consts)
    return "STORE_ATTR" in uses or ("LOAD_ATTR" in uses and (stores or bool(mentioned & _IN_PLACE)))


def _callees(function: FunctionType, names: set[str], classes: set[type]) -> Iterator[FunctionType]:
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != type(cell)():  # An empty cell has no contents to ask for.
            scope[name] = cell.cell_contents
    imported = [scope[name] for name in names if isinstance(scope.get(name), ModuleType)]
    for space in (scope, *map(vars, imported), *map(vars, classes)):
        for name in names & space.keys():
            yield from _own(space[name])
